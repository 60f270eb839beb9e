"""Decides whether a request whose history was edited goes on in its stream, in a session that ignores edits."""

from dataclasses import replace

from gateway.errors import ContextOverflow
from gateway.policy.policy import Policy
from gateway.sessions.matching import Match
from gateway.sessions.open_session import OpenSession
from gateway.templates.inputs import TemplateInputs
from gateway.turn.job import longest_stream
from gateway.turn.prompt import Prompt, render_prompt
from recorder.terms import Event

_SHARE_FOR_A_REPLY = 8


async def render_or_fork(
    policy: Policy, session: OpenSession, match: Match, inputs: TemplateInputs
) -> tuple[Match, Prompt]:
    """The prompt for a request, and the match that it follows.

    A match that ignores an edit gives way to the fork once its stream is full, since the harness's own history may be
    much shorter. A session with the `compaction` option makes room in that way instead.
    """
    prompt = await render_prompt(policy, session, match, inputs)
    if match.fork is None:
        return match, prompt
    if not (session.options.compaction or _leaves_room(policy, session, prompt)):
        try:
            forked = await render_prompt(policy, session, match.fork, inputs)
        except ContextOverflow:
            forked = prompt
        if forked.length < prompt.length:
            return match.fork, forked
    events = prompt.events.copy()
    events[Event.EDIT_IGNORED] += 1
    return match, replace(prompt, events=events)


def _leaves_room(policy: Policy, session: OpenSession, prompt: Prompt) -> bool:
    """Whether there is room for a reply of the session's `max_tokens`, or else for an eighth of the longest stream."""
    longest = min(policy.context_length, longest_stream(session.options, prompt) or policy.context_length)
    share = longest // _SHARE_FOR_A_REPLY
    return prompt.length + min(session.sampling.max_tokens or share, share) <= longest
