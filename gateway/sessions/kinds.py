"""Whose request it is: a helper's by its `model`, the harness's by what it knows of the session, or else a stray.

A policy may find its key in its sandbox, and try to earn an abort with it. So a request is stray, whatever its headers
say, unless it comes before the first reply, replays one of the session's replies, quotes the last one, or begins with
the main conversation's first message. A stray neither aborts a session nor hides a fault, and is never held.
"""

import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import msgspec

from gateway.request import Request
from gateway.sessions.matching import Match, replays_a_reply, same_message
from recorder.requests import Kind
from recorder.terms import Purpose
from recorder.tree import Tree

_SHOWN_CHARACTERS = 100


def kind_of(tree: Tree, request: Request, match: Match, purpose: Purpose) -> Kind:
    """A header proves nothing, since the policy may have found its key and can send any."""
    if purpose is Purpose.HELPER or replays_a_reply(tree, match) or _opens_the_conversation(tree, match):
        return Kind.COMPACTION if request.is_compaction else Kind(purpose)
    last = next((turn.reply for turn in reversed(tree) if not turn.is_helpers), None)
    if last and last.text.strip() and any(last.text.strip() in message.text for message in match.new):
        return Kind.SIDE_CALL
    return Kind.CLAIMED if last and last.calls and request.purpose is Purpose.SUBAGENT else Kind.STRAY


def _opens_the_conversation(tree: Tree, match: Match) -> bool:
    """Whether the main conversation has had no reply yet, or began with the same message as this request."""
    roots = [root for root in tree.children(None) if tree.is_trained(root) and tree.purpose_of(root) is Purpose.MAIN]
    return not roots or same_message(roots[0].context.replayed[0], match.new[0])


class _Named(msgspec.Struct):
    model: str | None = None


class ModelNames:
    """The model names that one session is asked for. Those in `policy_models` mean the policy, and None means all."""

    def __init__(self, policy_models: tuple[str, ...] | None, log: "logging.LoggerAdapter[logging.Logger]") -> None:
        self._policy_models = policy_models
        self._log = log
        self._first: str | None = None
        self._has_warned = False

    def label(self, request: Request) -> Request:
        """The request, with the purpose `helper` if it isn't for the policy."""
        if request.helper:
            return request
        if self._policy_models is None:
            self._warn_of_several(request.model)
        elif request.model not in self._policy_models:
            return replace(request, purpose=Purpose.HELPER, is_compaction=False)
        return request

    def is_helpers(self, body: bytes, helpers: Collection[str]) -> bool:
        """Whether a body names a helper's model. This can be told of one that is invalid in other ways."""
        if helpers or self._policy_models:
            with suppress(ValueError, RecursionError):
                name = msgspec.json.decode(body, type=_Named).model
                return name in helpers or name not in (self._policy_models or [name])
        return False

    def _warn_of_several(self, name: str | None) -> None:
        if not name or self._has_warned:
            return
        name = name[:_SHOWN_CHARACTERS]
        self._first = self._first or name
        if name != self._first:
            self._has_warned = True
            self._log.warning(
                "The session was asked for the models %r and %r, and both are trained as the policy. If one is a judge "
                "or a simulated user, create the session with policy_models, which lists the policy's names.",
                self._first,
                name,
            )
