"""One take's reading of the logs. While the take waits, only what is new in them is read."""

import asyncio
import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from gateway.errors import ReplicaUnavailable
from gateway.feeds.calls import Skip, Taken, TakenGroup
from gateway.feeds.log import GroupLog, LogQuery, LogState, Offer, Skips, Wanted
from gateway.feeds.positions import Position, position_text, require_unpruned


@dataclass(slots=True)
class _Cursor:
    """What has been read of one log."""

    log: GroupLog
    state: LogState
    read_through: int
    offers: list[Offer] = field(default_factory=list)
    groups: int = 0

    async def advance(self, count: int, wanted: Wanted) -> None:
        query = LogQuery(feed=self.state.feed, after=self.read_through, count=count - self.groups, wanted=wanted)
        page = await self.log.read(query)
        if page.state.log_id != self.state.log_id:
            raise ReplicaUnavailable("A replica was replaced during the take. Take again.")
        require_unpruned(self.read_through, page.state)
        self.state = page.state
        self.offers += page.offers
        self.groups += sum(isinstance(offer.found, TakenGroup) for offer in page.offers)
        if page.offers:
            self.read_through = page.offers[-1].number

    def placed_offers(self) -> Iterator[tuple[Offer, str]]:
        return ((offer, self.state.log_id) for offer in self.offers)


class Scan:
    """Looks for `count` groups that are `wanted`, after the position `start`. `states` are those of the `logs`."""

    def __init__(
        self, logs: Sequence[GroupLog], states: Sequence[LogState], start: Position, count: int, wanted: Wanted
    ) -> None:
        self.wanted = wanted
        self._start = start
        self._count = count
        self._cursors = [_Cursor(log, state, start[state.log_id]) for log, state in zip(logs, states, strict=True)]

    @property
    def is_filled(self) -> bool:
        """Whether enough groups have been found."""
        return sum(cursor.groups for cursor in self._cursors) >= self._count

    @property
    def states(self) -> list[LogState]:
        """The state of each log when it was last read."""
        return [cursor.state for cursor in self._cursors]

    async def advance(self) -> None:
        """Read on in every log."""
        await asyncio.gather(*(cursor.advance(self._count, self.wanted) for cursor in self._cursors))

    async def conclude(self, frees_room: bool) -> Taken:
        """Pick the groups that were logged first, so that no replica's grow stale while another's are taken.

        With `frees_room`, the groups that it skips stop counting toward the feed's limit.
        """
        groups: list[TakenGroup] = []
        position = dict(self._start)
        skips: dict[str, dict[int, Skip]] = {log_id: {} for log_id in position}
        per_log = [cursor.placed_offers() for cursor in self._cursors]
        for offer, log_id in heapq.merge(*per_log, key=lambda placed: placed[0].logged_at):
            if len(groups) == self._count:
                break
            position[log_id] = offer.number
            if isinstance(offer.found, TakenGroup):
                groups.append(offer.found)
            else:
                skips[log_id][offer.number] = offer.found

        skipped: Counter[Skip] = Counter()
        for cursor in self._cursors:
            if reasons := skips[cursor.state.log_id]:
                skipped.update(reasons.values())
                await cursor.log.note_skips(Skips(feed=cursor.state.feed, reasons=reasons, frees_room=frees_room))
        return Taken(groups=groups, skipped=skipped, position=position_text(position))
