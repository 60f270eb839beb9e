"""Lets `python -m tokentape` run the command line."""

import sys
from pathlib import Path

# Python looks in the working folder first, where a user's `recorder.py` or `gateway.py` would hide our packages.
if sys.path[0] == str(Path.cwd()) and Path(__file__).parents[1] != Path.cwd():
    sys.path.append(sys.path.pop(0))

from tokentape.cli import main

if __name__ == "__main__":  # A process that searches for the viewer imports this again.
    main()
