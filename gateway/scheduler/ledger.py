"""The ledger of one prefix cache: whose tokens are in it, and how much room it really has.

An engine evicts what was used longest ago, and its own gauges count an idle session's tokens as free. So this keeps the
idle ones in the same order. Tokens that nobody will read again still take room, until all that is older has been used.

The replies' cached tokens correct the room: down when histories are missing, and up past the cache's size when evicted
ones are found, as in an offload tier. If holding sessions cures no misses, those are passed over for half an hour.
Workers divide a cache by what each needs, verl's evenly, and other gateways by the replies.
"""

import math
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import xxhash

from recorder.turn import TokenIds

BLOCK = 256
"""First prompts are compared in blocks of this many tokens, to find what they share."""

_REPLIES_IN_VIEW = 12
_FEW_MISSES = 0.05
_SOME_MISSES = 0.15
_MOSTLY_MISSES = 0.5
_CUT = 0.9
_DEEP_CUT = 0.75
_GAIN_IN_A_ROUND = 0.015
_CAUTIOUS_ROUNDS = 3
_LEAST_SHARE = 1 / 8
_DOUBT_SECONDS = 1800.0


@dataclass(eq=False, slots=True)
class History:
    """One conversation's tokens. A call whose prompt extends the last one goes on with it.

    Attributes:
        session: Whose it is.
        blocks: For each block of its first prompt, the hash of all up to that block's end.
        cache: Where its last call went.
        has_call: Whether a call of it is held or running.
    """

    session: Hashable
    blocks: list[int]
    tokens: int
    cache: "Cache | None" = None
    salt: str | None = None
    has_call: bool = False
    is_running: bool = False
    idle_since: float = 0.0
    prompt_length: int = 0
    prompt_hash: int = 0
    written_at_last_use: int = 0

    @classmethod
    def beginning_with(cls, prompt: TokenIds, session: Hashable) -> "History":
        """A conversation whose first prompt this is."""
        running_hash = xxhash.xxh3_64()
        blocks = []
        for block in prompt[: len(prompt) // BLOCK * BLOCK].reshape(-1, BLOCK):
            running_hash.update(block.data)
            blocks.append(running_hash.intdigest())
        return cls(session, blocks, len(prompt))

    @property
    def own_tokens(self) -> int:
        """Those after the blocks, which no other conversation has."""
        return self.tokens - len(self.blocks) * BLOCK

    @property
    def is_kept(self) -> bool:
        """Whether it has room in its cache."""
        return self.cache is not None and self in self.cache.kept

    def is_extended_by(self, prompt: TokenIds) -> bool:
        """Whether a prompt begins with the last one, and is longer."""
        return len(prompt) > self.prompt_length and _hash(prompt[: self.prompt_length]) == self.prompt_hash

    def share_kept_in(self, other: "History") -> float:
        """How much of this one another conversation begins with, as far as their first prompts show."""
        same = sum(ours == theirs for ours, theirs in zip(self.blocks, other.blocks, strict=False))
        return min(1, (same + 1) * BLOCK / self.tokens)

    def note_prompt(self, prompt: TokenIds) -> None:
        """Remember the prompt of a call, by which the next is recognised."""
        self.prompt_length = len(prompt)
        self.prompt_hash = _hash(prompt)

    def drop(self) -> None:
        """Give up its room. The engine isn't told, and evicts it in its turn."""
        if self.cache and self.is_kept:
            self.cache.drop(self)


class Cache:
    """One prefix cache: an engine's, one of its data-parallel ranks', or all of those behind a router together.

    Args:
        engine: The name of its engine.
        rank: Which of that engine's ranks has it.
        size: How many tokens it holds, if that is known.
    """

    def __init__(self, engine: str, rank: int | None, size: int | None) -> None:
        self.engine = engine
        self.rank = rank
        self.room = size or math.inf
        """How many tokens this gateway can count on."""
        self.plausible_room = self.room
        """The same, but for the cuts that a few misses have made."""
        self.kept: set[History] = set()
        self.kept_tokens = 0
        """What several histories share counts once."""
        self.running_tokens = 0
        """The histories of the running calls, each in full, since each step of the engine reads them so."""
        self.was_busy_at = -math.inf
        self.sessions = 0
        self.groups: Counter[Hashable] = Counter()
        self.starting: OrderedDict[Hashable, float] = OrderedDict()
        """The sessions that were let in and have yet to make a call, each with the time."""
        self._share = 1.0
        self._stated_room = self.room
        self._most_room = self.room
        self._users: Counter[int] = Counter()
        self._idle: OrderedDict[History, None] = OrderedDict()
        """The least recently used comes first, and is always one that is kept."""
        self._dropped: dict[History, int] = {}
        self._dropped_tokens = 0
        self._written = 0
        self._miss_share = 0.0
        self._missing_since = -math.inf
        self._has_had_a_hit = False
        self._is_overloaded = False
        """Most replies have been misses, and since then they have never been few."""
        self._found_since_a_cut = 0
        self._least_room = 0.0
        self._cut_at = -math.inf
        self._doubted_until = -math.inf

    # The account

    @property
    def used_tokens(self) -> int:
        """How many can't be overwritten without evicting a history that is kept."""
        return self.kept_tokens + self._dropped_tokens

    @property
    def longest_idle(self) -> History | None:
        """The kept history that the engine would evict first."""
        return next(iter(self._idle), None)

    def tokens_to_add(self, history: History) -> int:
        """How many more tokens would be in use with this history, which isn't kept."""
        shared_blocks = bisect_left(history.blocks, True, key=lambda block: block not in self._users)
        return max(0, history.tokens - shared_blocks * BLOCK - self._dropped.get(history, 0))

    def begin_call(self, history: History) -> None:
        """Keep a history, and count it as running."""
        if history not in self.kept:
            if history.cache not in (None, self):
                history.cache.forget(history)
            self._written += self.tokens_to_add(history)
            self._dropped_tokens -= self._dropped.pop(history, 0)
            known_blocks = len(self._users)
            self._users.update(history.blocks)
            self.kept_tokens += (len(self._users) - known_blocks) * BLOCK + history.own_tokens
            self.kept.add(history)
        history.cache = self
        history.is_running = True
        self.running_tokens += history.tokens
        self._idle.pop(history, None)
        self._trim()

    def end_call(self, history: History, now: float) -> None:
        """Count a history as the most recently used of the idle ones."""
        history.is_running = False
        history.idle_since = now
        history.written_at_last_use = self._written
        self.running_tokens -= history.tokens
        self._idle[history] = None
        self._trim()

    def resize(self, history: History, tokens: int) -> None:
        """Take note that a history has grown."""
        added = tokens - history.tokens
        history.tokens = tokens
        if history.is_running:
            self.running_tokens += added
        if history in self.kept:
            self.kept_tokens += added
            self._written += added

    def drop(self, history: History) -> None:
        """Stop keeping a history."""
        self.kept.remove(history)
        freed = history.own_tokens
        for block in history.blocks:
            self._users[block] -= 1
            if not self._users[block]:
                del self._users[block]
                freed += BLOCK
        self.kept_tokens -= freed
        self._dropped[history] = freed
        self._dropped_tokens += freed
        self._trim()

    def forget(self, history: History) -> None:
        """Take out a history that has moved to another cache."""
        history.drop()
        self._idle.pop(history, None)
        self._dropped_tokens -= self._dropped.pop(history, 0)

    def _trim(self) -> None:
        while (oldest := self.longest_idle) and oldest in self._dropped:
            del self._idle[oldest]
            self._dropped_tokens -= self._dropped.pop(oldest)

    @property
    def name(self) -> str:
        """What other workers know it by."""
        return f"{self.engine} {self.rank}"

    def set_share(self, share: float) -> None:
        """Count on another part of it. Where its size is unknown, the replies show this gateway's part anyway."""
        if self._stated_room < math.inf:
            factor = share / self._share
            self._share = share
            self.room *= factor
            self.plausible_room *= factor
            self._stated_room *= factor
            self._most_room *= factor
            self._least_room *= factor

    # What the replies show

    def must_have_evicted(self, history: History) -> bool:
        """Whether twice its room has been written since a history's last use. Some of that may have been cached."""
        return self._written - history.written_at_last_use > 2 * self._most_room

    def note_hit(self, history: History, wants_more_room: bool) -> None:
        """A kept history was found. While none is missing, there may be more room than was counted on."""
        self._has_had_a_hit = True
        if history.idle_since < self._cut_at:
            return
        self._miss_share -= self._miss_share / _REPLIES_IN_VIEW
        self._is_overloaded &= self._miss_share >= _FEW_MISSES
        if wants_more_room and self._miss_share < _FEW_MISSES:
            self._found_since_a_cut += history.own_tokens
            rounds = self._found_since_a_cut / self.room
            gain = _GAIN_IN_A_ROUND * max(1, rounds / _CAUTIOUS_ROUNDS) * history.own_tokens
            self.room = min(self._most_room, self.room + gain)
            self.plausible_room = max(self.plausible_room, self.room)

    def note_unexpected_hit(self, history: History) -> None:
        """A history was found that had to be evicted, so the engine offloads to a larger tier."""
        self._most_room += history.own_tokens
        self.room += history.own_tokens

    def note_miss(self, history: History, now: float) -> None:
        """A kept history was missing, so there may be less room, as when other gateways use the same engine.

        Room needn't be the cause: a router may scatter some calls, or all. So some misses cut it only a little. If most
        stay missing however little is kept, misses are passed over for a while, lest the engine be left idle.
        A flush or a restart loses each history once, so a stated size stands until those used since are missing too.
        """
        if history.idle_since < self._cut_at or not self._has_had_a_hit or now < self._doubted_until:
            return
        if self._miss_share < _FEW_MISSES:
            self._missing_since = now
        self._miss_share += (1 - self._miss_share) / _REPLIES_IN_VIEW
        should_fit = self.used_tokens < _DEEP_CUT * self.room < math.inf
        if should_fit and history.idle_since < self._missing_since:
            return
        if self._miss_share > (_SOME_MISSES if self._is_overloaded else _MOSTLY_MISSES):
            self._is_overloaded = True
            self._least_room = max(self._least_room, _LEAST_SHARE * min(self.room, self.used_tokens))
            self.plausible_room = min(self.room, self.used_tokens) * _DEEP_CUT
            self._cut_to(self.plausible_room, now)
        elif self._miss_share > _SOME_MISSES and _DEEP_CUT * self.plausible_room < _CUT * self.room < self.used_tokens:
            self._cut_to(_CUT * self.room, now)
        if self.room < self._least_room:
            self.room = self.plausible_room = self._stated_room
            self._least_room = 0.0
            self._doubted_until = now + _DOUBT_SECONDS

    def _cut_to(self, room: float, now: float) -> None:
        """Only the histories that go idle from now on can show whether this is enough."""
        self.room = room
        self._cut_at = now
        self._miss_share = min(self._miss_share, _SOME_MISSES) / 2
        self._found_since_a_cut = 0


def _hash(ids: TokenIds) -> int:
    return xxhash.xxh3_64_intdigest(ids.data)
