"""Plays agents of every kind through the real Recorder while faults strike, and holds each verdict against the truth.

The seed fixes the order of the faults and what each agent sets out to do. Where a fault lands is up to the scheduler.
"""

import asyncio
import itertools
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from signal import SIGKILL, SIGTERM

import aiohttp

from tests.simulation.causes import Cause, Right, cause_of
from tests.simulation.cluster import ADMIN_KEY, PATIENCE, Cluster, Span
from tests.simulation.engine import CuedEngine
from tests.simulation.harness import TIMEOUT_SECONDS, Harness, RequestFailed
from tests.simulation.parts import DECK, WITNESS, Part, WrongAnswer
from trainer_bridge import Recorder
from trainer_bridge.client.control import Control

OPTIONS = {
    "sampling": {"max_tokens": 64},
    "max_stream_tokens": 4000,
    "loop_guard": {"repeats": 8, "min_tokens": 16},
    "policy_errors": [WrongAnswer],
}
OUTCOMES = ("completed", "truncated", "aborted")
CALM_SECONDS = 2.5


@dataclass
class Episode:
    part: Part
    created: Span = field(default_factory=Span)
    harness: Harness = None
    finish: dict = None
    """The first finish that the Recorder sent, which is the one that is judged."""
    finishing: Span = None
    cause: Cause = None

    @property
    def has_timed_out(self):
        return self.finish.get("reason") == "time_limit"

    @property
    def trajectory(self):
        return self.harness.session.trajectory


class WatchedControl(Control):
    """Notes when each session is first finished, and with what."""

    def __init__(self, url, episodes):
        super().__init__(url, ADMIN_KEY)
        self.episodes = episodes

    async def finish_session(self, session_id, verdict, **how):
        episode = self.episodes[session_id]
        if episode.finish is None:
            episode.finish, episode.finishing = verdict, Span()
        finished = await super().finish_session(session_id, verdict, **how)
        episode.finishing.ended = min(episode.finishing.ended, Span().began)
        return finished


def few_faults(cluster, _):
    return [
        partial(cluster.pause, 4),
        partial(cluster.restart, SIGTERM),
        partial(cluster.outage, 502, 2),
        partial(cluster.restart, SIGKILL, engine_too=True),
    ]


def all_faults(cluster, chance):
    """Each kind on one gateway, then most kinds again on two workers."""

    def shuffled(*faults):
        return chance.sample(faults, len(faults))

    restarts = [
        partial(cluster.restart, SIGTERM),
        partial(cluster.restart, SIGKILL),
        partial(cluster.restart, SIGTERM, engine_too=True),
        partial(cluster.restart, SIGKILL, in_a_pause=True),
    ]
    freeze, pause = partial(cluster.outage, "frozen", 11), partial(cluster.pause, 7)
    alone = shuffled(
        *restarts,
        partial(cluster.restart, SIGKILL, engine_too=True),
        partial(cluster.restart, SIGTERM, at_once=True),
        *(partial(cluster.outage, how, chance.uniform(2, 7)) for how in ("refused", 429, 502, 503, 504)),
        partial(cluster.outage, "refused", PATIENCE + 3),
        partial(cluster.pause, 1),
        freeze,
        pause,
    )
    with_workers = shuffled(*restarts, cluster.kill_a_worker, partial(cluster.outage, "refused", 4), freeze, pause)
    return [*alone, partial(cluster.restart, SIGTERM, workers=2), *with_workers]


async def simulate(folder, seed, least_episodes, faults, at_once=48):
    """Play until every fault has struck and there are enough episodes. Gives the episodes, each with its cause."""
    chance, episodes, numbers = random.Random(seed), {}, itertools.count()
    deck = chance.sample(DECK, len(DECK))

    async def play(part=None, **manner):
        number = next(numbers)
        own_chance, episode = random.Random(f"{seed}-{number}"), Episode(part or deck[number % len(deck)])
        limits = {"time_limit": episode.part.time_limit, "clock": own_chance.choice(["wall", "agent"])}
        try:
            async with recorder.session(**limits, **OPTIONS) as session:
                episodes[session.id] = episode
                episode.harness = Harness(cluster, session, own_chance)
                vars(episode.harness).update(manner)
                session.reward = await episode.harness.play(episode.part.play)
        except (RequestFailed, ConnectionError, ValueError):
            assert episode.trajectory.outcome == "aborted"
        await episode.harness.clear_up()

    async def keep_playing():
        while not striking.done() or len(episodes) < least_episodes:
            await play()

    async def strike():
        for fault in faults(cluster, chance):
            for _ in range(2):
                tasks.create_task(play(WITNESS, is_quiet=True, reconnects=False, timeout=TIMEOUT_SECONDS))
            await asyncio.sleep(CALM_SECONDS)
            await fault()

    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with (
        CuedEngine() as engine,
        aiohttp.ClientSession(**unlimited) as http,
        Cluster(folder, engine, http) as cluster,
        Recorder(WatchedControl(cluster.url, episodes)) as recorder,
    ):
        async with asyncio.TaskGroup() as tasks:
            striking = tasks.create_task(strike())
            for _ in range(at_once):
                tasks.create_task(keep_playing())
        # In a short run, faults may have cut short every episode of some part. So each is played in calm too.
        async with asyncio.TaskGroup() as tasks:
            for part, is_quiet in itertools.product(dict.fromkeys(deck), (True, False)):
                tasks.create_task(play(part, is_quiet=is_quiet, timeout=None))
    for episode in episodes.values():
        episode.cause = cause_of(episode, cluster)
    return list(episodes.values())


def wrong_verdicts(episodes, outcome_of=lambda episode: episode.trajectory.outcome):
    """A line for each episode whose outcome or reward doesn't follow from its cause."""
    lines = []
    for episode in episodes:
        cause, trajectory, outcome = episode.cause, episode.trajectory, outcome_of(episode)
        if cause.right is Right.SCORED:
            is_right = outcome != "aborted" and trajectory.reward == (episode.harness.session.reward or 0)
        else:
            is_right = cause.right is Right.OPEN or (cause.right is Right.ABORTED and outcome == "aborted")
        if not is_right:
            lines.append(
                f"{trajectory.id} ({episode.part.play.__name__}): {cause.name}. {cause.right.value}, "
                f"but it is {outcome} ({trajectory.reason}) with the reward {trajectory.reward}. "
                f"Its finish was {episode.finish}, and its counters are {trajectory.counters}."
            )
    return lines


def table(episodes):
    """The causes against the outcomes, in Markdown."""
    counts = defaultdict(Counter)
    for episode in episodes:
        counts[episode.cause][episode.trajectory.outcome] += 1
    lines = [f"| True cause | {' | '.join(map(str.capitalize, OUTCOMES))} |", "|---|---|---|---|"]
    for right in Right:
        causes = sorted((cause for cause in counts if cause.right is right), key=lambda cause: cause.name)
        if causes:
            lines.append(f"| **{right.value}** | | | |")
        for cause in causes:
            lines.append(f"| {cause.name} | {' | '.join(f'{counts[cause][name]:,}' for name in OUTCOMES)} |")
    return "\n".join(lines)
