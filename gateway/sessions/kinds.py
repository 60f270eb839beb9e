"""Whose request it is: a helper's by its `model`, the harness's by what it knows of the session, or else a stray.

A policy may find its key in its sandbox, and try to earn an abort with it. So a request is stray, whatever its headers
say, unless it comes before the first reply, replays one of the session's replies, quotes the last one, or begins with
the main conversation's first message. A stray neither aborts a session nor hides a fault, and is never held.

Without `policy_models`, the policy is known by the name `policy`, or by the model's own if the first request has that.
A request for another model is then a helper's, unless it offers a choice of tools or its harness labels it, as with a
sub-agent. Such requests that came before the first for `policy` get mask 0, unless one of them was continued.
"""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

import msgspec

from gateway.request import Request
from gateway.sessions.matching import Match, marks_of, same_message
from recorder.messages import Message
from recorder.requests import Kind
from recorder.terms import Purpose
from recorder.tree import Tree
from recorder.turn import Turn

_POLICY = "policy"
LONGEST_NAME = 200


def kind_of(tree: Tree, request: Request, match: Match, purpose: Purpose) -> Kind:
    """A header proves nothing, since the policy may have found its key and can send any."""
    is_declared_helper = purpose is Purpose.HELPER and not request.is_presumed_helpers
    if match.path or is_declared_helper or _knows_the_conversation(tree, match.new):
        return Kind.COMPACTION if request.is_compaction else Kind(purpose)
    last = next((turn for turn in reversed(tree) if not turn.is_helpers), None)
    if _quotes(match.new, last):
        return Kind.HELPER if purpose is Purpose.HELPER else Kind.SIDE_CALL
    return Kind.CLAIMED if last and last.reply.calls and request.purpose is Purpose.SUBAGENT else Kind.STRAY


def _knows_the_conversation(tree: Tree, messages: Sequence[Message]) -> bool:
    """Whether messages that match no turn are the harness's all the same, as when it has changed their history."""
    roots = (root for root in tree.children(None) if tree.is_trained(root) and tree.purpose_of(root) is Purpose.MAIN)
    first = next(roots, None)
    if not first or same_message(first.context.replayed[0], messages[0]):
        return True
    # After a compaction, a harness starts afresh with the last side call's reply inside a message of its own.
    if _quotes(messages, next((turn for turn in reversed(tree) if turn.request.purpose is Purpose.SIDE_CALL), None)):
        return True
    replayed = {mark for message in messages if message.role == "assistant" for mark in marks_of(message)}
    return bool(replayed) and any(not replayed.isdisjoint(marks_of(turn.reply)) for turn in reversed(tree))


def _quotes(messages: Sequence[Message], turn: Turn | None) -> bool:
    text = turn.reply.text.strip() if turn else ""
    return bool(text) and any(text in message.text for message in messages)


class _Named(msgspec.Struct):
    model: str | None = None


class ModelNames:
    """Tells the policy's requests from a helper's, by the models that they name.

    Args:
        policy_models: The session's option.
        own_name: That of the gateway's model.
        tree: The session's turns, whose provenance has the name that each was `asked_for`.
        log: The session's.
    """

    def __init__(
        self,
        policy_models: tuple[str, ...] | None,
        own_name: str,
        tree: Tree,
        log: "logging.LoggerAdapter[logging.Logger]",
    ) -> None:
        self._policy_models = policy_models
        self._own_name = own_name
        self._tree = tree
        self._log = log
        self._first: str | None = None
        self._has_warned = False

    def label(self, request: Request) -> Request:
        """The request, with the purpose `helper` if it isn't for the policy."""
        name = request.model
        if request.helper:
            return request
        if self._policy_models:
            if name in self._policy_models:
                return request
            return replace(request, purpose=Purpose.HELPER, is_compaction=False)
        if not name:
            return request
        self._warn_of_several(name)
        if name in (_POLICY, self._own_name) or request.purpose or request.is_compaction:
            return request
        if (request.tools and request.tool_choice != "required") or not self._is_policy_named():
            return request
        return replace(request, purpose=Purpose.HELPER, is_presumed_helpers=True)

    def _is_policy_named(self) -> bool:
        for number, turn in enumerate(self._tree):
            name = turn.provenance.get("asked_for")
            if name == _POLICY or (number == 0 and name == self._own_name):
                return True
            if turn.parent and name:  # A conversation has gone on under another name, which no stray may take from it.
                return False
        return False

    def is_helpers(self, body: bytes, helpers: Collection[str]) -> bool:
        """Whether a body names a helper's model. This can be told of one that is invalid in other ways."""
        if helpers or self._policy_models:
            with suppress(ValueError, RecursionError):
                name = msgspec.json.decode(body, type=_Named).model
                return name in helpers or name not in (self._policy_models or [name])
        return False

    def _warn_of_several(self, name: str) -> None:
        name = name[:LONGEST_NAME]
        self._first = self._first or name
        if name != self._first and not self._has_warned:
            self._has_warned = True
            self._log.warning(
                "The session was asked for the models %r and %r. Both may be trained, unless the policy is asked for "
                "as 'policy' and the other has no tools. To be sure, list the policy's names in policy_models.",
                self._first,
                name,
            )


def opening_helper_turns(tree: Tree) -> list[Turn]:
    """The turns of a simulated user that spoke before the policy was named, and so was taken for it."""
    turns = tree.sampled()
    before = list(takewhile(lambda turn: turn.provenance.get("asked_for") != _POLICY, turns))
    if len(before) == len(turns) or any(tree.children(turn) for turn in before):
        return []
    unlabelled = [turn for turn in before if not (turn.request.purpose or turn.context.tools)]
    return [turn for turn in unlabelled if "asked_for" in turn.provenance]
