"""How far the trainer's logprobs lie from the recorded ones, and where. It reports, and changes no weight."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from recorder.errors import TokentapeError
from recorder.files import shown
from recorder.sources import open_source
from recorder.trajectory import Stream, Trajectory
from recorder.turn import Logprobs

_PROVENANCE = (
    "replica",
    "engine",
    "engine_version",
    "model",
    "adapter",
    "dtype",
    "quantization",
    "labels",
    "logprobs",
    "sampling",
    "shaped_by",
    "template_drift",
    "compaction_summary",
)
_LENGTHS = {1 << 10: "up to 1k", 1 << 12: "1k to 4k", 1 << 14: "4k to 16k", 1 << 16: "16k to 64k", 1 << 62: "over 64k"}
_FEWEST_TOKENS = 32  # A slice, and the rest, need this many before one can stand out.
_ROUNDING_KL = 1e-4
_STANDS_OUT_FACTOR = 5
_LARGEST_DIFFERENCE = 50  # Differences are clipped to this, which keeps their ratios finite.


@dataclass(frozen=True, slots=True)
class Slice:
    """How far off policy the tokens are that have one thing in common, such as their version or their engine.

    A token's difference is the trainer's logprob less the recorded one. Its ratio is e to that power.

    Attributes:
        by: What the tokens have in common: `all`, `version`, `length`, or a field of their provenance.
        value: The value of that which they share.
        tokens: How many there are.
        ratio_p01: The 1st percentile of the ratios.
        ratio_p50: Their median.
        ratio_p99: Their 99th percentile.
        clipped_share: The share of ratios above the report's `clip`.
        difference_mean: The mean absolute difference.
        difference_signed_mean: The mean difference, which is negative if the trainer finds the tokens less likely.
        difference_p99: The 99th percentile of the absolute differences.
        kl_k3: The k3 estimate of the KL divergence, which is the mean of `ratio - 1 - difference`.
        stands_out: Whether that divergence is over five times that of the other tokens, and more than rounding.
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


def off_policy_report(scored: Iterable[tuple[Trajectory, Sequence[ArrayLike]]], *, clip: float = 2.0) -> list[Slice]:
    """Compare the trainer's logprobs with the recorded ones, and show where they differ most.

    The first slice is of all tokens. The others are by version, by stream length, and by each field of the provenance
    in which the tokens differ.

    Args:
        scored: Sessions, each with the trainer's logprobs for each of its streams. They are laid out like the recorded
            ones, with one for every token and not shifted. NaN marks a token without a score.
        clip: The ratio at which the trainer truncates importance sampling.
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
    """Collects the differences in logprob of any number of streams, at 8 bytes a token, and then slices them."""

    def __init__(self) -> None:
        self._parts: dict[tuple[tuple[str, str], ...], list[Logprobs]] = defaultdict(list)
        """Under each slice's `by` and `value` that they share."""

    def add(self, session: Trajectory, stream: Stream, logprobs: ArrayLike) -> None:
        """Take in the trainer's `logprobs` for one of a session's streams, laid out like the recorded ones."""
        trainers = np.asarray(logprobs, np.float64)
        if trainers.shape != stream.logprobs.shape:
            raise TokentapeError(
                f"A stream of session {session.id} has {len(stream.logprobs)} tokens, and logprobs shaped "
                f"{trainers.shape}. Give one for each token, prompt included, not shifted."
            )
        length = next(name for most, name in _LENGTHS.items() if len(trainers) <= most)
        differences = (trainers - stream.logprobs).clip(-_LARGEST_DIFFERENCE, _LARGEST_DIFFERENCE)
        turns = (session.tree[turn_id] for turn_id in stream.turn_ids)
        for provenance, alike in groupby(turns, key=lambda turn: turn.provenance):
            shared = {"all": ""} | {name: _as_text(provenance.get(name)) for name in _PROVENANCE}
            spans = (
                span.shifted(turn.start) for turn in alike if stream.loss_mask[turn.start] for span in turn.versions
            )
            for version, its_spans in groupby(spans, key=lambda span: span.label):
                part = np.concatenate([differences[span.start : span.end] for span in its_spans])
                if (scored := part[~np.isnan(part)]).size:
                    self._parts[*shared.items(), ("version", _as_text(version)), ("length", length)].append(scored)

    def slices(self, clip: float) -> list[Slice]:
        """Sum up what was added, as `off_policy_report` describes."""
        if not self._parts:
            raise TokentapeError("No trained token has a logprob to compare with.")
        sliced: dict[str, dict[str, list[Logprobs]]] = defaultdict(lambda: defaultdict(list))
        for labels, parts in self._parts.items():
            for by, value in labels:
                sliced[by][value] += parts
        slices: list[Slice] = []
        for by, parts_by_value in sliced.items():
            if len(parts_by_value) > 1 or by not in _PROVENANCE:
                slices += _slices_by(by, {value: np.concatenate(each) for value, each in parts_by_value.items()}, clip)
        return slices


def _slices_by(by: str, arrays: dict[str, Logprobs], clip: float) -> Iterator[Slice]:
    k3_sums = {value: float((np.expm1(differences) - differences).sum()) for value, differences in arrays.items()}
    all_tokens = sum(map(len, arrays.values()))

    for value, differences in arrays.items():
        tokens = len(differences)
        kl = k3_sums[value] / tokens
        other_tokens = all_tokens - tokens
        others_kl = sum(total for other, total in k3_sums.items() if other != value) / max(other_tokens, 1)
        has_enough_tokens = min(tokens, other_tokens) >= _FEWEST_TOKENS
        ratios = np.exp(differences)
        sizes = np.abs(differences)
        p01, p50, p99 = np.quantile(ratios, (0.01, 0.5, 0.99)).tolist()
        yield Slice(
            by=by,
            value=value,
            tokens=tokens,
            ratio_p01=p01,
            ratio_p50=p50,
            ratio_p99=p99,
            clipped_share=float((ratios > clip).mean()),
            difference_mean=float(sizes.mean()),
            difference_signed_mean=float(differences.mean()),
            difference_p99=float(np.quantile(sizes, 0.99)),
            kl_k3=kl,
            stands_out=has_enough_tokens and kl > max(_ROUNDING_KL, _STANDS_OUT_FACTOR * others_kl),
        )


def _as_text(value: object) -> str:
    if not value:
        return "none"
    if isinstance(value, str):
        return value
    return json.dumps(value, sort_keys=True)


class _Row(msgspec.Struct):
    session_id: str
    turn_ids: tuple[str, ...]
    trainer_logprobs: list[float | None]


def differences_from(store: str, path: Path) -> Differences:
    """Compare the logprobs in the Parquet or JSON Lines file at `path` with those recorded in `store`.

    Its rows are those of an export, each with the further field `trainer_logprobs`.
    """
    differences = Differences()
    with open_source(store) as opened:

        @lru_cache(maxsize=1)  # A session's rows lie together.
        def streams_of(session_id: str) -> dict[tuple[str, ...], tuple[Trajectory, Stream]]:
            sessions = [stored.trajectory() for stored in opened.sessions_named(session_id)]
            return {stream.turn_ids: (session, stream) for session in sessions for stream in session.streams}

        for number, row in enumerate(_rows(path), 1):
            found = streams_of(row.session_id).get(row.turn_ids)
            if not found:
                raise TokentapeError(
                    f"Row {number} of {path} is no stream of session {row.session_id!r} in {shown(store)}."
                )
            differences.add(*found, np.array(row.trainer_logprobs, np.float64))  # A None becomes NaN.
    return differences


def _rows(path: Path) -> Iterator[_Row]:
    import pyarrow.parquet as pq  # It is slow to import, and a trainer's process does without.

    try:
        if path.suffix.lower() == ".parquet":
            for batch in pq.ParquetFile(path).iter_batches(16, columns=_Row.__struct_fields__):
                yield from msgspec.convert(batch.to_pylist(), list[_Row])
        else:
            with path.open(encoding="utf-8-sig") as lines:
                yield from (msgspec.convert(json.loads(line), _Row) for line in lines if line.strip())
    except (OSError, ValueError) as error:
        raise TokentapeError(f"Can't read session_id, turn_ids and trainer_logprobs from {path}: {error}.") from None
