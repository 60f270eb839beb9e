"""Everything that the gateway knows of a model's text, loaded once."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from gateway.errors import InvalidRequest, SetupError
from gateway.templates.families import UNKNOWN, UNKNOWN_THINKING, Family, find_family
from gateway.templates.files import ModelFiles, load_model_files
from gateway.templates.images.runs import image_runs
from gateway.templates.inputs import OWN_VARIABLES, Template, TemplateCaller, TemplateInputs
from gateway.templates.kinds import KindFinder
from gateway.templates.parsers.base import Parser
from gateway.templates.renderer import Renderer
from gateway.templates.round_trip import detect_family
from gateway.templates.vocabulary import Vocabulary
from recorder.messages import Message, Schemas
from recorder.sources import Source
from recorder.turn import TokenIds

_GENERATION_PROMPT_TOKENS = 32  # Enough to hold an opening reasoning tag and the whitespace after it.
log = logging.getLogger("tokentape")

# Some of Kimi K2's templates number the calls themselves and queue the numbers in a list. No sandbox lets a template
# change a list, that of transformers included. They are made to print the ids that the model gave its calls instead.
_KIMI_QUEUE = "tool_response_queue.ids.append(formatted_id)"
_KIMI_MENDS = {
    _KIMI_QUEUE: "none",
    "{{ formatted_id }}": "{{ tool_call['id'] }}",
    "{{ tool_call_id }}": "{{ message['tool_call_id'] }}",
}


class ChatModel:
    """A model's vocabulary, template and family together: all that it takes to write prompts and read replies.

    Args:
        files: What was read from the model's folder.
        family: A family's name, or `module:attribute`. By default the family is recognised from the template,
            or else worked out from what the template writes.
    """

    def __init__(self, files: ModelFiles, family: str | None = None) -> None:
        self.files = files
        self.vocabulary = Vocabulary(files)
        self._adopt(find_family(files.template, family))
        self.is_family_detected = family is None and self.family in (UNKNOWN, UNKNOWN_THINKING)
        if self.is_family_detected:
            self._adopt(detect_family(self.family, self.template, self.renderer))
        self.images = image_runs(files.vision, self.vocabulary.added, self.vocabulary.encode)
        self.kinds = KindFinder(self.vocabulary, self.family, self.stop_ids)
        self.digest = hashlib.sha256(b"\0".join(self.kept_files().values())).hexdigest()[:16]

    def kept_files(self) -> dict[str, bytes]:
        """Get the files that a store keeps of the model, by name. They make a folder that `--model` accepts."""
        config = {key: value for key, value in self.files.tokenizer_config.items() if key != "chat_template"}
        return {
            "tokenizer.json": self.files.tokenizer_json,
            "tokenizer_config.json": json.dumps(config, indent=1).encode(),
            "chat_template.jinja": self.template.source.encode(),
        }

    def opens_reasoning(self, context: TokenIds) -> bool:
        """Tell whether a prompt's ids end with the tag that opens reasoning, as those of some templates do."""
        return self.family.reasoning is not None and self._ending(context).endswith(self.family.reasoning[0])

    def closes_reasoning(self, context: TokenIds) -> bool:
        """Tell whether a prompt's ids end with the tag that closes reasoning, as they do when thinking is off."""
        if not self.family.reasoning or any(self.family.before_answer):  # Such a family ends any message with that tag.
            return False
        return self._ending(context).endswith(self.family.reasoning[1])

    def _ending(self, context: TokenIds) -> str:
        return self.vocabulary.decode(context[-_GENERATION_PROMPT_TOKENS:].tolist()).rstrip()

    def parser(self, context: TokenIds, schemas: Schemas) -> Parser:
        """Make a parser for the reply to a prompt that ends with `context`, and offers the tools in `schemas`."""
        return self.family.parser(self.family.reasoning, self.family.calls, schemas, self.opens_reasoning(context))

    def check_arguments(self, arguments: Mapping[str, Any]) -> None:
        """Refuse template arguments that would have no effect, or that the template rejects."""
        for name in arguments:
            if name in OWN_VARIABLES or name not in self.template.variables:
                known = ", ".join(sorted(self.template.variables - {*OWN_VARIABLES})) or "none"
                raise InvalidRequest(f"template_args: the chat template takes no {name!r}. It reads: {known}.")
        if arguments:
            self.caller.render([Message("user", "Hello.")], TemplateInputs(arguments=arguments))

    def check_stop_ids(self, token_ids: Sequence[int]) -> None:
        """Refuse stop tokens that the model can't sample, since they were meant for another."""
        size = self.vocabulary.size
        for token_id in token_ids:
            if token_id >= size:
                raise InvalidRequest(f"sampling.stop_token_ids: {token_id} is outside the vocabulary of {size}.")

    def text_of(self, sampled: Sequence[int]) -> str:
        """Decode sampled ids, leaving out the stop token at their end."""
        if sampled and sampled[-1] in self.stop_ids:
            sampled = sampled[:-1]
        return self.vocabulary.decode(sampled)

    def _adopt(self, family: Family) -> None:
        """Set up everything that depends on the family."""
        self.family = family
        self.template = _servable_template(self.files, family)
        call_label = family.calls.label if family.calls else ""
        self.caller = TemplateCaller(self.template, self.vocabulary, call_label)
        self.stop_ids = self._find_stop_ids()
        stop_tokens = [token for token, token_id in self.vocabulary.added.items() if token_id in self.stop_ids]
        self.renderer = Renderer(self.caller, [*stop_tokens, *family.closers])

    def _find_stop_ids(self) -> frozenset[int]:
        added = self.vocabulary.added
        turn_enders = self.family.stop_tokens or self._token_after_a_reply()
        tokens = [*turn_enders, self.files.special_tokens.get("eos_token")]
        stop_ids = self.files.eos_ids | {added[token] for token in tokens if token in added}
        if not stop_ids:
            raise SetupError(f"The model {self.files.name!r} names no token that ends a turn. Give its --family.")
        return stop_ids

    def _token_after_a_reply(self) -> list[str]:
        """The added token that the template writes straight after a reply. The list is empty if there is none."""
        reply = Message("assistant", "z9z")
        text = self.caller.render([Message("user", "Hello."), reply, Message("user", "Hello.")], TemplateInputs())
        _, _, after_reply = text.partition(reply.text)
        first_id = self.vocabulary.encode(after_reply.lstrip())[:1]
        return [token for token, token_id in self.vocabulary.added.items() if token_id in first_id]


def _servable_template(files: ModelFiles, family: Family) -> Template:
    """Compile the model's template, mended if it can't render calls, and with tools added if it ignores them."""
    source = files.template
    if _KIMI_QUEUE in source:
        log.info("The chat template of %s can't render calls in a sandbox, so Tokentape mends it.", files.name)
        for fault, mend in _KIMI_MENDS.items():
            source = source.replace(fault, mend)
    own = Template(source, files.special_tokens)
    if not family.tool_template:
        return own
    preamble = resources.files("gateway.templates").joinpath(family.tool_template).read_text("utf-8")
    if "tools" in own.variables & Template(preamble, {}).variables:  # Both would describe them.
        return own
    log.info(
        "The chat template of %s ignores tools or their calls, so Tokentape's own tool template adds them.", files.name
    )
    return Template(preamble + source, files.special_tokens)


class Vocabularies(dict[str, Vocabulary]):
    """The vocabularies of a store's sessions, by digest. Each is loaded from the store's copy on first use."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def adopt(self, served: ChatModel | None) -> None:
        """Use the vocabulary that a gateway has already loaded, since loading it again would hold up every thread."""
        if served:
            self[served.digest] = served.vocabulary

    def __missing__(self, digest: str) -> Vocabulary:
        return self.setdefault(digest, Vocabulary(load_model_files(str(self._source.model_folder(digest)))))
