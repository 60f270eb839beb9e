"""Groups as Tinker's datums, for its `importance_sampling` and `ppo` losses."""

from collections.abc import Iterable

import tinker

from recorder.trajectory import Stream
from trainer_bridge.groups import Group, Member, trained_streams
from trainer_bridge.offline.formats import tinker_datum

__all__ = ["datums"]


def datums(groups: Iterable[Group], *, mask: bool = False) -> list[tinker.Datum]:
    """Make a datum of each stream of each member, in the order given. An untrained token has the advantage 0.

    An image is an `ImageChunk` with the bytes that the engine was given.

    Args:
        groups: What `grpo_groups` or `collect_groups` returned.
        mask: Whether to add `loss_fn_inputs["mask"]`, which the cookbook's distillation and KL penalty read. Take it
            out again before `forward_backward`, as the cookbook does.
    """
    return [_datum(stream, member, mask) for stream, member in trained_streams(groups)]


def _datum(stream: Stream, member: Member, has_mask: bool) -> tinker.Datum:
    model_input, arrays = tinker_datum(stream, member, has_mask)
    return tinker.Datum(
        model_input=tinker.ModelInput.model_validate(model_input),
        loss_fn_inputs={name: tinker.TensorData.from_numpy(array) for name, array in arrays.items()},
    )
