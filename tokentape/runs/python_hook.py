"""The `sitecustomize` of a session's Pythons. It imports nothing of Tokentape's, since they may be of any release."""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType


def customize(original: str, copy: str, folders: "list[str]", modules: "list[str]", sources_file: str) -> None:
    """Lead editable installs into the copy. Of what lies in `folders`, only `modules` may hide an installed module.

    A scorer's own modules are loaded from the `sources_file`, which has a dict of their sources by their paths.
    """
    sources: dict[str, bytes] = {}
    if sources_file:
        with open(sources_file) as file:  # noqa: PTH123
            sources = eval(file.read())  # Any parser's module could be hidden by one of the policy's.

    def moved(path: str) -> str:
        real = os.path.realpath(path) + os.sep
        there = os.path.normpath(copy + real[len(original) :])
        return there if real.startswith(original + os.sep) and os.path.exists(there) else path  # noqa: PTH110

    class AsBefore(SourceFileLoader):
        def get_code(self, name: str) -> CodeType:
            return compile(sources[self.path], self.path, "exec", dont_inherit=True)

    class ScorersFinder:
        def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
            for folder in (path or sys.path) if sources else ():
                stem = os.path.realpath(folder) + os.sep + name.rpartition(".")[2]
                for source in (stem + os.sep + "__init__.py", stem + ".py"):
                    if source in sources:
                        return spec_from_file_location(name, source, loader=AsBefore(name, source))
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
            sys.meta_path.insert(sys.meta_path.index(PathFinder), ScorersFinder())
