"""Named rewards in the logs of Miles and slime, which themselves log only the trained reward."""

import importlib
import logging
from collections.abc import Mapping
from typing import Any

from trainer_bridge.adapters.miles_samples import counts, trainer_of
from trainer_bridge.adapters.rows import means_by_name

log = logging.getLogger("tokentape")

_MODULES = {
    "miles": ("miles.utils.tracking_utils.tracking", "miles.utils.metric_utils"),
    "slime": ("slime.observability.logging_utils", "slime.observability.metric_utils"),
}
"""Where each trainer has its `log`, and its `compute_rollout_step`."""


def log_named_rewards(args: Any, rollout_id: int, step_key: str, by_prefix: Mapping[str, list[Any]]) -> None:
    """Send the trainer's trackers the mean of each named reward of each list of samples, as `PREFIX/rewards/NAME`."""
    figures = {}
    for prefix, samples in by_prefix.items():
        for name, mean in _means(samples).items():
            figures[f"{prefix}/rewards/{name}"] = mean
    if not figures:
        return
    any_sample = next(samples[0] for samples in by_prefix.values() if samples)
    tracking, metrics = map(importlib.import_module, _MODULES[trainer_of(any_sample)])
    log.info("Named rewards %s: %s", rollout_id, figures)
    tracking.log(args, figures | {step_key: metrics.compute_rollout_step(args, rollout_id)}, step_key=step_key)


def _means(samples: list[Any]) -> dict[str, float]:
    """A session enters a mean once, however many samples it has."""
    summaries = [(sample.metadata or {}).get("tokentape") for sample in samples if counts(sample)]
    by_session = {summary["session_id"]: summary["rewards"] for summary in summaries if summary}
    return means_by_name(by_session.values())
