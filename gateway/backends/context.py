"""How many tokens an engine takes: first as it describes itself, and then as its refusals show.

A description may be missing, since some routers pass none on. It may also be too generous, since SGLang counts its
draft tokens toward the context, and its releases differ by a token on what fits.
"""

import contextlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gateway.backends.base import Backend, EngineInfo, Job, Server
from gateway.backends.http import NoSuchRoute
from gateway.errors import EngineError, EngineRefused, SetupError
from gateway.options import PLAIN
from recorder.turn import TokenIds

_MORE_THAN_ANY_CONTEXT = 1 << 24
_SGLANGS_MARGIN = 6  # Its limit on a prompt lies this far below what it can hold in all.

# Other refusals may quote a harness's schema, which mustn't be able to shrink the context for everyone.
_ABOUT_LENGTH = re.compile(
    r"(The engine answered \d+: )?"
    r"(Requested token count|The input \(|Input length \(|The decoder prompt|This model's maximum|'max_tokens' or)"
)
_PROMPT_LIMIT = re.compile(r"maximum allowed length \((\d+) tokens")
_CONTEXT_LIMIT = re.compile(r"(?:context|model) length (?:is |of |\()(\d+)")
_COUNTED_PROMPT = re.compile(r"(?:The input \(|tokens: )(\d+) tokens")


@dataclass(frozen=True, slots=True)
class ContextLimits:
    """The limits of one engine, in tokens."""

    length: int
    """The context length."""
    longest_prompt: int
    longest_call: int
    """The most that a prompt and the reply that is asked for may come to."""

    @classmethod
    def stated(cls, info: EngineInfo) -> Self | None:
        """The limits that an engine's description gives, if it gives any."""
        if not info.context_length:
            return None
        return cls(info.context_length, info.context_length - info.reserved_tokens, info.context_length)


def learn_limits(known: ContextLimits | None, refusal: EngineRefused, job: Job) -> ContextLimits | None:
    """The limits in the light of an engine's refusal of `job`. They are `known` if it wasn't about length."""
    shown = _limits_shown(str(refusal), len(job.prompt), job.max_tokens)
    if not (shown and known):
        return shown or known
    length = known.length
    if shown.length < known.longest_call:  # Otherwise it is the same context, less the draft tokens.
        length = shown.length
    return ContextLimits(
        length=length,
        longest_prompt=min(known.longest_prompt, shown.longest_prompt),
        longest_call=min(known.longest_call, shown.longest_call),
    )


def _limits_shown(message: str, prompt_tokens: int, max_tokens: int) -> ContextLimits | None:
    if not _ABOUT_LENGTH.match(message):
        return None
    if stated := _PROMPT_LIMIT.search(message):
        limit = int(stated[1])
        length = limit + _SGLANGS_MARGIN
        return ContextLimits(length, min(limit, prompt_tokens - 1), length)  # SGLang 0.5 refuses the limit itself.
    if stated := _CONTEXT_LIMIT.search(message):
        length = int(stated[1])
        counted = _COUNTED_PROMPT.search(message)
        draft_tokens = int(counted[1]) - prompt_tokens if counted else 0
        longest_call = min(length - draft_tokens, prompt_tokens + max_tokens - 1)  # SGLang 0.5.9 refuses an exact fit.
        return ContextLimits(length, longest_call - 1, longest_call)
    return None


class _Accepted(Exception):
    """The engine has begun to sample, which is all that a probe needed to know."""


def _hang_up(_: Sequence[int]) -> None:
    raise _Accepted


async def measure_limits(backend: Backend, info: EngineInfo, prompt: TokenIds) -> ContextLimits | None:
    """Find an engine's limits. SGLang is asked for an impossibly long reply, since its refusal states them."""
    limits = ContextLimits.stated(info)
    if not (isinstance(backend, Server) and info.kind == "sglang"):
        return limits
    job = Job("probe", prompt, PLAIN, _MORE_THAN_ANY_CONTEXT, stop_ids=frozenset())
    with contextlib.suppress(_Accepted, EngineError):
        try:
            await backend.generate(job, _hang_up)
        except EngineRefused as refusal:
            if backend.router and isinstance(refusal, NoSuchRoute):
                raise SetupError(backend.router.without_token_route()) from None
            limits = learn_limits(limits, refusal, job)
    if not limits:
        return None
    longest_prompt = min(limits.longest_prompt, limits.length - info.reserved_tokens)
    return ContextLimits(limits.length, longest_prompt, limits.longest_call)
