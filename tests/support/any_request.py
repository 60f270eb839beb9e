"""Makes up requests of any shape that the three APIs allow, and holds a gateway to serving them with no word lost."""

import itertools
import json
import re
from random import Random

from recorder.messages import Message
from tests.support.conversation import THOUGHT, TOOL, calling, sampled
from tests.support.rig import quick_rig, user
from tests.support.stores import check_ids

WORD = re.compile(r"zq\d+x")
TEXTS = ["{}", "{}", "{}", "  {} é\n", '"{}"\n\\', "<tool_response>\n{}\n</tool_response>", "", " \n"]
VALUES = [None, True, 3, 0.5, "a", "", [], [1, "b"], {}, {"items": None}]
TYPES = ["string", "integer", "number", "boolean", "array", "object", "null", ["string", "null"]]
KEYS = ["path", "type", "items", "properties", "description", "-n", "two words"]
ROLES = ["system", "user", "user", "assistant", "calls", "calls", "result"]


class Author:
    """Writes messages and tools in Chat Completions' form. Whatever has to reach the model holds a word of its own."""

    def __init__(self, seed):
        self.random, self._serial = Random(seed), itertools.count()

    def word(self):
        return f"zq{next(self._serial)}x"

    def text(self):
        return self.random.choice(TEXTS).format(self.word())

    def maybe(self, **fields):
        return {name: value for name, value in fields.items() if self.random.random() < 0.5}

    def schema(self, depth=2):
        choice = self.random.choice
        if self.random.random() < 0.1:
            return choice([True, {}, {"$ref": "#"}])
        inner = [self.schema(depth - 1) for _ in range(2)] if depth else [{}, {}]
        keywords = {
            "enum": self.random.sample(VALUES, 2),
            "const": choice(VALUES),
            "default": choice(VALUES),
            "items": choice([inner[0], inner]),
            "properties": {choice(KEYS): each for each in inner},
            "additionalProperties": inner[0],
            "required": [choice(KEYS)],
            choice(["anyOf", "oneOf", "allOf"]): inner,
        }
        some = dict(self.random.sample(sorted(keywords.items()), self.random.randint(0, 3)))
        return (
            self.maybe(description="It is.") | (self.maybe(type=choice(TYPES)) | self.maybe(type=choice(TYPES))) | some
        )

    def tools(self):
        if self.random.random() < 0.25:
            return []
        tools = [{"name": TOOL.name, "description": TOOL.description, "parameters": TOOL.parameters}]
        for _ in range(self.random.randint(0, 2)):
            properties = {key: self.schema() for key in self.random.sample(KEYS, self.random.randint(0, 2))}
            whole = {"type": "object", "properties": properties} | self.maybe(required=list(properties))
            parameters = self.random.choice([whole, whole, whole, {}, {"type": "object"}, {"anyOf": [whole]}, None])
            tool = {"name": self.word(), "parameters": parameters} | self.maybe(description=self.word())
            tools.append({name: value for name, value in tool.items() if value is not None})
        return tools

    def call(self):
        arguments = {"cmd": self.word()} | self.maybe(**{self.random.choice(KEYS): self.random.choice(VALUES)})
        function = {"name": self.random.choice([TOOL.name, "gone"]), "arguments": json.dumps(arguments)}
        return {"id": f"call_{self.random.randrange(30)}", "type": "function", "function": function}

    def results(self, call_ids):
        """Mostly one for each call and in order, and sometimes not."""
        if self.random.random() < 0.3:
            call_ids = self.random.choices(call_ids, k=self.random.randint(0, len(call_ids) + 1))
        return [{"role": "tool", "tool_call_id": call_id, "content": self.text()} for call_id in call_ids]

    def messages(self, least, most):
        messages = []
        for role in self.random.choices(ROLES, k=self.random.randint(least, most)):
            if role == "result":
                messages.append({"role": "tool", "tool_call_id": "call_7", "content": self.text()})
            elif role == "calls":
                calls = [self.call() for _ in range(self.random.randint(1, 2))]
                reply = {"role": "assistant", "tool_calls": calls}
                messages.append(reply | self.maybe(content=self.text(), reasoning_content="Hm."))
                messages += self.results([call["id"] for call in calls])
            elif role == "assistant":
                messages.append({"role": role, "content": self.text()} | self.maybe(reasoning_content="Hm."))
            else:
                messages.append({"role": role, "content": self.text()})
        return messages


class Chat:
    route, history = "/chat/completions", "messages"

    def tool(self, tool):
        return {"type": "function", "function": tool}

    def items(self, message):
        return [message]

    def replayed(self, answer):
        """The reply as items of a history, and the ids of its calls."""
        message = answer["choices"][0]["message"]
        return [message], [call["id"] for call in message.get("tool_calls", ())]


class Responses:
    route, history = "/responses", "input"

    def tool(self, tool):
        return {"type": "function", **tool}

    def items(self, message):
        if message["role"] == "tool":
            return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}]
        items = []
        if thought := message.get("reasoning_content"):
            items.append({"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]})
        if "content" in message:
            items.append({"role": message["role"], "content": message["content"]})
        calls = message.get("tool_calls", ())
        return items + [{"type": "function_call", "call_id": call["id"], **call["function"]} for call in calls]

    def replayed(self, answer):
        return answer["output"], [item["call_id"] for item in answer["output"] if "call_id" in item]


class Messages:
    route, history = "/messages", "messages"

    def tool(self, tool):
        described = {"description": tool["description"]} if "description" in tool else {}
        return {"name": tool["name"], "input_schema": tool.get("parameters", {"type": "object"}), **described}

    def items(self, message):
        if message["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
            return [{"role": "user", "content": [result]}]
        blocks = []
        if thought := message.get("reasoning_content"):
            blocks.append({"type": "thinking", "thinking": thought, "signature": ""})
        if "content" in message:
            blocks.append({"type": "text", "text": message["content"]})
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"].values()
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": json.loads(arguments)})
        return [{"role": message["role"], "content": blocks}]

    def replayed(self, answer):
        blocks = answer["content"]
        return [{"role": "assistant", "content": blocks}], [block["id"] for block in blocks if "id" in block]


async def assert_serves_any_request(model, store, seeds):
    """For each seed, one session of a first request and two that go on from it."""
    answer = sampled(model, Message("assistant", "Two files.", THOUGHT))
    call = sampled(model, calling(1, {"cmd": "ls"}))
    async with quick_rig(store, model) as rig:
        for seed in seeds:
            author, agent = Author(f"{model.files.name} {seed}"), await rig.session()
            api = (Chat, Responses, Messages)[seed % 3]()
            tools, history, new = [api.tool(tool) for tool in author.tools()], [], author.messages(1, 5)
            for _ in range(3):
                history += [item for message in new for item in api.items(message)]
                if isinstance(api, Messages) and "tool_use'" in str(history[-1]):  # That API wants a result next.
                    history += api.items({"role": "user", "content": author.text()})
                body = {api.history: history, "tools": tools}
                rig.engine.then(author.random.choice([answer, answer[:-9], call, call] if tools else [answer]))
                response = await agent.post(api.route, **body)
                assert response.status_code == 200, f"Seed {seed}: {response.text}\n{json.dumps(body)}"
                lost = set(WORD.findall(json.dumps(body))) - set(WORD.findall(rig.engine.prompt_text()))
                assert not lost, f"Seed {seed}: {lost} never reached the model\n{json.dumps(body)}"
                items, call_ids = api.replayed(response.json())
                history += items
                new = (author.results(call_ids) if call_ids else []) + author.messages(0, 2)
                if call_ids and new and new[0]["role"] == "assistant":
                    new = []  # A few words beside a replayed call are taken for the harness's filler, by design.
        await rig.check()
    assert check_ids(store, model).first_wrong is None


OTHERS = [
    True,
    False,
    None,
    -3,
    0.5,
    1e-7,
    10**20,
    [],
    {},
    [True, None, "it's", 'a"b', "é\n\\"],
    {"a b": {"c": [None]}},
]
STRINGS = [
    "",
    " ",
    "\ta\r\n",
    "it's",
    'say "hi"',
    "a\\nb\\",
    "a)\nb(",
    "<b>&amp;",
    "]]>",
    "True",
    "null",
    "3",
    "{'a': 1}",
]
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", list: "array", dict: "object", str: "string"}


async def assert_reads_its_own_values(model, store):
    """Each kind of value, as the model's template writes it in a call, reaches the harness as it was meant."""
    others = OTHERS
    if model.family.name == "minimax-m3":  # Its template leaves a null out, and writes nothing for an empty list.
        others = [value for value in OTHERS if "None" not in str(value) and value not in ([], {})]
    meant = {f"typed-{number}": value for number, value in enumerate(others + STRINGS)}
    properties = {key: {"type": JSON_TYPES.get(type(value), "null")} for key, value in meant.items()}
    untyped = {f"any.{number}": value for number, value in enumerate(others)}
    meant |= untyped
    properties |= {key: {} for key in untyped}
    tool = {"name": TOOL.name, "parameters": {"type": "object", "properties": properties}}
    async with quick_rig(store, model) as rig:
        rig.engine.then(sampled(model, calling(1, meant)))
        reply = await (await rig.session()).chat([user("Go.")], tools=[Chat().tool(tool)])
        await rig.check()
    assert "tool_calls" in reply, reply
    (call,) = reply["tool_calls"]
    assert json.dumps(json.loads(call["function"]["arguments"]), sort_keys=True) == json.dumps(meant, sort_keys=True)
