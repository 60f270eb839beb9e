"""A scripted engine, served over HTTP in SGLang's or vLLM's wire format. It keeps its own log of what it sampled."""

import asyncio
import base64
import io
import itertools
import json
from collections import deque
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import numpy as np
from aiohttp import web

from gateway.backends.probes import PROBE_TEXT
from tests.support.vision import Refusal

KINDS = ("sglang", "vllm", "vllm-completions")


@dataclass
class Step:
    """What one call samples. `text` is encoded, with its control tokens, unless it is a list of ids."""

    text: str | list[int] = "Done.<|im_end|>"
    abort: bool = False
    status: int | None = None
    gate: asyncio.Event | None = None
    """The answer waits for this. A stream sends its tokens first, and only its end waits."""
    versions: list[dict] | None = None
    damage: object = None
    """Changes the ids and logprobs that are sent, in place."""
    cut: bool = False
    """The connection is dropped before the answer's end."""
    experts: object = None
    """Given the prompt and the sampled ids, the routes to send."""
    kept: bool = False


@dataclass
class Call:
    prompt: list[int]
    params: dict
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    body: dict = field(default_factory=dict)
    headers: dict = field(default_factory=dict)
    stopped: bool = False
    """The gateway hung up."""
    images: list[str] = field(default_factory=list)
    """The digests of the files that the model saw. Their placeholders in `prompt` have been expanded."""
    echo: dict = field(default_factory=dict)


def top_p_sets(token_ids):
    """For each token, itself and the next id."""
    arrays = {
        "top_p_token_ids": [each for token_id in token_ids for each in (token_id, token_id + 1)],
        "top_p_token_offsets": range(0, 2 * len(token_ids) + 1, 2),
    }
    return {name: base64.b64encode(np.array(values, "<i4").tobytes()).decode() for name, values in arrays.items()}


class ScriptedEngine:
    def __init__(self, vocabulary, kind="sglang", context_length=200_000):
        self.vocabulary, self.kind, self.context_length = vocabulary, kind, context_length
        self.script = deque()
        self.improvise = lambda prompt: Step()
        """Gives the step for a prompt's text when the script is empty."""
        self.log = []
        self.version = "1"
        self.cached_tokens = None
        """What it says that it had in its prefix cache."""
        self.reports_version = False
        """Whether it has a route that gives the version."""
        self.raw_logprobs = False
        self.eyes = None
        """The `Eyes` of a vision model."""
        self.is_slimes_build = False
        """Whether it sends top-p sets when `custom_params` asks for them."""
        self.serial = itertools.count(1)
        self.failing_with = None
        """A status that every route answers with, as a router does while it has no engine."""
        self.thawed = asyncio.Event()
        """While this is cleared, every route is silent, as when the process is stopped."""
        self.thawed.set()
        self.requests = 0
        """Calls and probes that have arrived, apart from those for the list of models."""

    def say(self, *texts, **details):
        """Script whole replies, which end their turn."""
        self.script += (Step(f"{text}<|im_end|>", **details) for text in texts)

    def then(self, *args, **details):
        self.script.append(Step(*args, **details))

    def next_step(self, call):
        return self.script.popleft() if self.script else self.improvise(self.vocabulary.decode(call.prompt))

    def prompt_text(self, call=-1):
        return self.vocabulary.decode(self.log[call].prompt)

    @asynccontextmanager
    async def serving(self, port=0):
        app = web.Application(client_max_size=1 << 28, middlewares=[self._outage])
        app.add_routes(self._routes())
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    def _routes(self):
        route = {"sglang": "/generate", "vllm": "/inference/v1/generate", "vllm-completions": "/v1/completions"}
        return [
            web.get("/v1/models", self._models),
            web.post(route[self.kind], self._generate),
            web.post("/tokenize", self._tokenize),
            web.get("/weight_info", self._weight_info),
            web.get("/health_generate" if self.kind == "sglang" else "/health", self._health),
        ]

    @web.middleware
    async def _outage(self, request, handler):
        if request.path != "/v1/models":
            self.requests += 1
        await self.thawed.wait()
        if self.failing_with:
            return web.json_response({"error": {"message": "No available workers"}}, status=self.failing_with)
        return await handler(request)

    async def _health(self, _):
        return web.Response()

    async def _models(self, _):
        owner = self.kind.partition("-")[0]
        return web.json_response(
            {"data": [{"id": "scripted", "owned_by": owner, "max_model_len": self.context_length}]}
        )

    async def _weight_info(self, _):
        return web.json_response({"weight_version": self.version}, status=200 if self.reports_version else 404)

    async def _tokenize(self, request):
        return web.json_response({"tokens": self.vocabulary.encode((await request.json())["prompt"]).tolist()})

    async def _generate(self, request):
        body = await request.json()
        if not body:
            return web.json_response({"error": {"message": "token_ids is required"}}, status=400)
        call = Call(body.get("input_ids") or body.get("token_ids") or body["prompt"], body.get("sampling_params", body))
        if len(call.prompt) <= len(PROBE_TEXT) and self.vocabulary.decode(call.prompt) == PROBE_TEXT:
            call.ids, call.logprobs = [5], [-1.0 - call.params["temperature"] * (not self.raw_logprobs)]
            return web.json_response(self._event(call, call.ids, call.logprobs, 1, "length", None))
        if self.eyes:
            try:
                call.echo = self.eyes.read(self.kind, body, call)
            except Refusal as refusal:
                return web.json_response({"error": {"message": refusal.args[1]}}, status=refusal.args[0])
            if self.vocabulary.decode(call.prompt[-32:]).endswith(PROBE_TEXT):
                call.ids, call.logprobs = [5], [-1.0 - int("".join(call.images)[:4] or "0", 16) / 1e5]
                return web.json_response(self._event(call, call.ids, call.logprobs, 1, "length", None))
        call.body, call.headers = body, request.headers
        self.log.append(call)
        try:
            return await self._answer(request, body["stream"], call, self.next_step(call))
        except asyncio.CancelledError:
            call.stopped = True
            raise

    async def _answer(self, request, stream, call, step):
        if step.status:
            return web.json_response({"error": {"message": step.text}}, status=step.status)
        ending = self._sample(call, step)
        ids, logprobs = list(call.ids), list(call.logprobs)
        if step.damage:
            step.damage(ids, logprobs)
        response = web.StreamResponse()
        if stream:
            await response.prepare(request)
            for at in range(len(ids)):
                event = self._event(call, ids[at : at + 1], logprobs[at : at + 1], at + 1, None, None)
                await response.write(f"data: {json.dumps(event)}\n\n".encode())
        if step.gate:
            await step.gate.wait()
        if step.cut:
            await asyncio.sleep(0.05)
            request.transport.close()
            return response
        spans = [{"version": self.version, "start": 0, "end": len(ids)}] if step.versions is None else step.versions
        if not stream:
            return web.json_response(
                self._with_replay(self._event(call, ids, logprobs, len(ids), ending, spans), call, step)
            )
        await response.write(f"data: {json.dumps(self._event(call, [], [], len(ids), ending, spans))}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    def _with_replay(self, event, call, step):
        routes, packed = step.experts and step.experts(call.prompt, call.ids), io.BytesIO()
        kept = [[token_id, token_id + 1] for token_id in call.ids] if step.kept else None
        if routes is not None:
            packed.write(routes.astype("<i4").tobytes()) if self.kind == "sglang" else np.save(packed, routes)
        encoded = base64.b64encode(packed.getvalue()).decode() or None
        if self.kind == "sglang":
            event["meta_info"] |= {"routed_experts": encoded, "output_token_sampling_mask": kept}
            if self.is_slimes_build and (call.params.get("custom_params") or {}).get("return_top_p_token_ids"):
                event["meta_info"] |= top_p_sets(call.ids)
        else:
            event["choices"][0] |= {"routed_experts": encoded, "sampling_mask": kept}
        return event

    def _sample(self, call, step):
        params = call.params
        for token_id in self.vocabulary.encode(step.text).tolist() if isinstance(step.text, str) else step.text:
            call.ids.append(token_id)
            call.logprobs.append(-next(self.serial) / 1009)  # Unique, so that a logprob identifies its token.
            text = self.vocabulary.decode(call.ids) if params["stop"] else ""
            if token_id in params["stop_token_ids"] or any(stop in text for stop in params["stop"]):
                return "stop"
            if len(call.ids) == params.get("max_new_tokens", params.get("max_tokens")):
                return "length"
        return "abort" if step.abort else "length"

    def _event(self, call, ids, logprobs, total, ending, spans):
        counts = {"prompt_tokens": len(call.prompt), "completion_tokens": total}
        pairs = list(zip(logprobs, ids, strict=False))
        if self.kind == "sglang":
            meta = {"finish_reason": ending and {"type": ending}, "weight_versions": spans, **counts}
            meta["cached_tokens"] = self.cached_tokens
            meta["output_token_logprobs"] = [[*pair, None] for pair in pairs]
            return {"output_ids": ids, "meta_info": meta, **call.echo}
        choice = {"token_ids": ids, "finish_reason": ending, "logprobs": {"token_logprobs": logprobs}}
        if self.kind == "vllm":
            content = [{"token_id": token_id, "logprob": logprob} for logprob, token_id in pairs]
            choice |= {"logprobs": {"content": content}, "weight_versions": spans}
        counts["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        echo = call.echo
        call.echo = {}  # vLLM sends it in a stream's first event only.
        return {"choices": [choice], "usage": counts if ending else None, **echo}
