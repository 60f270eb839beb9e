"""A full-text index of finished sessions, and the counts of their tags. It can be deleted at any time.

Whoever searches brings it up to date from the outboxes, so no turn waits or pays for it. Its words rule sessions out,
and the others are searched in its compressed copy of their text. Those that it hasn't seen are read from the store.
"""

import math
import re
import sqlite3
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import starmap
from pathlib import Path
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple, TypeVar

import msgspec
import xxhash

from recorder.errors import StoreError
from recorder.figures.totals import version_order
from recorder.groups import GroupRules, advantages, exclusions_of, first_version
from recorder.search.text import Hit, Passage, Query, Where, metadata_of, passages_of
from recorder.session import SessionRecord
from recorder.sources import Source
from recorder.store import outbox, queries, schema
from recorder.store.reader import Snapshot, Store, StoredSession

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    import backports.zstd as zstd

T = TypeVar("T")

_FORMAT = 3
_STEP_SECONDS = 0.5
_GROUPS_AT_A_TIME = 500
_SESSIONS_AT_A_TIME = 64
_MOST_ENDINGS = 300
_MOST_SPELLINGS = 16
_MOST_BRACKETS = 20  # FTS5 can't parse a query that is nested much deeper.
_SPACES = list(map(repr, _parser.parse(r"\s\s+")))
_PASSAGES = msgspec.msgpack.Decoder(list[Passage])
_LABELS = ("split", "environment", "policy")

# A word is a run of ASCII letters, digits and other scripts' characters, as for FTS5's tokenizer `ascii`.
_SPACING = bytes(byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256))

_TABLES = {
    "shards": "(id TEXT PRIMARY KEY, change INTEGER, since REAL, pruned INTEGER)",
    "sessions": f"""(
        doc INTEGER PRIMARY KEY AUTOINCREMENT, shard TEXT, id TEXT, "group" TEXT, created_at REAL, digest TEXT,
        {", ".join(_LABELS)}, version TEXT, advantage REAL, UNIQUE (id, shard)
    )""",
    "texts": "(doc INTEGER PRIMARY KEY, passages BLOB)",
    "vocabulary": "(word BLOB PRIMARY KEY) WITHOUT ROWID",
    "tags": "(query TEXT PRIMARY KEY, last_doc INTEGER)",
    "tagged": "(query TEXT, doc INTEGER, PRIMARY KEY (query, doc)) WITHOUT ROWID",
    "pruned": f"(query TEXT, has_it INTEGER, {', '.join(_LABELS)}, version TEXT, advantage REAL)",
}


@dataclass(frozen=True, slots=True)
class TagShare:
    """How common a tag is among the finished sessions of the groups that began under one version, and how it paid.

    Attributes:
        version: That version.
        sessions: How many sessions there are, aborted ones included.
        tagged: How many of them have the tag.
        share: The second divided by the first.
        counted: How many of those that have it count in their groups, as an aborted one doesn't.
        advantage: The mean advantage of these. None if there is none.
    """

    version: str | None
    sessions: int
    tagged: int
    share: float
    counted: int
    advantage: float | None


class _Candidate(NamedTuple):
    created_at: float
    shard_id: str
    session_id: str
    group: str | None
    doc: int | None
    """Its number in the index, unless it is open or has changed since it was indexed."""


class Index:
    """The index of a store or an archive. Any number of threads and processes may use it at once."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def catch_up(self, seconds: float = math.inf, tags: Sequence[Query] = ()) -> bool:
        """Take in what has changed, and count some `tags`. Returns whether that was done within about so long."""
        deadline = time.monotonic() + seconds
        with self._source.open():  # A place that holds no store gets no index.
            pass
        with self._connected() as db:
            while not self._step(db, lambda step: step.take_in_changes() and all(map(step.count, tags))):
                if time.monotonic() >= deadline:
                    return False
        return True

    def search(
        self, store: Store, query: Query, columns: Mapping[str, object], before: float = math.inf
    ) -> Iterator[tuple[SessionRecord, list[Hit]]]:
        """The sessions with hits, newest first. Now and then one without any shows how far the search has come.

        Only those are searched that began `before` a time, in a group of which a member has some `columns`.
        """
        shards = {shard.id: shard for shard in store.shards}

        def record_of(candidate: _Candidate) -> SessionRecord | None:
            record = shards[candidate.shard_id].session(candidate.session_id)
            return record if record and record.created_at == candidate.created_at else None

        def passages(candidate: _Candidate) -> list[Passage]:
            if candidate.doc is not None:
                return _passages_in(db, candidate.doc)
            record = record_of(candidate)
            return passages_of(StoredSession(record, shards[candidate.shard_id])) if record else []

        with self._connected() as db:
            db.execute("BEGIN")
            candidates = [each for each in _candidates(db, store, query) if each.created_at < before]
            if any(columns.values()):
                names = queries.groups_having(store, columns)
                candidates = [each for each in candidates if (each.group or each.session_id) in names]
            for batch in _batches(candidates, _SESSIONS_AT_A_TIME):
                found = query.hits([(each.session_id, passages(each)) for each in batch])
                for candidate, hits in zip(batch, found, strict=True):
                    if (hits or candidate is batch[-1]) and (record := record_of(candidate)):
                        yield record, hits

    def shares(self, query: Query, columns: Mapping[str, object]) -> list[TagShare]:
        """A tag's share under each version, as `catch_up` last counted it. `columns` may name a split and the like."""
        given = {name: columns[name] for name in _LABELS if columns.get(name) is not None}
        picked = " AND ".join(f"{name} = :{name}" for name in given) or "TRUE"
        counts = f"""
            SELECT version, sum(sessions), sum(tagged), 1.0 * sum(tagged) / sum(sessions), sum(counted),
                total(advantage) / sum(counted)
            FROM (
                SELECT version, count(*) AS sessions, 0 AS tagged, 0 AS advantage, 0 AS counted FROM sessions
                WHERE {picked} AND doc <= (SELECT last_doc FROM tags WHERE query = :query) GROUP BY version
                UNION ALL SELECT version, 0, 1, advantage, advantage NOTNULL FROM tagged CROSS JOIN sessions USING (doc)
                WHERE {picked} AND query = :query
                UNION ALL SELECT version, 1, has_it, has_it * advantage, has_it AND advantage NOTNULL FROM pruned
                WHERE {picked} AND query = :query
            ) GROUP BY version
        """
        with self._connected() as db:
            rows = db.execute(counts, given | {"query": query.key}).fetchall()
        return sorted(starmap(TagShare, rows), key=lambda share: version_order(share.version))

    def drop_gone(self) -> None:
        """Free the text of the sessions that are gone. If the index is in use or has no room, the next search does."""
        if self._source.index_path().exists():
            with suppress(StoreError), self._connected() as db:
                self._step(db, _Step.drop_gone)

    def delete(self) -> None:
        """Free its space. The next search builds it again."""
        path = self._source.index_path()
        with schema.explained("delete", path):
            for file in path.parent.glob(f"{path.name}*"):
                file.unlink(missing_ok=True)

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        path = self._source.index_path()
        with (
            schema.explained("keep a search index in", path),
            closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as db,
        ):
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA temp_store = MEMORY")
            if not _has_tables(db):
                with db:
                    db.executescript("PRAGMA auto_vacuum = FULL; BEGIN IMMEDIATE")
                    if not _has_tables(db):  # Another may have been quicker.
                        _start_anew(db)
            with suppress(sqlite3.OperationalError):  # The switch doesn't wait for others, so a later one makes it.
                db.execute("PRAGMA journal_mode = WAL")
            yield db

    def _step(self, db: sqlite3.Connection, work: Callable[["_Step"], bool]) -> bool:
        """Do some of the work in one transaction, and return whether none is left."""
        try:
            db.executescript(f"PRAGMA busy_timeout = {_STEP_SECONDS * 1000:.0f}; BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            return False  # Somebody else is at it.
        with db, self._source.open() as store:  # Opened under the lock, the snapshot is never behind the index.
            return work(_Step(db, store))


def _has_tables(db: sqlite3.Connection) -> bool:
    return bool(db.execute("PRAGMA user_version").fetchone()[0] == _FORMAT)


def _start_anew(db: sqlite3.Connection) -> None:
    for name in ("words", *_TABLES):
        db.execute(f"DROP TABLE IF EXISTS {name}")
    for name, columns in _TABLES.items():
        db.execute(f"CREATE TABLE {name} {columns}")
    db.execute(f"CREATE INDEX sessions_by_version ON sessions (version, {', '.join(_LABELS)})")
    db.execute("CREATE TRIGGER drop_text AFTER DELETE ON sessions BEGIN DELETE FROM texts WHERE doc = old.doc; END")
    db.execute(f"CREATE VIRTUAL TABLE words USING fts5({', '.join(Where)}, content='', columnsize=0, tokenize=ascii)")
    db.execute("INSERT INTO words (words, rank) VALUES ('hashsize', 32000000)")
    db.execute(f"PRAGMA user_version = {_FORMAT}")


class _Step:
    """One transaction's share of bringing the index up to date."""

    def __init__(self, db: sqlite3.Connection, store: Store) -> None:
        self._db = db
        self._store = store
        self._deadline = time.monotonic() + _STEP_SECONDS
        self._words: set[bytes] = set()
        self._changed_groups: set[str | None] = set()

    def take_in_changes(self) -> bool:
        """Index the sessions that have ended or changed, and drop those that are gone. False if time ran out."""
        if self._is_outdated():
            _start_anew(self._db)
        is_done = all(self._follow(shard) and self._follow_prunes(shard) for shard in self._store.shards)
        self._db.executemany("INSERT OR IGNORE INTO vocabulary VALUES (?)", zip(sorted(self._words)))
        self._note_changed_groups()
        return is_done

    def drop_gone(self) -> bool:
        """Only drop the sessions that are gone."""
        if self._is_outdated():
            _start_anew(self._db)
        for shard in self._store.shards:
            self._drop_gone(shard)
        self._note_changed_groups()
        return True

    def count(self, query: Query) -> bool:
        """Find which of the newly indexed sessions have a tag. False if time ran out."""
        (done,) = self._db.execute("SELECT last_doc FROM tags WHERE query = ?", (query.key,)).fetchone() or (0,)
        (last,) = self._db.execute("SELECT coalesce(max(doc), 0) FROM sessions").fetchone()
        if done >= last:
            return True
        clause, values = _matching(self._db, query)
        candidates = f"SELECT doc, id FROM sessions WHERE {clause} AND doc > ? ORDER BY doc"
        for batch in _batches(self._db.execute(candidates, (*values, done)).fetchall(), _SESSIONS_AT_A_TIME):
            found = query.hits([(session_id, _passages_in(self._db, doc)) for doc, session_id in batch])
            tagged = [(query.key, doc) for (doc, _), hits in zip(batch, found, strict=True) if hits]
            self._db.executemany("INSERT INTO tagged VALUES (?, ?)", tagged)
            if time.monotonic() > self._deadline:
                done, _ = batch[-1]
                break
        else:
            done = last
        self._db.execute("INSERT OR REPLACE INTO tags VALUES (?, ?)", (query.key, done))
        return bool(done == last)

    def _note_changed_groups(self) -> None:
        for names in _batches(list(filter(None, self._changed_groups)), _GROUPS_AT_A_TIME):
            for members in self._store.groups(partial(_members, names)):
                self._note_standings([member.record for member in members])

    def _note_standings(self, members: Sequence[SessionRecord]) -> None:
        update = "UPDATE sessions SET version = ?, advantage = ? WHERE id = ? AND created_at = ?"
        for record, version, advantage in _standings(members):
            self._db.execute(update, (version, advantage, record.id, record.created_at))

    def _is_outdated(self) -> bool:
        """Whether a shard has gone or been put back, or most words, which FTS5 can't forget, are of gone sessions.

        A shard that was put back, or migrated anew, gives the numbers of changes that have been seen to later ones.
        """
        is_later = "SELECT 1 FROM outbox WHERE change <= ? AND since > ? AND gone ISNULL LIMIT 1"
        shards = {shard.id: shard for shard in self._store.shards}
        for shard_id, change, since in self._db.execute("SELECT id, change, since FROM shards").fetchall():
            shard = shards.get(shard_id)
            if not shard or change > outbox.last_change(shard) or any(shard.select(is_later, change, since)):
                return True
        (kept,) = self._db.execute("SELECT count(*) FROM sessions").fetchone()
        return bool(self._db.execute("SELECT 1 FROM sqlite_sequence WHERE seq > ?", (2 * kept,)).fetchone())

    def _follow(self, shard: Snapshot) -> bool:
        self._db.execute("INSERT OR IGNORE INTO shards VALUES (?, 0, 0, 0)", (shard.id,))
        (seen,) = self._db.execute("SELECT change FROM shards WHERE id = ?", (shard.id,)).fetchone()
        last = outbox.last_change(shard)
        if seen == last:
            return True
        advance = "UPDATE shards SET change = ?, since = max(since, ?) WHERE id = ?"
        changes = "SELECT change, since, session FROM outbox WHERE change > ? AND gone ISNULL ORDER BY change"
        for change, since, session_id in shard.select(changes, seen):
            record = shard.session(session_id)
            if record and record.outcome != "open":
                self._add(StoredSession(record, shard))
                if record.group:
                    self._changed_groups.add(record.group)
                else:
                    self._note_standings([record])
            self._db.execute(advance, (change, since, shard.id))
            if time.monotonic() > self._deadline:
                return False
        (indexed,) = self._db.execute("SELECT count(*) FROM sessions WHERE shard = ?", (shard.id,)).fetchone()
        if indexed != shard.count() - shard.count_open():
            self._drop_gone(shard)
        self._db.execute(advance, (last, 0, shard.id))
        return True

    def _add(self, session: StoredSession) -> None:
        record = session.record
        changeable = (record.created_at, record.tally and record.tally.turns, metadata_of(record))
        key = (session.shard.id, record.id, xxhash.xxh3_64_hexdigest(msgspec.json.encode(changeable)))
        if self._db.execute("SELECT 1 FROM sessions WHERE shard = ? AND id = ? AND digest = ?", key).fetchone():
            return
        values = (*key, record.group, record.created_at, *(getattr(record, name) for name in _LABELS))
        names = f'shard, id, digest, "group", created_at, {", ".join(_LABELS)}'
        self._db.execute("DELETE FROM sessions WHERE shard = ? AND id = ?", key[:2])
        doc = self._db.execute(f"INSERT INTO sessions ({names}) VALUES ({_places(values)})", values).lastrowid
        passages = passages_of(session)
        self._db.execute("INSERT INTO texts VALUES (?, ?)", (doc, zstd.compress(msgspec.msgpack.encode(passages))))
        columns = _columns(passages)
        self._db.execute(
            f"INSERT INTO words (rowid, {', '.join(Where)}) VALUES (?, {_places(columns)})", (doc, *columns)
        )
        for text in columns:
            self._words.update(text.split())

    def _drop_gone(self, shard: Snapshot) -> None:
        """The outbox may have forgotten them by now, so they are found by comparing."""
        kept = {session_id for (session_id,) in shard.select("SELECT id FROM sessions WHERE outcome != 'open'")}
        known = self._db.execute('SELECT doc, id, "group" FROM sessions WHERE shard = ?', (shard.id,)).fetchall()
        gone = {doc: group for doc, session_id, group in known if session_id not in kept}
        self._db.executemany("DELETE FROM sessions WHERE doc = ?", zip(gone))
        self._changed_groups.update(gone.values())

    def _follow_prunes(self, shard: Snapshot) -> bool:
        (seen,) = self._db.execute("SELECT pruned FROM shards WHERE id = ?", (shard.id,)).fetchone()
        for number, group in shard.pruned_groups(after=seen):
            for record, version, advantage in _standings(group.members) if group.tags else ():
                labels = (*(getattr(record, name) for name in _LABELS), version, advantage)
                rows = [(query, record.id in tagged, *labels) for query, tagged in group.tags.items()]
                self._db.executemany(f"INSERT INTO pruned VALUES (?, ?, {_places(labels)})", rows)
            self._db.execute("UPDATE shards SET pruned = ? WHERE id = ?", (number, shard.id))
            if time.monotonic() > self._deadline:
                return False
        return True


def _candidates(db: sqlite3.Connection, store: Store, query: Query) -> list[_Candidate]:
    """The sessions that the index can't rule out, newest first."""
    clause, values = _matching(db, query)
    rows = db.execute(f'SELECT created_at, shard, id, "group", doc FROM sessions WHERE {clause}', values).fetchall()
    seen = dict(db.execute("SELECT id, change FROM shards"))
    unseen = """
        SELECT created_at, ?1, id, "group", NULL FROM sessions WHERE outcome = 'open'
        UNION ALL SELECT created_at, ?1, session, "group", NULL FROM outbox WHERE change > ?2 AND gone ISNULL
    """
    for shard in store.shards:
        rows += shard.select(unseen, shard.id, seen.get(shard.id, 0))
    shard_ids = {shard.id for shard in store.shards}
    latest = {each[:3]: each for each in starmap(_Candidate, rows) if each.shard_id in shard_ids}
    return sorted(latest.values(), reverse=True)


def _passages_in(db: sqlite3.Connection, doc: int) -> list[Passage]:
    (packed,) = db.execute("SELECT passages FROM texts WHERE doc = ?", (doc,)).fetchone()
    try:
        return _PASSAGES.decode(zstd.decompress(packed))
    except (zstd.ZstdError, ValueError) as error:
        raise schema.damaged(Path("search.db"), error) from error


def _batches(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


def _members(names: Sequence[str], shard: Snapshot) -> Iterator[SessionRecord]:
    return shard.outlines(f'WHERE "group" IN ({_places(names)}) ORDER BY "group", group_id, number', *names)


def _standings(members: Sequence[SessionRecord]) -> Iterator[tuple[SessionRecord, str | None, float | None]]:
    """Each of a group's sessions with its version, and any advantage that it had before a later rollback."""
    for split in {member.split for member in members}:
        group = [member for member in members if member.split is split]
        exclusions = exclusions_of(group, GroupRules(takes_rolled_back=True))
        counting = [member for member, exclusion in zip(group, exclusions, strict=True) if not exclusion]
        values = advantages([member.reward or 0.0 for member in counting])
        by_id = {member.id: value for member, value in zip(counting, values, strict=True)}
        version = first_version(group)
        yield from ((member, version, by_id.get(member.id)) for member in group)


def _places(values: Sequence[object]) -> str:
    return ", ".join("?" * len(values))


def _spaced(text: str) -> bytes:
    return text.casefold().encode().translate(_SPACING)


def _columns(passages: Sequence[Passage]) -> list[bytes]:
    return [_spaced(" ".join(each.text for each in passages if each.where is where)) for where in Where]


def _matching(db: sqlite3.Connection, query: Query) -> tuple[str, tuple[str, ...]]:
    """An SQL condition that each indexed session with a hit meets, and what fills its placeholders."""
    needed = _needed_by_pattern(db, _parsed(query.text)) if query.regex else _needed_by_text(db, query.text)
    if not needed:
        return "TRUE", ()
    in_one_part = " OR ".join(f"{where}: ({needed})" for where in query.within or Where)
    return "doc IN (SELECT rowid FROM words WHERE words MATCH ?)", (in_one_part,)


def _needed_by_text(db: sqlite3.Connection, text: str) -> str | None:
    """The FTS5 query that any text which contains this one matches. None if the index can't narrow it down.

    Its last word may go on, which FTS5 can ask for. Its first may end a longer one, which has to be looked up.
    """
    spaced = _spaced(text)
    words = spaced.decode().split(" ")
    star = "*" if words[-1] else ""
    if not any(words):
        return None
    phrase = f'"{" ".join(words)}"{star}'
    if not words[0]:
        return phrase
    first, rest = words[0].encode(), " ".join(filter(None, words[1:]))
    fits = "instr(word, ?1) > 1" if len(words) == 1 else "instr(word, ?1) AND word != ?1 AND substr(word, -?2) = ?1"
    found = db.execute(f"SELECT word FROM vocabulary WHERE {fits} LIMIT ?3", (first, len(first), _MOST_ENDINGS))
    longer = [f'"{word.decode()}"' for (word,) in found]
    after = f'"{rest}"{star}' if rest else None
    if len(longer) == _MOST_ENDINGS:
        return after
    return _joined("OR", [phrase, _joined("AND", [_joined("OR", longer), after])]) if longer else phrase


def _parsed(pattern: str) -> Any:
    """Python's reading of a pattern, or an empty one where it isn't RE2's, as for `\\pL` and `[[:alpha:]]`."""
    if re.search(r"\[[\[:]|--|&&|~~|\|\|", pattern) or pattern.count("(") > _MOST_BRACKETS:
        return ()
    try:
        return _parser.parse(pattern)
    except (re.error, OverflowError):
        return ()


def _needed_by_pattern(db: sqlite3.Connection, parsed: Any) -> str | None:
    """The FTS5 query for the pieces of plain text without which a regular expression can't match."""
    needed, runs = [], [""]
    for operator, value in parsed:
        if texts := _continued(runs, operator, value):
            runs = texts
            continue
        needed.append(_either([_needed_by_text(db, run) for run in runs]))
        runs = [""]
        needed.append(_either([_needed_by_pattern(db, each) for each in _alternatives(operator, value)]))
    return _joined("AND", [*needed, _either([_needed_by_text(db, run) for run in runs])])


def _continued(texts: list[str], operator: Any, value: Any) -> list[str]:
    """Each text with each continuation that one step of a pattern allows, if those are few. Any spaces stand as one."""
    if operator is _parser.LITERAL:
        return [text + chr(value) for text in texts]
    if repr((operator, value)) in _SPACES:
        return [f"{text} " for text in texts]
    longer = []
    for alternative in _alternatives(operator, value):
        own = texts
        for step in alternative:
            own = _continued(own, *step)
        if not own:
            return []
        longer += own
    return longer if len(longer) <= _MOST_SPELLINGS else []


def _alternatives(operator: Any, value: Any) -> Any:
    if operator is _parser.SUBPATTERN:
        return [value[-1]]
    return value[1] if operator is _parser.BRANCH else []


def _either(queries: Sequence[str | None]) -> str | None:
    return _joined("OR", queries) if all(queries) else None


def _joined(operator: str, parts: Iterable[str | None]) -> str | None:
    joined = f" {operator} ".join(filter(None, parts))
    return f"({joined})" if joined else None
