"""Locations that may be a path or a URI."""

import os
import re


def is_uri(location: str) -> bool:
    """Whether a location names a file system, as `s3://bucket/run` does."""
    return "://" in location


def shown(location: str | os.PathLike[str]) -> str:
    """Name a location for a message, without the credentials and options that a URI may hold."""
    location = os.fspath(location)
    if not is_uri(location):
        return location
    without_options = location.partition("?")[0]
    return re.sub(r"(?<=://).*@", "", without_options)
