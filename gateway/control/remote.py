"""Calls to a worker in another process: each of its methods is a route under `/worker`, which needs the run's token."""

import hmac
import inspect
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, cast, get_type_hints

import aiohttp
import msgspec
from pydantic import BaseModel

from gateway import errors
from gateway.control.worker import Worker
from gateway.errors import GatewayError, NotFound, Unauthorized, WorkerUnavailable
from recorder.errors import TokentapeError

TOKEN_HEADER = "X-Tokentape-Run"


def remote_worker(http: aiohttp.ClientSession, url: Callable[[], str], token: str, name: str) -> Worker:
    """Something that has a worker's methods, and calls the one at `url`. It raises what that raises."""

    class Remote:
        def __getattr__(self, method: str) -> Callable[..., Awaitable[Any]]:
            async def call(*arguments: object) -> Any:
                try:
                    address = f"{url()}/worker/{method}"
                    async with http.post(address, data=_encode(arguments), headers={TOKEN_HEADER: token}) as response:
                        answer = await response.read()
                except (aiohttp.ClientError, TimeoutError) as error:
                    raise WorkerUnavailable(f"{name} doesn't answer: {error!r}. It may be restarting.") from None
                if response.status == 422:
                    kind, message = msgspec.json.decode(answer)
                    raise getattr(errors, kind, GatewayError)(message)
                if not response.ok:
                    raise WorkerUnavailable(f"{name} answered {response.status}. Its log has the cause.")
                _, result = _decoders(method)
                return result.decode(answer) if result else answer

            return call

    return cast(Worker, Remote())


async def answer(worker: Worker, method: str, body: bytes) -> tuple[int, bytes]:
    """Carry out a call that `remote_worker` has sent, and give the status and the body of its answer."""
    if method.startswith("_") or not inspect.iscoroutinefunction(getattr(Worker, method, None)):
        raise NotFound(f"A worker has no call {method!r}.")
    arguments, result = _decoders(method)
    try:
        value = await getattr(worker, method)(*arguments.decode(body))
    except TokentapeError as error:
        return 422, _encode([type(error).__name__, str(error)])
    return 200, _encode(value) if result else value


def require_token(given: str, token: str) -> None:
    """Refuse a caller that isn't the worker's coordinator. A policy can reach the worker's port too."""
    if not hmac.compare_digest(given.encode(), token.encode()):
        raise Unauthorized("Only the gateway's coordinator may call this route.")


@cache
def _decoders(method: str) -> tuple[msgspec.json.Decoder[Any], msgspec.json.Decoder[Any] | None]:
    """For a method's arguments and for its result, by its annotations. A result of bytes is sent as it is."""
    *arguments, result = get_type_hints(getattr(Worker, method)).values()
    of_arguments = msgspec.json.Decoder(tuple[*arguments], dec_hook=_as_model)  # type: ignore[valid-type]
    return of_arguments, None if result is bytes else msgspec.json.Decoder(result, dec_hook=_as_model)


def _as_model(kind: type[BaseModel], value: Any) -> BaseModel:
    return kind.model_validate(value)


_encode = msgspec.json.Encoder(enc_hook=lambda model: model.model_dump(mode="json", exclude_unset=True)).encode
