"""The work of answering a request, which its retries share."""

import asyncio
import secrets
import time
from collections.abc import Iterable
from itertools import groupby

from gateway.errors import InvalidRequest
from gateway.request import Request
from recorder.turn import RequestMark, Turn


class Attempt:
    """It runs while anyone waits for it. Once its commit has begun it can't be stopped."""

    result: asyncio.Future[tuple[Turn, ...]]

    def __init__(self, mark: RequestMark, created_at: float | None = None) -> None:
        self.mark = mark
        self.created_at = created_at or time.time()
        self.prompt_tokens = 0
        self.engine_seconds = 0.0
        self.waiting = 0
        self.delayed = False
        """The gateway is holding or retrying it, so a hang-up isn't the policy's doing."""
        self.committing = False
        self._stopped = False

    @property
    def turns(self) -> tuple[Turn, ...]:
        """Empty unless it has been committed."""
        return self.result.result() if self.result.done() and not self.failed else ()

    @property
    def failed(self) -> bool:
        return self._stopped or (self.result.done() and (self.result.cancelled() or bool(self.result.exception())))

    def stop(self) -> None:
        if not self.committing:
            self._stopped = self.result.cancel() or self._stopped


class Attempts:
    """The latest attempt at each distinct request of a session."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._by_digest: dict[str, Attempt] = {}
        self._by_key: dict[str, Attempt] = {}
        for mark, answers in groupby(turns, key=lambda turn: turn.request):
            recorded = tuple(answers)
            attempt = self.add(Attempt(mark, recorded[0].created_at))
            attempt.result = asyncio.Future()
            attempt.result.set_result(recorded)

    def add(self, attempt: Attempt) -> Attempt:
        self._by_digest[attempt.mark.digest] = attempt
        if attempt.mark.idempotency_key:
            self._by_key[attempt.mark.idempotency_key] = attempt
        return attempt

    def retried_by(self, request: Request, digest: str) -> Attempt | None:
        """The attempt whose reply this request is owed, if it is a retry and that attempt hasn't failed."""
        attempt = self._by_key.get(request.idempotency_key or "")
        if attempt and attempt.mark.digest != digest:
            raise InvalidRequest("This Idempotency-Key came with a different request before. Send a new key.")
        if request.is_retry and not request.idempotency_key:
            attempt = self._by_digest.get(digest)
        return None if attempt is None or attempt.failed else attempt


def new_mark(request: Request, digest: str) -> RequestMark:
    return RequestMark(
        secrets.token_hex(12), digest, request.idempotency_key, request.purpose, bool(request.instructions)
    )
