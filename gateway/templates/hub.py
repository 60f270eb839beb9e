"""Reads one of a model's files, from its folder or from the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError, HFValidationError

from gateway.errors import SetupError


def read_json(name: str, filename: str) -> dict[str, Any]:
    """Read one of a model's JSON files. One that it doesn't have counts as empty."""
    try:
        return dict(json.loads(read_file(name, filename) or "{}"))
    except (ValueError, TypeError) as error:
        raise SetupError(f"{filename} of the model {name!r} is not a JSON object: {error}.") from error


def read_file(name: str, filename: str) -> bytes | None:
    """Read one of a model's files, or return None if it has no such file."""
    try:
        path = Path(name, filename) if Path(name).is_dir() else Path(hf_hub_download(name, filename))
        return path.read_bytes()
    except (FileNotFoundError, HFValidationError):
        return None
    except (HfHubHTTPError, OSError) as error:
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) in (401, 403, 404):
            return None
        raise SetupError(f"Can't read {filename} of the model {name!r}: {str(error).splitlines()[0]}") from error
