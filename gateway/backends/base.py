"""The protocol that every engine is reached through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from numpy.typing import NDArray

from gateway.backends.prompts import PromptWriter
from gateway.options import Sampling
from recorder.turn import TokenIds, VersionSpan

Convention = Literal["raw", "after_temperature", "after_top_p", "unknown"]
"""Which distribution an engine takes its logprobs from."""

OnTokens = Callable[[Sequence[int]], None]


@dataclass(frozen=True, slots=True)
class Extras:
    """What a call asks for besides ids and logprobs."""

    adapter: str | None = None
    experts_from: int | None = None
    """The first position whose routed experts are wanted."""
    kept_tokens: bool = False
    top_logprobs: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Job:
    session_id: str
    prompt: TokenIds
    sampling: Sampling
    max_tokens: int
    """The room for this call, which takes the place of the sampling's own limit."""
    stop_ids: frozenset[int]
    grammar: dict[str, Any] | None = None
    """An XGrammar structural tag."""
    extras: Extras = Extras()
    writer: PromptWriter = field(default_factory=PromptWriter)
    """The session's, for engines that take the prompt as JSON."""


@dataclass(frozen=True, slots=True)
class Generation:
    """What an engine says that it sampled. Nothing in it has been checked yet."""

    token_ids: Sequence[int]
    logprobs: Sequence[float | None]
    ending: Literal["stop", "length", "abort"]
    versions: Sequence[VersionSpan] = ()
    prompt_tokens: int | None = None
    """The length of the prompt that the engine saw, if it says."""
    straddles: bool = False
    """The version changed during the call, and the engine didn't say where."""
    experts: NDArray[Any] | None = None
    """Shaped (positions, layers, experts for a token), or flat."""
    kept: Sequence[list[int]] = ()
    top: Sequence[list[tuple[int, float]]] = ()


@dataclass(frozen=True, slots=True)
class EngineInfo:
    kind: str
    version: str | None
    model: str
    dtype: str | None
    context_length: int | None
    reserved_tokens: int = 1
    """How much of the context a prompt has to leave free."""
    logprobs: Convention = "unknown"
    quantization: str | None = None


class Backend(Protocol):
    async def start(self) -> EngineInfo: ...

    async def generate(self, job: Job, on_tokens: OnTokens | None = None) -> Generation:
        """Sample once, passing new ids to `on_tokens` as they come. Cancelling stops the engine.

        A stop token, and the whole token in which a stop string ends, are among the ids. A call that may
        succeed if repeated raises `EngineUnavailable`; one that won't, another `EngineError`.
        """

    async def version(self) -> str | None:
        """The label of the weights that are loaded now, if the engine has one."""

    async def close(self) -> None: ...


class Server(Backend, Protocol):
    """An engine that runs elsewhere."""

    async def score(self, token_ids: TokenIds, start: int, adapter: str | None) -> list[float]:
        """The raw logprob of each id from position `start` on, given those before it."""
