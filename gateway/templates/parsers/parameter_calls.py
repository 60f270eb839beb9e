"""The call syntaxes whose arguments are written one by one between tags. Their types come from the tool's schema."""

from dataclasses import replace

from gateway.templates.parsers.argument_types import typed_as_python
from gateway.templates.parsers.call_tags import NAME, CallTags
from gateway.templates.parsers.calls import CallSyntax

_QUOTED_KEY = r'"(?P<key>[^"<>]++)"'


def _syntax(
    tags: CallTags, *, opener: str, spelling: tuple[str, str], style: str = "", section: tuple[str, str] = ("", "")
) -> CallSyntax:
    return CallSyntax(
        opener=opener, pattern=tags.pattern(), read=tags.read, spelling=spelling, argument_style=style, section=section
    )


def _key_and_value_tags(suffix: str = "") -> CallTags:
    """GLM's tags. Hunyuan uses them with a `suffix` on the name of each."""
    call, key, value = (name + suffix for name in ("tool_call", "arg_key", "arg_value"))
    return CallTags(
        call_start=f"<{call}>{NAME}",
        call_end=f"</{call}>",
        value_start=rf"<{key}>(?P<key>[^<>]++)</{key}>\s*+<{value}>",
        value_end=f"</{value}>",
    )


def _invoke_tags(prefix: str = "") -> CallTags:
    """The tags `invoke` and `parameter`, with a `prefix` on the name of each."""
    return CallTags(
        call_start=f'<{prefix}invoke name="{NAME}">',
        call_end=f"</{prefix}invoke>",
        value_start=f"<{prefix}parameter name={_QUOTED_KEY}>",
        value_end=f"</{prefix}parameter>",
    )


def _dsml(prefix: str, section: str, style: str) -> CallSyntax:
    """DeepSeek's markup. Its versions differ in the `prefix` of each tag, and in the tag around all of the calls."""
    value_start = f'<{prefix}parameter name={_QUOTED_KEY} string="(?:(?P<is_string>true)|false)">'
    return _syntax(
        replace(_invoke_tags(prefix), value_start=value_start),
        opener=f"<{prefix}invoke",
        spelling=(f'<{prefix}invoke name="NAME">\n', f"</{prefix}invoke>"),
        style=style,
        section=(f"<{prefix}{section}>\n", f"\n</{prefix}{section}>"),
    )


def _out_of_cdata(text: str, types: set[str]) -> object:
    if text.startswith("<![CDATA["):
        text = text.removeprefix("<![CDATA[").removesuffix("]]>")
    return typed_as_python(text, types)


QWEN_XML = _syntax(
    CallTags(
        call_start=rf"<tool_call>\s*+<function={NAME}>",
        call_end=r"</function>\s*+</tool_call>",
        value_start=r"<parameter=(?P<key>[^<>\n]++)>\n?+",
        value_end=r"\n?</parameter>",
        convert=typed_as_python,
    ),
    opener="<tool_call>",
    spelling=("<tool_call>\n<function=NAME>\n", "\n</function>\n</tool_call>"),
    style="qwen_xml",
)

SEED = _syntax(
    CallTags(
        call_start=rf"<seed:tool_call>\s*+<function={NAME}>",
        call_end=r"</function>\s*+</seed:tool_call>",
        value_start=r"<parameter=(?P<key>[^<>\n]++)>",
        value_end="</parameter>",
        convert=typed_as_python,
    ),
    opener="<seed:tool_call>",
    spelling=("<seed:tool_call>\n<function=NAME>\n", "\n</function>\n</seed:tool_call>"),
    style="qwen_xml",
)

GLM = _syntax(
    _key_and_value_tags(), opener="<tool_call>", spelling=("<tool_call>NAME", "</tool_call>"), style="glm_xml"
)

HUNYUAN = _syntax(
    replace(_key_and_value_tags(suffix=":opensource"), call_start=f"<tool_call:opensource>{NAME}<tool_sep:opensource>"),
    opener="<tool_call:opensource>",
    spelling=("<tool_call:opensource>NAME<tool_sep:opensource>\n", "</tool_call:opensource>"),
    section=("<tool_calls:opensource>\n", "\n</tool_calls:opensource>"),
)

DSML = _dsml("｜DSML｜ ", "calls", "deepseek_v4_1_xml")
DSML_V4 = _dsml("｜DSML｜", "tool_calls", "deepseek_xml")
DSML_V3_2 = _dsml("｜DSML｜", "function_calls", "deepseek_xml")

MINIMAX_M2 = _syntax(
    _invoke_tags(),
    opener="<invoke name=",
    spelling=('<invoke name="NAME">\n', "</invoke>"),
    style="minimax_xml",
    section=("<minimax:tool_call>\n", "\n</minimax:tool_call>"),
)

MUSE = _syntax(
    _invoke_tags("atem:"),
    opener="<atem:invoke",
    spelling=(' to=NAME<|message|><atem:function_calls>\n<atem:invoke name="NAME">\n', "</atem:invoke>"),
    section=("", "\n</atem:function_calls>"),
)

MINICPM = _syntax(
    CallTags(
        call_start=f'<function name="{NAME}">',
        call_end="</function>",
        value_start=f"<param name={_QUOTED_KEY}>",
        value_end="</param>",
        convert=_out_of_cdata,
    ),
    opener="<function name=",
    spelling=('<function name="NAME">', "</function>"),
)

KIMI_K3 = _syntax(
    CallTags(
        call_start=rf'<\|open\|>call tool="{NAME}" index="\d++"<\|sep\|>',
        call_end=r"<\|close\|>call<\|sep\|>",
        value_start=rf'<\|open\|>argument key={_QUOTED_KEY} type="(?:(?P<is_string>string)|\w++)"<\|sep\|>',
        value_end=r"<\|close\|>argument<\|sep\|>",
    ),
    opener="<|open|>call",
    spelling=('<|open|>call tool="NAME" index="1"<|sep|>', "<|close|>call<|sep|>"),
    style="kimi_k3_xml",
    section=("<|close|>response<|sep|><|open|>tools<|sep|>", "<|close|>tools<|sep|><|close|>message<|sep|>"),
)
