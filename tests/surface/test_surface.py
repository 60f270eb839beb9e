"""The names, flags, routes and metrics that the last release's user docs show are still there."""

import inspect
import pkgutil
import re

import pytest
from typer.main import get_command

from tests.support.models import ROOT
from tests.surface import RELEASE
from tokentape.cli import app


def pins(kind):
    """Those that need torch are slow."""
    return [
        pytest.param(name, words.split(), id=name, marks=[pytest.mark.slow] * ("torch" in name))
        for name, words in RELEASE[kind].items()
    ]


def missing(wanted, found):
    return [each for each in wanted if each not in found]


@pytest.mark.parametrize(("name", "attributes"), pins("names"))
def test_a_name_keeps_its_attributes(name, attributes):
    value = pkgutil.resolve_name(name)
    found = {each for each in attributes if hasattr(value, each)}
    for base in getattr(value, "__mro__", ()):  # Only an instance would have its fields.
        found.update(inspect.get_annotations(base))
        if inspect.isfunction(base.__init__):
            found.update(base.__init__.__code__.co_names)
    assert missing(attributes, found) == []


@pytest.mark.parametrize(("name", "arguments"), pins("calls"))
def test_a_function_keeps_its_arguments(name, arguments):
    keywords = {each.removesuffix("="): None for each in arguments if each.endswith("=")}
    inspect.signature(pkgutil.resolve_name(name)).bind(*arguments[: len(arguments) - len(keywords)], **keywords)


@pytest.mark.parametrize(("trainer", "words"), pins("words"))
def test_a_module_that_needs_its_trainer_keeps_its_words(trainer, words):
    source = "".join(path.read_text() for path in (ROOT / "trainer_bridge").rglob(f"*{trainer}*.py"))
    assert missing(words, re.findall(r"\w+", source)) == []


@pytest.mark.parametrize(("command", "flags"), pins("flags"))
def test_a_command_keeps_its_flags(command, flags):
    assert missing(flags, [flag for each in get_command(app).commands[command].params for flag in each.opts]) == []


def fields_in(part, schemas):
    """The names of the parameters and properties in a part of an OpenAPI document."""
    if isinstance(part, dict):
        yield from part.get("properties", ())
        yield from (each["name"] for each in part.get("parameters", ()))
        part = [schemas[part["$ref"].rpartition("/")[2]]] if "$ref" in part else list(part.values())
    for each in part if isinstance(part, list) else ():
        yield from fields_in(each, schemas)


async def test_the_routes_keep_their_fields(rig):
    document = (await rig.http.get("/openapi.json")).json()
    routes = {
        f"{method.upper()} {re.sub('{.*?}', '{}', path)}": set(fields_in(operation, document["components"]["schemas"]))
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }
    for route, fields in RELEASE["routes"].items():
        assert missing(fields.split(), routes[route]) == [], route


async def test_the_metrics_keep_their_names(rig):
    described = re.findall(r"# TYPE tokentape_(\w+)", (await rig.http.get("/metrics")).text)
    assert missing(RELEASE["metrics"].split(), described) == []
