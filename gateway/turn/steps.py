"""The turn: everything that happens between a harness's request and its reply."""

from collections.abc import Sequence
from functools import partial

from gateway.errors import EngineError
from gateway.process import let_others_catch_up
from gateway.request import Choice, Reply, Request
from gateway.scheduler.policy import Policy
from gateway.sessions.branches import require_replayed_start
from gateway.sessions.open_session import OpenSession
from gateway.templates.model import ChatModel
from gateway.turn.commit import check_draft, check_prompt, count_missing_call, new_turn, parse_reply
from gateway.turn.compaction import Compactor, render_or_fork
from gateway.turn.draft import Draft, StopStrings, live_text_for
from gateway.turn.exchange import Exchange
from gateway.turn.generate import generate_drafts
from gateway.turn.images import leave_images_out
from gateway.turn.job import as_served, plan_job, resolve_sampling
from gateway.turn.seams import parser_after
from recorder.messages import Message
from recorder.terms import FinishReason
from recorder.tree import Tree, path_ids
from recorder.turn import Turn


async def take_turn(policy: Policy, session: OpenSession, exchange: Exchange) -> Reply:
    """Answer one request. Whatever the reply holds is in the store by the time it is returned.

    This runs as a task of its own, which may outlive the request: a retry can still claim its result.
    """
    request = as_served(session, exchange.request)
    model = policy.model

    # 1. Match: find the turn that the request continues. A retry gets the reply of the attempt that it repeats.
    match = session.match(request)
    require_replayed_start(session.tree, request, match)
    if earlier := session.attempts.retried_by(request, match):
        exchange.join_as_retry(earlier, match)
        return _build_reply(model, session.tree, request, await earlier.result())

    sampling = resolve_sampling(model, session, request)
    with session.attempts.running(request, match, exchange.record) as attempt:
        exchange.join(attempt, match)

        await policy.require_engine()
        inputs = session.template_inputs(request)
        drafts: list[Draft] = []
        while not drafts:
            # 2. Render: encode only the new messages, behind the ids that were recorded. If they leave too little
            # room, compaction first takes a turn of its own. A prompt that can't be served is refused here.
            await let_others_catch_up()
            match, prompt = await render_or_fork(policy, session, match, inputs)
            await let_others_catch_up()
            live = None
            try:
                prompt = await Compactor(policy, session, attempt, match, inputs).make_room(prompt)
                attempt.prompt_length = prompt.length
                job = plan_job(policy, session, request, sampling, prompt)
                await check_prompt(session, attempt, prompt, request.n)

                # 3. Generate: sample each reply to its end, through aborts, weight updates and outages.
                new_parser = partial(parser_after, model, job.prompt, request.schemas, prompt.prefill)
                stops = StopStrings.of(model, job, prompt.prefill)
                live = live_text_for(model, session, request, new_parser, stops.strings, exchange.on_delta)
                drafts = await generate_drafts(policy, session, attempt, job, stops, request.n, live)
            except EngineError as failure:  # If the engine won't take an image, the model reads a note in its place.
                if live and not live.rewind_to(()):
                    raise
                leave_images_out(session, prompt.path, prompt.context, failure)
        session.count_all(prompt.events)

        await let_others_catch_up()
        turns = []
        for draft in drafts:
            # 4. Check: the reply has to come with all that the session asked to have recorded.
            if not request.is_helpers:
                check_draft(session, job, draft)

            # 5. Parse: read its text as reasoning, an answer and tool calls.
            parsed = parse_reply(model, session, new_parser(), draft.text(model), request)
            count_missing_call(session, exchange.request, parsed.message)
            turns.append(new_turn(policy, attempt, prompt, job, draft, parsed))

        # 6. Commit: make the turns durable. From here on, a hang-up no longer stops the attempt.
        await session.commit_attempt(attempt, match, prompt.parent, turns)

    # 7. Reply: the API that was called puts this into its own shape.
    return _build_reply(model, session.tree, request, attempt.turns)


def _build_reply(model: ChatModel, tree: Tree, request: Request, turns: Sequence[Turn]) -> Reply:
    """The reply to `request`, with a choice for each of the turns that answer it."""
    first = turns[0]
    prompt_ids = None
    if request.token_ids:
        prompt_ids = path_ids(tree.path(first))[: first.start].tolist()
    choices = tuple(_choice(model, turn, request.logprobs, request.token_ids) for turn in turns)
    return Reply(first.start, first.cached_tokens or 0, choices, prompt_ids)


def empty_reply(prompt_tokens: int) -> Reply:
    """The reply to a request that only announces its prompt."""
    return Reply(prompt_tokens, 0, (Choice(Message("assistant"), FinishReason.LENGTH, None, 0, 0, None, None),), None)


def recorded_reply(model: ChatModel, turn: Turn) -> Reply:
    """The reply that a turn gave, for a harness that asks for it again by its id."""
    return Reply(turn.start, turn.cached_tokens or 0, (_choice(model, turn),), None)


def _choice(model: ChatModel, turn: Turn, with_logprobs: bool = False, with_ids: bool = False) -> Choice:
    token_ids = turn.token_ids.tolist()

    reasoning_tokens = 0
    if turn.reply.reasoning and model.family.reasoning:
        _, end_of_reasoning = model.family.reasoning
        reasoning_tokens = model.vocabulary.count_through(token_ids, end_of_reasoning)

    logprobs = None
    if with_logprobs:
        texts = (model.vocabulary.decode([token_id]) for token_id in token_ids)
        logprobs = list(zip(texts, turn.logprobs.tolist(), strict=True))

    ids = token_ids if with_ids else None
    return Choice(turn.reply, turn.finish_reason, turn.stop_string, len(token_ids), reasoning_tokens, logprobs, ids)
