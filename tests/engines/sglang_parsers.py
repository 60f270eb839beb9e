"""Runs in SGLang's environment: parses the replies on standard input with SGLang's own parsers."""

import json
import sys

from sglang.srt.entrypoints.openai.protocol import Tool
from sglang.srt.function_call.function_call_parser import FunctionCallParser
from sglang.srt.parser.reasoning_parser import ReasoningParser


def parse(text, tools, call_parser, reasoning_parser, in_reasoning):
    reasoning = ""
    if reasoning_parser:
        reasoning, text = ReasoningParser(reasoning_parser, force_reasoning=in_reasoning).parse_non_stream(text)
    text, calls = FunctionCallParser([Tool(**tool) for tool in tools], call_parser).parse_non_stream(text)
    return [reasoning or "", text or "", [[call.name, json.loads(call.parameters)] for call in calls]]


print(json.dumps([parse(**reply) for reply in json.load(sys.stdin)]))
