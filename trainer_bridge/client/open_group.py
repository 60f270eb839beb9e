"""A group from its producer's side: begun when its feed has room, and closed when no more sessions will join."""

import logging
import secrets
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from recorder.errors import TokentapeError
from recorder.terms import Split
from trainer_bridge.client.control import Control

log = logging.getLogger("tokentape")

SessionBlock = TypeVar("SessionBlock")

_SHARED_WITH_SESSIONS = ("split", "idle_timeout")


class OpenGroup(Generic[SessionBlock]):
    """A group of a declared size, whose sessions are being sampled. `Recorder.group` gives one.

    Attributes:
        name: The group's name in the store, in exports and in feeds.
        size: How many members it has to get.
    """

    def __init__(
        self, name: str | None, size: int, options: Mapping[str, Any], open_session: Callable[..., SessionBlock]
    ) -> None:
        self.name = secrets.token_hex(8) if name is None else name
        self.size = size
        self._options = options
        self._open_session = open_session

    def session(self, **options: Any) -> SessionBlock:
        """Open one member's session, as the recorder's own `session` does.

        Args:
            **options: Arguments of `Recorder.session`, in addition to the group's or in their place.
        """
        return self._open_session(self.name, group_size=self.size, **{**self._options, **options})


async def begin(control: Control, group: OpenGroup[Any], feed: str | None) -> None:
    """Declare a group, as soon as its feed has room. Those of one feed are begun in the order of their arrival."""
    if feed is None or group._options.get("split") == Split.EVAL:
        await _declare(control, group, feed)
    else:
        async with control.entrances[feed]:
            await _declare(control, group, feed)


async def _declare(control: Control, group: OpenGroup[Any], feed: str | None) -> None:
    shared = {name: group._options[name] for name in _SHARED_WITH_SESSIONS if name in group._options}
    try:
        await control.begin_group({"name": group.name, "size": group.size, "feed": feed, **shared})
    except TokentapeError:
        raise
    except BaseException as interruption:  # The gateway may have begun it in the same moment.
        await close(control, group, interruption)
        raise


async def close(control: Control, group: OpenGroup[Any], error: BaseException | None) -> None:
    """Tell the gateway that no more sessions will join. A failure to do so doesn't hide the producer's own `error`."""
    try:
        await control.close_group(group.name, is_brief=error is not None)
    except TokentapeError as failure:
        if error is None:
            raise
        log.error("The group %r couldn't be closed. %s", group.name, failure)
