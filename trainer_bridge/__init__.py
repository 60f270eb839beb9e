"""From agents to what a trainer takes: sessions, groups, advantages and exports.

Each trainer has a module of its own, which is the only one to import that trainer.
"""

from typing import TYPE_CHECKING

from recorder.figures.bottleneck import Bottleneck
from recorder.figures.evaluations import TaskScore
from recorder.groups import Exclusion
from recorder.lazy import importing_on_use
from recorder.retention import Pruned, prune
from recorder.search.index import TagShare
from recorder.search.text import Hit
from recorder.takes import DrawnGroup, TakeRecord
from trainer_bridge.client.control import ControlError, ListedSession
from trainer_bridge.client.environments import Environment, TaskHistory, learnable
from trainer_bridge.client.episode import Session
from trainer_bridge.client.feed import Feed, FeedBatch, SkippedGroup
from trainer_bridge.client.recorder import BlockingFeed, BlockingRecorder, OpenGroup, Recorder, recorder_from_env
from trainer_bridge.client.rollouts import collect_groups, supply_feed
from trainer_bridge.groups import Group, Member, grpo_groups
from trainer_bridge.offline.off_policy import Slice, off_policy_report
from trainer_bridge.offline.report import Comparison, alarms, bottleneck, compare_runs, report, steps, task_scores
from trainer_bridge.offline.searches import delete_tag, save_tag, search, tag_shares
from trainer_bridge.selection import Filter, Selection

if TYPE_CHECKING:
    from trainer_bridge.offline.export import ExportSummary, export
else:  # Exports bring the gateway's templates and engines, which a trainer's process does without.
    __getattr__ = importing_on_use(
        __name__, dict.fromkeys(["ExportSummary", "export"], "trainer_bridge.offline.export")
    )

__all__ = [
    "BlockingFeed",
    "BlockingRecorder",
    "Bottleneck",
    "Comparison",
    "ControlError",
    "DrawnGroup",
    "Environment",
    "Exclusion",
    "ExportSummary",
    "Feed",
    "FeedBatch",
    "Filter",
    "Group",
    "Hit",
    "ListedSession",
    "Member",
    "OpenGroup",
    "Pruned",
    "Recorder",
    "Selection",
    "Session",
    "SkippedGroup",
    "Slice",
    "TagShare",
    "TakeRecord",
    "TaskHistory",
    "TaskScore",
    "alarms",
    "bottleneck",
    "collect_groups",
    "compare_runs",
    "delete_tag",
    "export",
    "grpo_groups",
    "learnable",
    "off_policy_report",
    "prune",
    "recorder_from_env",
    "report",
    "save_tag",
    "search",
    "steps",
    "supply_feed",
    "tag_shares",
    "task_scores",
]
