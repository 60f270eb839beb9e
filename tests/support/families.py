"""Each family's real templates, on its real vocabulary where one can be had and otherwise on a stand-in.

A stand-in is the start of Qwen's vocabulary with the family's own markers as added tokens. The splice cuts at an
added token, so that is enough to test it. It says nothing of a family's real ids, or of which are flagged special.
"""

import json
from dataclasses import dataclass
from functools import cache

from gateway.templates.inputs import TemplateInputs
from gateway.templates.round_trip import write_reply
from recorder.messages import Call, Message, Tool
from tests.support import models
from tests.support.models import add_tokens, built, byte_level_tokenizer, material, template_path, write_model
from tests.support.rig import SCHEMA

COLLECTION = models.ROOT / ".cache" / "templates"
"""llama.cpp's templates, which make test-templates and make test-engines download."""
THINK = "<think> </think>"
STAND_INS = {
    "glm": (
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|> <|image|>",
        f"{THINK} <tool_call> </tool_call> <tool_response> </tool_response> <arg_key> </arg_key> <arg_value>"
        " </arg_value> /nothink",
    ),
    "deepseek": (
        "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜> <｜deepseek_image｜>",
        f"{THINK} <｜User｜> <｜Assistant｜> <｜System｜> ｜DSML｜ <｜tool▁sep｜> "
        + " ".join(f"<｜tool▁{n}▁{end}｜>" for n in ("calls", "call", "outputs", "output") for end in ("begin", "end")),
    ),
    "kimi": (
        "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|> <|media_pad|>",
        f"{THINK} <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_end|>"
        " <|tool_call_argument_begin|>",
    ),
    "gpt-oss": ("<|return|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>", ""),
    "gemma": ("<eos> <bos> <start_of_turn> <end_of_turn>", ""),
}
LLAMA_SPECIAL = [
    f"<|{name}|>"
    for name in (
        *("begin_of_text", "end_of_text", "reserved_special_token_0", "reserved_special_token_1"),
        *("finetune_right_pad_id", "reserved_special_token_2", "start_header_id", "end_header_id"),
        *("eom_id", "eot_id", "python_tag"),
    )
]


@cache
def stand_in(name):
    def build(folder):
        ranks = {token: rank for token, rank in models.qwen_ranks().items() if rank < 20_000}
        merges = [models.last_merge(token, ranks) for token in sorted(ranks, key=ranks.get) if len(token) > 1]
        tokenizer = byte_level_tokenizer(ranks, merges, models.QWEN_SPLIT)
        special, plain = (tokens.split() for tokens in STAND_INS[name])
        add_tokens(tokenizer, special, plain)
        write_model(folder, tokenizer, template_path("qwen2"), eos_token=special[0], bos_token=special[1])

    return built(name, build)


@cache
def llama_folder():
    def build(folder):
        ranks = models.read_ranks(material("llama-models", "llama_models/llama3/tokenizer.model"))
        splits = ((token[:at], token[at:]) for token in ranks for at in range(1, len(token)))
        merges = [(left, right) for left, right in splits if left in ranks and right in ranks]
        merges.sort(key=lambda pair: (ranks[pair[0] + pair[1]], ranks[pair[0]], ranks[pair[1]]))
        split = models.QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
        tokenizer = byte_level_tokenizer(ranks, merges, split, ignore_merges=True)
        add_tokens(tokenizer, LLAMA_SPECIAL)
        write_model(folder, tokenizer, template_path("llama3_1"), bos_token=LLAMA_SPECIAL[0], eos_token="<|eot_id|>")

    return built("llama", build)


@dataclass(frozen=True)
class Case:
    template: str
    family: str
    vocabulary: str
    stop_after_call: str = "<|im_end|>"
    stop_after_text: str = "<|im_end|>"
    wraps_late_system: bool = False
    one_call: bool = False

    @property
    def folder(self):
        builders = {"qwen": models.qwen3_folder, "llama": llama_folder}
        return builders[self.vocabulary]() if self.vocabulary in builders else stand_in(self.vocabulary)

    @property
    def path(self):
        if self.vocabulary == "kimi":
            return material("miles-tito-tokenizers", f"miles_tito_tokenizers/templates/{self.template}.jinja")
        return template_path(self.template)

    @property
    def model(self):
        return models.chat_model(self.folder, self.path)

    def calling(self, *arguments, text="", reasoning="", tool=None):
        """A reply as the model would sample it: the template's own spelling of it, without the stop token."""
        tool = tool or Tool("bash", "Run a command.", SCHEMA)
        calls = tuple(Call(f"call0000{n}", tool.name, json.dumps(each)) for n, each in enumerate(arguments))
        return write_reply(
            self.model.renderer, Message("assistant", text, reasoning, calls), TemplateInputs((tool,))
        ).text


def cases(templates, *facts, **more):
    return {template: Case(template, *facts, **more) for template in templates.split()}


DEEPSEEK_END = ("<｜end▁of▁sentence｜>",) * 2
CASES = {
    **cases("qwen2_5", "qwen2.5", "qwen"),
    **cases("qwen3", "qwen3", "qwen"),
    **cases("qwen3_vl", "qwen2.5", "qwen", wraps_late_system=True),
    **cases("qwen3_coder qwen3_coder_next", "qwen3-coder", "qwen"),
    **cases("qwen3_5_think qwen3_5_nothink qwen3_6 qwen3_8", "qwen3.5", "qwen", wraps_late_system=True),
    **cases("nemotron_3_nano nemotron_3_super nemotron_3_5_lightning", "qwen3.5", "qwen"),
    **cases("glm4moe glm4_7 glm5 glm5_1 glm5_2 glm5_3", "glm", "glm", "<|observation|>", "<|user|>"),
    **cases("deepseekv3_v5 deepseekv3_v6", "deepseek-v3.1", "deepseek", *DEEPSEEK_END, wraps_late_system=True),
    **cases("deepseekv4_1_flash deepseekv4_1_flash_1017", "deepseek-v4.1", "deepseek", *DEEPSEEK_END),
    **cases("kimi_k25_fixed", "kimi-k2", "kimi"),
    **cases("llama3_1 llama3_2", "llama3", "llama", "<|eot_id|>", "<|eot_id|>", one_call=True),
    **cases("gptoss", "gpt-oss", "gpt-oss", "<|call|>", "<|return|>", wraps_late_system=True, one_call=True),
}
ONE_OF_EACH = {
    name: CASES[name]
    for name in (
        *("qwen2_5", "qwen3", "qwen3_coder", "qwen3_6", "nemotron_3_nano", "glm4moe", "glm5_3"),
        *("deepseekv3_v5", "deepseekv4_1_flash", "kimi_k25_fixed", "llama3_1", "gptoss"),
    )
}
DEEPSEEK_R1 = Case("deepseekv3", "deepseek-v3.1", "deepseek", *DEEPSEEK_END)
