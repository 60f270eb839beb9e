"""Prompts as JSON. A session's prompt usually begins with its last, whose ids then needn't be written again."""

import msgspec
import numpy as np

from gateway.runtime.prefix import Prefix
from recorder.encoding import encode_json
from recorder.turn import TOKEN_ID, TokenIds

PromptJson = tuple[msgspec.Raw, ...]
"""Runs of ids with commas between them, such as `1,2` and `3`. Together they are encoded as one array, `[1,2,3]`."""

_MOST_KEPT_IDS = 500_000
_MOST_RUNS = 16  # With many small ones, the encoder would enlarge its buffer again and again.


class PromptWriter:
    """Keeps the JSON of each session's last prompt, unless it is very long, until the session is released."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Prefix, PromptJson]] = {}

    def json(self, session_id: str, prompt: TokenIds) -> PromptJson:
        """Write a prompt's ids, for a body that `encode_json` will encode."""
        packed = np.ascontiguousarray(prompt, TOKEN_ID).data.cast("B")
        known, runs = self._last.pop(session_id, (None, ()))
        if known and known.begins(packed):
            added = packed[known.size :]
        else:
            runs = ()
            added = packed
        if added:
            array = encode_json(np.frombuffer(added, TOKEN_ID))
            runs += (msgspec.Raw(array[1:-1]),)
        if len(runs) > _MOST_RUNS:
            runs = (msgspec.Raw(b",".join(runs)),)
        if len(prompt) <= _MOST_KEPT_IDS:
            self._last[session_id] = (Prefix(packed), runs)
        return runs

    def release(self, session_id: str) -> None:
        """Forget a session's last prompt."""
        self._last.pop(session_id, None)
