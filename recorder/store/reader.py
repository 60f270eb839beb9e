"""Reading a store, also while gateways write to it. Each open shard is one unchanging snapshot."""

import heapq
import itertools
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path

from recorder.errors import DamagedStore, StoreError
from recorder.session import SessionRecord
from recorder.store import rows, schema
from recorder.terms import Outcome
from recorder.trajectory import Trajectory, build_trajectory
from recorder.tree import Tree

OnDamage = Callable[[DamagedStore], None]


class Snapshot:
    """One shard, as it stood when it was opened."""

    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self.path = path
        self._has_tables = schema.has_tables(db, path)

    def session(self, session_id: str) -> SessionRecord | None:
        return next(self.sessions("WHERE id = ?", session_id), None)

    def session_with_key(self, key_hash: str) -> SessionRecord | None:
        return next(self.sessions("WHERE key_hash = ?", key_hash), None)

    def expired(self, now: float) -> list[SessionRecord]:
        return list(self.sessions("WHERE outcome = 'open' AND expires_at <= ?", now))

    def by_group(self) -> Iterator[SessionRecord]:
        return self.sessions('ORDER BY "group", number')

    def page(self, group: str | None, outcome: Outcome | None, after: str | None, limit: int) -> list[SessionRecord]:
        """Sessions in the order of their ids."""
        filters = {'"group" = ?': group, "outcome = ?": outcome, "id > ?": after}
        given = {test: value for test, value in filters.items() if value is not None}
        return list(self.sessions(f"WHERE {' AND '.join(given) or 1} ORDER BY id LIMIT ?", *given.values(), limit))

    def count(self) -> int:
        return sum(row[0] for row in self.select("SELECT count(*) FROM sessions"))

    def tree(self, record: SessionRecord) -> Tree:
        session_id = record.id
        contexts = self.select("SELECT * FROM contexts WHERE session = ?", session_id)
        turns = sorted(self.select("SELECT * FROM turns WHERE session = ?", session_id), key=itemgetter("number"))
        deliveries = self.select("SELECT turn, delivered FROM deliveries WHERE session = ?", session_id)
        with self._decoding():
            by_id = {row["id"]: rows.read_context(row) for row in contexts}
            tree = Tree((rows.read_turn(row, by_id) for row in turns), {turn: bool(done) for turn, done in deliveries})
            if record.tally and record.tally.turns != sum(map(tree.is_trained, tree)):
                raise ValueError(f"session {session_id} hasn't the turns that it was finished with")
            return tree

    def trajectory(self, record: SessionRecord) -> Trajectory:
        return build_trajectory(record, self.tree(record))

    def sessions(self, clauses: str, *values: object) -> Iterator[SessionRecord]:
        with self._decoding():
            query = f"SELECT * FROM sessions LEFT JOIN settings ON session = id {clauses}"
            yield from map(rows.read_session, self.select(query, *values))

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError) as error:
            raise schema.damaged(self.path, error) from error

    def select(self, query: str, *values: object) -> Iterator[sqlite3.Row]:
        if self._has_tables:
            with schema.explained("read", self.path):
                cursor = self._db.execute(query, values)
                while row := cursor.fetchone():
                    yield row


class _Salvage(Snapshot):
    """Asks for each session by its number, since a scan would end at the first damaged page."""

    def __init__(self, db: sqlite3.Connection, path: Path, on_damage: OnDamage) -> None:
        db.execute("PRAGMA writable_schema = ON")  # Without it, SQLite refuses a file that has lost its end.
        super().__init__(db, path)
        self._intact: dict[str, SessionRecord] = {}
        (last,) = next(self.select("SELECT max(seq) FROM sqlite_sequence"), (0,))
        for number in range(1, (last or 0) + 1):
            try:
                self._intact |= {record.id: record for record in self.sessions("WHERE number = ?", number)}
            except DamagedStore as damage:
                on_damage(damage)

    def session(self, session_id: str) -> SessionRecord | None:
        return self._intact.get(session_id)

    def by_group(self) -> Iterator[SessionRecord]:
        return iter(sorted(self._intact.values(), key=_group_order))

    def count(self) -> int:
        return len(self._intact)


@contextmanager
def open_shard(path: Path, on_damage: OnDamage | None = None) -> Iterator[Snapshot]:
    # SQLite makes an index file beside a WAL database, which a read-only folder doesn't let it do.
    frozen = not os.access(path.parent, os.W_OK) and not path.with_name(f"{path.name}-wal").exists()
    uri = f"{path.absolute().as_uri()}?{'immutable=1' if frozen else 'mode=ro'}"
    with ExitStack() as stack:
        with schema.explained("read", path):
            db = stack.enter_context(closing(sqlite3.connect(uri, uri=True, isolation_level=None)))
            db.row_factory = sqlite3.Row
            db.execute("BEGIN")
            snapshot = _Salvage(db, path, on_damage) if on_damage else Snapshot(db, path)
        yield snapshot


@dataclass(frozen=True, slots=True)
class StoredSession:
    """A session whose turns are still on disk."""

    record: SessionRecord
    shard: Snapshot

    def trajectory(self) -> Trajectory:
        return self.shard.trajectory(self.record)


@dataclass(frozen=True, slots=True)
class Store:
    """Every shard of a store, merged."""

    shards: list[Snapshot]

    def count(self) -> int:
        return sum(shard.count() for shard in self.shards)

    def sessions_named(self, session_id: str) -> list[StoredSession]:
        """Gateways that share a store may each have been given the same id."""
        return [StoredSession(record, shard) for shard in self.shards if (record := shard.session(session_id))]

    def groups(self) -> Iterator[list[StoredSession]]:
        """Each group's members, from all shards. A session without a group comes alone."""
        per_shard = [map(StoredSession, shard.by_group(), itertools.repeat(shard)) for shard in self.shards]
        merged = heapq.merge(*per_shard, key=lambda s: _group_order(s.record))
        for name, members in itertools.groupby(merged, key=lambda session: session.record.group):
            if name is None:
                yield from ([member] for member in members)
            else:
                yield list(members)


@contextmanager
def open_store(folder: Path, on_damage: OnDamage | None = None) -> Iterator[Store]:
    """With `on_damage`, a shard or a session that can't be listed is reported to it and passed over."""
    paths = schema.shard_paths(folder)
    if not paths:
        raise StoreError(f"There is no store at {folder}. Name the folder that `tokentape serve --store` wrote.")
    with ExitStack() as stack:
        shards = []
        for path in paths:
            try:
                shards.append(stack.enter_context(open_shard(path, on_damage)))
            except DamagedStore as damage:
                if not on_damage:
                    raise
                on_damage(damage)
        yield Store(shards)


def _group_order(record: SessionRecord) -> tuple[bool, str]:
    return record.group is not None, record.group or ""


def read_trajectories(store: str | os.PathLike[str]) -> Iterator[Trajectory]:
    """Every session in a store, open or finished, one at a time and with each group's members together."""
    with open_store(Path(store)) as opened:
        for members in opened.groups():
            for member in members:
                yield member.trajectory()
