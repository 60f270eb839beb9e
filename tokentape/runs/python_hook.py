"""The `sitecustomize` of a session's Pythons. It imports nothing of Tokentape's, since they may be of any release."""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


def customize(original: str, copy: str, folders: "list[str]", modules: "list[str]") -> None:
    """Lead editable installs into the copy. Of what lies in `folders`, only `modules` may hide an installed module."""

    def moved(path: str) -> str:
        real = os.path.realpath(path) + os.sep
        there = os.path.normpath(copy + real[len(original) :])
        return there if real.startswith(original + os.sep) and os.path.exists(there) else path  # noqa: PTH110

    class InstalledFirst:
        def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
            if path or name in modules:
                return None
            return PathFinder.find_spec(name, [each for each in sys.path if os.path.realpath(each) not in folders])

    sys.path.remove(os.path.dirname(__file__))  # noqa: PTH120
    del sys.modules["sitecustomize"]
    try:
        __import__("sitecustomize")  # The environment's own. If there is none, Python passes over the error.
    finally:
        sys.path[:] = map(moved, sys.path)
        for finder in [module for name, module in sys.modules.items() if name.startswith("__editable__")]:
            finder.MAPPING.update({package: moved(path) for package, path in finder.MAPPING.items()})
        if folders:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), InstalledFirst())
