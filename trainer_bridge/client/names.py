"""Python objects that a setting names."""

import pkgutil
from typing import Any

from recorder.errors import TokentapeError


def resolve(name: str, setting: str) -> Any:
    """What `module:attribute` or `module.attribute` names."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise TokentapeError(f"{setting} names {name!r}, which can't be imported: {error}.") from error
