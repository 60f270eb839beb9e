"""One line for each event, as text or as JSON."""

import json
import logging
from datetime import UTC, datetime
from typing import Literal

LogFormat = Literal["text", "json"]


class _OneLine(logging.Formatter):
    def __init__(self, form: LogFormat, replica: int | None) -> None:
        super().__init__()
        self._form = form
        self._replica = replica

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC)
        message = super().format(record).strip()
        about = {"replica": self._replica, "session": vars(record).get("session")}
        about = {name: value for name, value in about.items() if value is not None}
        if self._form == "json":
            head = {"time": time.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
            return json.dumps(head | about | {"message": message})
        subjects = "".join(f"{name}={value} " for name, value in about.items())
        return f"{time.astimezone():%H:%M:%S} {record.levelname} {subjects}{printable(message)}"


def printable(text: str) -> str:
    """Spell out line breaks and control characters, so that a user's text can't forge a line or steer a terminal."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each).strip("'") for each in text)


def configure(form: LogFormat = "text", replica: int | None = None) -> None:
    """Send this process's log to stderr, with the number of the `replica` on each line if it is one.

    Only a process that is Tokentape's own calls this. An embedded gateway leaves logging to its host.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLine(form, replica))
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("tokentape").setLevel(logging.INFO)
    logging.getLogger("huggingface_hub.utils._http").setLevel(logging.ERROR)  # It would log each of its retries.
