"""Turns ids into reasoning and text while they are still being sampled, for sessions with live delivery."""

from collections.abc import Callable, Sequence

from tokenizers.decoders import DecodeStream

from gateway.request import Request
from gateway.sessions.open_session import OpenSession
from gateway.templates.model import ChatModel
from gateway.templates.parsers.base import Delta, Parser, unfinished

OnDelta = Callable[[Delta], None]

# The decoder holds ids back until they end in a whole character, and slows down quadratically while it does.
_LONGEST_BROKEN_RUN = 32


class LiveText:
    """Sends only what the finished reply is sure to begin with. The rest follows after the commit."""

    def __init__(self, model: ChatModel, new_parser: Callable[[], Parser], stops: Sequence[str], send: OnDelta) -> None:
        self._model = model
        self._new_parser = new_parser
        self._stops = stops
        self._send = send
        self._has_sent = False
        self._undecoded = 0
        self._start_over()

    def feed(self, token_ids: Sequence[int]) -> None:
        """Take newly sampled ids, and send whatever text they settle."""
        self._fed += len(token_ids)
        for token_id in token_ids:
            if token_id in self._model.stop_ids or self._undecoded > _LONGEST_BROKEN_RUN:
                self._has_ended = True
            if self._has_ended:
                return
            piece = self._decoder.step(self._model.vocabulary.tokenizer, token_id) or ""
            self._undecoded = 0 if piece else self._undecoded + 1
            for delta in self._parser.feed(piece):
                if delta.kind == "text" and self._stops:
                    delta = Delta("text", self._short_of_stop_strings(delta.text))
                if delta.text and not self._has_ended:
                    self._has_sent = True
                    self._send(delta)

    def rewind_to(self, token_ids: Sequence[int]) -> bool:
        """Forget what was fed after `token_ids`. That fails if the harness already has some text."""
        if self._fed <= len(token_ids):
            return True
        if self._has_sent:
            return False
        self._start_over()
        self.feed(token_ids)
        return True

    def _start_over(self) -> None:
        self._fed = 0
        self._parser = self._new_parser()
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._undecoded = 0
        self._held = ""
        self._has_ended = False

    def _short_of_stop_strings(self, piece: str) -> str:
        """Hold back an ending that may turn out to be the start of a stop string."""
        text = self._held + piece
        if any(stop in text for stop in self._stops):
            self._has_ended = True
            return ""
        cut = len(text) - max((unfinished(text, stop) for stop in self._stops), default=0)
        self._held = text[cut:]
        return text[:cut]


def live_text_for(
    model: ChatModel,
    session: OpenSession,
    request: Request,
    new_parser: Callable[[], Parser],
    stops: Sequence[str],
    send: OnDelta,
) -> LiveText | None:
    """What streams this reply as it is sampled. None if the reply is sent only after its commit.

    The text is read by a parser from `new_parser`, and goes to `send` unless it may be the start of one of `stops`.
    """
    if session.options.delivery != "live" or not request.stream or request.n > 1:
        return None
    return LiveText(model, new_parser, stops, send)
