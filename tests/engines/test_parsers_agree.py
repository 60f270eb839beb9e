"""Our reading of well-formed replies against SGLang's own parser for each family."""

import json
import subprocess
from pathlib import Path

import pytest

from gateway.templates.checks import prints_whole
from gateway.templates.inputs import TemplateInputs
from gateway.templates.round_trip import calling, write_reply
from recorder.messages import Call, Message, Tool
from recorder.turn import pack_ids
from tests.engines.conftest import OFFLINE, SGLANG
from tests.support.families import CASES, COLLECTION
from tests.support.models import ROOT
from tests.support.oracle import our_opening
from tests.support.processes import require_loopback_only
from tests.support.rig import user
from tests.support.stand_ins import stand_in_model

pytestmark = pytest.mark.engines

PARSERS = {
    "qwen2_5": ("qwen", None),
    "qwen3": ("qwen", "qwen3"),
    "qwen3_coder": ("qwen3_coder", None),
    "qwen3_6": ("qwen3_coder", "qwen3"),
    "nemotron_3_nano": ("qwen3_coder", "nemotron_3"),
    "glm4moe": ("glm", "glm45"),
    "glm5_3": ("glm47", "glm45"),
    "deepseekv3_v5": ("deepseekv31", None),
    "deepseekv4_1_flash": ("deepseekv41", "deepseek-v41"),
    "kimi_k25_fixed": ("kimi_k2", "kimi_k2"),
    "llama3_1": ("llama3", None),
    "gptoss": ("gpt-oss", "gpt-oss"),
    # From llama.cpp's collection. SGLang has no parser for the other families there.
    "thinkingmachines-Inkling": ("inkling", "inkling"),
    "thinkingmachines-Inkling-2-Small": ("inkling2", "inkling"),
    "google-gemma-4-31B-it": ("gemma4", "gemma4"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("mistral", "mistral"),
    "unsloth-mistral-Devstral-Small-2507": ("mistral", None),
    "mistralai-Mistral-Nemo-Instruct-2407": ("mistral", None),
    "MiniMax-M2": ("minimax-m2", "minimax"),
    "MiniMax-M3": ("minimax-m3", "minimax-m3"),
    "deepseek-ai-DeepSeek-V3.2": ("deepseekv32", "deepseek-v3"),
    "deepseek-ai-DeepSeek-V4": ("deepseekv4", "deepseek-v4"),
    "Kimi-K2-Thinking": ("kimi_k2", "kimi_k2"),
    "Kimi-K3": ("kimi_k3", "kimi_k3"),
    "muse-glimmer": ("muse", "muse"),
    "tencent-Hy3": ("hunyuan", "hunyuan"),
    "openbmb-MiniCPM5-1B": ("minicpm5", "qwen3"),
    "GigaChat3.1-10B-A1.8B": ("gigachat3", None),
    "inclusionai-ling-3.0-flash": ("ling3", "ling3"),
    "poolside-Laguna-S-2.1": ("poolside_v1", "poolside_v1"),
}
TYPES = {"code": "string", "count": "integer", "ratio": "number", "flag": "boolean", "items": "array", "map": "object"}
TOOL = Tool("edit", "Edit.", {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}})
TYPED = {"count": 3, "ratio": 0.5, "flag": True, "items": [1, "a"], "map": {"k": None}}
REPLIES = {
    "typed": [TYPED],
    "no arguments": [{}],
    "parallel": [{"code": "café 日本"}, {"code": 'if a < b:\n    print("x")'}],
    "digits in a string": [{"code": "123"}],
    "outer whitespace": [{"code": "    return x \n"}],
}

SGLANG_ALTERS = {
    ("google-gemma-4-31B-it", "typed"): {"map": {"k": "None"}},
    ("MiniMax-M3", "typed"): {"items": ["1", "a"]},
    ("muse-glimmer", "digits in a string"): {"code": 123},
    ("MiniMax-M2", "outer whitespace"): {"code": "    return x "},
    ("MiniMax-M3", "outer whitespace"): {"code": "    return x"},
    ("poolside-Laguna-S-2.1", "outer whitespace"): {"code": "    return x "},
}
"""The arguments that SGLang reads otherwise than the template was given them."""


def as_sglang_wants_it(text):
    """Spellings that the templates use, which we read and SGLang doesn't."""
    recipient_first = "to=functions.edit<|channel|>commentary json"
    if recipient_first in text:
        return (
            text.replace(f" {recipient_first}", "<|channel|>commentary to=functions.edit<|constrain|>json") + "<|call|>"
        )
    text = text.replace(":opensource>", ">")  # SGLang would learn this suffix from Hy3's tokenizer, which isn't here.
    return text.replace("[TOOL_CALLS][", "[TOOL_CALLS] [").lstrip("\n")


def model_of(name):
    return CASES[name].model if name in CASES else stand_in_model(COLLECTION / f"{name}.jinja")


def sampled(name, text, calls):
    """The reply as the template writes it. Reasoning that the history opens, and the prompt doesn't, gets its tag."""
    model = model_of(name)
    made = tuple(Call(f"call0000{n}", TOOL.name, json.dumps(each)) for n, each in enumerate(calls))
    written = write_reply(model.renderer, Message("assistant", text, "I think so.", made), TemplateInputs((TOOL,))).text
    if written.startswith("I think so.") and not opens_reasoning(model):
        return f"{model.family.reasoning[0]}\n{written}"
    if not opens_reasoning(model):  # DeepSeek V3.2's prompt has this tag already.
        return written.removeprefix("</think>")
    return written


def opens_reasoning(model):
    return model.opens_reasoning(pack_ids(our_opening(model, [user("Hi")])))


def replies():
    for name in PARSERS:
        model = model_of(name)
        for kind, calls in REPLIES.items():
            calls = calls if prints_whole(model, calling(model.family, 1, 2)) else calls[:1]
            if (name, kind) == ("MiniMax-M3", "typed"):  # Its template leaves out a null.
                calls = [TYPED | {"map": {"k": "v"}}]
            wordy = Message("assistant", "Let me edit.", "I think so.", calling(model.family, 1).calls)
            text = wordy.text if prints_whole(model, wordy) else ""
            yield name, kind, sampled(name, text, calls), opens_reasoning(model), calls


def sglangs_readings(asked, home):
    require_loopback_only()
    tools = [{"type": "function", "function": {"name": TOOL.name, "parameters": TOOL.parameters}}]
    jobs = [
        {"text": as_sglang_wants_it(text), "tools": tools, "in_reasoning": in_reasoning}
        | dict(zip(("call_parser", "reasoning_parser"), PARSERS[name], strict=True))
        for name, _, text, in_reasoning, _ in asked
    ]
    command = [ROOT / ".venvs/sglang/bin/python", Path(__file__).with_name("sglang_parsers.py")]
    environment = OFFLINE | SGLANG[2] | {"HOME": str(home)}
    output = subprocess.check_output(command, input=json.dumps(jobs), env=environment, cwd=home, text=True)
    return json.loads(output.splitlines()[-1])


def test_sglang_reads_each_familys_replies_as_we_do(tmp_path):
    asked = list(replies())
    disagreements = {}
    for (name, kind, text, in_reasoning, calls), theirs in zip(asked, sglangs_readings(asked, tmp_path), strict=True):
        family = model_of(name).family
        parser = family.parser(family.reasoning, family.calls, {TOOL.name: TOOL.parameters}, in_reasoning)
        parser.feed(text)
        ours = parser.finish()
        assert [json.loads(call.arguments) for call in ours.calls] == calls, (name, kind)
        altered = SGLANG_ALTERS.get((name, kind), {})
        expected = [ours.reasoning, ours.text, [[TOOL.name, arguments | altered] for arguments in calls]]
        if [theirs[0].strip(), theirs[1].strip(), theirs[2]] != expected:
            disagreements[name, kind] = text, theirs, expected
    print(*disagreements.items(), sep="\n")
    assert disagreements == {}
