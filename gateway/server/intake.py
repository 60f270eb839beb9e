"""Takes an admitted request from its socket to its translation, and counts what is kept of it for the turn."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import msgspec
from starlette.requests import Request

from gateway import limits
from gateway.apis.reader import BodyReader
from gateway.apis.wire import Translation
from gateway.images.reading import ImageReader, has_attachments
from gateway.images.sent import task_length
from gateway.policy.policy import Policy
from gateway.runtime.pacing import Pacer
from gateway.server.budget import Claim, read_within, require_caller
from gateway.server.hints import with_hints
from gateway.sessions.open_session import OpenSession
from gateway.turn.images import roles_with_images
from gateway.turn.overrides import PassedOver
from recorder.requests import Kind, RequestRecord

_BYTES_A_VALUE = 64  # About what Python needs for an object, besides its content.


class Intake:
    """Reads and decodes the bodies of model routes."""

    def __init__(self, policy: Policy, largest_body: int) -> None:
        self._policy = policy
        self._largest_body = largest_body
        self._readers: WeakKeyDictionary[OpenSession, BodyReader] = WeakKeyDictionary()
        self._passed_over = PassedOver(policy.model)
        self._images = ImageReader(policy.model.images, roles_with_images(policy.model))
        self._pacer = Pacer()

    async def read(
        self, api: type[Translation], session: OpenSession, http: Request, claim: Claim, record: RequestRecord
    ) -> Translation:
        """Translate a request. Its body is let go, and from then on `claim` holds only what the translation keeps."""
        body = await read_within(claim, http, self._largest_body)
        if session.model_names.is_helpers(body):
            record.kind = Kind.HELPER
        if record.waits:
            await require_caller(http)
        if len(body) > limits.SMALL_BODY_BYTES:
            await asyncio.to_thread(limits.check_shape, body, limits.BODY_NESTING)
        await self._pacer.make_way()

        # Decoding can multiply a body. Nothing is awaited between this wait and `keep`, so one at most overdraws.
        await claim.wait_for_room()
        if session not in self._readers:
            self._readers[session] = BodyReader(session.tree)
        translation = api(body, self._readers[session])
        translation.request = session.model_names.label(with_hints(translation.request, http.headers))
        translation.request = self._passed_over.settle(translation.request, session.options.template_args)
        if has_attachments(translation.request):
            await self._read_images(translation, session, claim, len(body))
            return translation
        if claim.session_bytes <= limits.SMALL_BODY_BYTES:
            claim.keep(len(body), shared=0)
            return translation
        del body
        kept = _weight(translation)
        claim.keep(kept, shared=kept - self._ordinary_bytes(session))
        return translation

    async def _read_images(self, translation: Translation, session: OpenSession, claim: Claim, body_bytes: int) -> None:
        """The body is held while its images are read. Afterwards only the files of the new ones are."""
        del self._readers[session]  # It would keep the body, images and all, until the session's next request.
        weight = _weight(translation)
        claim.keep(weight + body_bytes, shared=weight + body_bytes)
        request = translation.request
        in_the_task = 0 if request.continues else task_length(session.tree, request.messages)
        translation.request = await self._images.read(request, session.album, in_the_task, self._policy.context_length)
        kept = weight + sum(len(file.data) for file in translation.request.new_images)
        claim.keep(kept, shared=kept - self._ordinary_bytes(session))

    @contextmanager
    def tidying_up(self, session: OpenSession, claim: Claim) -> Iterator[None]:
        """Answer a request in this block. It is remembered, to speed up the next, only if it was an ordinary turn."""
        turns_before = len(session.tree)
        try:
            yield
        finally:
            if claim.is_oversized:
                session.forget_last_match()
            if claim.is_oversized or len(session.tree) == turns_before:
                self._readers.pop(session, None)

    def _ordinary_bytes(self, session: OpenSession) -> int:
        """The most that a prompt which fits could account for. After a compaction, a harness replays more than fits."""
        recorded = sum(len(turn.context.token_ids) + len(turn.token_ids) for turn in session.tree)
        return max(limits.SMALL_BODY_BYTES, limits.BYTES_A_TOKEN * (self._policy.context_length + recorded))


def _weight(translation: Translation) -> int:
    """About how much memory a translation holds. Whatever it has that isn't data is small, and is left out."""
    kept = msgspec.json.encode(vars(translation), enc_hook=lambda _: None)
    return len(kept) + _BYTES_A_VALUE * limits.count_values(kept)
