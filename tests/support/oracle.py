"""transformers' rendering, as the standard that ours is held to, and conversations to compare them on."""

import json
from collections import Counter
from functools import cache

import pytest

from gateway.apis.chat import ChatCompletions
from gateway.apis.reader import BodyReader
from gateway.templates.inputs import TemplateInputs
from tests.support.rig import TOOLS, user


@cache
def oracle(folder):
    return pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(folder)


def neutral(messages, tools=TOOLS):
    """OpenAI-style messages as the gateway reads them. Arguments may be objects, as templates want them."""
    sent = json.loads(json.dumps(messages))
    for call in (call["function"] for message in sent for call in message.get("tool_calls", ())):
        call["arguments"] = call["arguments"] if isinstance(call["arguments"], str) else json.dumps(call["arguments"])
    return ChatCompletions(json.dumps({"messages": sent, "tools": tools}).encode(), BodyReader()).request


def their_ids(model, messages, tools=TOOLS, **arguments):
    return oracle(model.files.name).apply_chat_template(
        messages, tools=tools or None, chat_template=model.template.source, add_generation_prompt=True,
        return_dict=False, **arguments,
    )  # fmt: skip


def our_opening(model, messages, tools=TOOLS, **arguments):
    request = neutral(messages, tools)
    text = model.renderer.opening(request.messages, TemplateInputs(request.tools, arguments), Counter())
    return model.vocabulary.encode(text).tolist()


def our_seam(model, history, new, tools=TOOLS, **arguments):
    request = neutral(history + new, tools)
    before, added = request.messages[: len(history)], request.messages[len(history) :]
    text = model.renderer.seam(before, added, TemplateInputs(request.tools, arguments), Counter())
    return model.vocabulary.encode(text).tolist()


def calling(*ids):
    calls = [{"id": id, "type": "function", "function": {"name": "bash", "arguments": {"cmd": id}}} for id in ids]
    return {"role": "assistant", "content": "", "reasoning_content": "Let me look.", "tool_calls": calls}


def result(id):
    return {"role": "tool", "tool_call_id": id, "name": "bash", "content": f"  output of {id}: café 日本\n"}


SYSTEM = {"role": "system", "content": "Be brief."}
PAST = [SYSTEM, user("What is here?"), calling("call0"), result("call0")]
ANSWER = {"role": "assistant", "content": "Two files.", "reasoning_content": "I see them."}
SITUATIONS = {
    "tool result": ([*PAST, calling("call1")], [result("call1")]),
    "parallel results": ([*PAST, calling("call1", "call2")], [result("call1"), result("call2")]),
    "user turn": ([*PAST, ANSWER], [user("And now?\n")]),
    "late system message": ([*PAST, ANSWER], [{"role": "system", "content": "Time is short."}, user("Go on.")]),
    "cut turn": ([*PAST, ANSWER | {"content": "Two fi"}], [user("Go on.")]),
}
