"""One request to one committed reply. `steps.py` has the whole turn in one function."""
