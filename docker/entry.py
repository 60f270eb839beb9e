"""The image's entry point. A tokenizer of another version can give other ids, so it holds the image to its lock."""

import os
import sys
from http.client import HTTPConnection
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path


def installed(name: str) -> str:
    try:
        return version(name)
    except PackageNotFoundError:
        return "missing"


if sys.argv[1:] == ["--health"]:
    gateway = HTTPConnection("127.0.0.1", int(os.environ["TOKENTAPE_PORT"]), timeout=4)
    gateway.request("GET", "/live")  # A gateway that waits for its engine is holding calls, and must be left to.
    sys.exit(gateway.getresponse().status != 200)

lines = Path(__file__).with_name("requirements.lock").read_text().splitlines()
pins = (line.split("==") for line in lines if not line.startswith("#"))
if wrong := [f"{name} is {installed(name)}, not {pin}" for name, pin in pins if installed(name) != pin]:
    sys.exit(f"Error: The image doesn't match its lock: {'; '.join(wrong)}. Build it again.")
os.execv(sys.executable, [sys.executable, "-P", "-m", "tokentape", *sys.argv[1:]])
