"""Tries an engine with two small images, before it is sent a session's first.

An engine answers 200 to a call whose images were dropped, or whose ids it has tokenized again. So the probe's prompt is
spelled as no tokenizer would spell it, and quotes a tag that an engine might take for an image.
"""

import asyncio
import contextlib
from collections import Counter
from dataclasses import replace
from typing import Literal

import numpy as np
import PIL.Image

from gateway.backends import evidence
from gateway.backends.base import Backend, Generation, Job, Server
from gateway.backends.images import ImagesRefused
from gateway.errors import BadEvidence, CallFailed, EngineError, EngineUnavailable
from gateway.images.decoding import as_png
from gateway.images.runs import ImageRuns, reading_from
from gateway.policy.features import one_token_job, sample_probe
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from recorder.images import Image
from recorder.messages import Message

ImageCheck = Literal["echo", "length", "none"]
"""What of an engine's expanded prompt can be compared with ours: every id, their number, or nothing."""

_SIZE = (512, 128)  # A wide image has few tiles.
_COLOURS = ("red", "blue")
_QUESTION = "What is this <image>?"
_SPELLED_BY_LETTER = "odd"
_ADVICE = {
    "sglang": "SGLang needs --mm-preprocess-cache-size-mb 1024, or it tokenizes a prompt with images again.",
    "vllm": "vLLM needs --enable-scale-out, and a --limit-mm-per-prompt that allows images.",
}


class ImageProbe:
    """Finds out once whether an engine of the given `kind` takes images exactly. A failure is tried anew each time."""

    def __init__(self, backend: Backend, model: ChatModel, kind: str) -> None:
        self._backend = backend
        self._model = model
        self._kind = kind
        self._one_at_a_time = asyncio.Lock()
        self.check: ImageCheck | None = None
        """How the engine's prompts are checked. None until it has passed."""

    async def require(self) -> None:
        """Raise `ImagesRefused`, which says what the engine lacks, unless it passes or has passed."""
        if not self._backend.takes_images:
            raise ImagesRefused(f"The prompt has an image, and the backend of this {self._kind} engine takes none.", 0)
        async with self._one_at_a_time:
            if self.check:
                return
            try:
                self.check = await self._probe()
            except EngineUnavailable:
                raise
            except EngineError as error:
                raise ImagesRefused(self._explained(error), 0) from None

    def check_echo(self, generation: Generation) -> None:
        """Raise `BadEvidence` if an engine that echoed the probe's prompt has sampled without an echo."""
        if self.check == "echo" and generation.prompt_ids is None:
            raise BadEvidence("The engine didn't echo the prompt, so nothing shows where it put the images.")

    async def _probe(self) -> ImageCheck:
        assert isinstance(self._model.images, ImageRuns)
        answers = []
        for colour in _COLOURS:
            job = self._job(self._model.images, colour)
            answer = await self._sample(job)
            if not answer.token_ids:
                raise EngineUnavailable("The engine aborted a probe.")
            evidence.check(answer, job, self._model.vocabulary.size)
            answers.append(answer)
        first, second = answers
        if first.token_ids == second.token_ids and first.logprobs == second.logprobs:
            raise BadEvidence("It gives the same logprob after two different images, so it sees neither.")
        if first.prompt_ids is not None:
            return "echo"
        return "none" if first.prompt_tokens is None else "length"

    async def _sample(self, job: Job) -> Generation:
        """Some engines answer any image with a 500. Unlike a passing fault, that comes again after text is served."""
        with contextlib.suppress(CallFailed):
            return await sample_probe(self._backend, job)
        await sample_probe(self._backend, one_token_job(self._model))
        try:
            return await sample_probe(self._backend, job)
        except CallFailed as error:
            raise EngineError(str(error)) from None

    def _job(self, runs: ImageRuns, colour: str) -> Job:
        model = self._model
        file = as_png(PIL.Image.new("RGB", _SIZE, colour))
        image = Image(file.digest, file.width, file.height)
        text = model.renderer.opening([Message("user", _QUESTION, images=(image,))], TemplateInputs(), Counter())
        token_ids, placed = runs.place(model.vocabulary.encode(text), [image])
        job = one_token_job(model)
        letters = [model.vocabulary.encode(letter) for letter in _SPELLED_BY_LETTER]
        prompt = np.concatenate([token_ids, *letters, job.prompt])
        return replace(job, prompt=prompt, images=runs.in_prompt(placed, reading_from({file.digest: file.data})))

    def _explained(self, error: EngineError) -> str:
        sentences = [f"The engine fails a probe with an image. {str(error).rstrip('.')}."]
        if self._kind in _ADVICE:
            sentences.append(_ADVICE[self._kind])
        if isinstance(self._backend, Server) and self._backend.router:
            sentences.append(
                f"Or the router in front of it, {self._backend.router.name}, drops images. "
                "Then give --engine the address of each engine instead."
            )
        return " ".join([*sentences, "See docs/images.md."])
