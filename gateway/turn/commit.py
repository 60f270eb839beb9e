"""A reply as the store keeps it: a turn, with the evidence of where and how it was sampled.

This module only builds the turn. `OpenSession.commit_attempt` writes it.
"""

import secrets
import time
from typing import Any

from gateway.backends.base import Job
from gateway.policy.holds import Holds
from gateway.sessions.attempts import Attempt
from gateway.turn.draft import Draft
from gateway.turn.parse import ParsedReply
from gateway.turn.prompt import Prompt
from recorder.extras import pack_extras
from recorder.requests import engine_and_held_seconds, within
from recorder.turn import Turn, TurnTimes, pack_ids, pack_logprobs, version_number


def new_turn(holds: Holds, attempt: Attempt, prompt: Prompt, job: Job, draft: Draft, parsed: ParsedReply) -> Turn:
    """The turn to commit for a draft, with what its text was parsed as."""
    started_at, finished_at = attempt.turn_started_at, time.time()
    waits = within(attempt.waits + holds.since(started_at), started_at, finished_at)
    engine_seconds, held_seconds = engine_and_held_seconds(waits)
    return Turn(
        id=secrets.token_hex(6),
        parent=prompt.parent.id if prompt.parent else None,
        origin=prompt.origin,
        request=attempt.mark,
        context=prompt.context,
        start=prompt.length,
        token_ids=pack_ids(draft.token_ids),
        logprobs=pack_logprobs(draft.logprobs),
        versions=tuple(draft.versions),
        finish_reason=draft.finish_reason,
        stop_string=draft.stop_string,
        reply=parsed.message,
        provenance=_provenance(prompt, job, draft),
        created_at=attempt.created_at,
        extras=pack_extras(draft.experts, draft.kept, draft.top),
        flaw=parsed.flaw,
        cached_tokens=draft.cached_tokens,
        ids_digest=draft.ids_digest,
        times=TurnTimes(started_at, finished_at, held_seconds, engine_seconds),
    )


def _provenance(prompt: Prompt, job: Job, draft: Draft) -> dict[str, Any]:
    provenance = draft.engine.provenance()
    provenance["adapter"] = job.adapter
    provenance["sampling"] = job.sampling.digest()
    if job.extras.top_p_sets and any(draft.kept):
        provenance["logprobs"] = "after_top_p"  # An engine that sends these sets normalises its logprobs over them.

    shapings = job.sampling.shapings()
    if job.grammar:
        shapings.add("grammars")
    if shapings:
        provenance["shaped_by"] = sorted(shapings)
    if job.images:
        provenance["image_check"] = draft.engine.image_probe.check
    if draft.keeps_its_salt:
        provenance["cache_salt"] = draft.cache_salt
    if draft.has_stale_cache:
        provenance["stale_cache"] = True
    numbers = [version_number(label) for span in draft.versions for label in (span.oldest, span.newest)]
    if None in numbers and version_number(draft.announced) is not None:
        provenance["announced"] = draft.announced
    if prompt.prefill:
        provenance["prefill"] = str(prompt.prefill)
    if prompt.template_args:
        provenance["template_args"] = dict(prompt.template_args)
    if prompt.drifts:
        provenance["template_drift"] = True
    return provenance
