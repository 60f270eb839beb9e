"""Scores recorded tokens again: to prove a recording exact, or to get a teacher's logprobs."""

from trainer_bridge.audit.compare import Audit, audit
from trainer_bridge.audit.scorers import Teacher, load_teacher

__all__ = ["Audit", "Teacher", "audit", "load_teacher"]
