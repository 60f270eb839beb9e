"""The scripted engine as particular releases of SGLang and vLLM: with their routes, their limits and their refusals.

The facts were read from each release's source. The newest of each engine also runs in `make test-engines`.
"""

import json
import logging
from dataclasses import dataclass

import numpy as np
from aiohttp import web

from gateway.policy.convention import PROBE_TEXT
from tests.support.engine import Call, ScriptedEngine, Step

SGLANG_PARAMS = {
    *("max_new_tokens", "min_new_tokens", "n", "stop", "stop_token_ids", "stop_regex", "ignore_eos", "no_stop_trim"),
    *("temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("json_schema", "regex", "ebnf", "structural_tag", "logit_bias", "sampling_seed", "custom_params"),
    *("skip_special_tokens", "spaces_between_special_tokens", "stream_interval"),
}

logging.getLogger("aiohttp.server").setLevel(logging.CRITICAL)  # Routers try gRPC on an engine first.


@dataclass(frozen=True)
class Release:
    kind: str
    version: str

    def __str__(self):
        return f"{self.kind}-{self.version}"

    def since(self, version):
        return [*map(int, self.version.split("."))] >= [*map(int, version.split("."))]

    def engine(self, vocabulary, **details):
        return (SGLangRelease if self.kind == "sglang" else VLLMRelease)(vocabulary, self, **details)


SGLANGS = [Release("sglang", version) for version in ("0.5.9", "0.5.12", "0.5.16", "1.0.1")]
VLLMS = [Release("vllm", version) for version in ("0.12.0", "0.18.1", "0.24.0", "0.32.0")]
RELEASES = SGLANGS + VLLMS


def events(*data):
    lines = [*map(json.dumps, data), "[DONE]"]
    return web.Response(text="".join(f"data: {line}\n\n" for line in lines), content_type="text/event-stream")


class _ReleasedEngine(ScriptedEngine):
    """Calls for the probe's text are validated and answered like any other, but take no step and aren't logged."""

    def __init__(self, vocabulary, release, context_length=32_768, kind=None):
        super().__init__(vocabulary, kind or release.kind, context_length)
        self.release = release
        self.version = "default"
        self.refusals = []

    async def _generate(self, request):
        body = await request.json()
        prompt = body.get("input_ids") or body.get("token_ids") or body.get("prompt")
        if not prompt:
            return web.json_response({"error": {"message": "A prompt is required.", "code": 400}}, status=400)
        call = Call(prompt, {"stop": [], "stop_token_ids": []} | body.get("sampling_params", body), body=body)
        call.params["stop"] = call.params["stop"] or []
        if message := self._refusal(call):
            self.refusals.append(message)
            return self._refuse(message, body.get("stream"))
        if scores := self._scores(call):
            return web.json_response(scores)

        if self.vocabulary.decode(prompt) == PROBE_TEXT:
            step = Step(self._forced_ids(call.params) or [5])
            call.ids, ending = step.text, "length"
            call.logprobs = [-1.0 - call.params["temperature"] * (not self.raw_logprobs)]
        else:
            self.log.append(call)
            step = self.next_step(call)
            if step.status:
                return web.json_response({"error": {"message": step.text}}, status=step.status)
            ending = self._sample(call, step)
            del call.ids[self._room(call) :], call.logprobs[self._room(call) :]
        first_version = self.version
        if step.gate:
            await step.gate.wait()
        return self._respond(call, ending, self._spans(first_version, len(call.ids)))

    def _forced_ids(self, params):
        grammar = params.get("structural_tag") or params.get("structured_outputs", {}).get("structural_tag")
        if grammar:
            return self.vocabulary.encode(json.loads(grammar)["format"]["value"]).tolist()[:1]
        return [int(token_id) for token_id, bias in (params.get("logit_bias") or {}).items() if bias >= 50][:1]

    def _spans(self, first_version, length):
        """If the label changed during the call, it did so after the first token."""
        if first_version == self.version:
            return [{"version": self.version, "start": 0, "end": length}]
        return [{"version": first_version, "start": 0, "end": 1}, {"version": self.version, "start": 1, "end": length}]

    def _recorded_logprobs(self, prompt):
        """What each token of a prompt scores: the logprob that it was sampled with, if it was."""
        scores = [None] + [-9.0] * (len(prompt) - 1)
        for call in self.log:
            end = len(call.prompt) + len(call.ids)
            if prompt[:end] == call.prompt + call.ids:
                scores[len(call.prompt) : end] = call.logprobs
        return scores


class SGLangRelease(_ReleasedEngine):
    def __init__(self, vocabulary, release, context_length=32_768, draft_tokens=0, cache_tokens=1 << 20):
        super().__init__(vocabulary, release, context_length)
        self.draft_tokens, self.cache_tokens = draft_tokens, cache_tokens
        self.returns_experts = False
        self.server_arguments = {}

    def _routes(self):
        routes = [route for route in super()._routes() if route.path != "/weight_info"]
        for prefix in ("/", "/get_"):
            routes += [web.get(f"{prefix}model_info", self._model_info), web.get(f"{prefix}server_info", self._info)]
        return [*routes, web.get("/health", self._health)]

    async def _model_info(self, _):
        return web.json_response({"model_path": "scripted", "is_generation": True, "weight_version": self.version})

    async def _info(self, _):
        info = {"model_path": "scripted", "served_model_name": "scripted", "dtype": "auto", "dp_size": 1, "tp_size": 1}
        info |= self.server_arguments
        return web.json_response(info | {"version": self.release.version, "max_req_input_len": self._prompt_limit})

    @property
    def _capacity(self):
        return min(self.context_length, self.cache_tokens)

    @property
    def _prompt_limit(self):
        return self._capacity - 6 - (self.draft_tokens if self.release.since("1.0") else 0)

    def _room(self, call):
        return self._capacity - len(call.prompt) - (0 if self.release.since("1.0") else 2)

    def _refusal(self, call):
        if unknown := call.params.keys() - SGLANG_PARAMS:
            return f"Unexpected keyword argument {min(unknown)!r}"
        length, limit = len(call.prompt), self._prompt_limit
        counted, wanted = length + self.draft_tokens, call.params.get("max_new_tokens", 128)
        too_long = f"Input length ({length} tokens) exceeds the maximum allowed length ({limit} tokens)."
        too_much = "Requested token count exceeds the model's maximum context length"
        sum_up = (
            f"You requested a total of {counted + wanted} tokens: {counted} tokens from the input messages and "
            f"{wanted} tokens for the completion."
        )
        if self.release.since("1.0"):
            here = "This model's maximum context length is {} tokens on this server."
            if length > limit:
                return f"{too_long} {here.format(limit)}"
            return f"{too_much}. {here.format(self._capacity)} {sum_up}" if counted + wanted > self._capacity else None
        context = self.context_length
        if counted >= context:
            return f"The input ({counted} tokens) is longer than the model's context length ({context} tokens)."
        if counted + wanted > context or (counted + wanted == context and not self.release.since("0.5.12")):
            return f"{too_much} of {context} tokens. {sum_up}"
        return too_long if length >= limit else None

    def _refuse(self, message, stream):
        if not stream:
            return web.json_response({"error": {"message": message}}, status=400)
        return events({"error": {"message": message} | ({"code": 400} if self.release.since("0.5.15") else {})})

    def _scores(self, call):
        if call.params.get("max_new_tokens") != 1 or "temperature" in call.params:
            return None
        start = call.body.get("logprob_start_len", len(call.prompt) - 1)
        scores = [None, *self._recorded_logprobs(call.prompt)[start + 1 :]]
        scored = [[score, token_id, None] for score, token_id in zip(scores, call.prompt[start:], strict=True)]
        return {"output_ids": [5], "meta_info": {"completion_tokens": 1, "input_token_logprobs": scored}}

    def _respond(self, call, ending, spans):
        body = call.body
        step = Step(kept=body.get("return_sampling_mask") and self.release.since("0.5.16"))
        if body.get("return_routed_experts") and self.returns_experts:
            step.experts = lambda prompt, ids: np.ones((len(prompt) + len(ids) - 1, 2, 2))
        answer = self._with_replay(self._event(call, call.ids, call.logprobs, len(call.ids), ending, spans), call, step)
        meta = answer["meta_info"]
        meta["weight_version"] = self.version
        if not self.release.since("1.0"):
            del meta["weight_versions"]
        if width := body.get("top_logprobs_num"):
            meta["output_top_logprobs"] = [[[-1.0 - n, n, None] for n in range(width)] for _ in call.ids]
        return events(answer) if body.get("stream") else web.json_response(answer)


class VLLMRelease(_ReleasedEngine):
    def __init__(self, vocabulary, release, context_length=32_768, token_route=True):
        super().__init__(vocabulary, release, context_length, "vllm" if token_route else "vllm-completions")
        self.raw_logprobs = True
        self.reports_version = release.since("0.32")

    def _routes(self):
        routes = [*super()._routes(), web.get("/version", self._release), web.get("/server_info", self._info)]
        if self.kind == "vllm":
            return [*routes, web.post("/v1/completions", self._generate)]
        return [*routes, web.post("/inference/v1/generate", self._switched_off)]

    async def _switched_off(self, _):
        return web.json_response({"error": {"message": "The route needs --enable-scale-out."}}, status=403)

    async def _release(self, _):
        return web.json_response({"version": self.release.version})

    async def _info(self, request):
        if request.query.get("config_format") == "json":
            return web.json_response({"vllm_config": {"model_config": {"dtype": "torch.float32"}}})
        return web.json_response({"vllm_config": "model='scripted', dtype=torch.float32"})

    def _room(self, call):
        return self.context_length - len(call.prompt)

    def _refusal(self, call):
        length, context = len(call.prompt), self.context_length
        if length >= context:
            return f"The decoder prompt (length {length}) is longer than the maximum model length of {context}."
        if (wanted := call.params.get("logprobs") or 0) > 20:
            return f"Requested sample logprobs of {wanted}, which is greater than max allowed: 20"
        return None

    def _refuse(self, message, stream):
        error = {"error": {"message": message, "code": 400}}
        return events(error) if stream and self.release.since("0.24") else web.json_response(error, status=400)

    def _scores(self, call):
        if "prompt_logprobs" not in call.body:
            return None
        pairs = zip(self._recorded_logprobs(call.prompt), call.prompt, strict=True)
        return {"choices": [{"prompt_logprobs": [score and {i: {"logprob": score}} for score, i in pairs]}]}

    def _entry(self, token_id, logprob, width):
        """The sampled token comes first among the likeliest, whatever its rank, and the list is cut to `width`."""
        ranked = [(token_id, logprob), *((n, -1e-5 * (n + 1)) for n in range(width))][: max(width, 1)]
        if not self.release.since("0.24"):
            ranked = [(token_id, other_logprob) for _, other_logprob in ranked]
        if self.release.since("0.32"):
            top = [{"token_id": other, "logprob": other_logprob} for other, other_logprob in ranked]
        else:
            top = [{"token": f"token_id:{other}", "logprob": other_logprob} for other, other_logprob in ranked]
        return top[0] | {"top_logprobs": top}

    def _respond(self, call, ending, spans):
        answer = self._event(call, call.ids, call.logprobs, len(call.ids), ending, spans)
        (choice,) = answer["choices"]
        stream = call.body.get("stream")
        if self.kind == "vllm":
            width = call.params["logprobs"]
            content = [self._entry(*pair, width) for pair in zip(call.ids, call.logprobs, strict=True)]
            choice["logprobs"] = {"content": content} if width or self.release.since("0.18.1") else None
            if not self.release.since("0.32"):
                del choice["weight_versions"], answer["usage"]
                if stream and ending == "abort" and self.release.since("0.24"):
                    choice["finish_reason"] = None
            stream = stream and self.release.since("0.24")
        return events(answer) if stream else web.json_response(answer)
