"""Writes docs/reference/ from the code's help texts, docstrings and types: `make reference`.

Docstrings are read from the source, so that no trainer has to be installed. In one, a heading such as `Args:` with
indented lines of `name: text` becomes a table, and all else is Markdown as it stands.
"""

import ast
import inspect
import re
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import Mock

import msgspec
from prometheus_client.parser import text_string_to_metric_families
from typer import Context
from typer.main import get_command

from gateway import errors, metrics, options
from gateway.control import calls
from gateway.server.app import _health_routes
from gateway.server.control_routes import control_routes
from gateway.server.model_routes import APIS
from gateway.settings import GatewaySettings
from gateway.templates.families import FAMILIES
from recorder import requests, terms
from recorder.archive.schema import ARCHIVE_VERSION, SCHEMA
from recorder.figures import summary as figures
from recorder.groups import Exclusion
from tokentape.cli import app

ROOT = Path(__file__).parent.parent
FOLDER = ROOT / "docs/reference"

RULES = {
    "Matching": ["gateway.sessions.matching"],
    "Retries": ["gateway.sessions.attempts"],
    "Stray requests": ["gateway.sessions.kinds"],
    "Limits that frameworks raise": [
        "trainer_bridge.client.episode",
        "trainer_bridge.client.episode:_FRAMEWORKS_ERRORS",
    ],
    "Prefills and drift": ["gateway.turn.seams"],
    "Templates": ["gateway.templates.files", "gateway.templates.fitting", "gateway.templates.vocabulary"],
    "Parsing": ["gateway.templates.parsers", "gateway.templates.parsers.tag_calls"],
    "Images": [
        "gateway.templates.images.reading",
        "gateway.templates.images.runs",
        "gateway.templates.images.runs:VISION_FAMILIES",
    ],
    "Scheduling": ["gateway.scheduler.admission", "gateway.scheduler.ledger"],
    "SGLang": ["gateway.backends.sglang"],
    "vLLM": ["gateway.backends.vllm"],
    "Routers": ["gateway.backends.connect"],
    "Engine faults": ["gateway.turn.generate", "gateway.backends.watch", "gateway.backends.evidence"],
    "The audit": ["trainer_bridge.audit.ids", "trainer_bridge.audit.compare"],
    "Task files": ["tokentape.runs.tasks"],
    "Workspaces": ["tokentape.runs.workspace"],
    "Commands and scorers": ["tokentape.runs.harness", "tokentape.runs.scorer", "tokentape.runs.programs"],
    "Rewards files": ["trainer_bridge.offline.late_rewards"],
    "Shards": ["gateway.server.shard_choice"],
    "Shipping": ["gateway.server.shipper"],
}
"""The sections of rules.md, each with the modules, or `module:name`s, whose docstrings state its rules."""

_SECTION = re.compile(r"^([A-Z][a-z]+):\n((?: {4}.*(?:\n|$))+)", re.MULTILINE)
_ITEM = re.compile(r"^ {4}(\S[^:\n]*): (.*(?:\n {8}.*)*)", re.MULTILINE)


class Definition(NamedTuple):
    node: ast.stmt
    docstring: str
    module: str


def path_of(module: str) -> Path:
    path = ROOT / module.replace(".", "/")
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")


@cache
def tree_of(module: str) -> ast.Module:
    return ast.parse(path_of(module).read_text())


def defined_in(body: Sequence[ast.stmt], module: str) -> dict[str, Definition]:
    """The classes, functions and variables of a module or a class. A variable's docstring is the text below it."""
    found = {}
    for node, below in pairwise([*body, None]):
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            found[node.name] = Definition(node, ast.get_docstring(node) or "", module)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            text = getattr(below.value, "value", "") if isinstance(below, ast.Expr) else ""
            if twin := re.search(r" = _blocking\((.*)\)$", ast.unparse(node)):
                text = f"As `{twin[1]}`."
            found[ast.unparse(target)] = Definition(node, inspect.cleandoc(text), module)
    return found


def definition(module: str, name: str) -> Definition:
    """Find a name of a module, wherever that imports it from."""
    if found := defined_in(tree_of(module).body, module).get(name):
        return found
    imports = (node for node in ast.walk(tree_of(module)) if isinstance(node, ast.ImportFrom))
    return next(definition(node.module, name) for node in imports if name in [each.name for each in node.names])


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[" ".join(str(cell).split()).replace("|", r"\|") for cell in row] for row in (headings, *rows)]
    columns = [column for column in zip(*lines, strict=True) if any(column[1:])]
    if not columns:
        return ""
    head, *body = (f"| {' | '.join(cells)} |" for cells in zip(*columns, strict=True))
    return "\n".join([head, "|---" * len(columns) + "|", *body])


def code(*names: object) -> str:
    return ", ".join(f"`{name}`" for name in names)


def prose(docstring: str) -> str:
    """A docstring as Markdown."""

    def rendered(section: re.Match[str]) -> str:
        rows = [(code(*names.split(", ")), text) for names, text in _ITEM.findall(section[2])]
        if section[1] in ("Returns", "Yields") or not rows:
            return f"{section[1]}: {' '.join(section[2].split())}\n"
        return table([section[1], ""], rows) + "\n"

    return _SECTION.sub(rendered, docstring).strip()


def without_sections(docstring: str) -> str:
    return _SECTION.sub("", docstring).strip()


def members_of(found: Definition) -> dict[str, str]:
    """What a class says of each of its fields: in its docstring, or below the field."""
    own = defined_in(found.node.body, found.module)
    fields = {name: each.docstring for name, each in own.items() if isinstance(each.node, ast.Assign | ast.AnnAssign)}
    listed = dict(_ITEM.findall("".join(items for _, items in _SECTION.findall(found.docstring))))
    return {name: text for name, text in (fields | listed).items() if not name.startswith("_")}


def stated_by(place: str) -> str:
    """The docstring of a module or of a `module:name`. Names that a constant lists come with it."""
    module, _, name = place.partition(":")
    link = f"([source](../../{path_of(module).relative_to(ROOT)}))"
    if not name:
        summary, _, rest = (ast.get_docstring(tree_of(module)) or "").partition("\n")
        return prose(f"{summary} {link}\n{rest}")
    return constant(definition(module, name))


def constant(found: Definition) -> str:
    value = getattr(found.node, "value", None)
    parts = value.keys if isinstance(value, ast.Dict) else getattr(value, "elts", [])
    names = [node.value for part in parts if part for node in ast.walk(part) if isinstance(node, ast.Constant)]
    unlisted = [name for name in names if f"    {name}" not in found.docstring]
    return f"{prose(found.docstring)} {code(*unlisted)}".strip()


def command_line() -> Iterator[str]:
    yield "# The command line"
    for name, command in get_command(app).commands.items():
        yield f"## tokentape {name}"
        yield inspect.cleandoc(command.help)
        records = [parameter.get_help_record(Context(command)) for parameter in command.params]
        yield table(
            ["Argument or flag", ""], [(code(usage), re.sub(r"[<*]", r"\\\g<0>", said)) for usage, said in records]
        )


def http() -> Iterator[str]:
    yield "# HTTP"
    yield "## Control routes"
    yield "They take the admin key, if there is one, as a Bearer token. `/openapi.json` describes them too."
    bodies: dict[str, Any] = {}
    routes = [route for router in control_routes(Mock(), GatewaySettings(model="")) for route in router.routes]
    yield table(["Route", "Takes", "Gives", ""], [_route(route, bodies) for route in routes])
    yield "These need no key:"
    yield table(["Route", ""], [_route(route, bodies)[::3] for route in _health_routes().routes])
    yield "## Model routes"
    yield (
        "They lie under a session's `base_url`, and take its key as a Bearer token or `x-api-key`. Under plain `/v1` "
        f"the key picks the session. They are {code(*APIS)}, `/responses/input_tokens`, `/responses/{{id}}`, "
        "`/messages/count_tokens`, `/models` and `/models/{name}`."
    )
    yield stated_by("gateway.apis")
    for title, module in ("Chat Completions", "chat"), ("Responses", "responses"), ("Messages", "messages"):
        yield f"### {title}"
        yield stated_by(f"gateway.apis.{module}")
    yield "### Vendors' tools"
    yield stated_by("gateway.apis.vendor_tools")
    yield "## Errors"
    yield "They come in the calling API's shape, and on control routes in OpenAI's, with this `error.code`."
    kinds = [kind for kind in vars(errors).values() if inspect.isclass(kind) and issubclass(kind, errors.GatewayError)]
    rows = [(kind.status, code(kind.code), kind.__doc__.partition("\n")[0]) for kind in kinds]
    yield table(["Status", "Code", ""], sorted(rows, key=lambda row: row[0]))
    yield "## Limits"
    yield stated_by("gateway.limits")
    yield "## Metrics"
    yield table(["Name", "Type", "Labels", ""], _metrics())
    yield "## Bodies"
    yield "A request with an unknown field is refused."
    for model in bodies.values():
        yield from _body(model)


def _route(route: Any, bodies: dict[str, Any]) -> tuple[str, str, str, str]:
    """A route's row. Its bodies, and those inside them, are added to `bodies`."""

    def linked(model: Any) -> str:
        for name in (model.__name__, *model.model_json_schema().get("$defs", ())):
            if hasattr(inner := (vars(options) | vars(calls))[name], "model_fields"):
                bodies[name] = inner
        return _link(model.__name__)

    takes = []
    if route.openapi_extra:
        title = route.openapi_extra["requestBody"]["content"]["application/json"]["schema"]["title"]
        takes.append(linked((vars(options) | vars(calls))[title]))
    for query in route.dependant.query_params:
        kind = query.field_info.annotation
        takes.append(f"{linked(kind)}, as a query" if hasattr(kind, "model_fields") else code(f"?{query.alias}="))
    gives = linked(route.response_model) if hasattr(route.response_model, "model_fields") else ""
    status = f"{route.status_code} " if route.status_code else ""
    return code(f"{min(route.methods)} {route.path}"), ", ".join(takes), status + gives, route.description


def _link(name: str) -> str:
    return f"[{name}](#{name.lower()})"


def _body(model: Any) -> Iterator[str]:
    schema = model.model_json_schema()
    said: dict[str, str] = {}
    for base in reversed(model.__mro__):
        if base.__module__.startswith(("gateway.", "recorder.")):
            said |= members_of(definition(base.__module__, base.__name__))
    rows = []
    for name, field in schema["properties"].items():
        default = field.get("default")
        is_plain = name in said and default is not None and len(text := msgspec.json.encode(default).decode()) < 20
        rows.append((code(name), _type(field, schema.get("$defs", {})), code(text) if is_plain else "", said[name]))
    yield f"### {model.__name__}"
    yield without_sections(inspect.cleandoc(model.__doc__))
    yield table(["Field", "Type", "Default", ""], rows)


def _type(schema: dict[str, Any], definitions: dict[str, Any]) -> str:
    """A JSON schema in a few words."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _link(name) if "properties" in definitions[name] else _type(definitions[name], definitions)
    if "anyOf" in schema:
        return " or ".join(_type(each, definitions) for each in schema["anyOf"])
    if "enum" in schema:
        return code(*schema["enum"])
    bounds = {"minimum": "from {:,}", "exclusiveMinimum": "above {:,}", "maximum": "to {:,}"}
    bounds |= {"maxLength": "up to {:,} long", "maxItems": "up to {:,} long", "pattern": "like `{}`"}
    said = [words.format(schema[key]) for key, words in bounds.items() if key in schema]
    items = f" of {_type(schema['items'], definitions)}" if schema.get("items") else ""
    return schema.get("type", "JSON") + (f" ({' '.join(said)})" if said else "") + items


def _metrics() -> Iterator[tuple[str, str, str, str]]:
    registries = [metrics.Metrics()._registry, metrics.FeedMetrics(dict)._registry]
    labels = {each._name: each._labelnames for registry in registries for each in registry._collector_to_names}
    labels |= dict.fromkeys(["tokentape_figure", "tokentape_alarm"], ("figure", "part"))
    text = b"".join([*map(metrics.generate_latest, registries), metrics.figures_text(FOLDER)])
    for family in text_string_to_metric_families(text.decode()):
        if not family.name.endswith("_created"):
            name = family.name + "_total" * (family.type == "counter")
            yield code(name), family.type, code(*labels[family.name]), family.documentation


def public_modules() -> dict[str, list[str]]:
    """The names in each module's `__all__`."""
    found = {}
    for package in ("trainer_bridge", "recorder", "gateway"):
        for path in sorted((ROOT / package).rglob("*.py"), key=lambda path: (path.stem != "__init__", path.parts)):
            if listed := re.search(r"^__all__ = (\[.*?\])", path.read_text(), re.DOTALL | re.MULTILINE):
                module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
                found[module] = ast.literal_eval(listed[1])
    return dict(sorted(found.items(), key=lambda item: (not item[0].startswith("trainer_bridge"), item[0])))


def python() -> Iterator[str]:
    yield "# Python"
    modules = public_modules()
    yield table(
        ["Module", "Names"], [(code(module), ", ".join(map(_link, names))) for module, names in modules.items()]
    )
    for module, names in modules.items():
        yield f"## `{module}` (module)"
        yield prose(ast.get_docstring(tree_of(module)) or "")
        for name in names:
            yield f"### {name}"
            yield from _described(name, definition(module, name))


def _described(name: str, found: Definition) -> Iterator[str]:
    if isinstance(found.node, ast.Assign | ast.AnnAssign):
        is_alias = isinstance(found.node.value, ast.Name)
        yield f"Another name for {_link(found.node.value.id)}." if is_alias else constant(found)
    elif not isinstance(found.node, ast.ClassDef):
        yield _signature(name, found.node)
        yield prose(found.docstring)
    else:
        inside = defined_in(found.node.body, found.module)
        if "__init__" in inside and "Args:" in found.docstring:
            yield _signature(name, inside["__init__"].node)
        yield without_sections(found.docstring)
        yield table(
            ["Name", ""], [(code(_with_number(field, inside)), text) for field, text in members_of(found).items()]
        )
        for method, each in inside.items():
            if isinstance(each.node, ast.FunctionDef | ast.AsyncFunctionDef) and not method.startswith("_"):
                yield f"#### {name}.{method}"
                is_property = any("property" in ast.unparse(decorator) for decorator in each.node.decorator_list)
                yield "" if is_property else _signature(method, each.node)
                yield prose(each.docstring)


def _with_number(field: str, inside: dict[str, Definition]) -> str:
    """A field's name, and its value if it is a numbered member of an enumeration."""
    node = inside[field].node if field in inside else None
    return ast.unparse(node) if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant) else field


def _signature(name: str, node: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    arguments = re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(node.args))
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    return code(f"{'async ' * isinstance(node, ast.AsyncFunctionDef)}{name}({arguments}){returns}")


def fields() -> Iterator[str]:
    yield "# Fields"
    yield (
        "A session's JSON has the fields of [Trajectory](python.md#trajectory), with its `streams` as "
        "[Stream](python.md#stream) describes them, and its `turns`."
    )
    for title, module, name in (
        ("Turns", "recorder.trajectory", "PlacedTurn"),
        ("Versions", "recorder.turn", "VersionSpan"),
        ("Images", "recorder.messages", "PlacedImage"),
        ("Takes", "recorder.takes", "TakeRecord"),
        ("A take's groups", "recorder.takes", "DrawnGroup"),
    ):
        found = definition(module, name)
        yield f"## {title}"
        yield without_sections(found.docstring)
        yield table(["Field", ""], [(code(field), text) for field, text in members_of(found).items()])
    for title, place in (
        ("Provenance", "recorder.turn:Provenance"),
        ("Extras", "recorder.turn:ExtraArrays"),
        ("Export formats", "trainer_bridge.offline.formats:FORMATS"),
        ("Figures", "recorder.figures.summary:Figures"),
    ):
        yield f"## {title}"
        yield stated_by(place)
    yield "## Alarms"
    sentences = {name: (limit, re.sub(r"\{.*?\}", "…", said)) for name, (limit, said) in figures._ALARMS.items()}
    yield table(["Figure", "Above", "Says"], [(code(name), *alarm) for name, alarm in sentences.items()])
    yield "## Model families"
    yield prose(definition("gateway.templates.families", "FAMILIES").docstring)
    yield table(["`--family`", "Reasons", "Calls tools"], [_family(each) for each in sorted(FAMILIES, key=str)])
    yield "## The store"
    yield stated_by("recorder.store")
    yield "## The archive"
    yield stated_by("recorder.archive.files")
    yield f"### Schema, version {ARCHIVE_VERSION}"
    yield stated_by("recorder.archive.schema:SCHEMA")
    yield table(["Column", "Type"], [(code(column.name), code(column.type)) for column in SCHEMA])


def _family(family: Any) -> tuple[str, str, str]:
    calls_tools = "Yes" if family.calls and family.calls.argument_style else "Yes †" if family.calls else "No"
    return code(family.name), "Yes" if family.reasoning else "No", calls_tools


def reasons() -> Iterator[str]:
    yield "# Outcomes, reasons and counters"
    kinds: dict[str, type[Enum]] = {
        "Outcomes": terms.Outcome,
        "Reasons": terms.Reason,
        "Group states": terms.GroupState,
        "Exclusions": Exclusion,
        "Purposes": terms.Purpose,
        "Origins": terms.Origin,
        "Counters": terms.Event,
        "Waits": requests.Cause,
    }
    for title, kind in kinds.items():
        found = definition(kind.__module__, kind.__name__)
        said = members_of(found)
        if unexplained := [member.name for member in kind if not said[member.name]]:
            raise ValueError(f"Describe {', '.join(unexplained)} in the docstring of {kind.__name__}.")
        yield f"## {title}"
        yield without_sections(found.docstring)
        outcome = {member: f"{member.outcome.capitalize()}. " for member in kind if kind is terms.Reason}
        yield table(["Name", ""], [(code(member), outcome.get(member, "") + said[member.name]) for member in kind])


def rules() -> Iterator[str]:
    yield "# Rules and edge cases"
    yield "Each is stated by the module that owns it."
    for title, places in RULES.items():
        yield f"## {title}"
        yield from map(stated_by, places)


def pages() -> dict[Path, str]:
    """Each file of the reference, with the text that it ought to have."""
    notice = "<!-- Generated from the code by `make reference`. Edit the docstring or the help text, not this page. -->"
    makers = {"cli": command_line, "http": http, "python": python, "fields": fields, "reasons": reasons, "rules": rules}
    return {FOLDER / f"{name}.md": "\n\n".join([notice, *filter(None, make())]) + "\n" for name, make in makers.items()}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for page, text in pages().items():
        page.write_text(text)
