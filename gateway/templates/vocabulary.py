"""Encodes text so that a control token which is merely quoted in a message, such as `<|im_end|>`, stays text.

A tokenizer finds its added tokens first, and normalises what lies between them afterwards. So `guard` puts a secret
mark inside each quoted token, and a first normalising step takes the mark out again. The quoted token is then
encoded with its neighbours like any other text. Text that quotes no token isn't touched at all.
"""

import bisect
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, normalizers

from gateway.errors import SetupError
from gateway.templates.codec import Codec, encode_in_pieces, fastest
from gateway.templates.files import ModelFiles
from recorder.turn import TokenIds

_MARK = secrets.token_hex(8)  # Letters and digits, so that no template filter changes it.


class Vocabulary:
    """A model's tokenizer, with guards for text that must not form control tokens.

    Attributes:
        tokenizer: The `tokenizers.Tokenizer`.
        added: The ids of the added tokens, by their text. Control tokens are among these.
        size: How many ids the model has embeddings for.
    """

    def __init__(self, files: ModelFiles) -> None:
        self.tokenizer = _load_tokenizer(files)
        self.codec = Codec(self.tokenizer)
        added = self.tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.size: int = files.vocabulary_size or self.tokenizer.get_vocab_size()
        special = {token.content for token in added.values() if token.special} | {*files.special_tokens.values()}
        special |= {token for token, token_id in self.added.items() if token_id >= self.size}  # No model can read them.
        special |= {*getattr(files.vision, "reserved", ())}  # Not every tokenizer flags its image placeholders.
        self._special = _first_characters(special & self.added.keys())
        self._any_added = _first_characters(self.added)

    def guard(self, text: str) -> str:
        """Keep the tokens that are flagged special from forming in `text`."""
        return self._special.sub(_marked, text)

    def guard_all(self, text: str) -> str:
        """Keep every added token from forming in `text`, also those not flagged special, such as `<tool_call>`."""
        return self._any_added.sub(_marked, text)

    def speed_up(self) -> None:
        """Switch to fastokens, if it agrees on this vocabulary. Finding that out takes a second or two."""
        sample = "".join(f"{token}{token} a \n{token}\n " for token in self.added)
        self.codec = fastest(self.tokenizer, [sample, self.guard(sample), self.guard_all(sample)])

    def encode(self, text: str) -> TokenIds:
        """Get the ids of `text`. Any added token in it that wasn't guarded becomes that token."""
        return encode_in_pieces(self.codec, text)

    def decode(self, ids: Sequence[int]) -> str:
        """Get the text of `ids`, special tokens included."""
        return self.codec.decode(ids)

    def count_through(self, ids: Sequence[int], text: str) -> int:
        """Count the ids up to and including the one that first completes `text`, or all of them if none does."""
        token_id = self.added.get(text)
        if token_id is not None and token_id in ids:
            return ids.index(token_id) + 1
        return bisect.bisect_left(range(len(ids)), True, key=lambda count: text in self.decode(ids[:count]))


def hide_tags(text: str) -> str:
    """Keep a template from recognising any tag in `text`. The model still reads it, as ordinary text."""
    return text.replace("<", "<" + _MARK)


def unguarded(text: str) -> str:
    """Take the guards' marks out of rendered text, so that it can be shown or parsed."""
    return text.replace(_MARK, "")


def _marked(first_character: re.Match[str]) -> str:
    return first_character[0] + _MARK


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token, so that tokens which overlap in a text are all found."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if len(token) > 1 and not token.isspace():  # Some vocabularies add runs of whitespace, which control nothing.
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
    alternatives = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(alternatives) or "(?!)")  # The latter matches nothing.


def _load_tokenizer(files: ModelFiles) -> Any:
    """Load the tokenizer so that it finds added tokens in the raw text, and only then removes the guards' marks."""
    try:
        document = msgspec.json.decode(files.tokenizer_json, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(document["added_tokens"])
        if b"Prepend" not in bytes(document["normalizer"]):  # Prepend makes normalised tokens match differently.
            added = [token | {"normalized": False} for token in added]
        tokenizer = Tokenizer.from_buffer(msgspec.json.encode({**document, "added_tokens": added}))
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise SetupError(f"Can't load tokenizer.json of the model {files.name!r}: {error}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    # tokenizer_config.json may declare added tokens that tokenizer.json lacks.
    known = {token["content"] for token in added}
    declared = files.tokenizer_config.get("added_tokens_decoder", {})
    in_order = [declared[token_id] for token_id in sorted(declared, key=int)]
    missing = [token for token in in_order if token["content"] not in known]
    tokenizer.add_tokens([AddedToken(**token | {"normalized": False}) for token in missing])
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *own])
    return tokenizer
