"""Imports what a trainer's YAML or the environment names, such as an agent function."""

import pkgutil
from typing import Any

from recorder.errors import TokentapeError


def resolve(name: str, source: str) -> Any:
    """Import the object called `module:attribute` or `module.attribute`. `source` tells an error where it was named."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise TokentapeError(f"{source} names {name!r}, which can't be imported: {error}.") from error
