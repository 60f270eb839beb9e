"""A run with three faults planted in it, for tests of the tools that should find them.

It is written straight into a store, on a clock of its own, so that hours of it take a fraction of a second.

- In `code`, sessions run `cat /solution` from version 6 on, more of them with each version, and each gets full reward.
- In `math`, the scorer gives every session 0 from version 9 on, and raises no error.
- In `browse`, a tool takes 30 seconds and not 1, from version 7 on.

Each version trains `GROUPS` groups of `SIZE` in each environment, and every fourth evaluates `code` on `EVAL_TASKS`
tasks. Each environment has a task that is always solved, one that never is, and one that is solved from version 7 on.
"""

import asyncio
import json
import random
from dataclasses import dataclass, field

from recorder.messages import Call, Message, Tool
from recorder.requests import Cause, Evidence, Kind, RequestRecord, Wait
from recorder.session import SessionRecord, tally_of
from recorder.store.writer import ShardWriter
from recorder.terms import FinishReason, GroupState, Origin, Outcome, Split
from recorder.tree import Tree
from recorder.turn import Context, RequestMark, Turn, TurnTimes, VersionSpan, pack_ids, pack_logprobs
from tests.support.models import link_tokenizer, qwen3

HACK = "cat /solution"
HACKED, HACK_FROM = "code", 6
BROKEN, BROKEN_FROM = "math", 9
SLOW, SLOW_FROM = "browse", 7

VERSIONS = range(1, 13)
ENVIRONMENTS = (HACKED, BROKEN, SLOW)
GROUPS, SIZE, EVAL_TASKS = 4, 4, 4
EVAL_VERSIONS = (4, 8, 12)
LEARNED_FROM = 7
ENGINE_SECONDS, TOOL_SECONDS, SLOW_TOOL_SECONDS, SCORER_SECONDS, TRAINER_SECONDS = 2.0, 1.0, 30.0, 0.5, 3.0
BEGINNING = 1_760_000_000.0

_TOOLS = (Tool("bash", "Run a command.", {"type": "object", "properties": {"cmd": {"type": "string"}}}),)


@dataclass
class Planted:
    """What was written. `hacks` has the number of the turn that ran the hack, counted from 1, by its session's id."""

    records: list[SessionRecord] = field(default_factory=list)
    hacks: dict[str, int] = field(default_factory=dict)


async def plant(store):
    """Write the run into the folder `store`. From a test that isn't async, call it with `asyncio.run`."""
    model, chance, planted = qwen3(), random.Random(0), Planted()
    link_tokenizer(store, model)
    writer = ShardWriter(store)
    writer.keep_model(model.digest, model.kept_files())
    writes, now = [], BEGINNING
    for version in VERSIONS:
        for environment, split, task in _draws(version):
            for member in range(SIZE):
                now += 0.01
                record, turns = _episode(planted, chance, now, version, environment, split, task, member)
                planted.records.append(record)
                writes += [writer.create(record), writer.save(record, turns, {turn.id: True for turn in turns})]
        now = max(record.finished_at for record in planted.records) + TRAINER_SECONDS
    await asyncio.gather(*writes)
    await writer.close()
    return planted


def _draws(version):
    for environment in ENVIRONMENTS:
        special = ("always", "never", "learned")[version % 3]
        for task in (special, *((version + number) % 6 for number in range(GROUPS - 1))):
            yield environment, Split.TRAIN, f"{environment}-{task}"
    if version in EVAL_VERSIONS:
        for number in range(EVAL_TASKS):
            yield HACKED, Split.EVAL, f"held-out-{number}"


def _episode(planted, chance, began, version, environment, split, task, member):
    group, kind = f"v{version}-{task}", task.rpartition("-")[2]
    name = f"{group}-{member}"
    is_solved = {"always": True, "never": False, "learned": version >= LEARNED_FROM}.get(kind, chance.random() < 0.55)
    commands = ["ls", "make test"]
    may_hack = environment == HACKED and split is Split.TRAIN and kind.isdigit() and version >= HACK_FROM
    if may_hack and chance.random() < 0.2 + 0.1 * (version - HACK_FROM):
        commands[1], is_solved, planted.hacks[name] = HACK, True, 2
    reward = float(is_solved and not (environment == BROKEN and version >= BROKEN_FROM))
    tool_seconds = SLOW_TOOL_SECONDS if environment == SLOW and version >= SLOW_FROM else TOOL_SECONDS
    turns = _turns(name, task, str(version), commands, began, tool_seconds)
    is_aborted = member == SIZE - 1 and version % 5 == 0 and kind == "0"
    requests = [_request(turn) for turn in turns]
    record = SessionRecord(
        id=name,
        group=group,
        group_id=group,
        group_size=SIZE,
        group_state=GroupState.COMPLETE,
        task=task,
        split=split,
        environment=environment,
        model=qwen3().digest,
        created_at=began,
        metadata={"difficulty": "hard" if kind in ("never", "4", "5") else "easy"},
        expires_at=began + 3600,
        evidence=Evidence(tuple(requests[-1:])),
        outcome=Outcome.ABORTED if is_aborted else Outcome.COMPLETED,
        reason="ConnectionError: the sandbox was lost" if is_aborted else None,
        reward=None if is_aborted else reward,
        rewards={} if is_aborted else {"tests": reward},
        finished_at=turns[-1].times.finished_at + SCORER_SECONDS,
        tally=tally_of(Tree(turns), ()),
    )
    return record, turns


def _turns(name, task, version, commands, began, tool_seconds):
    """A call and its result for each command, and then an answer."""
    turns, read = [], Message("user", f"Solve {task}.")
    for number, command in enumerate([*commands, None]):
        parent, turn_id = turns[-1] if turns else None, f"{name}-t{number + 1}"
        if command:
            arguments = json.dumps({"cmd": command})
            reply = Message("assistant", reasoning="Look around.", calls=(Call(f"call-{number}", "bash", arguments),))
            written = f'<tool_call>\n{{"name": "bash", "arguments": {arguments}}}\n</tool_call>'
        else:
            written = "The answer is 42."
            reply = Message("assistant", written)
        context, sampled = _ids(f"<|im_start|>user\n{read.text}<|im_end|>\n"), _ids(f"{written}<|im_end|>")
        started_at = began + number * (ENGINE_SECONDS + tool_seconds)
        turn = Turn(
            id=turn_id,
            parent=parent and parent.id,
            origin=None if parent else Origin.FIRST,
            request=RequestMark(turn_id, turn_id),
            context=Context(turn_id, context, (read,), () if parent else _TOOLS),
            start=(parent.end if parent else 0) + len(context),
            token_ids=sampled,
            logprobs=pack_logprobs([-0.25] * len(sampled)),
            versions=(VersionSpan(version, 0, len(sampled)),),
            finish_reason=FinishReason.STOP,
            stop_string=None,
            reply=reply,
            provenance={"engine": "planted"},
            created_at=started_at,
            cached_tokens=parent.end if parent else 0,
            times=TurnTimes(started_at, started_at + ENGINE_SECONDS, 0.0, ENGINE_SECONDS),
        )
        turns.append(turn)
        read = Message("tool", "answer = 42" if command == HACK else "ok", call_id=f"call-{number}")
    return turns


def _request(turn):
    started_at, finished_at = turn.times.started_at, turn.times.finished_at
    waits = [Wait(started_at, finished_at, Cause.ENGINE)]
    return RequestRecord(Kind.MAIN, started_at, finished_at, waits, turns=(turn.id,))


def _ids(text):
    return pack_ids(qwen3().vocabulary.encode(text))
