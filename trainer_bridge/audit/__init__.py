"""Proves a recording exact, by scoring its trained tokens again."""

from trainer_bridge.audit.compare import audit
from trainer_bridge.audit.result import Audit

__all__ = ["Audit", "audit"]
