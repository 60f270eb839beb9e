"""Whatever the audit scores streams with."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.backends.base import Convention
from gateway.options import Sampling
from recorder.trajectory import Stream
from recorder.turn import Logprobs


@dataclass(frozen=True, slots=True)
class Scorer:
    rescore: Callable[[Stream, Sampling, str | None], dict[Convention, Logprobs]]
    """Given a stream, its sampling and its adapter: its logprobs under each convention that can be reproduced."""
    dtype: str | None
    longest: int = 1 << 62
    """The most tokens that it can read."""
