"""Everything that the gateway knows of a model's text, loaded once."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from gateway.errors import InvalidRequest, SetupError
from gateway.templates.families import find_family
from gateway.templates.files import ModelFiles
from gateway.templates.inputs import OWN_VARIABLES, TemplateCaller, TemplateInputs
from gateway.templates.parsers.base import Parser
from gateway.templates.renderer import Renderer
from gateway.templates.sandbox import Template
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import Message, Schemas
from recorder.turn import TokenIds

log = logging.getLogger("tokentape")

_GENERATION_PROMPT_TOKENS = 8  # Enough to hold an opening reasoning tag and the whitespace after it.


class ChatModel:
    def __init__(self, files: ModelFiles, family: str | None = None) -> None:
        self.files = files
        self.family = find_family(files.template, family)
        self.vocabulary = Vocabulary(files)
        self.template = self._template_with_tools()
        self.caller = TemplateCaller(
            self.template, self.vocabulary, self.family.calls.label if self.family.calls else ""
        )
        added = self.vocabulary.added
        named = (*(self.family.stop_tokens or self._token_after_a_reply()), files.special_tokens.get("eos_token"))
        self.stop_ids = files.eos_ids | {added[token] for token in named if token in added}
        if not self.stop_ids:
            raise SetupError(f"The model {files.name!r} names no token that ends a turn. Give its --family.")
        stop_tokens = [token for token, token_id in added.items() if token_id in self.stop_ids]
        self.renderer = Renderer(self.caller, [*stop_tokens, *self.family.closers])
        self.digest = hashlib.sha256(b"\0".join(self.kept_files().values())).hexdigest()[:16]

    def kept_files(self) -> dict[str, bytes]:
        """What a store keeps of the model: a folder that `--model` accepts."""
        config = {key: value for key, value in self.files.tokenizer_config.items() if key != "chat_template"}
        return {
            "tokenizer.json": self.files.tokenizer_json,
            "tokenizer_config.json": json.dumps(config, indent=1).encode(),
            "chat_template.jinja": self.template.source.encode(),
        }

    def opens_reasoning(self, context: TokenIds) -> bool:
        """Whether a prompt leaves the model inside its reasoning, as some templates do."""
        ending = self.vocabulary.decode(context[-_GENERATION_PROMPT_TOKENS:].tolist())
        return self.family.reasoning is not None and ending.rstrip().endswith(self.family.reasoning[0])

    def parser(self, context: TokenIds, schemas: Schemas) -> Parser:
        return self.family.parser(self.family.reasoning, self.family.calls, schemas, self.opens_reasoning(context))

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Refuse template arguments that would have no effect, or that the template rejects."""
        for name in arguments:
            if name in OWN_VARIABLES or name not in self.template.variables:
                known = ", ".join(sorted(self.template.variables - {*OWN_VARIABLES})) or "none"
                raise InvalidRequest(f"template_args: the chat template takes no {name!r}. It reads: {known}.")
        if arguments:
            self.caller.render([Message("user", "Hello.")], TemplateInputs(arguments=arguments))

    def text_of(self, sampled: Sequence[int]) -> str:
        """The text of sampled ids, without the stop token."""
        return self.vocabulary.decode(sampled[:-1] if sampled and sampled[-1] in self.stop_ids else sampled)

    def _token_after_a_reply(self) -> list[str]:
        exchange = [Message("user", "Hello."), Message("assistant", "z9z"), Message("user", "Hello.")]
        after = self.vocabulary.encode(self.caller.render(exchange, TemplateInputs()).partition("z9z")[2].lstrip())
        return [token for token, token_id in self.vocabulary.added.items() if token_id in after[:1]]

    def _template_with_tools(self) -> Template:
        own = Template(self.files.template, self.files.special_tokens)
        if not self.family.tool_template or "tools" in own.variables:
            return own
        log.info("The chat template of %s ignores tools, so Tokentape's own tool template adds them.", self.files.name)
        preamble = resources.files("gateway.templates").joinpath(self.family.tool_template).read_text("utf-8")
        return Template(preamble + own.source, self.files.special_tokens)
