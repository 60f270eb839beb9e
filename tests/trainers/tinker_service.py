"""A local server for Tinker's real SDK. It samples a real model, and trains LoRA adapters on it.

Its routes, formats and rules are those that the SDK's source and documentation state. The service wasn't observed.
"""

import asyncio
import itertools
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from aiohttp import web
from peft import LoraConfig, get_peft_model
from tinker.proto import tinker_public_pb2 as proto
from transformers import AutoModelForCausalLM

from recorder.threads import ServerThread

KEY = "tml-local"
LOSS_INPUTS = {"target_tokens": np.int64, "logprobs": np.float32, "advantages": np.float32}


class Refusal(Exception):
    """A request that is accepted, and whose future then fails."""


@dataclass
class Sampled:
    path: str | None
    chunks: list[dict]
    params: dict
    ids: list[int]
    logprobs: list[float]

    @property
    def prompt(self):
        return [token for chunk in self.chunks for token in chunk.get("tokens", ())]


class TinkerService:
    def __init__(self, folder, context_length=512):
        self.model_name, self.context_length = str(folder), context_length
        self.network = AutoModelForCausalLM.from_pretrained(folder)
        self.saved = {}
        """The weights at each path, which never change."""
        self.log = []
        self.gaps = []
        """For each batch, how far any trained token's logprob was from the one that its datum gave."""
        self.routes = []
        self.script = None
        """Given a prompt's ids, the ids to sample."""
        self.failures = []
        """What the next samples meet: an HTTP status, or the category of a future that fails."""
        self.answering = asyncio.Event()
        """While this is cleared, samples stay in the queue."""
        self.answering.set()
        self._numbers = itertools.count()
        self._samplers = {}
        self._futures = {}
        self._next_request = 1

    @asynccontextmanager
    async def serving(self):
        app = web.Application(client_max_size=1 << 28)
        app.router.add_route("*", "/api/v1/{route:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url, self.loop = f"http://127.0.0.1:{runner.addresses[0][1]}", asyncio.get_running_loop()
        try:
            yield self
        finally:
            await runner.cleanup()

    def save(self, name):
        path = f"tinker://run:train:0/sampler_weights/{name}"
        self.saved[path] = {name: each.detach().clone() for name, each in self._trained().items()}
        return path

    def save_random(self, name):
        self._create_model({"lora_config": {"rank": 4}})
        for weights in self._trained().values():
            torch.nn.init.normal_(weights, std=0.1)
        return self.save(name)

    def _trained(self):
        return {name: each for name, each in self.network.named_parameters() if "lora_" in name}

    async def _handle(self, request):
        route = request.match_info["route"]
        self.routes.append(route)
        if request.headers.get("X-API-Key") != KEY:
            return web.json_response({"detail": "Unable to validate credential"}, status=401)
        if route == "forward_backward":
            return web.json_response(
                self._promise(self._backward, proto.ForwardBackwardRequest.FromString(await request.read()))
            )
        body = await request.json() if request.can_read_body else {}
        if route == "retrieve_future":
            return await self._result(self._futures[body["request_id"]])
        if route == "asample" and self.failures and isinstance(self.failures[0], int):
            return web.json_response({"detail": "Not now."}, status=self.failures.pop(0))
        return web.json_response(self._answer(route, body))

    def _answer(self, route, body):
        match route.split("/"):
            case ["client", _] | ["session_heartbeat"] | ["sessions", _, "finish"]:
                return {}
            case ["get_server_capabilities"]:
                models = [{"model_name": self.model_name, "max_context_length": self.context_length}]
                return {"supported_models": models}
            case ["create_session"]:
                return {"session_id": f"session-{next(self._numbers)}"}
            case ["create_sampling_session"]:
                if body.get("model_path") not in self.saved and body.get("base_model") != self.model_name:
                    raise web.HTTPNotFound(text="There are no such weights.")
                name = f"{body['session_id']}:sample:{body['sampling_session_seq_id']}"
                self._samplers[name] = body.get("model_path")
                return {"sampling_session_id": name}
            case ["samplers", name]:
                return {"sampler_id": name, "base_model": self.model_name, "model_path": self._samplers[name]}
            case ["asample"]:
                return self._promise(self._sample, body) | {"sample_sequence_ids": [f"{next(self._numbers)}"]}
            case ["get_info"]:
                return {"model_id": body["model_id"], "model_data": {"model_name": self.model_name}}
            case ["create_model" | "optim_step" | "save_weights_for_sampler"]:
                return self._promise(getattr(self, f"_{route}"), body)
        raise web.HTTPNotFound

    def _promise(self, work, body):
        request_id = str(next(self._numbers))
        try:
            self._futures[request_id] = work(body)
        except Refusal as refusal:
            self._futures[request_id] = {"error": refusal.args[0], "category": [*refusal.args, "user"][1]}
        return {"request_id": request_id}

    async def _result(self, result):
        if isinstance(result, dict):
            return web.json_response(result)
        try:
            await asyncio.wait_for(self.answering.wait(), 0.2)
        except TimeoutError:
            return web.json_response({"type": "try_again", "queue_state": "active"}, status=408)
        return web.Response(body=result.SerializeToString(), content_type="application/x-protobuf")

    def logits(self, ids, path):
        has_adapter = hasattr(self.network, "disable_adapter")
        with torch.no_grad(), self.network.disable_adapter() if has_adapter and not path else nullcontext():
            return torch.func.functional_call(self.network, self.saved.get(path, {}), torch.tensor([ids])).logits[0]

    def _sample(self, body):
        params, path = body["sampling_params"], self._samplers[body["sampling_session_id"]]
        call = Sampled(path, body["prompt"]["chunks"], params, [], [])
        if self.failures:
            raise Refusal("The sampler failed.", self.failures.pop(0))
        if len(call.prompt) + params["max_tokens"] > self.context_length:
            raise Refusal("Prompt length plus max_tokens exceeds the model's context window.")
        if len(set(map(type, params.get("stop", ())))) > 1:
            raise Refusal("stop takes strings or ids, and not both.")
        scripted = self.script(call.prompt) if self.script and params["max_tokens"] > 1 else None
        likeliest, width = [], body.get("topk_sample_logprobs", 0)
        while len(call.ids) < params["max_tokens"] and not set(call.ids[-1:]) & set(params.get("stop", ())):
            if scripted:
                call.ids.append(scripted[len(call.ids)])
                call.logprobs.append(-1.0)
                continue
            logits = self.logits(call.prompt + call.ids, path)[-1]
            logprobs = (logits / (params["temperature"] or 1)).log_softmax(-1)
            call.ids.append(_draw(logprobs, params))
            call.logprobs.append(float(logprobs[call.ids[-1]]))
            likeliest.append(logprobs.topk(width))
        self.log.append(call)

        response = proto.SampleResponse()
        reason = proto.STOP_REASON_STOP if call.ids[-1] in params.get("stop", ()) else proto.STOP_REASON_LENGTH
        reply = response.sequences.add(stop_reason=reason, tokens=_ids(call.ids), logprobs=_floats(call.logprobs))
        if width:
            values, ids = ([each[part].tolist() for each in likeliest] for part in (0, 1))
            top = proto.TopkLogprobs(token_ids=_ids(ids), logprobs=_floats(values), k=width, length=len(ids))
            reply.topk_sampled_logprobs.CopyFrom(top)
        if body.get("prompt_logprobs"):
            logprobs = self.logits(call.prompt, path).log_softmax(-1)
            response.prompt_logprobs = _floats([np.nan, *logprobs[range(len(call.prompt) - 1), call.prompt[1:]]])
        return response

    def _create_model(self, body):
        rank = body["lora_config"]["rank"]
        self.network = get_peft_model(self.network, LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear"))
        self._optimizer = torch.optim.Adam(self._trained().values())
        return {"model_id": "run:train:0"}

    def _take_turn(self, seq_id):
        if seq_id != self._next_request:
            raise Refusal(f"Request {seq_id} came before request {self._next_request}.")
        self._next_request += 1

    def _backward(self, request):
        """The loss is a sum over tokens, and takes no input but its own."""
        self._take_turn(request.seq_id)
        gap = 0.0
        for datum in request.data:
            ids = np.concatenate([np.frombuffer(chunk.encoded_text.tokens, np.int32) for chunk in datum.model_input])
            if request.loss_fn != "importance_sampling" or set(datum.loss_fn_inputs) != set(LOSS_INPUTS):
                raise Refusal(f"{request.loss_fn} doesn't take {list(datum.loss_fn_inputs)}.")
            targets, sampled, advantages = (
                torch.tensor(np.frombuffer(datum.loss_fn_inputs[name].dense, dtype))
                for name, dtype in LOSS_INPUTS.items()
            )
            if not len(ids) == len(targets) == len(sampled) == len(advantages) <= self.context_length:
                raise Refusal("A datum's inputs differ in length, or pass the context.")
            logprobs = self.network(torch.tensor(ids)[None].long()).logits[0].log_softmax(-1)[range(len(ids)), targets]
            (-(logprobs - sampled).exp() * advantages).sum().backward()
            gap = max(gap, float(((logprobs.detach() - sampled) * (sampled != 0)).abs().max()))
        self.gaps.append(gap)
        return proto.ForwardBackwardOutput()

    def _optim_step(self, body):
        self._take_turn(body["seq_id"])
        self._optimizer.param_groups[0]["lr"] = (body.get("optim_params") or body["adam_params"])["learning_rate"]
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {}

    def _save_weights_for_sampler(self, body):
        self._take_turn(body["seq_id"])
        return {"path": self.save(body["path"])}


def _draw(logprobs, params):
    chances, ids = logprobs.exp().sort(descending=True)
    chances[chances.cumsum(0) - chances >= params["top_p"]] = 0
    kept = max(params["top_k"], 0) or len(ids)
    return int(ids[torch.multinomial(chances[:kept], 1) if params["temperature"] else 0])


def _ids(values):
    return np.array(values, np.int32).tobytes()


def _floats(values):
    return np.array(values, np.float32).tobytes()


@contextmanager
def tinker_service(folder, patch, **details):
    """On a thread of its own. The SDK is pointed at it, with its telemetry off."""
    thread = ServerThread("tinker")
    try:
        service = thread.enter(TinkerService(folder, **details).serving())
        for name, value in {"BASE_URL": service.url, "API_KEY": KEY, "TELEMETRY": "0"}.items():
            patch.setenv(f"TINKER_{name}", value)
        yield service
        assert "telemetry" not in service.routes
    finally:
        thread.close()
