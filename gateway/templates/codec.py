"""Text to ids and back. fastokens is about 45 times faster than tokenizers, and is used where it is seen to agree."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from recorder.turn import TOKEN_ID, TokenIds, pack_ids

log = logging.getLogger("tokentape")

_AWKWARD = (
    " Hello, world!  It's 12345.678 o'CLOCK; we'LL see .\n",
    "def f(x):\r\n\tif x:\n        return {'a': [1, 2]}  \n\n\n",
    "caf\u00e9 cafe\u0301 \u212b \ufb01 \u0130 \u00a0\u3000\u200b\u2028\ufeff\ufffd\x00\x1b[0m\x85",
    "日本語のテキスト、한국어, Русский, العربية, हिन्दी, ไทย ١٢٣ 🦜👩\u200d👧",
    " " * 300 + "a" * 300 + "=" * 300 + "\n" * 300 + "7" * 300,
)


class Codec:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def encode(self, text: str) -> TokenIds:
        # Unlike `encode`, the batch call releases the GIL.
        return pack_ids(self.tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))


class FastCodec(Codec):
    def __init__(self, tokenizer: Any) -> None:
        import fastokens

        super().__init__(tokenizer)
        self._fast = fastokens.Tokenizer.from_json_str(tokenizer.to_str())

    def encode(self, text: str) -> TokenIds:
        try:
            return np.frombuffer(self._fast.encode_batch_flat([text])[0], TOKEN_ID)
        except ValueError:  # Its regular expressions have limits that tokenizers' don't.
            return super().encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._fast.decode(ids, skip_special_tokens=False))


def fastest(plain: Codec, samples: Sequence[str]) -> Codec:
    """Decoding is also compared on ids that make no text: broken characters, and ids past the vocabulary's end."""
    size, texts = plain.tokenizer.get_vocab_size(), ("", *_AWKWARD, *samples)
    runs = [*(plain.encode(text).tolist() for text in texts), [*range(min(size, 600))], [*range(size + 1, 0, -97)]]
    try:
        fast = FastCodec(plain.tokenizer)
        if all(np.array_equal(fast.encode(text), plain.encode(text)) for text in texts) and all(
            fast.decode(ids) == plain.decode(ids) for ids in runs
        ):
            return fast
        problem = "it disagrees on this vocabulary"
    except (ImportError, ValueError) as error:
        problem = str(error)
    log.info("Text is encoded with tokenizers, which is slower. fastokens can't be used: %s.", problem)
    return plain
