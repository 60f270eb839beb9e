"""Where each session lives: which worker gets a new one, whether its group has room, and whom to ask about it later."""

import asyncio
import contextlib
import json
import secrets
import sqlite3
import zlib
from collections.abc import AsyncIterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from gateway.control import draws, groups
from gateway.control.calls import Created, Finished
from gateway.control.groups import Declaration
from gateway.control.links import Link
from gateway.control.policy import PolicyControl
from gateway.errors import Conflict, InvalidRequest, NotFound, SessionFinished, WorkerUnavailable
from gateway.options import Finish, NewSession
from gateway.sessions.registry import Admitted, no_such_session
from gateway.settings import GatewaySettings
from recorder.encoding import pack_turns
from recorder.errors import TokentapeError
from recorder.session import Draw, SessionRecord
from recorder.store.reader import open_own_shard

_FIND = 'SELECT shard, is_open, "group", place FROM sessions LEFT JOIN entries USING ("group") WHERE id = ?'
_MAY_BE_PRUNED = """
    SELECT 1 FROM groups WHERE name = ? AND EXISTS (SELECT * FROM sessions WHERE "group" = groups.number)
    AND NOT EXISTS (SELECT * FROM sessions WHERE "group" = groups.number AND is_open = TRUE)
"""


class _Whereabouts(NamedTuple):
    """A session's worker, and what its finish depends on."""

    link: Link
    is_open: bool
    group: int | None
    is_offered: bool = False


class _Unreported(NamedTuple):
    """A session that has been admitted, and that its shard has yet to report."""

    link: Link
    admitted: Admitted
    group: int | None


class Sessions:
    """The run's sessions, on whichever worker."""

    def __init__(self, policy: PolicyControl, settings: GatewaySettings) -> None:
        self._tables = policy.links.tables
        self._policy = policy
        self._links = policy.links
        self._settings = settings
        self._unreported: dict[str, _Unreported] = {}
        self._unreported_of_group: dict[int | None, set[str]] = {}
        self._length_for_group = lru_cache(1024)(lambda task, _: asyncio.ensure_future(self.task_lengths([task])))
        """Given a task and a group's name, it asks the shards once for all of that group's members."""

    async def create(self, given: dict[str, Any], caller: str | None) -> tuple[Link, Created]:
        """Create a session from the body of `POST /sessions`, and give its worker too."""
        new = NewSession.over(self._settings.session_defaults, given)
        if given.get("group_size") and not new.group:
            raise InvalidRequest("group_size needs a group: the name that the group's sessions share.")
        session_id = new.id or secrets.token_hex(12)
        excerpt = None
        if start := new.start_from:
            try:
                excerpt = await (await self.link_of(start.session)).worker.excerpt(start, caller)
            except NotFound:
                raise InvalidRequest(
                    f"start_from names the session {start.session!r}, which this gateway doesn't have."
                ) from None
        seconds = 0.0
        if new.wait_for_room and new.task:
            seconds = (await asyncio.shield(self._length_for_group(new.task, new.group or session_id))).get(new.task, 0)
        async with self._admitting(session_id, new) as (link, admitted):
            if not link.serves_turns:
                await link.worker.make_way(session_id, caller)
                raise Conflict(f"Session {session_id} exists. Choose another id.")
            admitted = admitted._replace(expected_seconds=seconds)
            return link, await link.worker.create(given | {"id": session_id}, admitted, caller, excerpt)

    async def waiting(self) -> list[str]:
        """The sessions that wait for room. Those of a worker that is away are left to wait in their requests."""
        answers = await self._links.ask_those_up(lambda link: link.worker.waiting(), self._links.serving)
        return [session_id for answer in answers.values() for session_id in answer]

    async def task_lengths(self, tasks: list[str]) -> dict[str, float]:
        """Roughly how many seconds these tasks take. Where shards differ, it is the longest."""
        answers = await self._links.ask_those_up(lambda link: link.worker.task_lengths(tasks), self._links.all)
        return dict(sorted((each for answer in answers.values() for each in answer.items()), key=lambda each: each[1]))

    @contextlib.asynccontextmanager
    async def admitting_unasked(self, session_id: str, new: NewSession) -> AsyncIterator[Admitted]:
        """Admit a session that its first request opens, in the block, on the one worker that serves turns."""
        try:
            async with self._admitting(session_id, new) as (link, admitted):
                if not link.serves_turns:
                    raise SessionFinished(
                        f"Session {session_id} was served by a worker that is gone. Create a new one."
                    )
                yield admitted
        except Conflict as conflict:
            raise InvalidRequest(str(conflict)) from None  # A harness would retry a conflict.

    async def finish(self, session_id: str, finish: Finish, caller: str | None) -> Finished:
        """Finish a session. What follows for its group is known when this returns."""
        found = await self._find(session_id)
        await self._policy.wait_for_earlier_changes(found.link)
        finished = await found.link.worker.finish(session_id, finish, caller, found.is_offered)
        if found.group or self._policy.has_rolled_back:
            await self._try_to_catch_up(found.link)
        return finished

    async def delete(self, session_id: str, caller: str | None) -> None:
        """Remove a session from the store."""
        link = await self.link_of(session_id)
        await link.worker.delete(session_id, caller)
        await self._try_to_catch_up(link)

    async def packed(self, session_id: str, caller: str | None) -> bytes:
        """A session's rows. A finished one is read from its shard if that lies here, whatever ails its worker."""
        link, is_open, *_ = await self._find(session_id)
        if link.path and not is_open:
            return await asyncio.to_thread(_read_packed, link.path, session_id)
        return await link.worker.packed(session_id, caller)

    async def page(self, columns: dict[str, str | None], after: str, limit: int) -> list[SessionRecord]:
        """Up to `limit` sessions whose ids follow `after`, in that order."""
        pages = await asyncio.gather(*(link.worker.page(columns, after, limit) for link in self._links.all))
        return sorted((record for page in pages for record in page), key=lambda record: record.id)[:limit]

    async def link_of(self, session_id: str) -> Link:
        """The worker that has a session. Raises NotFound if none does."""
        return (await self._find(session_id)).link

    async def declare(self, asked: Declaration) -> sqlite3.Row:
        """Begin a group, unless it has been, and give its row. Raises Conflict if this contradicts what is known."""
        if self._tables.read(_MAY_BE_PRUNED, asked.name):
            await self._links.catch_up_with_all()
        while not (found := self._tables.read(groups.NEWEST_NAMED, asked.name)):
            await self._tables.write(partial(groups.declare, asked=await self.under_current_version(asked)))
        groups.require_agreement(found[0], asked)
        return found[0]

    async def under_current_version(self, asked: Declaration) -> Declaration:
        """A group that is about to begin. Takes go by that version while they wait for it, if it has a size."""
        return asked._replace(version=await self._policy.current_version(asked.policy)) if asked.size else asked

    async def close_group(self, name: str, is_owner_lost: bool = False) -> None:
        """Take it that no more sessions will join a group."""
        for group in self._tables.read(groups.NEWEST_NAMED, name):
            waiting_for = {self._unreported[each].link for each in self._unreported_of_group.get(group["number"], ())}
            await asyncio.gather(*map(self._links.catch_up, waiting_for))
            if group["is_awaited"]:
                await self._tables.write(partial(groups.close, number=group["number"], is_deserted=is_owner_lost))
                self._links.changes.announce()
                await self._links.catch_up_with_all()

    @contextlib.asynccontextmanager
    async def _admitting(self, session_id: str, new: NewSession) -> AsyncIterator[tuple[Link, Admitted]]:
        """Keep a session's id and its place from the block's start until its shard has reported it, or has failed to.

        One that exists already is left to its worker, which knows whether this repeats a create.
        """
        if found := self._look_up(session_id):
            await self._links.catch_up(found.link)  # It may have been pruned just now.
        is_new_group = bool(new.group) and not self._tables.read(groups.NEWEST_NAMED, new.group)
        group = None if self._look_up(session_id) else await self._group_with_room(new)
        if unreported := self._unreported.get(session_id):
            yield unreported.link, unreported.admitted
            return
        if found := self._look_up(session_id):
            yield found.link, Admitted(session_id)
            return
        if self._tables.read(_FIND, session_id):
            raise Conflict(f"Session {session_id} was lost with its shard. Choose another id.")

        admitted = Admitted(session_id, group["id"], group["size"]) if group else Admitted(session_id)
        number = group["number"] if group else None
        for draw in self._tables.read(draws.OF_GROUP, number):
            admitted = admitted._replace(draw=Draw(draw["feed"], draw["epoch"]))
        link = self._place(new.group if admitted.group_size else session_id)
        self._unreported[session_id] = _Unreported(link, admitted, number)
        self._unreported_of_group.setdefault(number, set()).add(session_id)
        try:
            yield link, admitted
        except TokentapeError as error:
            if not isinstance(error, WorkerUnavailable):
                self._forget(session_id)
                if is_new_group and number and number not in self._unreported_of_group:
                    await self._tables.write(partial(groups.forget_if_empty, number=number))
            raise
        finally:
            if session_id in self._unreported:
                link.after_next_report.append(partial(self._forget, session_id))

    async def _group_with_room(self, new: NewSession) -> sqlite3.Row | None:
        if not new.group:
            return None
        asked = Declaration(new.group, new.group_size, new.split, new.policy, new.idle_timeout)
        group = await self.declare(asked)
        if self._is_full(group):
            await self._links.catch_up_with_all()
            group = await self.declare(asked)
        if self._is_full(group):
            raise Conflict(f"The group {new.group!r} already has its {group['size']} members. Choose another name.")
        return group

    def _is_full(self, group: sqlite3.Row) -> bool:
        """The count and the unreported members are read in one query, since a report may be taken in at any moment."""
        if not group["size"]:
            return False
        unreported = json.dumps(list(self._unreported_of_group.get(group["number"], ())))
        query = """
            SELECT 1 FROM groups WHERE number = ? AND size <= places + (
                SELECT count(*) FROM json_each(?) WHERE NOT EXISTS (SELECT * FROM sessions WHERE sessions.id = value)
            )
        """
        return bool(self._tables.read(query, group["number"], unreported))

    def _place(self, name: str | None) -> Link:
        """The members of a group share a worker, and so an engine's cache, for as long as that worker is up."""
        serving = self._links.serving[: self._settings.workers]
        first = zlib.crc32((name or "").encode()) % len(serving)
        return next((link for link in serving[first:] + serving[:first] if link.is_up), serving[first])

    def _forget(self, session_id: str) -> None:
        group = self._unreported.pop(session_id).group
        self._unreported_of_group[group].remove(session_id)
        if not self._unreported_of_group[group]:
            del self._unreported_of_group[group]

    def _look_up(self, session_id: str) -> _Whereabouts | None:
        for shard_id, is_open, group, place in self._tables.read(_FIND, session_id):
            link = self._links.of_shard(shard_id)
            return _Whereabouts(link, is_open, group, bool(place)) if link else None
        unreported = self._unreported.get(session_id)
        return unreported and _Whereabouts(unreported.link, True, unreported.group)

    async def _find(self, session_id: str) -> _Whereabouts:
        if not (found := self._look_up(session_id)):
            await self._links.catch_up_with_all()
            found = self._look_up(session_id)
        if not found:
            raise no_such_session(session_id)
        return found

    async def _try_to_catch_up(self, link: Link) -> None:
        with contextlib.suppress(TokentapeError):  # The change is in the outbox, and a later round takes it in.
            await self._links.catch_up(link)


def _read_packed(path: Path, session_id: str) -> bytes:
    with open_own_shard(path) as shard:
        if record := shard.session(session_id):
            return pack_turns(shard, record)
    raise no_such_session(session_id)
