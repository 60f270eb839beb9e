"""Turns ids into reasoning and text while they are still being sampled, for sessions with live delivery."""

from collections.abc import Callable, Sequence

from tokenizers.decoders import DecodeStream

from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import Delta, Parser, unfinished

# The decoder holds ids back until they end in a whole character, and slows down quadratically while it does.
_LONGEST_BROKEN_RUN = 32


class LiveText:
    """Sends only what the finished reply is sure to begin with. The rest follows after the commit."""

    def __init__(
        self, model: ChatModel, new_parser: Callable[[], Parser], stops: Sequence[str], send: Callable[[Delta], None]
    ) -> None:
        self._model = model
        self._new_parser = new_parser
        self._stops = stops
        self._send = send
        self.has_sent = False
        self.start_over()

    def start_over(self) -> None:
        self.fed = 0
        self._parser = self._new_parser()
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._undecoded = 0
        self._held = ""
        self._ended = False

    def feed(self, token_ids: Sequence[int]) -> None:
        self.fed += len(token_ids)
        for token_id in token_ids:
            self._ended |= token_id in self._model.stop_ids or self._undecoded > _LONGEST_BROKEN_RUN
            if self._ended:
                return
            piece = self._decoder.step(self._model.vocabulary.tokenizer, token_id)
            self._undecoded = 0 if piece else self._undecoded + 1
            for delta in self._parser.feed(self._short_of_stop_strings(piece or "")):
                self.has_sent = True
                self._send(delta)

    def _short_of_stop_strings(self, piece: str) -> str:
        text = self._held + piece
        if any(stop in text for stop in self._stops):
            self._ended = True
            return ""
        cut = len(text) - max((unfinished(text, stop) for stop in self._stops), default=0)
        self._held = text[cut:]
        return text[:cut]
