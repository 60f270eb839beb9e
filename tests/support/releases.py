"""The scripted engine as particular releases of SGLang and vLLM: with their routes, their limits and their refusals.

The facts were read from each release's source. SGLang 1.0.1 and vLLM 0.32 also run in `make test-engines`.
"""

import asyncio
import json
import logging
import re
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from aiohttp import web

from gateway.backends.probes import PROBE_TEXT
from tests.support.engine import Call, ScriptedEngine, Step

BLOCK = 16
NOT_WITH_DRAFTS = "The min_p and logit_bias sampling parameters are not yet supported with speculative decoding."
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
VLLMS = [Release("vllm", version) for version in ("0.12.0", "0.18.1", "0.24.0", "0.26.0", "0.32.0", "0.36.0")]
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
        self.probes = []
        self.has_tokenizer = True
        self.has_prefix_cache = False
        self.cache = {}
        """By salt: each sequence that has been read, with the version that read it. Nothing flushes it."""
        self.unpaused = asyncio.Event()
        """While this is cleared, new calls wait, as in the engine's own pause."""
        self.unpaused.set()

    async def _tokenize(self, request):
        if not self.has_tokenizer:
            return web.json_response({"error": {"message": "There is no tokenizer."}}, status=400)
        return await super()._tokenize(request)

    def _read_cache(self, call):
        """Sets `call.read_from`, the versions that computed what it found in the cache."""
        call.read_from = set()
        if not self.has_prefix_cache:
            return
        sequences = self.cache.setdefault(self._salt(call.body), [])
        self.cached_tokens = 0
        for ids, version in sequences:
            alike = takewhile(lambda pair: pair[0] == pair[1], zip(ids, call.prompt[:-1], strict=False))
            shared = len(list(alike)) // BLOCK * BLOCK
            if shared > self.cached_tokens:
                self.cached_tokens = shared
                call.read_from.add(version)
        sequences.append((call.prompt, self.version))

    async def _generate(self, request):
        body = await request.json()
        prompt = body.get("input_ids") or body.get("token_ids") or body.get("prompt")
        if "text" in body and self.has_tokenizer:
            prompt = self.vocabulary.encode(body["text"]).tolist()
        if not prompt:
            return web.json_response({"error": {"message": "A prompt is required.", "code": 400}}, status=400)
        call = Call(prompt, {"stop": [], "stop_token_ids": []} | body.get("sampling_params", body), body=body)
        call.params["stop"] = call.params["stop"] or []
        call.headers = request.headers
        if message := self._refusal(call):
            self.refusals.append(message)
            return self._refuse(message, body.get("stream"))
        if scores := self._scores(call):
            return events(scores) if body.get("stream") else web.json_response(scores)

        await self.unpaused.wait()
        self._read_cache(call)
        call.version = self.version
        if not self.vocabulary.decode(prompt).replace(PROBE_TEXT, ""):
            self.probes.append(call)
            step = Step(self._forced_ids(call) or [self._drawn_id(call)])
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

    def _drawn_id(self, call):
        return 5

    def _follows_grammar(self, call):
        return True

    def _forced_ids(self, call):
        params = call.params
        grammar = params.get("structural_tag") or params.get("structured_outputs", {}).get("structural_tag")
        if grammar and self._follows_grammar(call):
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
        self.refuses_streams_by_status = False

    def _salt(self, body):
        extra_key = body.get("extra_key") if self.release.since("0.5.11") else None
        return extra_key, body.get("cache_salt") if self.release.since("1.0") else None

    def _drawn_id(self, call):
        if self.server_arguments.get("enable_deterministic_inference"):
            return call.params.get("sampling_seed", 42) % 100
        return 5 if call.params["temperature"] < 10 else len(self.probes) % 100

    def _routes(self):
        routes = [route for route in super()._routes() if route.path != "/weight_info"]
        for prefix in ("/", "/get_"):
            routes += [web.get(f"{prefix}model_info", self._model_info), web.get(f"{prefix}server_info", self._info)]
        return [*routes, web.get("/health", self._health)]

    async def _model_info(self, _):
        return web.json_response({"model_path": "scripted", "is_generation": True, "weight_version": self.version})

    async def _info(self, _):
        info = {"model_path": "scripted", "served_model_name": "scripted", "dtype": "auto", "dp_size": 1, "tp_size": 1}
        info |= {"max_total_num_tokens": self.cache_tokens}
        info |= {"skip_tokenizer_init": not self.has_tokenizer} | self.server_arguments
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
        if call.params["stop"] and not self.has_tokenizer:
            assert self.release.since("0.5.16"), "The scheduler dies when it looks for the stop string."
            return f"stop={call.params['stop']!r} is unavailable when skip_tokenizer_init=True"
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
        if not stream or self.refuses_streams_by_status:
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
        if self.has_tokenizer:
            answer["text"] = self.vocabulary.decode(call.ids)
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
        self.is_speculative = False
        self.has_reasoning_parser = False
        self.returns_experts = False
        self.most_stop_strings = 4
        self.ranks = 1

    def _salt(self, body):
        return body.get("cache_salt")

    def _follows_grammar(self, call):
        """With a reasoning parser it begins after the reasoning's end, unless it is told that this is past."""
        is_told = call.body.get("reasoning_ended") and self.release.since("0.32") and self.kind == "vllm"
        return is_told or not self.has_reasoning_parser

    async def _metrics(self, _):
        lines = [
            f'vllm:num_requests_running{{engine="{rank}",model_name="scripted"}} 0.0' for rank in range(self.ranks)
        ]
        cache = 'block_size="16",enable_prefix_caching="True",num_gpu_blocks="65536"'
        lines += [f'vllm:cache_config_info{{{cache},engine="{rank}"}} 1.0' for rank in range(self.ranks)]
        return web.Response(text="\n".join(["# TYPE vllm:num_requests_running gauge", *lines]))

    def _routes(self):
        routes = [*super()._routes(), web.get("/version", self._release), web.get("/server_info", self._info)]
        routes.append(web.get("/metrics", self._metrics))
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
        params = call.params
        if self.is_speculative and (params.get("min_p") or params.get("logit_bias")) and not self.release.since("0.33"):
            return NOT_WITH_DRAFTS
        if params["stop"] and not self.has_tokenizer:
            return "sampling_params.stop requires a tokenizer, but this server does not load one (--tokens-only)."
        limits_stop_strings = self.release.since("0.32" if self.kind == "vllm-completions" else "0.36")
        if limits_stop_strings and len(params["stop"]) > self.most_stop_strings:
            return f"Too many stop strings: {len(params['stop'])}. The max number is {self.most_stop_strings}."
        if self.release.since("0.36") and re.search(r"[@/\\\0]|.{129}", call.body.get("cache_salt") or ""):
            return "Parameter 'cache_salt' must be at most 128 characters and must not contain '@', '/', '\\', or NUL."
        if int(call.headers.get("X-data-parallel-rank", 0)) >= self.ranks:
            return f"data_parallel_rank is out of range [0, {self.ranks})."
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
        stream = call.body.get("stream")
        loses_experts = stream and not self.release.since("0.32")  # As when its last chunk is merged into another.
        if self.returns_experts and not loses_experts:
            routes = np.ones((len(call.prompt) + len(call.ids) - 1, 2, 2), np.uint8)
            self._with_replay(answer, call, Step(experts=lambda *_: routes))
        (choice,) = answer["choices"]
        if self.kind == "vllm":
            width = call.params["logprobs"]
            content = [self._entry(*pair, width) for pair in zip(call.ids, call.logprobs, strict=True)]
            choice["logprobs"] = {"content": content} if width or self.release.since("0.18.1") else None
            if not self.release.since("0.32"):
                del choice["weight_versions"]
                if not self.release.since("0.26"):
                    del answer["usage"]
                if stream and ending == "abort" and self.release.since("0.24"):
                    choice["finish_reason"] = None
            stream = stream and self.release.since("0.24")
        return events(answer) if stream else web.json_response(answer)
