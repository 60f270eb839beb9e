"""Our reading of well-formed replies against SGLang's own parser for each family."""

import json
import subprocess
from pathlib import Path

import pytest

from recorder.messages import Tool
from recorder.turn import pack_ids
from tests.engines.conftest import OFFLINE, SGLANG
from tests.support.families import CASES
from tests.support.models import ROOT
from tests.support.oracle import our_opening
from tests.support.processes import require_loopback_only
from tests.support.rig import user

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


def as_sglang_wants_it(text):
    """Two spellings that the templates use, which we read and SGLang doesn't. `docs/models.md` lists them."""
    recipient_first = "to=functions.edit<|channel|>commentary json"
    if recipient_first in text:
        return (
            text.replace(f" {recipient_first}", "<|channel|>commentary to=functions.edit<|constrain|>json") + "<|call|>"
        )
    return text.lstrip("\n")


def replies():
    for name in PARSERS:
        case = CASES[name]
        in_reasoning = case.model.opens_reasoning(pack_ids(our_opening(case.model, [user("Hi")])))
        for kind, calls in REPLIES.items():
            calls, text = (calls[:1], "") if case.one_call else (calls, "Let me edit.")
            yield name, kind, case.calling(*calls, text=text, reasoning="I think so.", tool=TOOL), in_reasoning, calls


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
    for (name, kind, text, in_reasoning, calls), theirs in zip(asked, sglangs_readings(asked, tmp_path), strict=True):
        family = CASES[name].model.family
        parser = family.parser(family.reasoning, family.calls, {TOOL.name: TOOL.parameters}, in_reasoning)
        parser.feed(text)
        ours = parser.finish()
        assert [json.loads(call.arguments) for call in ours.calls] == calls
        expected = [ours.reasoning, ours.text, [[TOOL.name, arguments] for arguments in calls]]
        assert [theirs[0].strip(), theirs[1].strip(), theirs[2]] == expected, (name, kind)
