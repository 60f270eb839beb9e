"""Groups as Tinker's datums, for its `importance_sampling` and `ppo` losses."""

from collections.abc import Iterable

import tinker

from recorder.trajectory import Stream
from trainer_bridge.exports.formats.tinker import loss_inputs
from trainer_bridge.groups import Group, streams_with_advantages

__all__ = ["datums"]


def datums(groups: Iterable[Group]) -> list[tinker.Datum]:
    """Make a datum of each stream of each member, in the order given. An untrained token has the advantage 0.

    Args:
        groups: What `grpo_groups` or `collect_groups` returned.
    """
    return [_datum(stream, advantage) for stream, advantage in streams_with_advantages(groups)]


def _datum(stream: Stream, advantage: float) -> tinker.Datum:
    arrays = loss_inputs(stream, advantage)
    return tinker.Datum(
        model_input=tinker.ModelInput.from_ints(stream.token_ids[:-1].tolist()),
        loss_fn_inputs={name: tinker.TensorData.from_numpy(array) for name, array in arrays.items()},
    )
