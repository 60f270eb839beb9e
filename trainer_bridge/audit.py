"""Proves a recording exact: given the ids before it, the model must give each trained token its recorded logprob.

A context that differs by one token from what the engine saw moves the logprobs after it by far more than
float32 rounding does. The audit shares neither template nor tokenizer with the recording.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gateway.backends.embedded import require_local_extra
from gateway.options import Sampling
from recorder.errors import TokentapeError
from recorder.store.reader import open_store
from recorder.trajectory import PlacedTurn, Trajectory
from recorder.turn import Logprobs
from trainer_bridge.export import OnProgress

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
    tokens: int = 0
    skipped_tokens: int = 0
    """Sampled under a grammar, penalties or logit bias, which the audit doesn't reproduce."""
    total: float = 0.0
    largest: float = 0.0
    worst: Worst | None = None
    dtypes: set[str] = field(default_factory=set)

    @property
    def mean(self) -> float:
        return self.total / max(self.tokens, 1)

    @property
    def dtype(self) -> str:
        """The coarsest that was sampled in."""
        return max(self.dtypes, key=TOLERANCES.__getitem__, default="float32")

    @property
    def limits(self) -> tuple[float, float]:
        return TOLERANCES[self.dtype] if self.tolerance is None else (self.tolerance, self.tolerance)

    @property
    def passed(self) -> bool:
        return self.tokens > 0 and self.largest <= self.limits[0] and self.mean <= self.limits[1]


def audit(
    store: Path,
    model: str,
    *,
    dtype: str | None = None,
    tolerance: float | None = None,
    device: str | None = None,
    on_progress: OnProgress | None = None,
) -> Audit:
    """Rescore in float32. `dtype` is what the engine sampled in, for turns that don't say: by default the model's."""
    require_local_extra("The audit")
    from transformers import AutoConfig

    from gateway.backends.embedded.weights import load_network

    if dtype and dtype not in TOLERANCES:
        raise TokentapeError(f"There is no tolerance for the dtype {dtype!r}. Choose from: {', '.join(TOLERANCES)}.")
    result = Audit(tolerance)
    with open_store(store) as opened:
        network = load_network(model, device, "float32")
        dtype = dtype or str(AutoConfig.from_pretrained(model).dtype or "float32").removeprefix("torch.")
        total = opened.count()
        for done, session in enumerate((member for members in opened.groups() for member in members), 1):
            _audit_session(result, network, session.trajectory(), dtype)
            if on_progress:
                on_progress(done, total)
    if not result.tokens:
        raise TokentapeError(f"{store} has no trained token that can be audited ({result.skipped_tokens} skipped).")
    return result


def _audit_session(result: Audit, network: Any, session: Trajectory, default_dtype: str) -> None:
    for index, turn, rescored in _rescored_turns(network, session):
        if turn.provenance.get("shaped_by"):
            result.skipped_tokens += len(rescored)
            continue
        stream = session.streams[index]
        recorded = stream.logprobs[turn.start : turn.end]
        differences = np.nan_to_num(np.abs(rescored - recorded), nan=np.inf, posinf=np.inf)
        dtype = turn.provenance.get("dtype") or default_dtype
        result.dtypes.add(dtype if dtype in TOLERANCES else "bfloat16")
        result.tokens += len(differences)
        result.total += float(differences.sum())
        if differences[at := int(differences.argmax())] >= result.largest:
            result.largest, position = float(differences[at]), turn.start + at
            token_id = int(stream.token_ids[position])
            result.worst = Worst(session.id, index, position, token_id, float(recorded[at]), float(rescored[at]))


def _rescored_turns(network: Any, session: Trajectory) -> Iterator[tuple[int, PlacedTurn, Logprobs]]:
    """Each trained turn, with the index of the stream that trains it. An unknown convention is the best fitting."""
    from trainer_bridge.rescoring import rescore

    turns = {turn.id: turn for turn in session.turns}
    for index, stream in enumerate(session.streams):
        scores = rescore(network, stream, Sampling.model_validate(session.sampling))
        for turn in map(turns.__getitem__, stream.turn_ids):
            if stream.loss_mask[turn.start]:
                known = scores.get(turn.provenance.get("logprobs", "unknown"))
                choices = [each[turn.start : turn.end] for each in (scores.values() if known is None else [known])]
                yield index, turn, choices[int(np.abs(choices - turn.logprobs).sum(axis=1).argmin())]
