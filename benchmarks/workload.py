"""agent-50: a 2,000-token system prompt and 8 tools, replies of 200 tokens of reasoning and one call, and tool results
of 1,000 tokens of source code that is never repeated. The text is Python's standard library.
"""

import json
import random
import sysconfig
from functools import cache
from itertools import cycle
from pathlib import Path

import msgspec

from tests.support.models import qwen3

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "The file to work on, from the root of the repository."},
        "line": {"type": "integer", "description": "The first line, counting from 1."},
    },
    "required": ["path"],
}
TOOLS = {
    name: f"Use this to {name} one file." for name in ("read", "write", "edit", "find", "list", "run", "test", "diff")
}


def pieces(tokens):
    """Endless source code, in pieces of so many tokens."""
    vocabulary, ids = qwen3().vocabulary, []
    for path in cycle(sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))):
        if not {"site-packages", "encodings", "pydoc_data"} & set(path.parts):
            ids += vocabulary.encode(path.read_text("latin-1")).tolist()
            while len(ids) >= tokens:
                yield vocabulary.decode(ids[:tokens])
                del ids[:tokens]


@cache
def replies():
    """The ids and logprobs of everything that the engine may say."""
    chance, thoughts, said = random.Random(0), pieces(200), []
    for number in range(256):
        call = json.dumps({"name": "read", "arguments": {"path": f"src/module_{number}.py", "line": number}})
        text = f"<think>\n{next(thoughts).strip()}\n</think>\n\n<tool_call>\n{call}\n</tool_call><|im_end|>"
        ids = qwen3().vocabulary.encode(text).tolist()
        said.append((ids, [-chance.expovariate(2) for _ in ids]))
    return said


class Chat:
    """A harness's side of a conversation. It replays everything, reasoning included."""

    route = "chat/completions"

    def __init__(self, system, task, stream):
        tools = [{"type": "function", "function": tool} for tool in _tools("parameters")]
        self.history = [{"role": "system", "content": system}, {"role": "user", "content": task}]
        self.body = {"model": "policy", "messages": self.history, "tools": tools, "stream": stream}

    def add(self, answer, result):
        if self.body["stream"]:
            reply = {key: value for event in _events(answer) for key, value in event["choices"][0]["delta"].items()}
        else:
            reply = msgspec.json.decode(answer)["choices"][0]["message"]
        self.history += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": result}]


class Responses:
    route = "responses"

    def __init__(self, system, task, stream):
        self.history = [{"role": "user", "content": [{"type": "input_text", "text": task}]}]
        self.body = {"instructions": system, "input": self.history, "tools": _tools("parameters"), "stream": stream}

    def add(self, answer, result):
        output = (_events(answer)[-1]["response"] if self.body["stream"] else msgspec.json.decode(answer))["output"]
        self.history += [*output, {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": result}]


class Messages:
    route = "messages"

    def __init__(self, system, task, stream):
        self.history = [{"role": "user", "content": task}]
        self.body = {"system": system, "messages": self.history, "tools": _tools("input_schema"), "stream": stream}

    def add(self, answer, result):
        if self.body["stream"]:
            events = _events(answer)
            blocks = [event["content_block"] for event in events if "content_block" in event]
            deltas = {key: value for event in events for key, value in event.get("delta", {}).items()}
            blocks[0]["thinking"], blocks[1]["input"] = deltas["thinking"], json.loads(deltas["partial_json"])
        else:
            blocks = msgspec.json.decode(answer)["content"]
        answered = {"type": "tool_result", "tool_use_id": blocks[-1]["id"], "content": result}
        self.history += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [answered]}]


class MovingMarker(Messages):
    """As Claude Code sends it: only the newest block has a cache marker, so each request changes the last one's end."""

    def add(self, answer, result):
        if isinstance(self.history[-1]["content"], list):
            del self.history[-1]["content"][-1]["cache_control"]
        super().add(answer, result)
        self.history[-1]["content"][-1]["cache_control"] = {"type": "ephemeral"}


def _tools(schema_field):
    return [{"name": name, "description": text, schema_field: PARAMETERS} for name, text in TOOLS.items()]


def _events(answer):
    return [msgspec.json.decode(line[6:]) for line in answer.split(b"\n") if line.startswith(b"data: {")]
