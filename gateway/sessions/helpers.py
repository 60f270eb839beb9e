"""Tells the requests of a helper, such as a judge or a simulated user, from the policy's, by their `model`."""

import logging
from dataclasses import replace

from gateway.request import Request
from recorder.terms import Purpose

_SHOWN_CHARACTERS = 100


class ModelNames:
    """The model names that one session is asked for. Those in `policy_models` mean the policy, and None means all."""

    def __init__(self, policy_models: tuple[str, ...] | None, log: "logging.LoggerAdapter[logging.Logger]") -> None:
        self._policy_models = policy_models
        self._log = log
        self._first: str | None = None
        self._has_warned = False

    def label(self, request: Request) -> Request:
        """The request, with the purpose `helper` if it isn't for the policy."""
        if self._policy_models is None:
            self._warn_of_several(request.model)
        elif request.model not in self._policy_models:
            return replace(request, purpose=Purpose.HELPER, is_compaction=False)
        return request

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
