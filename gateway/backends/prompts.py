"""A session's prompts as JSON. Each usually begins with the last, whose text then needn't be written again."""

import msgspec
import numpy as np

from recorder.encoding import encode_json
from recorder.turn import TokenIds, pack_ids


class PromptWriter:
    def __init__(self) -> None:
        self._ids, self._text = pack_ids(()), b"[]"

    def json(self, ids: TokenIds) -> msgspec.Raw:
        known = len(self._ids)
        if 0 < known < len(ids) and np.array_equal(ids[:known], self._ids):
            self._text = b",".join((memoryview(self._text)[:-1], encode_json(ids[known:])[1:]))
        else:
            self._text = encode_json(ids)
        self._ids = ids
        return msgspec.Raw(self._text)
