"""Prompts as JSON. A session's prompt usually begins with its last, whose ids then needn't be written again."""

import msgspec
import numpy as np

from gateway.runtime.prefix import Prefix
from recorder.encoding import encode_json
from recorder.turn import TOKEN_ID, TokenIds

_MOST_KEPT_BYTES = 2_000_000


class PromptWriter:
    """Keeps the JSON of each session's last prompt, unless it is very long, until the session is released."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Prefix, bytes]] = {}

    def json(self, session_id: str, prompt: TokenIds) -> msgspec.Raw:
        """Write a prompt's ids as a JSON array."""
        packed = np.ascontiguousarray(prompt, TOKEN_ID).data.cast("B")
        known, text = self._last.pop(session_id, (None, b""))
        if not (known and known.size and known.begins(packed)):
            text = encode_json(prompt)
        elif known.size < len(packed):
            added = encode_json(np.frombuffer(packed[known.size :], TOKEN_ID))
            text = b",".join((memoryview(text)[:-1], added[1:]))
        if len(text) <= _MOST_KEPT_BYTES:
            self._last[session_id] = (Prefix(packed), text)
        return msgspec.Raw(text)

    def release(self, session_id: str) -> None:
        """Forget a session's last prompt."""
        self._last.pop(session_id, None)
