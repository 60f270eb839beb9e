"""Lets a package offer names without importing them, so that a command which needs none of them starts quickly."""

from collections.abc import Callable, Mapping
from importlib import import_module


def importing_on_use(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """Make a package's `__getattr__`, given the module that holds each name."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return find
