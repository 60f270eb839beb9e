"""The model has to give each trained token its recorded logprob, within what rounding can explain.

| Sampled in | Largest difference in logprob | Mean |
|---|---|---|
| float32 | 0.001 | 0.001 |
| float16 | 0.25 | 0.02 |
| bfloat16 | 1.0 | 0.1 |
| Quantized weights; a mixture of experts in 16 bits, without `routed_experts` or with `--engine` | 8.0 | 0.5 |

vLLM states its dtype only in dev mode. Where none is recorded, the limits are those of float32 if most tokens agree
more closely than 16 bits allow, and otherwise those of the model's own dtype. Large differences never widen them.

Turns under penalties, a logit bias or a grammar, or from a stale cache, are skipped. An engine scores on raw logits,
and so skips those whose logprobs include a temperature or a cut, but it alone can score an adapter's. Under
`after_top_p`, rounding can move a token across the cut and fail a true recording.
"""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain

import numpy as np

from gateway.backends.base import Convention
from gateway.options import Sampling
from gateway.templates.files import load_dtype, load_expert_shape
from recorder.errors import TokentapeError
from recorder.files import shown
from recorder.sources import source_at
from recorder.trajectory import Stream, Trajectory
from recorder.turn import Logprobs, Turn
from trainer_bridge.audit.ids import IdCheck, IdChecker
from trainer_bridge.audit.scorers import Scorer, open_scorer

TOLERANCES = {"float32": (1e-3, 1e-3), "float16": (0.25, 0.02), "bfloat16": (1.0, 0.1)}
"""The largest and the mean difference that rounding explains, by dtype, from the finest to the coarsest."""
LOOSE_TOLERANCE = (8.0, 0.5)
"""The same where rounding also changes which experts a token is sent to, or the engine's weights are quantized."""

_NOT_REPLAYED = "rounding changes a token's experts, and only recorded routed_experts on local weights are replayed"
_FLOAT32_ROUNDING = 5e-5  # Most tokens differ by less in float32, and by a hundred times as much in 16 bits.
_LIKELIEST_WITNESS = -0.1  # A token that was all but certain has nearly the same logprob in any dtype.
_FEWEST_WITNESSES = 8

OnScores = Callable[[Trajectory, Stream, Logprobs], None]


@dataclass(frozen=True, slots=True)
class Worst:
    """The token whose new logprob lies furthest from the recorded one.

    Attributes:
        session_id: The session that holds it.
        stream: Its stream's index in that session's `streams`.
        position: Its index in that stream's `token_ids`.
        token_id: The token itself.
        recorded: The logprob that the engine gave when it sampled the token.
        rescored: The logprob that the audit got.
        follows_image: Whether the stream has an image before it.
    """

    session_id: str
    stream: int
    position: int
    token_id: int
    recorded: float
    rescored: float
    follows_image: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Audit:
    """Whether a store's ids are right, and how closely its logprobs agree with those that the model gives again.

    Attributes:
        ids: What was found of the ids.
        tokens: How many trained tokens were compared.
        skipped: How many were not, by the reason, such as that they were sampled under a grammar.
        mean: The mean absolute difference in logprob.
        largest: The largest absolute difference in logprob.
        worst: Where the largest difference is. It is None only if the ids are wrong, and nothing could be scored.
        limits: The most that `largest` and `mean` may be, in that order.
        dtype: The coarsest dtype in which the tokens were sampled or scored.
        tolerance: The limit that the caller gave. If it is None, the limits are those of the dtype.
        loosened_by: Why the limits are wider than the dtype's, if they are.
        versions: The versions of the weights that sampled the tokens. None stands for an unknown one.
    """

    ids: IdCheck
    tokens: int
    skipped: Mapping[str, int]
    mean: float
    largest: float
    worst: Worst | None
    limits: tuple[float, float]
    dtype: str
    tolerance: float | None
    loosened_by: str | None
    versions: frozenset[str | None]

    @property
    def passed(self) -> bool:
        """Whether no id is wrong, and both differences are within their limits."""
        largest_limit, mean_limit = self.limits
        return not self.ids.wrong and self.largest <= largest_limit and self.mean <= mean_limit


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
    family: str | None = None,
    on_scores: OnScores | None = None,
    on_progress: Callable[[int, int], None] | None = None,
) -> Audit:
    """Check the ids of every turn in a store, score every trained token again, and compare with the recorded logprob.

    A recording that differs gives a result whose `passed` is false. An audit that can't run is an error, as is a store
    with no token to compare.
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
        family: The gateway's `--family`, if that was one of your own.
        on_scores: Is called for each scored stream with its session, the stream and the new logprobs. They are laid
            out like the recorded ones, with NaN at each token that wasn't compared.
        on_progress: Is called after each session with how many are done, and how many there are.
    """
    if dtype and dtype not in TOLERANCES:
        raise TokentapeError(f"There is no tolerance for the dtype {dtype!r}. Choose from: {', '.join(TOLERANCES)}.")
    model = os.fspath(model)
    comparison = _Comparison(
        version=None if version is None else str(version),
        given_dtype=dtype,
        models_dtype=load_dtype(model) or "float32",
        has_experts=load_expert_shape(model) is not None,
    )
    with source_at(store) as source, source.open() as opened:
        checker = IdChecker(source, model, family)
        tokenizer = model
        for stored in chain.from_iterable(opened.groups()):
            checker.add_session(stored.record, stored.shard.tree(stored.record))
            tokenizer = str(source.model_folder(stored.record.model))
        ids = checker.result()

        try:
            with open_scorer(model, tokenizer, device, engine, engine_key) as scorer:
                total = opened.count()
                for done, stored in enumerate(chain.from_iterable(opened.groups()), 1):
                    session = stored.trajectory()
                    for index, stream in enumerate(session.streams):
                        logprobs = comparison.add_stream(scorer, session, index)
                        if on_scores and logprobs is not None:
                            on_scores(session, stream, logprobs)
                    if on_progress:
                        on_progress(done, total)
            comparison.require_a_token(shown(store))
        except TokentapeError as error:
            if not ids.wrong:  # Otherwise the verdict stands, whatever the scores would have been.
                error.add_note(f"The ids of {ids.turns:,} turns were checked, and none is wrong.")
                raise
    return comparison.result(ids, tolerance)


@dataclass(slots=True)
class _Comparison:
    """Scores one stream after another, and keeps the running totals of an audit.

    In the sets of dtypes, None stands for that of an engine which didn't state one. The `witnesses` are such an
    engine's tokens, counted by whether they agree as closely as in float32.
    """

    version: str | None
    given_dtype: str | None
    models_dtype: str
    has_experts: bool
    tokens: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    total_difference: float = 0.0
    largest_difference: float = 0.0
    worst: Worst | None = None
    versions: set[str | None] = field(default_factory=set)
    dtypes: set[str | None] = field(default_factory=set)
    dtypes_without_replay: set[str | None] = field(default_factory=set)
    witnesses: Counter[bool] = field(default_factory=Counter)
    is_quantized: bool = False

    def add_stream(self, scorer: Scorer, session: Trajectory, index: int) -> Logprobs | None:
        """Give the stream's new logprobs, with NaN where there is none, unless it has no token to score."""
        # 1. Choose the tokens: those of the version, as far as the scorer can read. No image is cut.
        stream = session.streams[index]
        spans = [span for span in stream.versions if self.version in (None, span.version)]
        chosen = np.zeros(len(stream.token_ids), np.uint8)
        for span in spans:
            chosen[span.start : span.end] = 1
        longest = next((each.start for each in stream.images if each.start < scorer.longest < each.end), scorer.longest)
        self.skipped += Counter({"they lie beyond the scoring engine's context": int(chosen[longest:].sum())})
        chosen = chosen[:longest]
        if not chosen.any():
            return None
        self.versions.update(span.version for span in spans)

        # 2. Score them, under every convention at once.
        images = tuple(image for image in stream.images if image.end <= longest)
        readable = replace(stream, token_ids=stream.token_ids[:longest], loss_mask=chosen, images=images)
        sampling = Sampling.model_validate(session.sampling)
        scores_under = cache(lambda adapter: scorer.rescore(readable, sampling, adapter, session.image_bytes))

        # 3. Compare turn by turn, since each turn has the convention and the dtype of its own engine.
        new_logprobs = np.full(len(stream.token_ids), np.nan)
        for turn in (session.tree[turn_id] for turn_id in stream.turn_ids):
            positions = turn.start + np.flatnonzero(chosen[turn.start : turn.end])
            if not positions.size:
                continue
            recorded = stream.logprobs[positions]
            scores = {name: each[positions] for name, each in scores_under(turn.provenance.get("adapter")).items()}
            rescored = _under_turns_convention(scores, turn, recorded)
            if rescored is None:
                self.skipped[_why_skipped(turn)] += positions.size
                continue
            differences = np.nan_to_num(np.abs(rescored - recorded), nan=np.inf, posinf=np.inf)
            new_logprobs[positions] = rescored
            self._note_precision(scorer, stream, turn, differences[recorded < _LIKELIEST_WITNESS])
            self.tokens += len(differences)
            self.total_difference += float(differences.sum())
            if differences.max() >= self.largest_difference:
                self.largest_difference = float(differences.max())
                self.worst = _token_at(session, index, int(positions[differences.argmax()]), new_logprobs)
        return new_logprobs

    def _note_precision(self, scorer: Scorer, stream: Stream, turn: Turn, telling_differences: Logprobs) -> None:
        sampled_in = turn.provenance.get("dtype")
        self.dtypes |= {scorer.dtype, sampled_in}
        self.is_quantized |= bool(turn.provenance.get("quantization"))
        gaps = stream.replay.get("routed_experts_gaps")
        if self.has_experts and not (scorer.replays_experts and gaps is not None and not len(gaps)):
            self.dtypes_without_replay |= {scorer.dtype, sampled_in}
        if not sampled_in and scorer.dtype == "float32":  # A scorer in 16 bits may round just as the engine did.
            self.witnesses.update((telling_differences < _FLOAT32_ROUNDING).tolist())

    def _coarsest(self, dtypes: set[str | None]) -> str:
        """A dtype that has no tolerance of its own counts as the coarsest that has one."""
        seems_float32 = self.witnesses[True] >= max(self.witnesses[False], _FEWEST_WITNESSES)
        unstated = self.given_dtype or ("float32" if seems_float32 else self.models_dtype)
        known = {dtype if dtype in TOLERANCES else "bfloat16" for dtype in (each or unstated for each in dtypes)}
        return max(known, key=lambda dtype: TOLERANCES[dtype], default="float32")

    def require_a_token(self, store: str) -> None:
        if not self.tokens:
            which = "" if self.version is None else f" of version {self.version!r}"
            skipped = "".join(f" {count:,} were skipped, as {why}." for why, count in self.skipped.items())
            raise TokentapeError(f"{store} has no trained token{which} that can be audited.{skipped}")

    def result(self, ids: IdCheck, tolerance: float | None) -> Audit:
        dtype = self._coarsest(self.dtypes)
        loosened_by = None
        if self.is_quantized:
            loosened_by = "the engine's weights were quantized"
        elif self._coarsest(self.dtypes_without_replay) != "float32":
            loosened_by = _NOT_REPLAYED
        limits = LOOSE_TOLERANCE if loosened_by else TOLERANCES[dtype]
        return Audit(
            ids=ids,
            tokens=self.tokens,
            skipped=dict(self.skipped),
            mean=self.total_difference / max(self.tokens, 1),
            largest=self.largest_difference,
            worst=self.worst,
            limits=limits if tolerance is None else (tolerance, tolerance),
            dtype=dtype,
            tolerance=tolerance,
            loosened_by=loosened_by if tolerance is None else None,
            versions=frozenset(self.versions),
        )


def _token_at(session: Trajectory, index: int, position: int, rescored: Logprobs) -> Worst:
    stream = session.streams[index]
    return Worst(
        session_id=session.id,
        stream=index,
        position=position,
        token_id=int(stream.token_ids[position]),
        recorded=float(stream.logprobs[position]),
        rescored=float(rescored[position]),
        follows_image=any(image.end <= position for image in stream.images),
    )


def _under_turns_convention(scores: dict[Convention, Logprobs], turn: Turn, recorded: Logprobs) -> Logprobs | None:
    """The scores that the turn's `recorded` logprobs have to match, or None if they can't be reproduced.

    For a turn whose convention is unknown, they are those of the convention that comes closest.
    """
    convention = turn.provenance.get("logprobs", "unknown")
    candidates = [logprobs for name, logprobs in scores.items() if convention in (name, "unknown")]
    if turn.provenance.get("shaped_by") or turn.provenance.get("stale_cache") or not candidates:
        return None
    return candidates[int(np.abs(candidates - recorded).sum(axis=1).argmin())]


def _why_skipped(turn: Turn) -> str:
    if turn.provenance.get("shaped_by"):
        return "they were sampled under penalties, a logit bias or a grammar"
    if turn.provenance.get("stale_cache"):
        return "they were sampled from the cache of older weights"
    if turn.provenance.get("adapter"):
        return "an adapter sampled them, which only --engine can score, at temperature 1 with no cut"
    return "their logprobs include a temperature or a cut, which an engine doesn't score"
