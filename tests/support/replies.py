"""A reply with reasoning and one call, as each family writes it, for the tests that need no template.

tests/templates holds these spellings against the real templates.
"""

import json

from gateway.templates.families import FAMILIES

BY_NAME = {family.name: family for family in FAMILIES}
M3 = "]<]minimax[>["
ARGUMENTS = '{"cmd": JSON, "n": 3}'
NAMED = f'{{"name": "bash", "arguments": {ARGUMENTS}}}'
THINK = "<think>Hm.</think>"
MISTRAL_THINK = "[THINK]Hm.[/THINK]"
INKLING = (
    "<|content_thinking|>Hm.<|end_message|>",
    f'<|message_model|>bash<|content_invoke_tool_json|>{{"name":"bash","args":{ARGUMENTS}}}<|end_message|>',
    "",
)


def dsml(prefix, section):
    return (
        THINK,
        f'<{prefix}{section}>\n<{prefix}invoke name="bash">\n'
        f'<{prefix}parameter name="cmd" string="true">RAW</{prefix}parameter>\n'
        f'<{prefix}parameter name="n" string="false">3</{prefix}parameter>\n</{prefix}invoke>',
        f"\n</{prefix}{section}>",
    )


# The reasoning; the call; and what follows it, without which it is still a whole call.
# The value of `cmd` goes in place of JSON, as a JSON string, or of RAW, just as it is.
SPELLINGS = {
    "qwen3": (THINK, f"<tool_call>\n{NAMED}\n</tool_call>", ""),
    "qwen3.5": (
        THINK,
        "<tool_call>\n<function=bash>\n<parameter=cmd>\nRAW\n</parameter>\n<parameter=n>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
        "",
    ),
    "glm": (
        THINK,
        "<tool_call>bash<arg_key>cmd</arg_key><arg_value>RAW</arg_value><arg_key>n</arg_key><arg_value>3</arg_value>"
        "</tool_call>",
        "",
    ),
    "deepseek-v3.1": (
        THINK,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>bash<｜tool▁sep｜>{ARGUMENTS}<｜tool▁call▁end｜>",
        "<｜tool▁calls▁end｜>",
    ),
    "deepseek-v3.2": dsml("｜DSML｜", "function_calls"),
    "deepseek-v4": dsml("｜DSML｜", "tool_calls"),
    "deepseek-v4.1": dsml("｜DSML｜ ", "calls"),
    "kimi-k2": (
        THINK,
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.bash:0<|tool_call_argument_begin|>"
        f"{ARGUMENTS}<|tool_call_end|>",
        "<|tool_calls_section_end|>",
    ),
    "kimi-k3": (
        "<|open|>think<|sep|>Hm.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>",
        '<|open|>tools<|sep|><|open|>call tool="bash" index="1"<|sep|>'
        '<|open|>argument key="cmd" type="string"<|sep|>RAW<|close|>argument<|sep|>'
        '<|open|>argument key="n" type="number"<|sep|>3<|close|>argument<|sep|><|close|>call<|sep|>',
        "<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    "llama3": ("", f'{{"name": "bash", "parameters": {ARGUMENTS}}}', ""),
    "gpt-oss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f" to=functions.bash<|channel|>commentary json<|message|>{ARGUMENTS}",
        "",
    ),
    "inkling": INKLING,
    "inkling-2": ("<|message_model|>" + INKLING[0], *INKLING[1:]),
    "gemma4": ("<|channel>thought\nHm.\n<channel|>", '<|tool_call>call:bash{cmd:<|"|>RAW<|"|>,n:3}<tool_call|>', ""),
    "mistral": (MISTRAL_THINK, f"[TOOL_CALLS]bash[ARGS]{ARGUMENTS}", ""),
    "mistral-small-3.2": (MISTRAL_THINK, f"[TOOL_CALLS]bash[CALL_ID]call00000[ARGS]{ARGUMENTS}", ""),
    "mistral-nemo": ("", f'[TOOL_CALLS][{NAMED[:-1]}, "id": "call00000"}}]', ""),
    "minimax-m1": (THINK, f"<tool_calls>\n{NAMED}\n</tool_calls>", ""),
    "minimax-m2": (
        THINK,
        '<minimax:tool_call>\n<invoke name="bash">\n<parameter name="cmd">RAW</parameter>\n'
        '<parameter name="n">3</parameter>\n</invoke>',
        "\n</minimax:tool_call>",
    ),
    "minimax-m3": (
        "<mm:think>Hm.</mm:think>",
        f'{M3}<tool_call>\n{M3}<invoke name="bash">{M3}<cmd>RAW{M3}</cmd>{M3}<n>3{M3}</n>{M3}</invoke>',
        f"\n{M3}</tool_call>",
    ),
    "seed-oss": (
        "<seed:think>Hm.</seed:think>",
        "<seed:tool_call>\n<function=bash>\n<parameter=cmd>RAW</parameter>\n<parameter=n>3</parameter>\n</function>\n"
        "</seed:tool_call>",
        "",
    ),
    "muse": (
        " to=self<|message|>Hm.<|eom|><|start|>assistant",
        ' to=bash<|message|><atem:function_calls>\n<atem:invoke name="bash">\n'
        '<atem:parameter name="cmd">RAW</atem:parameter>\n<atem:parameter name="n">3</atem:parameter>\n</atem:invoke>',
        "\n</atem:function_calls>",
    ),
    "solar-open": (
        "<|think|>Hm.<|end|><|begin|>assistant",
        f"<|tool_calls|><|tool_call:begin|>call00000<|tool_call:name|>bash<|tool_call:args|>{ARGUMENTS}<|tool_call:end|>",
        "",
    ),
    "hunyuan-3": (
        "<think:opensource>Hm.</think:opensource>",
        "<tool_calls:opensource>\n<tool_call:opensource>bash<tool_sep:opensource>\n"
        "<arg_key:opensource>cmd</arg_key:opensource>\n<arg_value:opensource>RAW</arg_value:opensource>\n"
        "<arg_key:opensource>n</arg_key:opensource>\n<arg_value:opensource>3</arg_value:opensource>\n"
        "</tool_call:opensource>",
        "\n</tool_calls:opensource>",
    ),
    "apriel": (
        "Here are my reasoning steps:\nHm.\n[BEGIN FINAL RESPONSE]\n",
        f'<tool_calls>[{NAMED[:-1]}, "id": "call00000"}}]</tool_calls>',
        "",
    ),
    "nemotron-nano-2": (THINK, f"<TOOLCALL>[{NAMED}]</TOOLCALL>", ""),
    "gigachat-3.1": ("", f"<|function_call|>{NAMED}", ""),
    "minicpm5": (THINK, '<function name="bash"><param name="cmd">RAW</param><param name="n">3</param></function>', ""),
    "lfm2": (THINK, "<|tool_call_start|>[bash(cmd=JSON, n=3)]<|tool_call_end|>", ""),
    "olmo3": ("", "<function_calls>bash(cmd=JSON, n=3)</function_calls>", ""),
    "functionary-3.1": ("", f"<function=bash>{ARGUMENTS}</function>", ""),
}


def written_call(family, cmd="ls"):
    """A call of `bash` with the arguments `cmd`, and 3 for `n`."""
    _, call, ending = SPELLINGS[family]
    if "RAW" in call:
        return call.replace("RAW", cmd) + ending
    return call.replace("JSON", json.dumps(cmd, ensure_ascii=False)) + ending


def written_reply(family, cmd="ls"):
    return SPELLINGS[family][0] + written_call(family, cmd)


def parse(family, pieces, schemas, in_reasoning=False):
    """The result, after making sure that what was streamed is a beginning of it."""
    family = BY_NAME[family]
    parser = family.parser(family.reasoning, family.calls, schemas, in_reasoning and family.reasoning is not None)
    deltas = [delta for piece in pieces for delta in parser.feed(piece)]
    parsed = parser.finish()
    for kind in ("reasoning", "text"):
        assert getattr(parsed, kind).startswith("".join(delta.text for delta in deltas if delta.kind == kind))
    return parsed


def odd_characters(draw, count):
    """Characters from ASCII, with its controls, and from the rest of Unicode below the surrogates or above them."""
    ranges = [range(128), range(128), range(128, 0xD800), range(0xE000, 0x110000)]
    return [chr(draw.choice(each)) for each in draw.choices(ranges, k=count)]
