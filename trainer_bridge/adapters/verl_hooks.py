"""Two places where verl decides before an agent loop is built, or after it has returned.

Neither hook changes a run that doesn't use Tokentape's loop.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from hydra.utils import get_object, instantiate
from verl.experimental.agent_loop.agent_loop import _agent_loop_registry
from verl.trainer.ppo import metric_utils

from recorder.errors import TokentapeError
from trainer_bridge.adapters.verl_config import is_fully_async

_MODULE = "trainer_bridge.verl"
_SINGLE_TURN = "single_turn_agent"
_verls_single_turn = _agent_loop_registry[_SINGLE_TURN]
_verls_validation_metrics = metric_utils.process_validation_metrics


def install() -> None:
    """Put the hooks in place. That has to happen while verl is imported, before its trainers are."""
    _agent_loop_registry[_SINGLE_TURN] = {"_target_": f"{__name__}.single_turn_or_default_loop"}
    metric_utils.process_validation_metrics = validation_metrics


def single_turn_or_default_loop(trainer_config: Any, **arguments: Any) -> Any:
    """Build verl's single-turn loop, unless `fully_async_policy` has put that in the place of Tokentape's.

    Without `multi_turn.enable`, that trainer names it for every sample, whatever the user has chosen.
    """
    config = trainer_config.config
    rollout = config.actor_rollout_ref.rollout
    loop = _verls_single_turn
    if is_fully_async(config) and not rollout.multi_turn.enable:
        default = _agent_loop_registry[rollout.agent.default_agent_loop]
        if _is_tokentapes(default):
            loop = default
        elif any(each["_target_"] == f"{_MODULE}.AgentLoop" for each in _agent_loop_registry.values()):
            raise TokentapeError(
                "fully_async_policy ignores the dataset's agent_name, and would run verl's own loop. "
                "Set actor_rollout_ref.rollout.multi_turn.enable=True."
            )
    return instantiate(loop, trainer_config=trainer_config, **arguments)


def validation_metrics(
    data_sources: Sequence[str], sample_uids: Sequence[str], infos_dict: Mapping[str, Any], *more: Any, **options: Any
) -> Any:
    """Compute verl's metrics of a validation, but leave out a task of which no session counts.

    The V1 trainer would give it an `acc` of 0. No row can stand in for it, since its worker knows no mean to give that.
    """
    expected = options.get("expected_acc_counts")
    if expected and "tokentape_left_out" in infos_dict:
        played = set(sample_uids)
        options["expected_acc_counts"] = {(source, uid): n for (source, uid), n in expected.items() if uid in played}
    return _verls_validation_metrics(data_sources, sample_uids, infos_dict, *more, **options)


def _is_tokentapes(loop: Mapping[str, Any]) -> bool:
    """Whether an entry of verl's registry names Tokentape's loop or a subclass of it."""
    ancestors = getattr(get_object(loop["_target_"]), "__mro__", ())
    return any(ancestor.__module__ == _MODULE for ancestor in ancestors)
