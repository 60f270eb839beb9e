"""Groups as Tinker's datums, for its `importance_sampling` and `ppo` losses."""

from collections.abc import Iterable

import tinker

from trainer_bridge.exports.formats.tinker import loss_inputs
from trainer_bridge.groups import Group

__all__ = ["datums"]


def datums(groups: Iterable[Group]) -> list[tinker.Datum]:
    """One for each stream of each member, in the order given."""
    return [
        tinker.Datum(
            model_input=tinker.ModelInput.from_ints(stream.token_ids[:-1].tolist()),
            loss_fn_inputs={
                name: tinker.TensorData.from_numpy(array)
                for name, array in loss_inputs(stream, member.advantage).items()
            },
        )
        for group in groups
        for member in group.members
        for stream in member.trajectory.streams
    ]
