"""Late imports: of a package's names when they are first used, and of what a setting names, such as an agent."""

import pkgutil
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from recorder.errors import TokentapeError


def importing_on_use(package: str, modules: Mapping[str, str]) -> Callable[[str], object]:
    """Make a package's `__getattr__`, given the module that holds each name."""

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return find


def resolve(name: str, source: str) -> Any:
    """Import the object called `module:attribute` or `module.attribute`. `source` tells an error where it was named."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise TokentapeError(f"{source} names {name!r}, which can't be imported: {error}.") from error
