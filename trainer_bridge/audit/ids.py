"""Checks a recording's ids without the weights, since logprobs in 16 bits can't show one wrong token in a prompt.

Two things are compared for each turn. Its context has to be what the chat template renders for its recorded messages,
which finds a fault in the rendering. And its ids have to match the digest that was taken of the engine's call, which
finds any that changed between the engine and the trainer.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import product

import numpy as np

from gateway.errors import InvalidRequest, SetupError
from gateway.templates.files import load_model_files
from gateway.templates.images.runs import ImageRuns
from gateway.templates.inputs import TemplateInputs
from gateway.templates.model import ChatModel
from gateway.turn.seams import Prefill, Seam, render_prefilled
from recorder.errors import TokentapeError
from recorder.messages import Message
from recorder.session import SessionRecord
from recorder.sources import Source
from recorder.tree import Tree, path_ids
from recorder.turn import TokenIds, Turn, digest_of_ids

_TIME_ZONES = [timedelta(minutes=minutes) for minutes in range(-12 * 60, 14 * 60 + 1, 15)]
_SHOWN_TOKENS = 4


@dataclass(frozen=True, slots=True)
class WrongTurn:
    """A turn whose ids aren't what they should be.

    Attributes:
        session_id: The session that holds it.
        turn_id: Its id.
        problem: What is wrong, in a sentence.
    """

    session_id: str
    turn_id: str
    problem: str


@dataclass(frozen=True, slots=True)
class IdCheck:
    """What the audit found of the ids themselves, which takes no weights and is exact in any dtype.

    Attributes:
        turns: How many turns the store has.
        rendered: For how many of them the context was compared with what the chat template renders.
        digested: For how many the ids were compared with the digest of those that the engine read and sampled.
            Turns that Tokentape 0.2 or earlier recorded have none.
        wrong: How many failed either comparison.
        first_wrong: The first of those.
    """

    turns: int
    rendered: int
    digested: int
    wrong: int
    first_wrong: WrongTurn | None


class IdChecker:
    """Checks one session after another.

    Args:
        source: The store, which keeps the tokenizer and the template of each session.
        model: The model's name or folder, for its end tokens and for how it takes images.
        family: What the gateway was given as `--family`, if that was a family of the user's own.
    """

    def __init__(self, source: Source, model: str, family: str | None) -> None:
        self._source = source
        self._name = model
        self._family = family
        self._models: dict[tuple[str, str | None], ChatModel] = {}
        self._counts: Counter[str] = Counter()
        self._first_wrong: WrongTurn | None = None

    def result(self) -> IdCheck:
        """What has been found so far."""
        counts = self._counts
        return IdCheck(counts["turns"], counts["rendered"], counts["digested"], counts["wrong"], self._first_wrong)

    def add_session(self, record: SessionRecord, tree: Tree) -> None:
        """Check every turn that was sampled in a session, whether or not it is trained."""
        for turn in tree.sampled():
            if turn.helper:
                continue
            path = tree.path(turn)
            self._counts["turns"] += 1
            problems = [self._against_the_template(record, path), self._against_the_digest(path)]
            if problem := next(filter(None, problems), None):
                self._counts["wrong"] += 1
                self._first_wrong = self._first_wrong or WrongTurn(record.id, turn.id, problem)

    def _against_the_digest(self, path: Sequence[Turn]) -> str | None:
        turn = path[-1]
        token_ids = path_ids(path)
        if len(token_ids) != turn.end:
            return f"It ends at position {turn.end}, and its stream has {len(token_ids)} ids up to there."
        if turn.ids_digest is None:
            return None
        self._counts["digested"] += 1
        if digest_of_ids(token_ids) != turn.ids_digest:
            return "Its ids, or those before it, are not those that the engine read and sampled."
        return None

    def _against_the_template(self, record: SessionRecord, path: Sequence[Turn]) -> str | None:
        turn = path[-1]
        model = self._model(record.model, turn.provenance.get("family"))
        arguments = turn.provenance.get("template_args", record.options.get("template_args", {}))
        first_try = None
        for now in _session_starts(model, record):
            inputs = TemplateInputs(path[0].context.tools, arguments, now)
            for rendered in _renderings(model, path, inputs):
                if np.array_equal(rendered, turn.context.token_ids):
                    self._counts["rendered"] += 1
                    return _against_the_conversation(model, path, inputs)
                first_try = rendered if first_try is None else first_try
        if first_try is None or (turn.ids_digest is None and not _is_ordinary(turn.context.shown)):
            return None
        self._counts["rendered"] += 1
        return _difference(model, turn, first_try)

    def _model(self, digest: str, recorded_family: str | None) -> ChatModel:
        family = self._family or recorded_family
        if (digest, family) not in self._models:
            files = load_model_files(self._name, tokenizer=str(self._source.model_folder(digest)))
            try:
                self._models[digest, family] = ChatModel(files, family)
            except SetupError as error:
                raise TokentapeError(f"{error} Give the audit the --family that the gateway had.") from error
        return self._models[digest, family]


def _is_ordinary(messages: Sequence[Message]) -> bool:
    """Whether every template takes these as they are. Releases without digests fitted the others in their own way."""
    roles = [message.role for message in messages]
    return roles in (["system", "user"], ["user"]) or set(roles) == {"tool"}


def _session_starts(model: ChatModel, record: SessionRecord) -> Iterator[datetime]:
    """When the session began by the gateway's clock, which a template may print. Its time zone isn't recorded."""
    yield datetime.fromtimestamp(record.created_at)
    if "strftime_now" in model.template.source:
        universal = datetime.fromtimestamp(record.created_at, UTC).replace(tzinfo=None)
        yield from (universal + offset for offset in _TIME_ZONES)


def _renderings(model: ChatModel, path: Sequence[Turn], inputs: TemplateInputs) -> Iterator[TokenIds]:
    """The ids that the last turn's messages give, for each way in which its request may have meant them.

    An assistant's message is a whole reply. But the first may add to one that was cut, and the last may begin one.
    """
    *earlier, turn = path
    messages = turn.context.shown
    may_add = bool(earlier and messages) and messages[0].role == "assistant"
    starts: list[Message | None] = [None]
    if turn.provenance.get("prefill") == Prefill.REASONING:
        starts = [Message("assistant", reasoning="…")]
    elif "prefill" in turn.provenance:
        starts = [Message("assistant", "…")]
    elif not messages or messages[-1].role == "assistant":
        starts.append(Message("assistant"))

    for start, extends_reply in product(starts, (False, True) if may_add else (False,)):
        with suppress(InvalidRequest):
            if earlier:
                seam = Seam(model, earlier, messages, extends_reply, start)
                token_ids = seam.ids(inputs, model.vocabulary.encode, Counter())
            else:
                opening = partial(model.renderer.opening, inputs=inputs, events=Counter())
                text = render_prefilled(model, messages, opening) if start else opening(messages)
                token_ids = model.vocabulary.encode(text)
            yield _with_image_runs(model, token_ids, messages)


def _against_the_conversation(model: ChatModel, path: Sequence[Turn], inputs: TemplateInputs) -> str | None:
    """A second opinion on an ordinary seam, which shares no code with the splice: it has to end a plain rendering."""
    *earlier, turn = path
    messages = turn.context.shown
    if not (earlier and messages) or "template_drift" in turn.provenance:
        return None
    parent = earlier[-1]
    calls = {call.id for call in parent.reply.calls}
    if not all(message.role == "user" or message.call_id in calls for message in messages):
        return None
    context = turn.context.token_ids
    last_sampled = parent.token_ids[-1:]
    if last_sampled[0] not in model.stop_ids:  # The reply was cut, and only the splice knows what it lacks.
        return None
    try:
        text = model.renderer.opening([Message("user", "Go on."), parent.reply, *messages], inputs, Counter())
        whole = _with_image_runs(model, model.vocabulary.encode(text), messages)
    except InvalidRequest:
        return None
    closes_otherwise = context[0] != last_sampled[0] and model.renderer.is_closer(model.vocabulary.decode([context[0]]))
    for ending in [np.append(last_sampled, context), *([context] if closes_otherwise else [])]:
        if np.array_equal(whole[-len(ending) :], ending):
            return None
    return "Its context is not how the chat template goes on after the reply before it."


def _with_image_runs(model: ChatModel, token_ids: TokenIds, messages: Sequence[Message]) -> TokenIds:
    images = [image for message in messages for image in message.images]
    if not images:
        return token_ids
    if not isinstance(model.images, ImageRuns):
        raise TokentapeError("The store has images, which this model doesn't take. Wrong --model?")
    expanded, _ = model.images.place(token_ids, images)
    return expanded


def _difference(model: ChatModel, turn: Turn, rendered: TokenIds) -> str:
    recorded = turn.context.token_ids
    shared = min(len(recorded), len(rendered))
    first = next(iter(np.flatnonzero(recorded[:shared] != rendered[:shared])), shared)
    position = turn.start - len(recorded) + first
    has, should_have = (model.vocabulary.decode(ids[first:][:_SHOWN_TOKENS].tolist()) for ids in (recorded, rendered))
    return f"From position {position} it has {has!r}, where the chat template gives {should_have!r}."
