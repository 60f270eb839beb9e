"""Encodes text so that a control token which is merely quoted in a message, such as `<|im_end|>`, stays text.

A tokenizer finds its added tokens first, and normalises what lies between them afterwards. So `guard` puts a secret
mark inside each quoted token, and a first normalising step takes the mark out again. The quoted token is then
encoded with its neighbours like any other text. Text that quotes no token isn't touched at all.
"""

import bisect
import logging
import re
import secrets
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers

from gateway.errors import SetupError
from gateway.templates.files import ModelFiles
from recorder.turn import TOKEN_ID, TokenIds, pack_ids

_MARK = secrets.token_hex(8)  # Letters and digits, so that no template filter changes it.
log = logging.getLogger("tokentape")

_BLOCK = 1 << 16
_MARGINS = range(64, 72)  # In tokens. There are several, since a cut may fall inside a character.

_AWKWARD = (
    " Hello, world!  It's 12345.678 o'CLOCK; we'LL see .\n",
    "def f(x):\r\n\tif x:\n        return {'a': [1, 2]}  \n\n\n",
    "caf\u00e9 cafe\u0301 \u212b \ufb01 \u0130 \u00a0\u3000\u200b\u2028\ufeff\ufffd\x00\x1b[0m\x85",
    "日本語のテキスト、한국어, Русский, العربية, हिन्दी, ไทย ١٢٣ 🦜👩\u200d👧",
    " " * 300 + "a" * 300 + "=" * 300 + "\n" * 300 + "7" * 300,
)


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
        return _encode_in_pieces(self.codec, text)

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


class Codec:
    """Encodes and decodes with a `tokenizers.Tokenizer`. It is the reference for `FastCodec`.

    fastokens is about 45 times faster than tokenizers, and is used for a vocabulary on which the two are seen to agree.
    """

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, text: str) -> TokenIds:
        """Get the ids of `text`, with no special tokens added around them."""
        # Unlike the tokenizer's `encode`, its batch call releases the GIL.
        return pack_ids(self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Get the text of `ids`, special tokens included."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))


def _encode_in_pieces(codec: Codec, text: str) -> TokenIds:
    """Encode `text`, and cut any long run in it, such as a million spaces, between two of its tokens.

    A tokenizer merges such a run as one word, at 45 bytes and a heap's operation for each character. Each cut leaves a
    margin of tokens, which the next piece encodes again, so the ids are those of the whole.
    """
    if len(text) < 2 * _BLOCK:
        return codec.encode(text)
    encode = lru_cache(maxsize=8)(codec.encode)  # The pieces of a run are mostly equal.
    pieces = []
    start = 0
    for end in range(_BLOCK, len(text), _BLOCK):
        block = text[end - _BLOCK : end]
        if not (block.isspace() or block.split(maxsplit=1) == [block]):
            continue
        token_ids = encode(text[start:end])
        for margin in _MARGINS:
            tail = codec.decode(token_ids[-margin:].tolist())
            if text.endswith(tail, start, end) and np.array_equal(encode(tail), token_ids[-margin:]):
                pieces.append(token_ids[:-margin])
                start = end - len(tail)
                break
        else:  # This tokenizer changes the text, or puts a space before each piece.
            break
    return np.concatenate([*pieces, codec.encode(text[start:])])


class FastCodec(Codec):
    """Encodes and decodes with fastokens."""

    def __init__(self, tokenizer: Any) -> None:
        import fastokens

        super().__init__(tokenizer)
        self._fast = fastokens.Tokenizer.from_json_str(tokenizer.to_str())

    def encode(self, text: str) -> TokenIds:
        """Get the ids of `text`. Text that is beyond fastokens goes to tokenizers."""
        try:
            return np.frombuffer(self._fast.encode_batch_flat([text])[0], TOKEN_ID)
        except ValueError:  # Its regular expressions have limits that tokenizers' don't.
            return super().encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        """Get the text of `ids`, special tokens included."""
        return str(self._fast.decode(ids, skip_special_tokens=False))


def fastest(tokenizer: Any, samples: Sequence[str]) -> Codec:
    """Return a `FastCodec` if it agrees with the tokenizer on `samples` and on some awkward texts."""
    plain = Codec(tokenizer)
    try:
        fast = FastCodec(tokenizer)
        if _agree(fast, plain, ("", *_AWKWARD, *samples)):
            return fast
        problem = "it disagrees on this vocabulary"
    except (ImportError, ValueError) as error:
        problem = str(error)
    log.info("Text is encoded with tokenizers, which is slower. fastokens can't be used: %s.", problem)
    return plain


def _agree(fast: Codec, plain: Codec, texts: Sequence[str]) -> bool:
    if not all(np.array_equal(fast.encode(text), plain.encode(text)) for text in texts):
        return False
    runs = [plain.encode(text).tolist() for text in texts]
    # Decoding is also compared on ids that make no text: parts of characters, and ids past the vocabulary's end.
    size = plain.tokenizer.get_vocab_size()
    runs.append(list(range(min(size, 600))))
    runs.append(list(range(size + 1, 0, -97)))
    return all(fast.decode(ids) == plain.decode(ids) for ids in runs)
