"""How far the trainer's logprobs lie from the recorded ones, and where. It reports, and changes no weight."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from recorder.errors import TokentapeError
from recorder.trajectory import Stream, Trajectory

ALL = "all"

_PROVENANCE = (
    *("replica", "engine", "engine_version", "model", "adapter", "dtype", "quantization", "labels"),
    *("logprobs", "sampling", "shaped_by", "template_drift", "compaction_summary"),
)
_LENGTHS = {1 << 10: "up to 1k", 1 << 12: "1k to 4k", 1 << 14: "4k to 16k", 1 << 16: "16k to 64k", 1 << 62: "over 64k"}
_FEWEST_TOKENS, _NOISE, _STANDS_OUT = 32, 1e-4, 5


@dataclass(frozen=True, slots=True)
class Slice:
    """The tokens whose `by` is `value`. A difference is the trainer's logprob less the recorded one, and a ratio is
    e to that power.
    """

    by: str
    value: str
    tokens: int
    ratio_p01: float
    ratio_p50: float
    ratio_p99: float
    clipped_share: float
    difference_mean: float
    difference_signed_mean: float
    difference_p99: float
    kl_k3: float
    stands_out: bool
    """Its divergence is over five times that of the other tokens, and more than rounding."""


def off_policy_report(scored: Iterable[tuple[Trajectory, Sequence[ArrayLike]]], *, clip: float = 2.0) -> list[Slice]:
    """Each session comes with the trainer's logprobs for each of its streams, laid out like the recorded ones.

    The first slice is of all tokens. The others are by version, stream length, and each part of the provenance in which
    the tokens differ. `clip` is the ratio at which importance sampling is truncated. NaN marks a token without a score.
    """
    differences = Differences()
    for session, arrays in scored:
        if len(arrays) != len(session.streams):
            raise TokentapeError(
                f"Session {session.id} has {len(session.streams)} streams, and logprobs for {len(arrays)}."
            )
        for stream, logprobs in zip(session.streams, arrays, strict=True):
            differences.add(session, stream, logprobs)
    return differences.slices(clip)


class Differences:
    """It holds 8 bytes for each token."""

    def __init__(self) -> None:
        self._by: dict[str, dict[str, list[NDArray[np.float64]]]] = defaultdict(lambda: defaultdict(list))

    def add(self, session: Trajectory, stream: Stream, logprobs: ArrayLike) -> None:
        theirs = np.asarray(logprobs, np.float64)
        if theirs.shape != stream.logprobs.shape:
            raise TokentapeError(
                f"A stream of session {session.id} has {len(stream.logprobs)} tokens, and logprobs shaped "
                f"{theirs.shape}. Give one for each token, prompt included, not shifted."
            )
        length = next(name for most, name in _LENGTHS.items() if len(theirs) <= most)
        for turn in (turn for turn in session.turns if turn.id in stream.turn_ids and stream.loss_mask[turn.start]):
            provenance = {name: _label(turn.provenance.get(name)) for name in _PROVENANCE}
            for span in turn.versions:
                difference = theirs[span.start : span.end] - stream.logprobs[span.start : span.end]
                if (scored := difference[~np.isnan(difference)]).size:
                    version = " to ".join(span.between) if span.between else _label(span.version)
                    for by, value in {ALL: "", **provenance, "version": version, "length": length}.items():
                        self._by[by][value].append(scored)

    def slices(self, clip: float) -> list[Slice]:
        if not self._by:
            raise TokentapeError("No trained token has a logprob to compare with.")
        wanted = (by for by, values in self._by.items() if len(values) > 1 or by not in _PROVENANCE)
        return [each for by in wanted for each in self._slices_by(by, clip)]

    def _slices_by(self, by: str, clip: float) -> Iterator[Slice]:
        arrays = {value: np.concatenate(parts).clip(-50, 50) for value, parts in self._by[by].items()}
        k3 = {value: float((np.expm1(each) - each).sum()) for value, each in arrays.items()}
        for value, difference in arrays.items():
            ratio, size, own = np.exp(difference), np.abs(difference), k3[value] / len(difference)
            others = sum(len(each) for each in arrays.values()) - len(difference)
            theirs = sum(total for other, total in k3.items() if other != value) / max(others, 1)
            p01, p50, p99 = map(float, np.quantile(ratio, (0.01, 0.5, 0.99)))
            yield Slice(
                by=by,
                value=value,
                tokens=len(difference),
                ratio_p01=p01,
                ratio_p50=p50,
                ratio_p99=p99,
                clipped_share=float((ratio > clip).mean()),
                difference_mean=float(size.mean()),
                difference_signed_mean=float(difference.mean()),
                difference_p99=float(np.quantile(size, 0.99)),
                kl_k3=own,
                stands_out=min(len(difference), others) >= _FEWEST_TOKENS and own > max(_NOISE, _STANDS_OUT * theirs),
            )


def _label(value: object) -> str:
    return "none" if not value else value if isinstance(value, str) else json.dumps(value, sort_keys=True)
