"""Carries an episode past the context length, for harnesses that can't do that themselves.

The policy writes a summary as the last turn of the full stream. A new stream starts from the system messages, that
summary and the last few steps. Its root stands for the whole conversation, so the harness's replay still matches.
The summary is committed on its own, so a retry or a restart finds it and doesn't ask for another.
"""

from collections.abc import Awaitable, Callable, Sequence

from gateway.policy.policy import Policy
from gateway.sessions.matching import Match
from gateway.sessions.open_session import OpenSession
from gateway.templates.inputs import TemplateInputs
from gateway.turn.prompt import Prompt, new_root, recorded_root, splice
from recorder.messages import Message
from recorder.terms import Origin
from recorder.tree import path_messages
from recorder.turn import Turn

Summarise = Callable[[Prompt, int], Awaitable[Turn]]
"""Samples and commits a turn of at most so many tokens."""

_SHORTEST_SUMMARY = 16
_HANDOVER = "The conversation so far no longer fits. This is your own summary of it:\n\n{}\n\nCarry on from there."


async def compacted(
    policy: Policy, session: OpenSession, match: Match, inputs: TemplateInputs, full: Prompt, summarise: Summarise
) -> Prompt:
    """A shorter prompt if `full` leaves too little room and one can be had. Otherwise `full`."""
    rules = session.options.compaction
    if not rules or not match.path:
        return full
    threshold = rules.threshold or policy.context_length // 4
    if policy.context_length - full.length >= threshold:
        return full
    if earlier := recorded_root(session, match, inputs):
        return earlier
    if session.events[f"fork_{Origin.COMPACTION}"] >= rules.max_compactions:
        return full

    async def restart(summary: str, steps: int) -> Prompt:
        shown = _handed_over([*path_messages(match.path), *match.new], summary, steps)
        return await new_root(policy, match, shown, inputs, Origin.COMPACTION)

    ask, budget = Message("user", rules.prompt), rules.summary_tokens or max(threshold // 2, _SHORTEST_SUMMARY)
    asking, fewest_steps = await splice(policy, session, match.path, (*match.new, ask), inputs), 0
    if asking.length + budget > policy.longest_prompt:
        # The summary can't cover the new messages then, so the new stream has to hold them all.
        asking = await splice(policy, session, match.path, (ask,), inputs)
        fewest_steps = 1 + sum(message.role == "assistant" for message in match.new)
    if max(asking.length, (await restart("", fewest_steps)).length) + _SHORTEST_SUMMARY > policy.longest_prompt:
        return full

    written = [turn for turn in session.tree.children(match.parent) if turn.context is asking.context]
    reply = (written[0] if written else await summarise(asking, budget)).reply
    for steps in range(max(rules.keep_steps, fewest_steps), fewest_steps - 1, -1):
        shorter = await restart(reply.text.strip() or reply.reasoning, steps)
        if policy.context_length - shorter.length >= threshold:
            break
    return shorter if shorter.length < full.length else full


def _handed_over(conversation: Sequence[Message], summary: str, steps: int) -> list[Message]:
    """A step is a reply and all that follows it, up to the next reply."""
    starts = [index for index, message in enumerate(conversation) if message.role == "assistant"]
    cut = starts[-steps:][0] if steps else len(conversation)
    system = [message for message in conversation[:cut] if message.role == "system"]
    return [*system, Message("user", _HANDOVER.format(summary)), *conversation[cut:]]
