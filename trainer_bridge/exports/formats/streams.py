"""The default format, in which a row has a stream's own fields and those of its session."""

from collections.abc import Iterator
from typing import Any

from recorder.encoding import stream_fields
from recorder.tree import Tree
from trainer_bridge.groups import Member


def rows(member: Member, _: Tree) -> Iterator[dict[str, Any]]:
    """Yield each of a member's streams with its ids, mask, logprobs and versions, and the files of its images."""
    image_bytes = member.trajectory.image_bytes
    for stream in member.trajectory.streams:
        files = [image_bytes[image.digest] for image in stream.images]
        yield session_fields(member) | stream_fields(stream) | {"image_files": files}


def session_fields(member: Member) -> dict[str, Any]:
    """Give the fields that all rows of one session share."""
    session = member.trajectory
    return {
        "session_id": session.id,
        "group": session.group,
        "outcome": session.outcome,
        "reason": session.reason,
        "reward": session.reward,
        "advantage": member.advantage,
        "sampling": session.sampling,
        "metadata": session.metadata,
        "task": session.task,
        "split": session.split,
    }
