"""Plays agents of every kind as a runner does while faults strike, and holds each verdict against the truth.

The seed fixes the order of the faults, and what each agent sets out to do and when.
"""

import asyncio
import itertools
import math
import random
import time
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
from trainer_bridge.client.episode import episode_of

OPTIONS = {
    "sampling": {"max_tokens": 64},
    "max_stream_tokens": 4000,
    "loop_guard": {"repeats": 8, "min_tokens": 16},
    "policy_models": ["policy"],
    "policy_errors": [WrongAnswer],
}
OUTCOMES = ("completed", "truncated", "aborted")
EPISODES_A_SECOND = 30
EPISODES_IN_A_FAULT = 5
SCORING_SECONDS = 1


@dataclass
class Episode:
    part: Part
    created: Span = field(default_factory=Span)
    harness: Harness = None
    ended: float = math.inf
    """When the gateway had been told that the agent had ended."""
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
            episode.ended = min(episode.ended, time.monotonic())
        finished = await super().finish_session(session_id, verdict, **how)
        episode.finishing.ended = min(episode.finishing.ended, Span().began)
        return finished


def _restarts(cluster):
    return [
        partial(cluster.restart, SIGTERM),
        partial(cluster.restart, SIGKILL),
        partial(cluster.restart, SIGTERM, engine_too=True),
        partial(cluster.restart, SIGKILL, in_a_pause=True),
    ]


def each_fault(cluster, chance):
    """Each kind that can strike one gateway."""
    faults = [
        *_restarts(cluster),
        partial(cluster.restart, SIGKILL, engine_too=True),
        partial(cluster.restart, SIGTERM, at_once=True),
        *(partial(cluster.outage, how, chance.uniform(2, 7)) for how in ("refused", 429, 502, 503, 504)),
        partial(cluster.outage, "refused", PATIENCE + 3),
        partial(cluster.outage, "frozen", 11),
        partial(cluster.pause, 1),
        partial(cluster.pause, 7),
        partial(cluster.crowd, 9),
    ]
    return chance.sample(faults, len(faults))


def faults_of_workers(cluster, chance):
    """A change to two workers, and then most kinds."""
    faults = [*_restarts(cluster), cluster.kill_a_worker, cluster.kill_the_coordinator, partial(cluster.pause, 7)]
    faults += [partial(cluster.outage, "refused", 4), partial(cluster.outage, "frozen", 11), partial(cluster.crowd, 9)]
    return [partial(cluster.restart, SIGTERM, workers=2), *chance.sample(faults, len(faults))]


async def simulate(folder, seed, least_episodes, gateway, faults=each_fault, episodes_a_fault=60):
    """Play through rounds of `faults` until there are enough episodes. Gives the episodes, each with its cause."""
    chance, episodes, numbers = random.Random(seed), {}, itertools.count()
    deck = chance.sample(DECK, len(DECK))

    async def play(number, part, **manner):
        own_chance, episode = random.Random(f"{seed}-{number}"), Episode(part)
        limits = {"time_limit": part.time_limit, "clock": own_chance.choice(["wall", "agent"])}
        try:
            async with recorder.session(id=f"episode-{number}", **limits, **OPTIONS) as session:
                episodes[session.id] = episode
                episode.harness = Harness(cluster, session, own_chance)
                vars(episode.harness).update(manner)
                reward = await episode.harness.play(part.play)
                await episode_of(session).note_agents_end()
                episode.ended = time.monotonic()
                await asyncio.sleep(own_chance.uniform(0, SCORING_SECONDS))
                session.reward = reward
        except (RequestFailed, ConnectionError, ValueError):
            assert episode.trajectory.outcome == "aborted"

    def begin(part=None, **manner):
        number = next(numbers)
        tasks.create_task(play(number, part or deck[number % len(deck)], **manner))

    unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
    async with (
        CuedEngine() as engine,
        aiohttp.ClientSession(**unlimited) as http,
        Cluster(folder, engine, http, gateway) as cluster,
        Recorder(WatchedControl(cluster.url, episodes)) as recorder,
    ):
        async with asyncio.TaskGroup() as tasks:
            while len(episodes) < least_episodes:
                for fault in faults(cluster, chance):
                    for _ in range(2):
                        begin(WITNESS, is_quiet=True, reconnects=False, timeout=TIMEOUT_SECONDS)
                    for _ in range(episodes_a_fault - EPISODES_IN_A_FAULT):
                        begin()
                        await asyncio.sleep(1 / EPISODES_A_SECOND)
                    striking = tasks.create_task(fault())
                    for _ in range(EPISODES_IN_A_FAULT):
                        await asyncio.sleep(0.2)
                        begin()
                    await striking
        # In a short run, faults may have cut short every episode of some part. So each is played in calm too.
        async with asyncio.TaskGroup() as tasks:
            for part, is_quiet in itertools.product(dict.fromkeys(deck), (True, False)):
                begin(part, is_quiet=is_quiet, timeout=None)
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
            is_right = cause.right is Right.OPEN or (cause.right is not Right.NEVER and outcome == "aborted")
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
