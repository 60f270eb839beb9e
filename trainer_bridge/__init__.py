"""From agents to what a trainer takes: sessions, groups, advantages and exports.

Each trainer has a module of its own, which is the only one to import that trainer.
"""

from trainer_bridge.blocking import BlockingRecorder
from trainer_bridge.client import Recorder
from trainer_bridge.control import ControlError
from trainer_bridge.episode import Session
from trainer_bridge.export import ExportSummary, Filter, export
from trainer_bridge.factory import recorder_from_env
from trainer_bridge.groups import Exclusion, Group, Member, grpo_groups
from trainer_bridge.health import alarms, report
from trainer_bridge.off_policy import Slice, off_policy_report
from trainer_bridge.rollouts import collect_groups

__all__ = [
    "BlockingRecorder",
    "ControlError",
    "Exclusion",
    "ExportSummary",
    "Filter",
    "Group",
    "Member",
    "Recorder",
    "Session",
    "Slice",
    "alarms",
    "collect_groups",
    "export",
    "grpo_groups",
    "off_policy_report",
    "recorder_from_env",
    "report",
]
