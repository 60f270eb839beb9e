"""Decides which of a request's template arguments have an effect, and tells the log of whatever has none."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec

from gateway.errors import InvalidRequest
from gateway.request import Request
from gateway.templates.inputs import OWN_VARIABLES
from gateway.templates.model import ChatModel

log = logging.getLogger("tokentape")

_NAMES_LOGGED = 256
_LONGEST_NAME = 100
_TEMPLATE_ARGUMENT_BYTES = 16 << 10  # They are recorded with each turn.


class PassedOver:
    """Logs each field and tool that is passed over, the first time that a gateway sees it."""

    def __init__(self, model: ChatModel) -> None:
        self._model = model
        self._logged: set[tuple[str, str]] = set()

    def settle(self, request: Request, session_args: Mapping[str, Any]) -> Request:
        """The request with only the template arguments that it may set. The others count as fields passed over."""
        if request.template_args:
            request = self._with_usable_arguments(request, session_args)
        self._log("field", request.fields_passed_over)
        self._log("tool", request.tools_passed_over)
        return request

    def _with_usable_arguments(self, request: Request, session_args: Mapping[str, Any]) -> Request:
        if len(msgspec.json.encode(request.template_args)) > _TEMPLATE_ARGUMENT_BYTES:
            raise InvalidRequest(f"chat_template_kwargs may take {_TEMPLATE_ARGUMENT_BYTES >> 10} KiB at most.")
        usable = {}
        unusable = []
        for name, value in request.template_args.items():
            if name not in session_args and self._may_set(name, value):
                usable[name] = value
            elif name not in session_args or session_args[name] != value:
                unusable.append(f"chat_template_kwargs.{name}")
        return replace(request, template_args=usable, fields_passed_over=(*request.fields_passed_over, *unusable))

    def _may_set(self, name: str, value: object) -> bool:
        """A harness can't write control tokens by way of the template, nor replace those that the template writes."""
        model = self._model
        if name in OWN_VARIABLES or name in model.files.special_tokens or name not in model.template.variables:
            return False
        text = msgspec.json.encode(value).decode()
        return model.vocabulary.guard(text) == text

    def _log(self, kind: str, names: Iterable[str]) -> None:
        for name in names:
            entry = (kind, name[:_LONGEST_NAME])
            if entry not in self._logged and len(self._logged) < _NAMES_LOGGED:
                self._logged.add(entry)
                log.warning("A harness sent the %s %r, which is passed over. This is logged only once.", *entry)
