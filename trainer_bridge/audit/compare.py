"""Proves a recording exact: given the ids before it, the model must give each trained token its recorded logprob.

A context that differs by one token from what the engine saw moves the logprobs after it by far more than
float32 rounding does. The audit shares neither template nor tokenizer with the recording.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from gateway.backends.base import Convention
from gateway.options import Sampling
from gateway.templates.files import load_weight_facts
from recorder.errors import TokentapeError
from recorder.sources import open_source
from recorder.trajectory import PlacedTurn, Stream, Trajectory
from recorder.turn import Logprobs
from recorder.uris import shown
from trainer_bridge.audit.loading import open_scorer
from trainer_bridge.audit.result import TOLERANCES, Audit, Worst
from trainer_bridge.audit.scorer import Scorer

OnScores = Callable[[Trajectory, Stream, Logprobs], None]
"""Is given a session, one of its streams, and that stream's new logprobs, with NaN where there is none."""

Positions = NDArray[np.intp]


def audit(
    store: str | os.PathLike[str],
    model: str | os.PathLike[str],
    *,
    version: str | int | None = None,
    engine: str | None = None,
    engine_key: str | None = None,
    dtype: str | None = None,
    tolerance: float | None = None,
    device: str | None = None,
    on_scores: OnScores | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Audit:
    """Score every trained token of a store again, and compare with the logprob that was recorded.

    A recording that differs gives a result whose `passed` is false. A store with no token to compare is an error.
    The call blocks, so from async code run it with `asyncio.to_thread`.

    Args:
        store: The folder that the gateway recorded into, or the path or URI of its archive.
        model: The weights that were sampled, as a Hugging Face name or a folder.
        version: The version that these weights are, for a store in which they changed. Only its tokens are scored.
        engine: The address of an SGLang or vLLM to score on. Without it, the weights are loaded here, in float32.
        engine_key: That engine's API key.
        dtype: What an engine that didn't state its dtype sampled in. By default it is the model's own.
        tolerance: The largest difference in logprob to accept. By default the limits suit the dtype.
        device: Where weights that are loaded here go, such as `cpu` or `cuda`. By default a GPU, if there is one.
        on_scores: Is called for each scored stream with its session, the stream and the new logprobs. They are laid
            out like the recorded ones, with NaN at each token that wasn't compared.
        on_progress: Is called after each session with how many are done, and how many there are.
    """
    if dtype and dtype not in TOLERANCES:
        raise TokentapeError(f"There is no tolerance for the dtype {dtype!r}. Choose from: {', '.join(TOLERANCES)}.")
    model = os.fspath(model)
    models_dtype, _ = load_weight_facts(model)
    assumed_dtype = dtype or models_dtype or "float32"
    label = None if version is None else str(version)
    with open_source(store) as opened, open_scorer(model, device, engine, engine_key) as scorer:
        comparison = _Comparison(scorer, label, assumed_dtype, on_scores)
        total = opened.count()
        for done, stored in enumerate(chain.from_iterable(opened.groups()), 1):
            comparison.add_session(stored.trajectory())
            if on_progress:
                on_progress(done, total)
    return comparison.result(shown(store), tolerance)


class _Comparison:
    """Scores one session after another, and keeps the running totals of an audit."""

    def __init__(self, scorer: Scorer, version: str | None, assumed_dtype: str, on_scores: OnScores | None) -> None:
        self._scorer = scorer
        self._version = version
        self._assumed_dtype = assumed_dtype
        self._on_scores = on_scores
        self._tokens = 0
        self._skipped_tokens = 0
        self._total_difference = 0.0
        self._largest_difference = 0.0
        self._worst: Worst | None = None
        self._versions: set[str | None] = set()
        self._dtypes = {scorer.dtype or assumed_dtype}

    def add_session(self, session: Trajectory) -> None:
        for index in range(len(session.streams)):
            self._add_stream(session, index)

    def result(self, store: str, tolerance: float | None) -> Audit:
        if self._worst is None:
            which = "" if self._version is None else f" of version {self._version!r}"
            raise TokentapeError(
                f"{store} has no trained token{which} that can be audited ({self._skipped_tokens} skipped)."
            )
        dtype = _coarsest(self._dtypes)
        return Audit(
            tokens=self._tokens,
            skipped_tokens=self._skipped_tokens,
            mean=self._total_difference / self._tokens,
            largest=self._largest_difference,
            worst=self._worst,
            limits=TOLERANCES[dtype] if tolerance is None else (tolerance, tolerance),
            dtype=dtype,
            tolerance=tolerance,
            versions=frozenset(self._versions),
        )

    def _add_stream(self, session: Trajectory, index: int) -> None:
        # 1. Choose the tokens: those of the version, as far as the scorer can read.
        stream = session.streams[index]
        spans = [span for span in stream.versions if self._version in (None, span.version)]
        chosen = np.zeros(len(stream.token_ids), np.uint8)
        for span in spans:
            chosen[span.start : span.end] = 1
        longest = _before_any_image(stream, self._scorer.longest)
        self._skipped_tokens += int(chosen[longest:].sum())
        chosen = chosen[:longest]
        if not chosen.any():
            return
        self._versions.update(span.version for span in spans)

        # 2. Score them, under every convention at once.
        images = tuple(image for image in stream.images if image.end <= longest)
        readable = replace(stream, token_ids=stream.token_ids[:longest], loss_mask=chosen, images=images)
        sampling = Sampling.model_validate(session.sampling)
        scores = self._scorer.rescore(readable, sampling, session.options.get("adapter"), session.image_bytes)

        # 3. Compare turn by turn, since each turn has the convention and the dtype of its own engine.
        turns = {turn.id: turn for turn in session.turns}
        new_logprobs = np.full(len(stream.token_ids), np.nan)
        for turn_id in stream.turn_ids:
            turn = turns[turn_id]
            positions = turn.start + np.flatnonzero(chosen[turn.start : turn.end])
            if not positions.size:
                continue
            rescored = _under_turns_convention(scores, turn, positions, stream.logprobs)
            if rescored is None:
                self._skipped_tokens += positions.size
                continue
            self._dtypes.add(turn.provenance.get("dtype") or self._assumed_dtype)
            self._compare(session, index, positions, rescored)
            new_logprobs[positions] = rescored
        if self._on_scores:
            self._on_scores(session, stream, new_logprobs)

    def _compare(self, session: Trajectory, index: int, positions: Positions, rescored: Logprobs) -> None:
        stream = session.streams[index]
        recorded = stream.logprobs[positions]
        differences = np.nan_to_num(np.abs(rescored - recorded), nan=np.inf, posinf=np.inf)
        self._tokens += len(differences)
        self._total_difference += float(differences.sum())
        furthest = int(differences.argmax())
        if differences[furthest] >= self._largest_difference:
            self._largest_difference = float(differences[furthest])
            position = int(positions[furthest])
            self._worst = Worst(
                session_id=session.id,
                stream=index,
                position=position,
                token_id=int(stream.token_ids[position]),
                recorded=float(recorded[furthest]),
                rescored=float(rescored[furthest]),
                follows_image=any(image.end <= position for image in stream.images),
            )


def _before_any_image(stream: Stream, cut: int) -> int:
    """Move a cut that would fall inside an image back to that image's start."""
    for image in stream.images:
        if image.start < cut < image.end:
            return image.start
    return cut


def _under_turns_convention(
    scores: dict[Convention, Logprobs], turn: PlacedTurn, positions: Positions, recorded: Logprobs
) -> Logprobs | None:
    """The scores at `positions` that the turn's logprobs have to match, or None if they can't be reproduced.

    For a turn whose convention is unknown, they are those of the convention that comes closest.
    """
    convention = turn.provenance.get("logprobs", "unknown")
    candidates = [logprobs[positions] for name, logprobs in scores.items() if convention in (name, "unknown")]
    if turn.provenance.get("shaped_by") or not candidates:
        return None
    distances = np.abs(candidates - recorded[positions]).sum(axis=1)
    return candidates[int(distances.argmin())]


def _coarsest(dtypes: set[str]) -> str:
    """A dtype that has no tolerance of its own counts as the coarsest that has one."""
    known = {dtype if dtype in TOLERANCES else "bfloat16" for dtype in dtypes}
    return max(known, key=lambda dtype: TOLERANCES[dtype])
