"""Whatever the audit scores streams with: weights that it loads, or an engine."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.backends.base import Convention
from gateway.options import Sampling
from recorder.images import ImageBytes
from recorder.trajectory import Stream
from recorder.turn import Logprobs

UNLIMITED = 1 << 62


@dataclass(frozen=True, slots=True)
class Scorer:
    """A model that can give the logprobs of tokens which were already sampled.

    Attributes:
        rescore: Takes a stream, its session's sampling, its adapter and its images' files. It returns the logprobs of
            the tokens in the stream's mask, laid out like the recorded ones, under each convention
            that it can reproduce.
        dtype: What it computes in, if that is known.
        longest: The most tokens that it can read.
    """

    rescore: Callable[[Stream, Sampling, str | None, ImageBytes], dict[Convention, Logprobs]]
    dtype: str | None
    longest: int = UNLIMITED
