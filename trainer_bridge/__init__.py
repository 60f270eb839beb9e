"""From recorded sessions to what a trainer takes: groups, advantages and exports."""

from trainer_bridge.export import ExportSummary, export
from trainer_bridge.groups import Exclusion, Group, Member, grpo_groups

__all__ = ["Exclusion", "ExportSummary", "Group", "Member", "export", "grpo_groups"]
