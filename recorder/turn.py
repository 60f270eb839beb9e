"""A turn: one reply, with the evidence that it is exact. Turns never change."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
import xxhash
from msgspec import Struct, structs
from numpy.typing import NDArray

from recorder.messages import Message, PlacedImage, Tool
from recorder.requests import Cause
from recorder.terms import FinishReason, Origin, Purpose, Reason

TokenIds = NDArray[np.int32]
Logprobs = NDArray[np.float64]

TOKEN_ID = np.dtype("<i4")
LOGPROB = np.dtype("<f8")  # Engines send doubles, and a narrower type would round them.

ExtraArrays = dict[str, NDArray[Any]]
"""The arrays that some trainers need besides ids and logprobs, indexed by position like a stream's `token_ids`.

A turn fails if the engine sends none that were asked for. Experts that stop coming in mid-session leave a gap.

Keys:
    routed_experts: (length - 1, layers, k). The experts of each position. The last token was never read.
    routed_experts_gaps: (gaps, 2). Half-open ranges for which the engine sent none. Their experts are -1.
    kept_counts: (length). The size of each token's sampling mask, and 0 where the loss mask is.
    kept_ids: (sum of the counts). Those sets, end to end.
    top_ids, top_logprobs: (length, k). The likeliest tokens, and -1 and 0 where there are none.
"""

Provenance = dict[str, Any]
"""Where and how a turn was sampled. The keys after `logprobs` are there only where they apply.

Keys:
    engine, engine_version, replica: The kind of engine, its release, and its address or `embedded`.
    model, adapter, dtype, quantization: Null where the engine doesn't say.
    labels: Your own, from `--labels` and `POST /engines`.
    family: The model's, unless it was detected from the template's behaviour.
    sampling: A digest that is equal for settings which give the same distribution.
    logprobs: What they were taken from: `raw`, `after_temperature`, `after_top_p` or `unknown`.
    asked_for: The `model` that the request named.
    image_check: What of a prompt with images was compared with the engine's: its `echo`, its `length`, or `none`.
    fork: What the harness had `changed`, and the `repeated_tokens` that this cost.
    rewritten_calls: The ids of the calls that its request was the first to replay with another name or arguments.
    prefill: Whether a prefill ended in the `reasoning` or the `text`.
    template_args: The session's, and the request's own.
    stale_cache: Older weights may have computed part of its KV cache, so its logprobs match neither version exactly.
    cache_salt: The one that it kept, under `stale_cache: "keep"`.
    announced: The version that stood announced, by which its lag goes if its own isn't an integer.
    shaped_by: Any penalties, logit bias or grammar.
    template_drift, compaction_summary: True for a turn that drifted, and for a summary.
    helper: The `--helper` whose own server answered. Such a turn has text, and no ids.
    prompt_tokens, completion_tokens: That server's own counts.
"""

KindRuns = tuple[tuple[int, int], ...]
"""Each run of tokens as its `TokenKind` and its length."""

MISSING = -1  # In place of an expert or a token id. Zero would be a real one.

# The arrays that have a row for each sampled token, and what a stream holds at its other positions.
_BLANKS = {"top_ids": MISSING, "top_logprobs": 0, "kept_counts": 0}


def pack_ids(ids: Iterable[int]) -> TokenIds:
    """Token ids as a read-only array, which turns and streams can share."""
    packed = np.fromiter(ids, TOKEN_ID)
    packed.flags.writeable = False
    return packed


def pack_logprobs(logprobs: Iterable[float]) -> Logprobs:
    """Logprobs as a read-only array."""
    packed = np.fromiter(logprobs, LOGPROB)
    packed.flags.writeable = False
    return packed


def digest_of_ids(*pieces: TokenIds) -> str:
    """A hash of these ids, one piece after another. It shows a change, and is no defence against a forger."""
    hasher = xxhash.xxh3_64()
    for piece in pieces:
        hasher.update(np.ascontiguousarray(piece, TOKEN_ID).data)
    return hasher.hexdigest()


class VersionSpan(Struct, frozen=True, omit_defaults=True):
    """The weights that sampled positions `start` up to `end`. The version is None if nobody reported one."""

    version: str | None
    start: int
    end: int
    between: tuple[str, str] | None = None
    """For a span without a version: the versions before and after it was sampled, if they are known."""

    @property
    def oldest(self) -> str | None:
        """The oldest version that may have sampled the span. Staleness counts from it."""
        return _in_order(self.between)[0] if self.between else self.version

    @property
    def newest(self) -> str | None:
        """The newest version that may have sampled the span."""
        return _in_order(self.between)[1] if self.between else self.version

    @property
    def label(self) -> str | None:
        """The version as a reader is shown it, such as `7` or `7 to 8`."""
        return " to ".join(self.between) if self.between else self.version

    def shifted(self, offset: int) -> "VersionSpan":
        """The same span, `offset` positions later."""
        return structs.replace(self, start=self.start + offset, end=self.end + offset)


def version_number(version: str | None) -> int | None:
    """A version as a step number, on which a lag can be measured. None unless it is an integer of sane length."""
    if version is None or not re.fullmatch(r"-?[0-9]{1,30}", version):
        return None
    return int(version)


def _in_order(bounds: tuple[str, str]) -> tuple[str, str]:
    """The older of two versions first. Behind a router, the one read before a call may be another engine's."""
    before, after = map(version_number, bounds)
    if before is not None and after is not None and after < before:
        return bounds[1], bounds[0]
    return bounds


class RequestMark(Struct, frozen=True, omit_defaults=True):
    """What later requests need to know of the one that a turn answered."""

    id: str
    digest: str
    """Equal requests have equal digests, which is how a retry finds its reply."""
    idempotency_key: str | None = None
    purpose: Purpose | None = None
    """The label that the harness gave, if any."""
    had_instructions: bool = False
    """The first message held for this request alone, and isn't part of the history that its id stands for."""
    id_prefix: str | None = None
    """What the harness's API puts before `id`. The first release didn't record it."""

    @property
    def reply_id(self) -> str | None:
        """The id of the reply, as the harness's SDK showed it."""
        return None if self.id_prefix is None else self.id_prefix + self.id


class TurnTimes(Struct, frozen=True, array_like=True):
    """When a turn was taken, and where its time went. `PlacedTurn` describes each."""

    started_at: float | None = None
    finished_at: float | None = None
    held_seconds: float | None = None
    engine_seconds: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Context:
    """What a request added after the parent turn. Turns that answer the same request share one."""

    id: str
    token_ids: TokenIds
    replayed: tuple[Message, ...]
    """The messages as the harness sent them. Later requests are matched against these."""
    tools: tuple[Tool, ...] = ()
    """Kept by roots only: the tools of a stream never change."""
    rewritten: tuple[Message, ...] | None = None
    """What the gateway rendered in place of `replayed`: after a compaction, or with a note for a refused image."""
    images: tuple[PlacedImage, ...] = ()
    """The images among `token_ids`. Their positions count from the start of the stream."""

    @property
    def shown(self) -> tuple[Message, ...]:
        """The messages that the model was shown, of which `token_ids` are the rendering."""
        return self.replayed if self.rewritten is None else self.rewritten

    def image_digests(self) -> set[str]:
        """The digest of every image that the context names, whether or not the model was shown it."""
        digests = {image.digest for image in self.images}
        for message in self.replayed:
            for image in message.images:
                digests.add(image.digest)
        return digests


@dataclass(frozen=True, slots=True, eq=False)
class Turn:
    """One sampled reply, with the context before it. It follows the turn named by `parent`, or begins a stream."""

    id: str
    parent: str | None
    origin: Origin | None
    """None for a turn that only extends a stream."""
    request: RequestMark
    context: Context
    start: int
    """The position of the first sampled id in any stream that holds this turn."""
    token_ids: TokenIds
    logprobs: Logprobs
    versions: tuple[VersionSpan, ...]
    """Positions count from the first sampled id."""
    finish_reason: FinishReason
    stop_string: str | None
    reply: Message
    provenance: Provenance
    created_at: float
    extras: ExtraArrays = field(default_factory=dict)
    flaw: Reason | None = None
    """`malformed_call` or `unknown_tool`, if the reply has such a call, on which a harness may well fail."""
    cached_tokens: int | None = None
    """How many of the ids before `start` came from the engine's prefix cache, if it said."""
    ids_digest: str | None = None
    """Of the prompt that the engine was sent and the ids that it returned, taken at the call. The audit checks it."""
    times: TurnTimes = field(default_factory=TurnTimes)
    kinds: KindRuns = ()
    """Of its context's tokens and then its own. A turn of 0.2.0 or before has none."""
    held_for: Cause | None = None
    """What kept it from an engine the longest, if anything did."""

    @property
    def end(self) -> int:
        """The position after the last sampled id."""
        return self.start + len(self.token_ids)

    @property
    def is_helpers(self) -> bool:
        """Whether it answered a helper, such as a judge, and so is no part of the policy's episode."""
        return self.request.purpose is Purpose.HELPER

    @property
    def helper(self) -> str | None:
        """The `--helper` whose own server answered, if one did. Such a turn has its text, and no ids."""
        return self.provenance.get("helper")

    @property
    def is_inherited(self) -> bool:
        """Whether it is a copy from the session that this one was started from. Here it is only context."""
        return "inherited_from" in self.provenance


def pack_extras(
    experts: NDArray[np.int16] | None, kept: Sequence[Sequence[int]], top: Sequence[Sequence[tuple[int, float]]]
) -> ExtraArrays:
    """Pack what an engine reported for one turn into arrays, and leave out the kinds that it didn't report.

    A turn holds the extras of its own positions only. A stream's extras are indexed by position, like its ids.

    Args:
        experts: The experts that each position was routed to, shaped (positions, layers, k).
        kept: For each sampled token, the ids that the sampler chose from.
        top: For each sampled token, the likeliest ids and their logprobs.
    """
    extras: ExtraArrays = {}
    if experts is not None:
        extras["routed_experts"] = experts
    if kept:
        extras["kept_counts"] = np.fromiter(map(len, kept), np.int32)
        extras["kept_ids"] = np.fromiter(chain.from_iterable(kept), np.int32)
    if top:
        top_ids = []
        top_logprobs = []
        for row in top:
            top_ids.append([token_id for token_id, _ in row])
            top_logprobs.append([logprob for _, logprob in row])
        extras["top_ids"] = np.array(top_ids, np.int32)
        extras["top_logprobs"] = np.array(top_logprobs, np.float64)
    return extras


def join_routed_experts(length: int, turns: Iterable[tuple[int, ExtraArrays]]) -> ExtraArrays:
    """Join the routed experts of a stream's turns, and list the ranges for which there are none.

    A token is routed when the model reads it. So a turn's experts begin at its parent's last token, and the last token
    of a stream has none.

    Args:
        length: How many tokens the stream has.
        turns: The end and the extras of every turn in the stream, from the root.
    """
    experts = None
    start = 0
    for end, extras in turns:
        own = extras.get("routed_experts")
        if own is not None:
            if experts is None:
                experts = np.full((length - 1, *own.shape[1:]), MISSING, np.int16)
            experts[start : start + len(own)] = own
        start = end - 1
    if experts is None:
        return {}
    return {"routed_experts": experts, "routed_experts_gaps": _gaps(experts)}


def _gaps(experts: NDArray[np.int16]) -> NDArray[np.int32]:
    """The half-open ranges of positions that have no experts, one range in each row."""
    is_missing = (experts == MISSING).all(axis=(1, 2))
    edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False))
    return edges.astype(np.int32).reshape(-1, 2)


def join_sampler_extras(length: int, trained: Sequence[tuple[int, ExtraArrays]]) -> ExtraArrays:
    """Join the kept sets and top logprobs of the turns that a stream trains.

    Args:
        length: How many tokens the stream has.
        trained: The start and the extras of each of those turns, from the root.
    """
    joined: ExtraArrays = {}
    for name, blank in _BLANKS.items():
        for start, extras in trained:
            own = extras.get(name)
            if own is None:
                continue
            if name not in joined:
                joined[name] = np.full((length, *own.shape[1:]), blank, own.dtype)
            joined[name][start : start + len(own)] = own
    if "kept_counts" in joined:
        kept_ids = [extras["kept_ids"] for _, extras in trained if "kept_ids" in extras]
        joined["kept_ids"] = np.concatenate(kept_ids)
    return joined
