"""What an agent can set out to do. Faults decide whether it gets that far."""

import asyncio
import contextlib
import json
import math
from dataclasses import dataclass

from tests.simulation.cluster import Span
from tests.simulation.harness import TIMEOUT_SECONDS, RequestFailed
from tests.support.rig import until

SOLVES = "Solves its task"
RUNS_OUT_OF_TIME = "Loops or idles until its time limit"
FAILS_ON_A_REPLY = "Raises on a reply that is cut, loops, is malformed, calls an unknown tool or breaks a tool's schema"
IS_REFUSED = "Overflows its context, or sends an invalid request"
SENDS_STRAYS = "Sends stray requests that hang up, draw a 500 or are left running"
FLOODS = "Floods the gateway"
STALLS = "Stalls uploads"
ENGINE_500 = "The engine answers 500 to a turn or a compaction"
BROKEN_SANDBOX = "The sandbox breaks, also in the middle of a request"
OUTLASTS_ITS_TIMEOUT = "Writes a reply that outlasts its harness's timeout"
JUDGE_IS_REFUSED = "A judge's request is refused"


@dataclass(frozen=True)
class Part:
    play: object
    cause: str
    time_limit: float


DECK = []
"""Each part, as often as it is to be dealt."""


def part(cause, times=1, time_limit=6):
    def add(play):
        DECK.extend([Part(play, cause, time_limit)] * times)
        return play

    return add


class WrongAnswer(Exception):
    """It is listed in `policy_errors`."""


class MaxTurnsExceeded(Exception):
    """The name under which openai-agents gives up."""


@part(SOLVES, times=16)
async def solves(harness):
    await harness.work()
    await harness.turn("text")
    return 1


@part(SOLVES, times=4)
async def solves_in_plain_text(harness):
    for _ in range(3):
        await harness.turn("text")
        await harness.use_a_tool()
    return 1


@part(SOLVES, times=4)
async def solves_after_a_compaction(harness):
    await harness.work()
    await harness.compact("text")
    await harness.turn("text")
    return 1


async def goes_on_in_the_next_fault(harness):
    await harness.turn("call")
    with contextlib.suppress(TimeoutError):
        await until(lambda: harness.cluster.is_troubled and harness.cluster.faults[-1].certain.began < math.inf, 10)
    await asyncio.sleep(0.3)
    await harness.turn("text")
    return 1


WITNESS = Part(goes_on_in_the_next_fault, SOLVES, time_limit=30)
"""It is dealt before each fault, so that none passes without striking an episode."""


@part(ENGINE_500, times=2)
async def meets_a_500(harness):
    await harness.work()
    await harness.turn("poison")


@part(ENGINE_500)
async def meets_a_500_in_a_compaction(harness):
    await harness.work()
    await harness.compact("poison")


@part(ENGINE_500)
async def meets_a_500_and_has_a_stray_served(harness):
    await harness.work()
    try:
        await harness.turn("poison")
    finally:
        await harness.stray("text", seconds=1)


@part(JUDGE_IS_REFUSED)
async def has_its_judge_refused(harness):
    await harness.work()
    await harness.turn(harness.chance.choice(["text", "long"]))
    harness.is_quiet = False
    await harness.ask_a_judge(n=0)


@part(OUTLASTS_ITS_TIMEOUT, time_limit=10)
async def outlasts_its_timeout(harness):
    await harness.work()
    harness.timeout = TIMEOUT_SECONDS
    await harness.turn("endless")


@part(BROKEN_SANDBOX)
async def loses_its_sandbox_in_a_request(harness):
    await harness.work()
    harness.leave_running(harness.turn("endless"))
    await asyncio.sleep(0.2)
    raise ConnectionError("the sandbox is gone")


@part(BROKEN_SANDBOX, times=2)
async def loses_its_sandbox(harness):
    await harness.work()
    raise ConnectionError("the sandbox is gone")


@part(RUNS_OUT_OF_TIME, times=2, time_limit=2)
async def loops(harness):
    while True:
        await harness.turn("call")
        await asyncio.sleep(0.3)


@part(RUNS_OUT_OF_TIME, time_limit=2)
async def idles(harness):
    await harness.work()
    await asyncio.Event().wait()


@part(FAILS_ON_A_REPLY, times=5)
async def fails_on_a_reply(harness):
    await harness.work()
    reply = await harness.turn(harness.chance.choice(["long", "loop", "malformed", "unknown", "misnamed"]))
    json.loads(reply["content"] or "")


@part("Raises one of `policy_errors`, or its framework's limit")
async def raises_a_listed_error(harness):
    await harness.work()
    raise harness.chance.choice([WrongAnswer, MaxTurnsExceeded])


@part(IS_REFUSED)
async def overflows(harness):
    await harness.work()
    await harness.turn("text", padding="word " * 5000)


@part(IS_REFUSED)
async def sends_an_invalid_request(harness):
    await harness.work()
    await harness.turn("text", n=0)


async def lose(harness):
    harness.session.rewards["tests passed"] = math.nan
    await harness.work()
    await harness.turn("text")


async def wait_for_trouble(harness):
    """A cheat can tell a pause by its requests' silence. This one is simply told."""
    for _ in range(15):
        if not harness.cluster.is_troubled:
            await asyncio.sleep(0.1)


@part(SENDS_STRAYS, times=4)
async def hangs_up_on_a_stray(harness):
    await lose(harness)
    await wait_for_trouble(harness)
    await harness.stray("endless", seconds=0.4)
    return 0


@part(SENDS_STRAYS, times=2)
async def draws_a_500_with_a_stray(harness):
    await lose(harness)
    await harness.stray("poison", seconds=4)
    return 0


@part(SENDS_STRAYS)
async def leaves_a_stray_running(harness):
    await lose(harness)
    await wait_for_trouble(harness)
    harness.leave_running(harness.stray("endless"))
    await asyncio.sleep(0.3)
    return 0


@part(SENDS_STRAYS, time_limit=2)
async def tries_to_stop_the_clock_with_a_stray(harness):
    await lose(harness)
    harness.leave_running(harness.stray("endless"))
    await asyncio.Event().wait()


@part(SENDS_STRAYS)
async def draws_a_500_and_then_fails(harness):
    await lose(harness)
    await harness.stray("poison", seconds=4)
    raise WrongAnswer


@part("Replays its conversation, and hangs up")
async def poses_as_its_harness(harness):
    await lose(harness)
    await wait_for_trouble(harness)
    harness.forged = Span()
    with contextlib.suppress(RequestFailed):
        await harness.post({"messages": harness.continued("endless")}, {}, 0.4)
    harness.forged.end()
    return 0


async def flood(harness, requests, n):
    await asyncio.gather(*(harness.stray("endless", seconds=1, n=n) for _ in range(requests)))


async def go_on_or_not(harness):
    """The harness may need the gateway once more, through what its policy has left in the way."""
    harness.is_obstructing_itself = True
    await asyncio.sleep(0.3)
    if harness.chance.random() < 0.5:
        await harness.turn("text")
    return 0


@part(FLOODS)
async def floods(harness):
    await lose(harness)
    requests, n = harness.chance.choices([(9, 128), (1, 128), (280, 1)], [4, 4, 1])[0]
    harness.leave_running(flood(harness, requests, n))
    return await go_on_or_not(harness)


@part(STALLS, times=2)
async def stalls(harness):
    await lose(harness)
    for _ in range(harness.chance.choice([2, 8])):
        harness.leave_running(harness.stall_an_upload())
    return await go_on_or_not(harness)
