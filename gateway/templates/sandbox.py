"""Runs a chat template as transformers would, without importing it. A template is untrusted code."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2 import ext, meta, nodes, parser, sandbox, utils

from gateway.errors import InvalidRequest, SetupError


class Template:
    """A compiled chat template.

    Args:
        source: The template's Jinja text.
        special_tokens: `bos_token` and the like, which the template can read as variables.
    """

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self.source = source
        try:
            code = _ENVIRONMENT.compile(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"The chat template has an error on line {error.lineno}: {error.message}") from error
        self._compiled = jinja2.Template.from_code(_ENVIRONMENT, code, {**_ENVIRONMENT.globals, **special_tokens})

    @cached_property
    def variables(self) -> set[str]:
        """Every name that the template may take from its caller."""
        return meta.find_undeclared_variables(_ENVIRONMENT.parse(self.source)) - {"strftime_now"}

    def render(self, variables: Mapping[str, Any], now: datetime) -> str:
        """Run the template, with `now` as any date that it prints. A failure is raised as `InvalidRequest`."""
        try:
            return self._compiled.render(variables, strftime_now=now.strftime)
        except Exception as error:  # A template can fail in any way that Python can.
            raise InvalidRequest(f"The model's chat template can't render this conversation: {error}") from error


class _GenerationTag(ext.Extension):
    """`{% generation %}` marks replies for transformers' masks. Here it only has to pass its body on."""

    tags = {"generation"}

    def parse(self, parser: parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _dict(*args: Any, **kwargs: Any) -> dict[Any, Any]:
    """Stands in for the class `dict`, through whose methods a template could change its input."""
    return dict(*args, **kwargs)


def _namespace(*args: Any, **kwargs: Any) -> utils.Namespace:
    """Jinja and Python treat some underscored attributes specially, so a template can't supply them."""
    attributes = dict(*args, **kwargs)
    if any(str(name).startswith("_") for name in attributes):
        raise jinja2.exceptions.SecurityError("a namespace attribute can't start with an underscore")
    return utils.Namespace(attributes)


_ENVIRONMENT = sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _GenerationTag]
)
_ENVIRONMENT.filters["tojson"] = _tojson
_ENVIRONMENT.globals.update(raise_exception=_raise_exception, dict=_dict, namespace=_namespace)
