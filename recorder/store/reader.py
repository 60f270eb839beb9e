"""Reading a store, also while gateways write to it. Each open shard is one unchanging snapshot."""

import functools
import heapq
import itertools
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
from msgspec.structs import replace

from recorder.errors import DamagedStore, StoreError
from recorder.groups import was_rolled_back
from recorder.run import RunState
from recorder.session import PrunedGroup, SessionRecord
from recorder.store import locks, rows, schema, shard_files
from recorder.store.locks import writers_kept_out
from recorder.store.migration import migrate
from recorder.store.shard_files import connect_for_reading, log_files
from recorder.terms import GroupState, Outcome, Reason
from recorder.trajectory import Trajectory, build_trajectory
from recorder.tree import Tree

OnDamage = Callable[[DamagedStore], None]
_Read = Callable[["Snapshot"], Iterable[SessionRecord]]

_SILENT_WRITER_SECONDS = 60
_BYTES_OF = """
    SELECT 500 + total(size) FROM (
        SELECT length(evidence) + length(tally) + length(additions) AS size FROM sessions WHERE id = ?1
        UNION ALL SELECT length(metadata) FROM settings WHERE session = ?1
        UNION ALL SELECT 200 + length(token_ids) + length(messages) + length(tools) FROM contexts WHERE session = ?1
        UNION ALL SELECT 300 + 3 * length(token_ids) + length(details) + ifnull(length(replay), 0) FROM turns
            WHERE session = ?1
        UNION ALL SELECT length(bytes) / (SELECT count(*) FROM image_uses WHERE digest = images.digest)
            FROM image_uses JOIN images USING (digest) WHERE session = ?1
    )
"""

_migrated_copies: dict[Path, tuple[object, TemporaryDirectory[str]]] = {}
"""For each shard of an earlier format that has been read: how its files stood, and the folder with its copy."""


class Snapshot:
    """One shard, as it stood when it was opened.

    If its last writer `has_crashed`, its open sessions read as interrupted by that, just as they will once a gateway
    has taken the shard again.
    """

    keeps_pruned_groups = False

    def __init__(self, db: sqlite3.Connection, path: Path, has_crashed: bool = False) -> None:
        self._db = db
        self.path = path
        self._has_crashed = has_crashed

    @cached_property
    def id(self) -> str:
        """Tells the shard from every other, including one that takes its name after it is lost."""
        return str(next(self.select("SELECT shard_id FROM shipping"))[0])

    def run(self) -> RunState:
        """The shard's copy of its run's state."""
        with schema.decoding(self.path):
            return msgspec.json.decode(next(self.select("SELECT state FROM run"))[0], type=RunState)

    def session(self, session_id: str) -> SessionRecord | None:
        """The session with this id, if the shard has it."""
        return next(self.sessions("WHERE id = ?", session_id), None)

    def outline(self, session_id: str) -> SessionRecord | None:
        """A session with only what its group depends on: without its settings, its evidence or its counters."""
        with schema.decoding(self.path):
            for row in self.select("SELECT * FROM sessions WHERE id = ?", session_id):
                return rows.read_session(dict(row, evidence=None, counters=None, key_hash=None))
        return None

    def outlines(self, clauses: str, *values: object) -> Iterator[SessionRecord]:
        """As `sessions`, but quicker, and without their settings or their evidence."""
        with schema.decoding(self.path):
            yield from map(rows.read_outline, self.select(f"SELECT {rows.OUTLINE} FROM sessions {clauses}", *values))

    def session_with_key(self, key_hash: str) -> SessionRecord | None:
        """The session whose API key has this hash, if the shard has it."""
        return next(self.sessions("WHERE key_hash = ?", key_hash), None)

    def expired(self, now: float) -> list[SessionRecord]:
        """The open sessions whose idle timeout has run out by `now`."""
        return list(self.sessions("WHERE outcome = 'open' AND expires_at <= ?", now))

    def by_group(self) -> Iterator[SessionRecord]:
        """Every session, ordered by its group's name and then by age."""
        return self.sessions('ORDER BY "group", group_id, number')

    def count(self) -> int:
        """How many sessions the shard has, open or finished."""
        return self.number("SELECT count(*) FROM sessions")

    def count_open(self) -> int:
        """How many of its sessions are open."""
        return self.number("SELECT count(*) FROM sessions WHERE outcome = 'open'")

    def pruned_groups(self, after: int = 0) -> Iterator[tuple[int, PrunedGroup]]:
        """What stays of the groups that were pruned `after` the one with some number, each with its own."""
        with schema.decoding(self.path):
            for number, remains in self.select("SELECT number, remains FROM pruned WHERE number > ?", after):
                yield number, PrunedGroup.unpack(remains)

    def last_pruned(self) -> int:
        """The number of the group that was pruned last, or 0."""
        return self.number("SELECT coalesce(max(number), 0) FROM pruned")

    def bytes_of(self, session_id: str) -> int:
        """About how much space removing a session would free."""
        return self.number(_BYTES_OF, session_id)

    def tree(self, record: SessionRecord) -> Tree:
        """Read a session's turns, and check them against their checksums and the session's tally."""
        contexts, turns, delivered = self.turn_rows(record.id)
        with schema.decoding(self.path):
            return rows.read_tree(record, contexts, turns, delivered)

    def turn_rows(self, session_id: str) -> tuple[list[rows.Columns], list[rows.Columns], dict[str, bool]]:
        """A session's rows of `contexts` and of `turns`, undecoded, and whether each turn arrived."""
        contexts = self.select("SELECT * FROM contexts WHERE session = ?", session_id)
        turns = self.select("SELECT * FROM turns WHERE session = ?", session_id)
        deliveries = self.select("SELECT turn, delivered FROM deliveries WHERE session = ?", session_id)
        delivered = {turn_id: bool(arrived) for turn_id, arrived in deliveries}
        return list(map(dict, contexts)), list(map(dict, turns)), delivered

    def trajectory(self, record: SessionRecord) -> Trajectory:
        """Read a session's turns and images, and derive its streams."""
        tree = self.tree(record)
        return build_trajectory(record, tree, self.image_bytes(tree.image_digests()))

    def image_bytes(self, digests: Iterable[str]) -> dict[str, bytes]:
        """Read the files of images that the shard's turns name, and check them against their digests."""
        files = {}
        with schema.decoding(self.path):
            for digest in sorted(digests):
                row = next(self.select("SELECT * FROM images WHERE digest = ?", digest), None)
                if row is None:
                    raise ValueError(f"the image {digest} is missing")
                files[digest] = rows.read_image(row)
        return files

    def image(self, session_id: str, digest: str) -> bytes | None:
        """The file of the image with this digest, if that session has such an image."""
        return self.image_bytes([digest])[digest] if digest in self.image_digests(session_id) else None

    def image_digests(self, session_id: str) -> set[str]:
        """The digest of each image of a session."""
        return {digest for (digest,) in self.select("SELECT digest FROM image_uses WHERE session = ?", session_id)}

    def sessions(self, clauses: str, *values: object) -> Iterator[SessionRecord]:
        """The sessions that some SQL clauses pick, such as `WHERE id = ?`. `values` fill the placeholders."""
        query = f"SELECT * FROM sessions LEFT JOIN settings ON session = id {clauses}"
        with schema.decoding(self.path):
            for record in map(rows.read_session, self.select(query, *values)):
                if self._has_crashed and record.outcome is Outcome.OPEN:
                    yield replace(record, evidence=replace(record.evidence, interruption=Reason.GATEWAY_CRASHED))
                else:
                    yield record

    def number(self, query: str, *values: object) -> int:
        """Run a query that gives one number."""
        return int(next(self.select(query, *values))[0])

    def select(self, query: str, *values: object) -> Iterator[sqlite3.Row]:
        """Run any query, with `values` for its placeholders."""
        with schema.explained("read", self.path):
            cursor = self._db.execute(query, values)
            while row := cursor.fetchone():
                yield row


class _Salvage(Snapshot):
    """A snapshot of a damaged shard. It reads each session by its number, since a scan ends at the first bad page."""

    def __init__(self, db: sqlite3.Connection, path: Path, has_crashed: bool, on_damage: OnDamage) -> None:
        super().__init__(db, path, has_crashed)
        self._intact: dict[str, SessionRecord] = {}
        for number in range(1, self.number("SELECT coalesce(max(seq), 0) FROM sqlite_sequence") + 1):
            try:
                for record in self.sessions("WHERE number = ?", number):
                    self._intact[record.id] = record
            except DamagedStore as damage:
                on_damage(damage)

    def run(self) -> RunState:
        with suppress(DamagedStore):
            return super().run()
        return RunState()

    def session(self, session_id: str) -> SessionRecord | None:
        return self._intact.get(session_id)

    def by_group(self) -> Iterator[SessionRecord]:
        return iter(sorted(self._intact.values(), key=_group_order))

    def count(self) -> int:
        return len(self._intact)


@contextmanager
def open_shard(path: Path, on_damage: OnDamage | None = None, *, migrates: bool = True) -> Iterator[Snapshot]:
    """Open a snapshot of one shard. With `on_damage`, a damaged session is reported to it and skipped.

    One of an earlier format is read from a migrated copy. Without `migrates`, its sessions can only be counted.
    """
    with ExitStack() as stack:
        with schema.explained("read", path):
            shard_files.require_present(path)
            is_used_elsewhere = locks.other_host(path) is not None
            acknowledged = shard_files.acknowledged_commits(path)
            with writers_kept_out(path) as has_no_writer:
                files = _state_of_files(path)
                is_claimed = locks.has_writers_claim(path)
                db = stack.enter_context(closing(connect_for_reading(path, is_used_elsewhere, bool(on_damage))))
            version = schema.format_of(db, path)
            if not version:
                raise shard_files.lost(path, "it has no tables")
            has_crashed = has_no_writer and _was_left_running(db, is_used_elsewhere)
            is_current = version == schema.FORMAT_VERSION
            if acknowledged is None:  # A writer that didn't close the shard has left a log.
                is_behind = has_no_writer and (is_claimed or (is_current and has_crashed)) and len(files) == 1
            else:
                is_behind = is_current and db.execute("SELECT commits FROM writer").fetchone()[0] < acknowledged
            if is_behind:
                report(shard_files.behind(path), on_damage)
            if migrates and not is_current:
                db = stack.enter_context(closing(connect_for_reading(_migrated_copy(db, path, files))))
            snapshot = _Salvage(db, path, has_crashed, on_damage) if on_damage else Snapshot(db, path, has_crashed)
        yield snapshot


@contextmanager
def open_own_shard(path: Path) -> Iterator[Snapshot]:
    """Open a snapshot for a gateway that serves the shard, which needn't find out whether it has a writer."""
    with ExitStack() as stack:
        with schema.explained("read", path):
            shard_files.require_present(path)
            db = stack.enter_context(closing(connect_for_reading(path)))
        yield Snapshot(db, path)


def _state_of_files(shard: Path) -> list[object]:
    """That of the shard, and that of its log unless it is missing or empty."""
    stats = [file.stat() for file in (shard, log_files(shard)[0]) if file.exists()]
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats if stat.st_size]


def _migrated_copy(db: sqlite3.Connection, shard: Path, files: object) -> Path:
    """A viewer opens its store for each page, so the copy is kept for as long as the shard stays as it is."""
    state, folder = _migrated_copies.get(shard, (None, None))
    if not folder or state != files:
        folder = TemporaryDirectory(prefix="tokentape-")
        with (
            schema.explained(f"make a copy in {folder.name} (TMPDIR) of an earlier release's shard,", shard),
            closing(sqlite3.connect(Path(folder.name, shard.name))) as copy,
        ):
            db.backup(copy)
            copy.execute("PRAGMA journal_mode = OFF")
            migrate(copy, shard)
        _migrated_copies[shard] = files, folder
    return Path(folder.name, shard.name)


def report(damage: DamagedStore, on_damage: OnDamage | None) -> None:
    """Tell `on_damage` of some damage, or without one raise it."""
    if not on_damage:
        raise damage
    on_damage(damage)


def _was_left_running(db: sqlite3.Connection, is_used_elsewhere: bool) -> bool:
    """Whether a shard without a writer on this host was never closed. One on another host shows only by its beat."""
    for row in db.execute("SELECT * FROM writer WHERE running").fetchall():
        last_beat = dict(row).get("saved_at") or 0
        return not is_used_elsewhere or time.time() - last_beat > _SILENT_WRITER_SECONDS
    return False


@dataclass(frozen=True, slots=True)
class StoredSession:
    """A session whose turns are still on disk."""

    record: SessionRecord
    shard: Snapshot

    def trajectory(self) -> Trajectory:
        """Read the turns and derive the streams. The store has to be still open."""
        return self.shard.trajectory(self.record)


@dataclass(frozen=True, slots=True)
class Store:
    """Every shard of a store, merged."""

    shards: list[Snapshot]

    def count(self) -> int:
        """How many sessions the store has, open or finished."""
        return sum(shard.count() for shard in self.shards)

    def sessions_named(self, session_id: str) -> list[StoredSession]:
        """Every session with this id. There can be several, since gateways that share a store don't compare ids."""
        return [StoredSession(record, shard) for shard in self.shards if (record := shard.session(session_id))]

    def groups(self, read: _Read = lambda shard: shard.by_group()) -> Iterator[list[StoredSession]]:
        """Each group's members, from all shards. A session without a group comes alone.

        `read` may give only some of a shard's groups, in the order of `by_group`.
        """
        runs = self.runs()
        per_shard = [_stored_by_group(shard, read, runs[shard.path]) for shard in self.shards]
        merged = heapq.merge(*per_shard, key=lambda session: _group_order(session.record))
        for name, sessions in itertools.groupby(merged, key=lambda session: session.record.group):
            if name is None:
                yield from ([session] for session in sessions)
                continue
            by_id = defaultdict(list)
            for session in sessions:  # Gateways that share a group without a size may each have given it another id.
                has_own_id = session.record.group_size or session.shard.keeps_pruned_groups
                by_id[session.record.group_id if has_own_id else ""].append(session)
            yield from (list(_as_found(members)) for members in by_id.values())

    def pruned_groups(self, after: Sequence[int] = ()) -> Iterator[list[SessionRecord]]:
        """The records of each group that has been pruned, or of those `after` a number in each shard."""
        run = self.run()
        for shard, number in itertools.zip_longest(self.shards, after):
            for _, group in shard.pruned_groups(number or 0):
                yield [_after_rollbacks(member, run) for member in group.members]

    def run(self) -> RunState:
        """The run's state, as far as the shards' copies have it."""
        return functools.reduce(RunState.merged, (shard.run() for shard in self.shards), RunState())

    def runs(self) -> dict[Path, RunState]:
        """The state of each shard's run, from all its shards, since a worker that is away misses the changes."""
        runs = {shard.path: shard.run() for shard in self.shards}
        for path, other in itertools.product(runs, runs.values()):
            if runs[path].logs.keys() & other.logs.keys():
                runs[path] = runs[path].merged(other)
        return runs


def _as_found(members: list[StoredSession]) -> Iterator[StoredSession]:
    """A group was complete when it was marked so. Its members may since have been lost, or may be in another place."""
    first = members[0].record
    lacks_members = sum(not member.record.retried for member in members) < (first.group_size or 0)
    for member in members:
        record = replace(member.record, group_id=first.group_id)
        if lacks_members and record.group_state is GroupState.COMPLETE:
            record = replace(record, group_state=GroupState.FILLING)
        yield StoredSession(record, member.shard)


@contextmanager
def open_store(folder: Path, on_damage: OnDamage | None = None) -> Iterator[Store]:
    """Open a snapshot of each shard in a store's folder.

    With `on_damage`, a shard or a session that can't be listed is reported to it and skipped.
    """
    paths = shard_files.shard_paths(folder)
    if not paths:
        raise StoreError(f"There is no store at {folder}. Name the folder that `tokentape serve --store` wrote.")
    with ExitStack() as stack:
        shards = []
        for path in paths:
            try:
                shards.append(stack.enter_context(open_shard(path, on_damage)))
            except DamagedStore as damage:
                report(damage, on_damage)
        yield Store(shards)


def _stored_by_group(shard: Snapshot, read: _Read, run: RunState) -> Iterator[StoredSession]:
    return (StoredSession(_after_rollbacks(record, run), shard) for record in read(shard))


def _after_rollbacks(record: SessionRecord, run: RunState) -> SessionRecord:
    return replace(record, rolled_back=True) if was_rolled_back(record, run) else record


def _group_order(record: SessionRecord) -> tuple[bool, str, str]:
    """Sort as SQLite does, with the sessions that have no group first."""
    return record.group is not None, record.group or "", record.group_id


def check_shards(store: Path, wanted: int | None = None) -> None:
    """Raise StoreError if the `wanted` shard is in a newer format, or is lost. For None, any may be the one meant."""
    for path in shard_files.shard_paths(store):
        if wanted is None or path == schema.shard_path(store, wanted):
            with open_shard(path, migrates=False):
                pass
