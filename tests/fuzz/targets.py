"""What is fuzzed. A target raises on anything that would be a 500, and libFuzzer notices a hang."""

import asyncio
import atexit
import json
import random
import re
import tempfile
from pathlib import Path

import msgspec

from gateway.backends.base import Backend, EngineInfo, Generation
from gateway.scheduler.policy import Policy
from gateway.server.admission import BodyBudget
from gateway.server.app import control_app
from gateway.server.model_routes import ModelRoutes
from gateway.sessions.registry import SessionRegistry
from gateway.settings import GatewaySettings
from gateway.templates.families import FAMILIES
from recorder.store.writer import ShardWriter
from tests.support.families import ONE_OF_EACH
from tests.support.models import qwen3
from tests.support.replies import SPELLINGS, written_reply
from tests.support.rig import SCHEMA, call, think

FUNCTION = {"name": "bash", "description": "Run.", "parameters": SCHEMA}
COMMON = {"stream": True, "temperature": 1, "top_p": 0.5}
BODIES = {
    "chat": COMMON
    | {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": "Hi."},
            {
                "role": "assistant",
                "reasoning_content": "Hm.",
                "tool_calls": [{"id": "c", "function": {"name": "bash", "arguments": "{}"}}],
            },
            {"role": "tool", "tool_call_id": "c", "content": "ok"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        "tool_choice": "required",
        "n": 2,
        "logprobs": True,
        "stop": ["a"],
        "max_tokens": 64,
        "logit_bias": {"1": 1},
        "top_k": 3,
        "seed": 1,
        "presence_penalty": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "stream_options": {"include_usage": True},
    },
    "responses": COMMON
    | {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi."}]},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {"type": "function_call", "call_id": "c", "name": "bash", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "d", "name": "patch", "namespace": "n", "input": "x"},
            {"type": "function_call_output", "call_id": "c", "output": "ok"},
            {"type": "additional_tools", "tools": [{"type": "web_search"}]},
        ],
        "tools": [
            {"type": "custom", "name": "bash", "format": {"syntax": "lark"}},
            {"type": "namespace", "name": "n", "tools": [FUNCTION]},
        ],
        "instructions": "Be brief.",
        "tool_choice": {"type": "function", "name": "bash"},
        "max_output_tokens": 64,
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
        "previous_response_id": None,
    },
    "messages": COMMON
    | {
        "messages": [
            {"role": "user", "content": "Hi."},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm."},
                    {"type": "tool_use", "id": "c", "name": "bash", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "ok"}]}],
            },
        ],
        "system": [{"type": "text", "text": "Be brief."}],
        "tools": [{"name": "bash", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "bash"},
        "max_tokens": 64,
        "stop_sequences": ["a"],
        "top_k": 0,
        "output_config": {"format": {"schema": SCHEMA}},
    },
}
ODD_VALUES = [
    *(None, True, 0, -1, 2**64, 10**400, 1e308, 1e-320, "", " ", "\x00", "\ud800", "\\", '"', "<|im_end|>", "<think>"),
    *(
        "NAME",
        "{",
        "[]",
        '{"a": 1e999}',
        '{"a": "\\ud800"}',
        "{{ x }}",
        [],
        {},
        [[]],
        {"": None},
        {"<|im_end|>": 1e308},
    ),
    *(json.loads("[" * 120 + "]" * 120), json.loads('{"a":' * 700 + "0" + "}" * 700), "[" * 900 + "]" * 900),
]


def places(value, depth=0):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list) and depth < 10:
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key], depth + 1)


class InstantEngine(Backend):
    def __init__(self, model):
        self.ids = model.vocabulary.encode(f"{think('Hm.')}Well.{call()}<|im_end|>").tolist()

    async def start(self):
        return EngineInfo(kind="instant", model="instant", context_length=4096, logprobs="raw")

    async def generate(self, job, on_tokens=None):
        json.dumps([job.sampling.model_dump(mode="json"), job.grammar], allow_nan=False)
        ids = self.ids[: job.max_tokens]
        return Generation(ids, [-1.0] * len(ids), "length")

    async def version(self):
        return None


class Api:
    """A body goes through the whole app: translation, matching, the template, the reply and the store."""

    def __init__(self, name, body=None, model=None, engine=InstantEngine):
        body = body or BODIES[name]
        self.route, self.count, self.loop = "chat/completions" if name == "chat" else name, 0, asyncio.new_event_loop()
        history = "input" if name == "responses" else "messages"
        self.seeds = [json.dumps(each).encode() for each in (body, {history: body[history]})]
        self.known = [container[key] for container, key in places(body)]
        self.loop.run_until_complete(self.start(model or qwen3(), engine))

    async def start(self, model, engine):
        settings = GatewaySettings(model="m", session_defaults={"allow": ["grammars", "penalties", "logit_bias"]})
        scratch, policy = tempfile.TemporaryDirectory(), Policy(model, settings)
        atexit.register(scratch.cleanup)
        await policy.add_engine("instant", engine(model))
        sessions = SessionRegistry(ShardWriter(Path(scratch.name)), policy, settings)
        self.app = ModelRoutes(policy, sessions, settings, BodyBudget()).in_front_of(control_app(None, [], None))

    def run(self, body):
        self.count += 1
        session, longer = (
            f"/sessions/s{self.count // 4}",
            re.sub(rb"]}$", b', {"role": "user", "content": "More."}]}', body),
        )
        for each in dict.fromkeys((body, longer)):
            self.loop.run_until_complete(self.call("POST", f"{session}/v1/{self.route}", each))
        if self.count % 4 == 3:
            for method in ("GET", "DELETE"):
                self.loop.run_until_complete(self.call(method, session, b""))

    async def call(self, method, path, body):
        received, sent = asyncio.Queue(), asyncio.Queue()
        received.put_nowait({"type": "http.request", "body": body})
        scope = {
            "type": "http",
            "method": method,
            "path": path,
            "query_string": b"",
            "headers": [(b"host", b"127.0.0.1")],
        }
        await self.app(scope, received.get, sent.put)
        assert sent.get_nowait()["status"] < 500, sent.get_nowait()

    def mutate(self, data, seed):
        """Most bytes that change at random make a body that isn't JSON, so this mostly changes a value instead."""
        chance = random.Random(seed)
        try:
            document = json.loads(data)
            container, key = chance.choice(list(places(document)))
            container[key] = chance.choice(chance.choice([ODD_VALUES, self.known]))
            if chance.random() < 0.2:
                del container[key]
            elif isinstance(container, list) and chance.random() < 0.3:
                container.insert(0, chance.choice(container))
            return chance.random() < 0.8 and json.dumps(document).encode()[:8192]
        except (ValueError, IndexError, RecursionError):
            return None


class Parsers:
    """The first byte picks the family. It reads the text whole and in pieces, and has to come to the same result."""

    def __init__(self):
        places = {family.name: bytes([at]) for at, family in enumerate(FAMILIES)}
        arguments = {"cmd": "ls", "n": 3}
        self.seeds = [
            places[each.family] + each.calling(arguments, reasoning="Hm.").encode() for each in ONE_OF_EACH.values()
        ]
        self.seeds += [places[family] + written_reply(family).encode() for family in SPELLINGS]
        self.pieces = [*self.seeds, *(json.dumps(value).encode() for value in ODD_VALUES), b"\\ud800", b"NaN", b"1e999"]

    def run(self, data):
        family, text = FAMILIES[sum(data[:1]) % len(FAMILIES)], data[1:].decode(errors="replace")
        size, results = len(data) % 7 + 1 + len(data) // 64, []
        for pieces in ([text], [text[at : at + size] for at in range(0, len(text), size)]):
            in_reasoning = bool(family.reasoning) and len(data) % 3 == 0
            parser = family.parser(family.reasoning, family.calls, {"bash": SCHEMA}, in_reasoning)
            deltas = [delta for piece in pieces for delta in parser.feed(piece)]
            results.append(parser.finish())
            for kind in ("reasoning", "text"):
                assert getattr(results[-1], kind).startswith("".join(d.text for d in deltas if d.kind == kind))
        assert results[0] == results[1]
        for made in results[0].calls:
            assert isinstance(msgspec.json.decode(made.arguments), dict)

    def mutate(self, data, seed):
        chance = random.Random(seed)
        at = chance.randint(0, len(data))
        return (
            chance.random() < 0.2
            and (data[:at] + chance.choice(self.pieces) + data[at + chance.randint(0, 2) :])[:2048]
        )
