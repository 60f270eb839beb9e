"""Encodes text and decodes ids, with one of two libraries.

fastokens is about 45 times faster than tokenizers, and is used for a vocabulary on which the two are seen to agree.
"""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from recorder.turn import TOKEN_ID, TokenIds, pack_ids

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


class Codec:
    """Encodes and decodes with a `tokenizers.Tokenizer`. It is the reference for `FastCodec`."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, text: str) -> TokenIds:
        """Get the ids of `text`, with no special tokens added around them."""
        # Unlike the tokenizer's `encode`, its batch call releases the GIL.
        return pack_ids(self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        """Get the text of `ids`, special tokens included."""
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))


def encode_in_pieces(codec: Codec, text: str) -> TokenIds:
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
