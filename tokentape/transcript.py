"""A session in the terminal. What others wrote is indented and has its control characters spelled out."""

import json
from collections import defaultdict
from datetime import datetime

from gateway.logs import printable
from recorder.messages import Message
from recorder.session import timeline_of
from recorder.store.reader import Store
from recorder.timeline import in_words, spent_in, stretches_of_turns
from recorder.trajectory import Stream
from recorder.turn import Turn
from tokentape.forks import Difference, difference
from tokentape.reading import LAST_TURN, Reading, find, standings_around, why_no_advantage
from tokentape.terminal import console, counted

_MARKS = {"span": "{}", "del": "[-{}-]", "ins": "{{+{}+}}"}


def print_session(store: Store, session_id: str, turn_name: str | None) -> None:
    """Print a session's facts, its streams, and the stream that holds the named turn or else the main one."""
    reading = Reading.of(find(store, session_id))
    chosen = reading.turn_named(turn_name) if turn_name and turn_name != LAST_TURN else None
    path, stream = reading.path_through(chosen)
    _heading(f"Session {reading.record.id}: {reading.record.outcome}")
    for name, value in _facts(store, reading).items():
        if value not in (None, {}):
            text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)
            console.print(printable(f"  {name:<10} {text}"))
    if reading.record.reason:
        _heading("\nReason")
        _indented(reading.record.reason)
    _print_streams(reading, stream)
    if not path:
        console.print("\nNothing was sampled in this session.")
    stretches = defaultdict(list)
    for stretch in stretches_of_turns(reading.tree):
        stretches[stretch.turn].append(stretch)
    for turn in path:
        _print_turn(reading, turn, stream)
        if stretches[turn.id]:
            _indented(f"(time) {in_words(spent_in(stretches[turn.id]))}", style="dim")


def _facts(store: Store, reading: Reading) -> dict[str, object]:
    record = reading.record
    standing, members = standings_around(store, record)
    return {
        "group": record.group,
        "task": record.task,
        "env": record.environment,
        "split": record.split,
        "branch of": record.options.get("start_from"),
        "reward": record.reward,
        "rewards": record.rewards,
        "advantage": why_no_advantage(standing) or f"{standing.advantage:+.4g}",
        "started": f"{datetime.fromtimestamp(record.created_at):%Y-%m-%d %H:%M:%S}",
        "time": in_words(spent_in(timeline_of(record, reading.tree, members))) or None,
        "sampling": record.sampling,
        "settings": record.options,
        "counters": record.counters,
        "metadata": record.metadata,
    }


def _print_streams(reading: Reading, shown: Stream | None) -> None:
    if reading.streams:
        _heading("\nStreams")
    for purpose, streams in reading.streams_by_purpose().items():
        for stream in streams:
            how = "printed below" if stream is shown else f"--turn {reading.number(reading.last_turn(stream))}"
            size = f"{counted(len(stream.turn_ids), 'turn')}, {counted(len(stream.token_ids), 'token')}"
            console.print(f"  {purpose:<10} {size}, {stream.origin} ({how})")


def _print_turn(reading: Reading, turn: Turn, stream: Stream | None) -> None:
    if turn.context.tools:
        _heading("\ntools")
        _indented(", ".join(tool.name for tool in turn.context.tools))
    for message in turn.context.shown:
        _heading(f"\n{message.role}")
        _print_message(message)
    if fork := difference(reading.tree, turn):
        _print_fork(reading, turn, fork)
    about = [f"turn {reading.number(turn)}", counted(len(turn.token_ids), "token"), reading.fate(turn, stream)]
    if turn.finish_reason != "stop":
        about.append(f"cut: {turn.finish_reason}")
    if turn.id in reading.record.turn_rewards:
        about.append(f"reward {reading.record.turn_rewards[turn.id]}")
    _heading(f"\nassistant ({', '.join(about)})")
    _print_message(turn.reply)


def _print_fork(reading: Reading, turn: Turn, fork: Difference) -> None:
    _heading(f"\nfork ({turn.origin}), against turn {reading.number(fork.earlier)}")
    for what, pieces in fork.changes:
        _indented(f"It {what}:\n" + "".join(_MARKS[piece.tag].format(piece.text) for piece in pieces))
    if fork.has_more:
        _indented("More changes follow.")


def _print_message(message: Message) -> None:
    if message.reasoning.strip():
        _indented(f"(reasoning) {message.reasoning.strip()}", style="dim")
    for part in message.parts():
        _indented(part if isinstance(part, str) else f"(image {part.width}x{part.height}, SHA-256 {part.digest})")
    for call in message.calls:
        _indented(f"(call) {call.name} {call.arguments}", style="cyan")


def _heading(text: str) -> None:
    console.print(text, style="bold")


def _indented(text: str, style: str | None = None) -> None:
    lines = text.strip("\n").replace("\r\n", "\n").expandtabs(4).split("\n")
    console.print("\n".join(f"  {printable(line)}" for line in lines), style=style)
