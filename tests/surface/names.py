"""Describes the names that Python programs and configuration files use. It also runs as a script, on a release."""

import __future__

import ast
import dataclasses
import dis
import enum
import importlib.util
import inspect
import json
import pkgutil
import re
import sys
import tomllib
import types
import typing
from collections.abc import Mapping
from pathlib import Path
from unittest import mock

import msgspec

PACKAGES = ("gateway", "recorder", "tokentape", "trainer_bridge")
NEED_A_TRAINER = tuple(f"trainer_bridge.{name}" for name in ("harbor", "tinker", "verl", "verl_estimator"))
PROTOCOLS = ("__aenter__", "__aexit__", "__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__")


def public_paths(checkout):
    """The dotted paths of everything in an `__all__`, an entry point, the docs or an example's YAML."""
    paths = set()
    for package in PACKAGES:
        for file in (checkout / package).rglob("*.py"):
            if re.search(r"^__all__", file.read_text(), re.MULTILINE):
                module = ".".join(file.relative_to(checkout).with_suffix("").parts).removesuffix(".__init__")
                paths.add(module)
                paths.update(f"{module}.{name}" for name in load(module).__all__)
    paths.update(target.replace(":", ".") for target in entry_points(checkout).values())
    for page in (checkout / "README.md", *checkout.glob("docs/*.md"), *checkout.glob("examples/**/*.yaml")):
        # In the docs, `recorder.` and `gateway.` begin calls on variables.
        mentioned = re.findall(r"\b(?:trainer_bridge|examples)(?:\.\w+)+(?::\w+)?", page.read_text())
        paths.update(path.replace(":", ".") for path in mentioned)
    return sorted(paths)


def entry_points(checkout):
    project = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]
    targets = {}
    for group, entries in {"console_scripts": project["scripts"], **project["entry-points"]}.items():
        targets |= {f"entry point {name} in {group}": target for name, target in entries.items()}
    return targets


def describe(checkout, paths):
    """A path that leads nowhere is left out."""
    surface = {name: [target] for name, target in entry_points(checkout).items()}
    for path in paths:
        try:
            value = resolve(path)
        except (ImportError, AttributeError):
            continue
        surface |= describe_value(path, value)
        surface[path].append("importable")
    return surface


def resolve(path):
    module, _, name = path.rpartition(".")
    if path in NEED_A_TRAINER or not module:
        return load(path)
    if module in NEED_A_TRAINER:
        return getattr(load(module), name)
    if hasattr(parent := pkgutil.resolve_name(module), name):
        return getattr(parent, name)
    return load(path)


def load(name):
    """Import a module. Of one that needs a trainer, run only what needs no more than the standard library."""
    if name not in NEED_A_TRAINER:
        return importlib.import_module(name)
    spec = importlib.util.find_spec(name)
    if spec is None:
        raise ImportError(name)
    tree = ast.parse(Path(spec.origin).read_text())
    tree.body = [node for node in tree.body if _needs_no_trainer(node)]
    module = types.ModuleType(name)
    with mock.patch.dict(sys.modules, {name: module}):  # A dataclass looks its module up.
        exec(compile(tree, spec.origin, "exec", __future__.annotations.compiler_flag), vars(module))
    return module


def _needs_no_trainer(node):
    if isinstance(node, ast.ImportFrom):
        return node.module.partition(".")[0] in sys.stdlib_module_names
    if isinstance(node, ast.Assign):
        return not any(isinstance(part, ast.Name) for part in ast.walk(node.value))
    return isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)


def describe_value(subject, value):
    if inspect.ismodule(value):
        return {subject: ["module", *(f"exports {name}" for name in getattr(value, "__all__", ()))]}
    if typing.get_origin(value):
        return {subject: ["type alias"]}
    if inspect.isclass(value):
        return _class(subject, value)
    if isinstance(value, Mapping):
        return {subject: [f"key {key}" for key in value]}
    if not callable(value):
        return {subject: ["constant"]}
    return _function(subject, value)


def _function(subject, function, takes_self=False):
    kind = "async function" if inspect.iscoroutinefunction(function) else "function"
    parameters = list(inspect.signature(function).parameters.values())
    return {subject: [kind], **_parameters(subject, parameters[1:] if takes_self else parameters)}


def _parameters(owner, parameters, factories=None):
    surface = {}
    for position, parameter in enumerate(parameters, 1):
        if parameter.kind is parameter.VAR_POSITIONAL:
            surface[f"{owner} > *"] = ["further arguments"]
            continue
        if parameter.kind is parameter.VAR_KEYWORD:
            surface[f"{owner} > **"] = ["further keywords"]
            continue
        if parameter.name.startswith("_") and parameter.default is not parameter.empty:
            continue
        facts = []
        if parameter.kind is not parameter.KEYWORD_ONLY:
            facts.append(f"position {position}")
        if parameter.kind is not parameter.POSITIONAL_ONLY:
            facts.append("keyword")
        if parameter.default is parameter.empty:
            facts.append("required")
        elif factories and parameter.name in factories:
            facts.append(f"default {_spelled(factories[parameter.name]())}")
        else:
            facts.append(f"default {_spelled(parameter.default)}")
        surface[f"{owner} > {parameter.name}"] = facts
    return surface


def _spelled(default):
    if isinstance(default, enum.Enum):
        return repr(default.value)
    if inspect.isclass(default) or inspect.isfunction(default):
        return default.__name__
    return repr(default)


def _class(subject, cls):
    surface = {subject: ["class", *(f"is a {base.__name__}" for base in cls.__mro__[1:-1] if _is_public(base))]}
    if issubclass(cls, msgspec.Struct):
        surface |= _parameters(subject, inspect.signature(cls).parameters.values())
    elif inspect.isfunction(cls.__init__) and not issubclass(cls, enum.Enum):
        factories = {}
        for field in _fields(cls):
            if field.default_factory is not dataclasses.MISSING:
                factories[field.name] = field.default_factory
        parameters = list(inspect.signature(cls.__init__).parameters.values())
        surface |= _parameters(subject, parameters[1:], factories)
    return surface | _members(subject, cls)


def _members(owner, cls):
    """What an instance offers. A class that only a field leads to may be renamed, so it goes under that field."""
    if issubclass(cls, enum.Enum):
        return {f"{owner}.{name}": [f"value {member.value!r}"] for name, member in cls.__members__.items()}
    surface = {}
    for name in _attribute_names(cls):
        member = inspect.getattr_static(cls, name, None)
        if name in PROTOCOLS:
            surface[f"{owner}.{name}"] = ["method"]
        elif isinstance(member, classmethod | staticmethod):
            surface |= _function(f"{owner}.{name}", getattr(cls, name))
            surface[f"{owner}.{name}"].append("on the class")
        elif inspect.isfunction(member):
            surface |= _function(f"{owner}.{name}", member, takes_self=True)
        else:
            surface[f"{owner}.{name}"] = ["attribute"]
    for field in _fields(cls):
        for held in _records_in(field.type):
            if not field.name.startswith("_") and not _is_public(held):
                surface |= _members(f"{owner}.{field.name}", held)
    return surface


def _attribute_names(cls):
    names = {field.name for field in _fields(cls)}
    for base in cls.__mro__:
        if base is cls or _is_ours(base):
            names.update(vars(base))
    if inspect.isfunction(cls.__init__):
        names.update(step.argval for step in dis.get_instructions(cls.__init__) if step.opname == "STORE_ATTR")
    return sorted(name for name in names if name in PROTOCOLS or not name.startswith("_"))


def _fields(cls):
    return dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()


def _records_in(annotation):
    """Our own dataclasses, structs and enums that an annotation mentions."""
    for argument in typing.get_args(annotation):
        yield from _records_in(argument)
    if not isinstance(annotation, type) or not _is_ours(annotation):
        return
    if dataclasses.is_dataclass(annotation) or issubclass(annotation, enum.Enum | msgspec.Struct):
        yield annotation


def _is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def _is_public(cls):
    return cls.__module__ == "builtins" or any(cls.__name__ in load(package).__all__ for package in PACKAGES)


if __name__ == "__main__":
    print(json.dumps(describe(Path.cwd(), public_paths(Path.cwd()))))
