"""Prompts as JSON. Each usually begins with its session's last, whose text then needn't be written again."""

import msgspec
import numpy as np

from recorder.encoding import encode_json
from recorder.turn import TokenIds


class PromptWriter:
    """Writes prompts for one engine, and keeps each session's last until the session is released."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[TokenIds, bytes]] = {}

    def json(self, session_id: str, ids: TokenIds) -> msgspec.Raw:
        """The ids as a JSON array."""
        text = self._extended(session_id, ids) or encode_json(ids)
        self._last[session_id] = (ids, text)
        return msgspec.Raw(text)

    def release(self, session_id: str) -> None:
        """Forget a session's last prompt."""
        self._last.pop(session_id, None)

    def _extended(self, session_id: str, ids: TokenIds) -> bytes | None:
        """The last prompt's text with the new ids added, if `ids` only add to it."""
        if session_id not in self._last:
            return None
        last_ids, last_text = self._last[session_id]
        known = len(last_ids)
        if not (0 < known < len(ids) and np.array_equal(ids[:known], last_ids)):
            return None
        without_closing_bracket = memoryview(last_text)[:-1]
        without_opening_bracket = encode_json(ids[known:])[1:]
        return b",".join((without_closing_bracket, without_opening_bracket))
