"""Text to ids and back, such that text which spells a control token stays text.

A tokenizer finds its added tokens first, and normalises what lies between them afterwards. So `guard` breaks
each spelled token with a secret mark, and a first normalising step takes the mark out again. The spelling is
then encoded with its neighbours like any other text, and text without one is not touched at all.
"""

import bisect
import re
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, normalizers

from gateway.errors import SetupError
from gateway.templates.codec import Codec, fastest
from gateway.templates.files import ModelFiles
from recorder.turn import TokenIds

_MARK = secrets.token_hex(8)  # Letters and digits, so that no template filter changes it.


class Vocabulary:
    def __init__(self, files: ModelFiles) -> None:
        self.tokenizer = _load_tokenizer(files)
        added = self.tokenizer.get_added_tokens_decoder()
        self.added: dict[str, int] = {token.content: token_id for token_id, token in added.items()}
        self.size: int = files.vocabulary_size or self.tokenizer.get_vocab_size()
        special = {token.content for token in added.values() if token.special} | {*files.special_tokens.values()}
        self._special = _first_characters(special & self.added.keys())
        self._any_added = _first_characters(self.added)
        self.codec = Codec(self.tokenizer)

    def guard(self, text: str) -> str:
        """Keep the tokens that are flagged special from forming in `text`."""
        return self._special.sub(_marked, text)

    def guard_all(self, text: str) -> str:
        """Keep every added token from forming in `text`."""
        return self._any_added.sub(_marked, text)

    def speed_up(self) -> None:
        """It takes a second or two, which is worth it for a gateway."""
        spelled = "".join(f"{token}{token} a \n{token}\n " for token in self.added)
        self.codec = fastest(Codec(self.tokenizer), [spelled, self.guard(spelled), self.guard_all(spelled)])

    def encode(self, text: str) -> TokenIds:
        return self.codec.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.codec.decode(ids)

    def count_through(self, ids: Sequence[int], text: str) -> int:
        """How many of `ids` it takes to spell `text` for the first time; all of them if they never do."""
        if (token_id := self.added.get(text)) is not None and token_id in ids:
            return ids.index(token_id) + 1
        return bisect.bisect_left(range(len(ids)), True, key=lambda count: text in self.decode(ids[:count]))


def unguarded(text: str) -> str:
    return text.replace(_MARK, "")


def _marked(first_character: re.Match[str]) -> str:
    return first_character[0] + _MARK


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token, so that overlapping spellings are all found."""
    rests: dict[str, list[str]] = {}
    for token in tokens:
        if len(token) > 1 and not token.isspace():  # Some vocabularies add runs of whitespace, which control nothing.
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()) or "(?!)")


def _load_tokenizer(files: ModelFiles) -> Any:
    try:
        document = msgspec.json.decode(files.tokenizer_json, type=dict[str, msgspec.Raw])
        added = msgspec.json.decode(document["added_tokens"])
        if bytes(document["normalizer"]).find(b"Prepend") < 0:  # Prepend makes normalised tokens match differently.
            added = [token | {"normalized": False} for token in added]
        tokenizer = Tokenizer.from_buffer(msgspec.json.encode({**document, "added_tokens": added}))
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise SetupError(f"Can't load tokenizer.json of the model {files.name!r}: {error}.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    known = {token["content"] for token in added}
    declared = sorted(files.tokenizer_config.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    tokenizer.add_tokens(
        [AddedToken(**token | {"normalized": False}) for _, token in declared if token["content"] not in known]
    )
    own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_MARK, ""), *own])
    return tokenizer
