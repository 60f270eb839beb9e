"""A simulated engine, which schedules as vLLM does and takes as long as an H100 did.

It has a prefix cache that evicts what was used longest ago, batches continuously, prefills in chunks, serves first
come first, and preempts its newest call when a reply finds no block. Blocks are larger than vLLM's, which is quicker.
"""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import xxhash

BLOCK = 128
BATCHED_TOKENS = 8192
_LONGEST_STRIDE_SECONDS = 0.06


@dataclass(frozen=True)
class Rates:
    """Seconds. Those of Qwen3-4B in bfloat16 were measured, on vLLM 0.26."""

    step: float = 4.58e-3
    sequence: float = 25e-6
    context_token: float = 47.9e-9
    call: float = 11e-3
    prefilled_token: float = 13.4e-6
    attended_pair: float = 1.04e-9
    sharing: float = 0.8
    """What a step saves on a block that another call of the batch has read. This one is fitted to the measured runs."""


QWEN3_4B = Rates()
QWEN3_8B = Rates(step=7.1e-3, prefilled_token=23e-6)  # It has the same attention, and 1.9 times the weights.


@dataclass(eq=False)
class _Call:
    hashes: list
    prompt_length: int
    final_length: int
    done: asyncio.Future
    length: int
    computed: int = 0
    blocks: int = 0
    cached: int | None = None
    held: list = field(default_factory=list)


class SimulatedEngine:
    def __init__(self, tokens, rates=QWEN3_4B, offloaded_tokens=0):
        self.tokens, self.rates = tokens, rates
        self.prefilled = self.preemptions = 0
        self._free = tokens // BLOCK
        self._users, self._evictable = {}, OrderedDict()
        self._offloaded, self._offload_blocks = OrderedDict(), offloaded_tokens // BLOCK
        self.waiting, self.running = deque(), []
        self._working = None

    @property
    def usage(self):
        """Like the real gauge, it counts what idle sessions have cached as free."""
        return 1 - (self._free + len(self._evictable)) * BLOCK / self.tokens

    def flush(self):
        """Forget all that no running call uses."""
        self._free += len(self._evictable)
        self._evictable.clear()

    async def sample(self, prompt, reply, salt=""):
        """Takes as long as sampling `reply` does. Gives how much of the prompt was cached."""
        ids = np.concatenate([prompt, reply]).astype(np.int32)
        assert len(ids) <= self.tokens
        blocks = ids[: len(ids) // BLOCK * BLOCK].reshape(-1, BLOCK)
        hashes = accumulate(blocks, lambda last, block: xxhash.xxh3_64_intdigest(block, last), initial=hash(salt))
        call = _Call(list(hashes)[1:], len(prompt), len(ids), asyncio.get_running_loop().create_future(), len(prompt))
        await asyncio.sleep(self.rates.call)
        self.waiting.append(call)
        if not self._working or self._working.done():
            self._working = asyncio.create_task(self._work())
        await call.done
        return call.cached

    async def _work(self):
        loop = asyncio.get_running_loop()
        due = loop.time()
        while self.waiting or self.running:
            due += self._step()
            await asyncio.sleep(due - loop.time())
            for call in [each for each in self.running if each.length == each.final_length or each.done.done()]:
                self._release(call)
                if not call.done.done():
                    call.done.set_result(None)

    def _step(self):
        """One batch, or several equal ones if nothing is being prefilled. Gives their seconds."""
        rates = self.rates
        decoding = [call for call in self.running if call.computed >= call.length]
        prefill_seconds = self._prefill(BATCHED_TOKENS - len(decoding))
        read = sum(call.length for call in decoding)
        read -= rates.sharing * max(0, read - len(self._users) * BLOCK)
        seconds = rates.step + rates.sequence * len(decoding) + rates.context_token * read
        steps = 1
        if decoding and not prefill_seconds:
            shortest = min(call.final_length - call.length for call in decoding)
            steps = max(1, min(shortest, int(_LONGEST_STRIDE_SECONDS / seconds)))
        for call in decoding:
            if call.length + steps < call.blocks * BLOCK:
                call.length = call.computed = call.length + steps
                continue
            while call.blocks and not self._grow(call, call.length + steps):
                self._preempt(self.running[-1])
            if call.blocks:
                call.length = call.computed = call.length + steps
                self._publish(call)
        return steps * seconds + prefill_seconds

    def _prefill(self, budget):
        seconds = 0
        unread = deque(call for call in self.running if call.computed < call.length)
        while budget and (call := unread.popleft() if unread else self._admit()):
            start = call.computed
            call.computed = min(call.length, start + budget)
            budget -= call.computed - start
            self.prefilled += call.computed - start
            seconds += self.rates.prefilled_token * (call.computed - start)
            seconds += self.rates.attended_pair * (call.computed**2 - start**2) / 2
            self._publish(call)
        return seconds

    def _admit(self):
        if not self.waiting:
            return None
        call = self.waiting[0]
        found = 0
        most = (call.length - 1) // BLOCK
        while found < most and (call.hashes[found] in self._users or call.hashes[found] in self._evictable):
            found += 1
        in_use = sum(each in self._users for each in call.hashes[:found])
        if call.length // BLOCK + 1 - in_use > self._free + len(self._evictable):
            return None
        self.running.append(self.waiting.popleft())
        call.held, call.blocks = call.hashes[:found], found
        for each in call.held:
            self._evictable.pop(each, None)
            self._users[each] = self._users.get(each, 0) + 1
        while found < most and call.hashes[found] in self._offloaded:
            found += 1
        call.computed = found * BLOCK
        if call.cached is None:
            call.cached = call.computed
        self._grow(call, call.length)
        return call

    def _grow(self, call, length):
        wanted = length // BLOCK + 1 - call.blocks
        if wanted > self._free + len(self._evictable):
            return False
        for _ in range(wanted - self._free):
            self._evictable.popitem(last=False)
        self._free = max(0, self._free - wanted)
        call.blocks += wanted
        return True

    def _publish(self, call):
        """Others can use a block once it is full and computed. If they have computed it too, one copy is freed."""
        for each in call.hashes[len(call.held) : call.computed // BLOCK]:
            if each in self._users or self._evictable.pop(each, False) is None:
                self._free += 1
            self._users[each] = self._users.get(each, 0) + 1
            call.held.append(each)

    def _release(self, call):
        self.running.remove(call)
        self._free += call.blocks - len(call.held)
        for each in reversed(call.held):
            self._users[each] -= 1
            if not self._users[each]:
                del self._users[each]
                self._evictable[each] = None
            if self._offload_blocks:
                self._offloaded[each] = self._offloaded.pop(each, None)
        while len(self._offloaded) > self._offload_blocks:
            self._offloaded.popitem(last=False)
        call.held, call.blocks, call.computed = [], 0, 0

    def _preempt(self, call):
        self.preemptions += 1
        self._release(call)
        self.waiting.appendleft(call)
