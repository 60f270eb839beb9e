"""Samples from Tinker's service, through its SDK. A set of saved weights is a LoRA adapter, named by its path."""

import asyncio
import contextlib
import importlib
import os
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from gateway.backends.base import EngineInfo, Generation, Job, OnTokens, Server
from gateway.backends.http import failure
from gateway.errors import BadEvidence, CallFailed, EngineError, EngineRefused, EngineUnavailable, SetupError
from gateway.options import SHAPING_OF
from gateway.settings import TINKER, TINKER_WEIGHTS
from gateway.templates.images.runs import PromptImages
from recorder.messages import tinker_chunks
from recorder.turn import TokenIds

_SAMPLERS_KEPT = 32
_SECONDS_TO_ANSWER = 30  # The SDK would try for five minutes.


class Tinker(Server):
    """The backend for `tinker:<base model>`, or for the `tinker://` path of weights that were saved for sampling.

    `TINKER_BASE_URL` may name another server than the service. Without a `key`, the SDK finds its own.
    """

    def __init__(self, url: str, longest_silence: float, key: str | None) -> None:
        super().__init__(url)
        try:
            self._sdk = importlib.import_module("tinker")
        except ImportError as error:
            raise SetupError(f"{url} needs Tinker's SDK. Install it with: pip install 'tokentape[tinker]'") from error
        self._access = {"base_url": os.environ.get("TINKER_BASE_URL"), "api_key": key}
        self._service = self._sdk.ServiceClient(**self._access)
        self._rest: Any = None
        self._longest_silence = longest_silence or None
        self._samplers: dict[str, asyncio.Task[Any]] = {}
        self.unsupported = {name: f"Tinker's sampler takes no {name}." for name in (*SHAPING_OF, "min_p", "grammars")}

    async def start(self) -> EngineInfo:
        """Open a session with the service, and ask it for the model's context length."""
        try:
            async with self._calling(_SECONDS_TO_ANSWER):
                self._rest = self._rest or await _blocking(partial(self._sdk.RestClient, **self._access))
                capabilities = await self._rest.get_server_capabilities()
                lengths = {each.model_name: each.max_context_length for each in capabilities.supported_models}
                if not self.url.startswith(TINKER_WEIGHTS) and self.url.removeprefix(TINKER) not in lengths:
                    raise SetupError(f"{self.url} names no model of Tinker's. It has: {', '.join(map(str, lengths))}.")
                self.model = (await self._sampler(None)).get_base_model()
        except EngineUnavailable:
            raise
        except EngineError as error:
            raise SetupError(f"{self.url} can't be used. {error}") from error
        return EngineInfo(kind="tinker", model=self.model, context_length=lengths.get(self.model))

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        """Sample once. Tinker doesn't stream, and it stops at ids or at strings, so the gateway finds the strings.

        Its cached tokens aren't passed on. All its users share that cache, so holding our sessions wouldn't help.
        """
        sampling, extras = job.sampling, job.extras
        if job.grammar or sampling.shapings() or extras.kept_tokens or extras.experts_from is not None:
            raise EngineRefused("Tinker takes no grammar, bias or penalty, and gives no kept_tokens or routed_experts.")
        params = self._sdk.SamplingParams(
            max_tokens=job.max_tokens,
            stop=sorted(job.stop_ids),
            **sampling.model_dump(include={"temperature", "top_p", "top_k"}),
        )
        prompt = await self._model_input(job.prompt, job.images)
        async with self._calling(self._longest_silence):
            sampler = await self._sampler(job.adapter)
            (reply,) = (await sampler.sample(prompt, 1, params, topk_sample_logprobs=extras.top_logprobs)).sequences
        top = [likeliest or [] for likeliest in reply.topk_logprobs or ()]
        return Generation(reply.tokens, reply.logprobs or (), reply.stop_reason, top=top)

    async def score(
        self, token_ids: TokenIds, start: int, adapter: str | None, images: PromptImages | None = None
    ) -> list[float]:
        """Get the raw logprob of each id from position `start` on, under the weights at `adapter` if it is given."""
        prompt = await self._model_input(token_ids, images)
        async with self._calling(self._longest_silence):
            logprobs = await (await self._sampler(adapter)).compute_logprobs(prompt)
        scored = [logprob for logprob in (logprobs or [])[start:] if logprob is not None]
        if len(scored) != len(token_ids) - start:
            raise BadEvidence("The engine's prompt logprobs are not those of the ids that were sent.")
        return scored

    async def tokenize(self, text: str) -> list[int]:
        """The service tokenizes nothing, but its SDK knows where each model's tokenizer is published."""
        try:
            tokenizer = await _blocking((await self._sampler(None)).get_tokenizer)
        except (OSError, ValueError) as error:
            raise EngineRefused(f"Tinker's tokenizer for {self.model} can't be loaded: {error}") from error
        return list(tokenizer.encode(text, add_special_tokens=False))

    async def ping(self) -> None:
        """Ask the service something that costs nothing."""
        async with self._calling(_SECONDS_TO_ANSWER):
            await self._rest.get_server_capabilities()

    reach = ping

    async def close(self) -> None:
        """End the session with the service."""
        with contextlib.suppress(EngineError):
            async with self._calling(1):
                await _blocking(lambda: self._service.close("success").result())

    async def _sampler(self, path: str | None) -> Any:
        """The SDK's client for a set of weights. It never changes them, so each call is of exactly one version."""
        name = path or self.url
        opening = self._samplers.pop(name, None)
        if not opening or (opening.done() and (opening.cancelled() or opening.exception())):
            opening = asyncio.create_task(self._open(name, is_weights=bool(path) or name.startswith(TINKER_WEIGHTS)))
        self._samplers[name] = opening
        if len(self._samplers) > _SAMPLERS_KEPT:
            del self._samplers[next(iter(self._samplers))]
        return await asyncio.shield(opening)

    async def _open(self, name: str, is_weights: bool) -> Any:
        if is_weights and not name.startswith(TINKER_WEIGHTS):
            raise EngineRefused(f"Tinker's adapters are paths that save_weights_for_sampler gave, unlike {name!r}.")
        source = {"model_path": name} if is_weights else {"base_model": name.removeprefix(TINKER)}
        sampler = await (await _blocking(partial(self._service.create_sampling_client, **source)))
        if self.model not in ("", sampler.get_base_model()):
            raise EngineRefused(f"{name} are weights for {sampler.get_base_model()}, and not for {self.model}.")
        return sampler

    async def _model_input(self, token_ids: TokenIds, images: PromptImages | None) -> Any:
        placed = images.placed if images else ()
        files = await images.read({image.digest for image in placed}) if images else {}
        return self._sdk.ModelInput.model_validate({"chunks": tinker_chunks(token_ids.tolist(), placed, files)})

    @contextlib.asynccontextmanager
    async def _calling(self, seconds: float | None) -> AsyncIterator[None]:
        """Sort the SDK's errors into passing and lasting ones. It has repeated the call already where that may help."""
        sdk = self._sdk
        try:
            async with asyncio.timeout(seconds):
                yield
        except (TimeoutError, sdk.APIConnectionError) as error:
            raise EngineUnavailable(f"Tinker doesn't answer: {str(error) or 'timed out'}") from error
        except sdk.APIStatusError as error:
            raise failure(error.status_code, error.message) from error
        except sdk.RequestFailedError as error:
            raise (EngineRefused if error.category == "user" else CallFailed)(error.message) from error
        except sdk.TinkerError as error:
            raise EngineError(str(error)) from error
        except ValueError as error:  # As it reports a result that it couldn't fetch.
            raise CallFailed(str(error)) from error


async def _blocking(call: Callable[[], Any]) -> Any:
    """Unlike a thread of the loop's pool, this one doesn't keep the process alive while the SDK tries to connect."""
    result: Future[Any] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, name="tokentape-tinker", daemon=True).start()
    return await asyncio.wrap_future(result)
