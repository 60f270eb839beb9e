"""Proves a recording exact: given the ids before it, the model must give each trained token its recorded logprob.

A context that differs by one token from what the engine saw moves the logprobs after it by far more than
float32 rounding does. The audit shares neither template nor tokenizer with the recording.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gateway.backends.base import Convention
from gateway.backends.embedded import require_local_extra
from gateway.options import Sampling
from gateway.templates.files import load_weight_facts
from recorder.errors import TokentapeError
from recorder.store.reader import open_store
from recorder.trajectory import PlacedTurn, Stream, Trajectory
from recorder.turn import Logprobs
from trainer_bridge.audit.engine_scorer import engine_scorer
from trainer_bridge.audit.scorer import Scorer
from trainer_bridge.exports.export import OnProgress

OnScores = Callable[[Trajectory, Stream, Logprobs], None]
"""Is given each stream's new logprobs, with NaN where there is none."""

TOLERANCES = {"float32": (1e-3, 1e-3), "float16": (0.25, 0.02), "bfloat16": (1.0, 0.1)}
"""The largest and the mean difference that rounding explains, by the dtype that the engine sampled in."""


@dataclass(frozen=True, slots=True)
class Worst:
    session_id: str
    stream: int
    position: int
    token_id: int
    recorded: float
    rescored: float


@dataclass(slots=True)
class Audit:
    tolerance: float | None = None
    """The user's limit for the largest difference, in place of the dtype's."""
    version: str | None = None
    """Only tokens of this version are scored."""
    tokens: int = 0
    skipped_tokens: int = 0
    """Sampled in a way that the scorer can't reproduce, such as under a grammar."""
    versions: set[str | None] = field(default_factory=set)
    total: float = 0.0
    largest: float = 0.0
    worst: Worst | None = None
    dtypes: set[str] = field(default_factory=set)

    @property
    def mean(self) -> float:
        return self.total / max(self.tokens, 1)

    @property
    def dtype(self) -> str:
        """The coarsest that was sampled or scored in."""
        return max(self.dtypes, key=TOLERANCES.__getitem__, default="float32")

    @property
    def limits(self) -> tuple[float, float]:
        return TOLERANCES[self.dtype] if self.tolerance is None else (self.tolerance, self.tolerance)

    @property
    def passed(self) -> bool:
        return self.tokens > 0 and self.largest <= self.limits[0] and self.mean <= self.limits[1]

    def note_dtype(self, dtype: str) -> None:
        self.dtypes.add(dtype if dtype in TOLERANCES else "bfloat16")

    def compare(
        self, session_id: str, index: int, stream: Stream, positions: NDArray[np.intp], rescored: Logprobs
    ) -> None:
        recorded = stream.logprobs[positions]
        differences = np.nan_to_num(np.abs(rescored - recorded), nan=np.inf, posinf=np.inf)
        self.tokens += len(differences)
        self.total += float(differences.sum())
        if differences[at := int(differences.argmax())] >= self.largest:
            self.largest, position = float(differences[at]), int(positions[at])
            token_id = int(stream.token_ids[position])
            self.worst = Worst(session_id, index, position, token_id, float(recorded[at]), float(rescored[at]))


def audit(
    store: Path,
    model: str,
    *,
    version: str | None = None,
    engine: str | None = None,
    engine_key: str | None = None,
    dtype: str | None = None,
    tolerance: float | None = None,
    device: str | None = None,
    on_scores: OnScores | None = None,
    on_progress: OnProgress | None = None,
) -> Audit:
    """`dtype` is that of any engine which didn't state its own: by default the model's."""
    if dtype and dtype not in TOLERANCES:
        raise TokentapeError(f"There is no tolerance for the dtype {dtype!r}. Choose from: {', '.join(TOLERANCES)}.")
    result, (own_dtype, vocabulary_size) = Audit(tolerance, version), load_weight_facts(model)
    dtype = dtype or own_dtype or "float32"
    with open_store(store) as opened, _scorer(model, device, engine, engine_key, vocabulary_size) as scorer:
        result.note_dtype(scorer.dtype or dtype)
        total = opened.count()
        for done, session in enumerate((member for members in opened.groups() for member in members), 1):
            _audit_session(result, scorer, session.trajectory(), dtype, on_scores)
            if on_progress:
                on_progress(done, total)
    if not result.tokens:
        which = "" if version is None else f" of version {version!r}"
        raise TokentapeError(
            f"{store} has no trained token{which} that can be audited ({result.skipped_tokens} skipped)."
        )
    return result


def _scorer(
    model: str, device: str | None, engine: str | None, key: str | None, vocabulary_size: int | None
) -> AbstractContextManager[Scorer]:
    if engine and not vocabulary_size:  # An id past it would take an SGLang server down.
        raise TokentapeError(f"The model {model!r} has no config.json that gives its vocab_size.")
    if engine and vocabulary_size:
        return engine_scorer(engine, key, vocabulary_size)
    require_local_extra("Without --engine, the audit")
    from trainer_bridge.audit.local_scorer import local_scorer

    return nullcontext(local_scorer(model, device))


def _audit_session(
    result: Audit, scorer: Scorer, session: Trajectory, default_dtype: str, on_scores: OnScores | None
) -> None:
    turns = {turn.id: turn for turn in session.turns}
    for index, stream in enumerate(session.streams):
        chosen = np.zeros(len(stream.token_ids), np.uint8)
        for span in stream.versions:
            chosen[span.start : span.end] = result.version in (None, span.version)
        result.skipped_tokens += int(chosen[scorer.longest :].sum())
        chosen = chosen[: scorer.longest]
        if not chosen.any():
            continue
        result.versions |= {span.version for span in stream.versions if result.version in (None, span.version)}
        wanted = replace(stream, token_ids=stream.token_ids[: scorer.longest], loss_mask=chosen)
        scores = scorer.rescore(wanted, Sampling.model_validate(session.sampling), session.options.get("adapter"))
        fitting = np.full(len(stream.token_ids), np.nan)
        for turn in map(turns.__getitem__, stream.turn_ids):
            positions = turn.start + np.flatnonzero(chosen[turn.start : turn.end])
            if positions.size and (rescored := _best_fit(scores, turn, positions, stream.logprobs)) is not None:
                result.note_dtype(turn.provenance.get("dtype") or default_dtype)
                result.compare(session.id, index, stream, positions, rescored)
                fitting[positions] = rescored
            else:
                result.skipped_tokens += positions.size
        if on_scores:
            on_scores(session, stream, fitting)


def _best_fit(
    scores: dict[Convention, Logprobs], turn: PlacedTurn, positions: NDArray[np.intp], recorded: Logprobs
) -> Logprobs | None:
    """The scores under the turn's convention. For one that is unknown, those that are closest."""
    convention = turn.provenance.get("logprobs", "unknown")
    choices = [each[positions] for name, each in scores.items() if convention in (name, "unknown")]
    if turn.provenance.get("shaped_by") or not choices:
        return None
    return choices[int(np.abs(choices - recorded[positions]).sum(axis=1).argmin())]
