"""Plays the game through a gateway, and shows what was recorded."""

import asyncio
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import httpx
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from rich.table import Table
from rich.text import Text

from gateway.server.app import running_gateway
from gateway.settings import GatewaySettings
from gateway.templates.files import load_model_files
from gateway.templates.vocabulary import Vocabulary
from recorder import Stream, read_trajectories
from tokentape.demo import game
from tokentape.summaries import show_audit, show_export
from tokentape.terminal import console, progress_bar
from trainer_bridge import Group, export, grpo_groups
from trainer_bridge.audit import audit

SECRETS = (7, 13, 18)
GROUP_SIZE = 4
DOOMED_EPISODE = (13, 3)
"""The secret and the number of the episode whose referee crashes."""


async def tour(model: str, folder: Path) -> bool:
    """Record, show, audit and export the games of `model` in `folder`, and return whether the audit passed."""
    store = folder / "tape"
    output = folder / "groups.parquet"
    _heading(f"1. {model} guesses a number, in {len(SECRETS)} groups of {GROUP_SIZE} sessions")
    async with running_gateway(GatewaySettings(model=model, store=store, port=0)) as url:
        await _play_all(url)
    groups = grpo_groups(read_trajectories(store))

    _heading("2. One session's stream. Highlighted tokens were sampled and are trained")
    streams = [stream for group in groups for member in group.members for stream in member.trajectory.streams]
    _show_stream(max(streams, key=lambda stream: len(stream.turn_ids)), Vocabulary(load_model_files(model)))

    _heading("3. Groups. The episode whose environment crashed is in no mean and no loss")
    _show_groups(groups)

    _heading("4. Audit")
    result = audit(store, model)
    show_audit(result)

    _heading("5. Export")
    show_export(export(store, output), output)
    console.print(f"\nTo see it token by token: tokentape view {store}")
    return result.passed


async def _play_all(url: str) -> None:
    async with httpx.AsyncClient(base_url=url, trust_env=False) as control:
        episodes = [_episode(control, secret, number) for secret in SECRETS for number in range(1, GROUP_SIZE + 1)]
        with progress_bar("Playing") as advance:
            advance(0, len(episodes))
            for done, episode in enumerate(asyncio.as_completed(episodes), 1):
                await episode
                advance(done, len(episodes))


async def _episode(control: httpx.AsyncClient, secret: int, number: int) -> None:
    """All that a trainer does, in plain HTTP: create a session, hand the agent its URL and key, and finish it."""
    options = {"id": f"s{secret}-{number}", "group": f"secret-{secret}", "group_size": GROUP_SIZE}
    created = await control.post("/sessions", json=options)
    session = created.raise_for_status().json()
    direct = DefaultAsyncHttpxClient(trust_env=False)  # Loopback, whatever proxy the environment names.
    async with (
        AsyncOpenAI(base_url=session["base_url"], api_key=session["api_key"], http_client=direct) as client,
        game.referee(secret, doomed=(secret, number) == DOOMED_EPISODE) as referee,
    ):
        try:
            verdict: dict[str, object] = {"reward": await game.play(client, referee)}
        except game.RefereeCrashed as crash:
            verdict = {"outcome": "aborted", "reason": str(crash)}
    finished = await control.post(f"/sessions/{session['id']}/finish", json=verdict)
    finished.raise_for_status()


def _heading(text: str) -> None:
    console.print(f"\n{text}\n", style="bold")


def _show_stream(stream: Stream, vocabulary: Vocabulary) -> None:
    text = Text()
    tokens = zip(stream.loss_mask, stream.token_ids.tolist(), strict=True)
    for is_trained, run in groupby(tokens, key=itemgetter(0)):
        piece = vocabulary.decode([token_id for _, token_id in run])
        if not is_trained:
            text.append(piece, style="dim")
        elif console.color_system:
            text.append(piece, style="black on green")
        else:
            text.append(f"[[{piece}]]")
    console.print(text)
    console.print(f"\n{len(stream.token_ids)} tokens, {stream.loss_mask.sum()} of them trained.")


def _show_groups(groups: list[Group]) -> None:
    table = Table("Group", "Session", "Outcome", "Reward", "Advantage")
    for group in groups:
        for member in sorted(group.members, key=lambda member: member.trajectory.id):
            session = member.trajectory
            table.add_row(group.name, session.id, session.outcome, f"{session.reward:.2f}", f"{member.advantage:+.3f}")
        for session, _ in group.left_out:
            table.add_row(group.name, session.id, session.outcome, "", f"isolated: {session.reason}", style="red")
        table.add_section()
    console.print(table)
