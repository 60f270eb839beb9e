"""A reward command as it was before the run, whatever an episode does to its files.

A script that the reward command names is the scorer's if it lies outside the workspace, has a form of score, reward,
grade, judge, check, test, verify or eval in its path, or is the one that prints the reward. So is a Python module that
one of those imports, if it lies outside or has such a word, or helper, in its path. The run names the others before it
samples. A file that a script only runs is taken as the policy left it, since the script may put hidden tests there.
A module that the policy adds, such as `json.py`, can't hide an installed one from the scorer. Python's modules are
guarded by a `sitecustomize` on `PYTHONPATH`, so add to that variable and don't replace it.
"""

import ast
import contextlib
import os
import re
import secrets
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from string import Template
from typing import NamedTuple

from tokentape.runs.programs import BEFORE_SCRIPT, INTERPRETER, located
from tokentape.runs.workspace import Workspace, is_compiled
from tokentape.terminal import warn_once

_PLAIN_CALL = re.compile(rf"([\w.+-]*/|({INTERPRETER.pattern}) )[\w./ +-]*")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>`"'])+""")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".js", ".mjs", ".ts", ".rb", ".pl")
_SCORERS_NAME = re.compile(
    r"(?<![a-z])(scor|reward|grad|judg|check|test|verif[yi]|eval|evaluat)(e?s?|[eo]r|ing|ion)(?![a-z])", re.I
)
_GOES_ON = re.compile(r"(?<!\|)\|(?!\|| *tail)|(&&|;|\n)\s*\S")
"""After a program, a sign that its output isn't the reward, but is something that the command examines."""


class _Mention(NamedTuple):
    """The `word` at `span` of a text names the script at `place`, which starts at the workspace if it lies in it."""

    span: tuple[int, int]
    word: str
    place: Path


class _File(NamedTuple):
    """One of a scorer's files as it was before the run."""

    content: bytes
    mode: int


@dataclass(frozen=True, slots=True)
class Scorer:
    """A reward command, and its files as they were before the run.

    Attributes:
        scripts: Those that the command itself names.
        files: Those, and the Python modules that they import, by their places.
        modules: The names of all that lay beside its scripts, or in the workspace.
    """

    command: str
    scripts: list[_Mention]
    files: dict[Path, _File]
    modules: list[str]

    def mentions(self, name: str) -> bool:
        texts = [self.command, *(os.fsdecode(file.content) for file in self.files.values()), *os.environ.values()]
        return any(name in text for text in texts)

    def python_sources(self, folder: Path) -> dict[str, bytes]:
        """Those of its files, each by the path under which an import would look for it."""
        places = [place for place in self.files if place.suffix == ".py"]
        return {
            f"{os.path.realpath((folder / place).parent)}/{place.name}": self.files[place].content for place in places
        }

    def marks(self, folder: Path) -> list[int]:
        """Figures that change whenever something writes to one of its scripts. Its modules aren't read there."""
        paths = [folder / script.place for script in self.scripts]
        return [path.stat().st_ctime_ns if path.is_file() else 0 for path in paths]

    @contextlib.contextmanager
    def as_before(self, workspace: Workspace, folder: Path) -> Iterator[str]:
        """Give the command to run in a session's `folder`, whatever its episode has done to the scripts.

        The original of one that has changed is put beside it, among its neighbours, and is named in its place.
        """
        for place, file in self.files.items():
            if file.content and not _holds(folder / place, workspace.as_copied(place, file.content, folder)):
                warn_once(f"{place} has changed since the run began. Sessions are scored by it as it was then.")
        command = self.command
        with contextlib.ExitStack() as originals:
            for (start, end), word, place in reversed(self.scripts):
                path, file = folder / place, self.files[place]
                content = workspace.as_copied(place, file.content, folder)
                if not (_holds(path, content) and path.stat().st_mode == file.mode):
                    prefix = f"_{secrets.token_hex(4)}_"
                    name = path.name if word.endswith(path.name) else path.stem
                    word = word.removesuffix(name) + prefix + name
                    beside = path.with_name(prefix + path.name)
                    beside.parent.mkdir(parents=True, exist_ok=True)
                    originals.callback(beside.unlink, missing_ok=True)
                    beside.write_bytes(content)
                    beside.chmod(file.mode)
                if word != command[start:end]:
                    command = command[:start] + shlex.quote(word) + command[end:]
            yield workspace.repointed(command, folder)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


@cache
def scorer_of(command: str, folder: Path, *homes: Path) -> Scorer:
    """Take down the scorer's files. Any other that the reward command leads to may be the policy's to write."""
    scripts = []
    has_last = False
    for span, word, path, is_run in _named_scripts(command, folder, homes):
        place = _place(path, folder)
        is_last = is_run and not has_last and not _GOES_ON.search(command, span[1])
        has_last |= is_last
        if is_last or place.is_absolute() or _SCORERS_NAME.search(str(place)):
            scripts.append(_Mention(span, str(place) if place.is_absolute() else word, place))
        elif is_run:
            _warn_of(place)
    if not scripts and _PLAIN_CALL.fullmatch(command):
        located(command.split(), folder)  # It raises, before any episode is spent on a typo.
    places = [script.place for script in scripts]
    roots = [*((folder / place).parent for place in places), folder]
    return Scorer(command, scripts, _with_helpers(places, folder, roots), _modules(*roots))


def _with_helpers(places: list[Path], folder: Path, roots: list[Path]) -> dict[Path, _File]:
    """The scripts at some `places`, and all of the scorer's that they lead to. Imports start at the `roots`."""
    files: dict[Path, _File] = {}
    waiting = list(places)
    while waiting:
        if (place := waiting.pop()) in files:
            continue
        path = folder / place
        files[place] = _File(_content(path), path.stat().st_mode)
        for module in _imported(path, [path.parent, *roots]):
            module, package = _place(module, folder), _place(module.parent / "__init__.py", folder)
            if not _is_helper(module):
                _warn_of(module)
                continue
            waiting.append(module)
            if _is_helper(package) and not (folder / package).exists():
                files[package] = _File(b"", 0)  # One that the policy adds would be run.
    return files


def _place(path: Path, folder: Path) -> Path:
    return path.relative_to(folder) if path.is_relative_to(folder) else path


def _is_helper(place: Path) -> bool:
    return place.is_absolute() or "helper" in str(place) or bool(_SCORERS_NAME.search(str(place)))


def _warn_of(place: Path) -> None:
    warn_once(f"The policy may edit {place}. If that is a scorer, name it score{place.suffix} or move it out.")


def _normal(path: Path) -> Path:
    return Path(os.path.normpath(path))


def _imported(script: Path, roots: Sequence[Path]) -> Iterator[Path]:
    """The files under `roots` that a script imports, if it is Python."""
    try:
        tree = ast.parse(_content(script))
    except (SyntaxError, ValueError):
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names, starts = [alias.name for alias in node.names], roots
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".strip(".") for alias in node.names]
            starts = script.parents[node.level - 1 : node.level] if node.level else roots
        else:
            continue
        for path, name in product(dict.fromkeys(starts), names):
            for part in name.split("."):
                path /= part
                yield from filter(Path.is_file, [path / "__init__.py", path.with_suffix(".py")])


def _named_scripts(
    command: str, folder: Path, homes: Sequence[Path]
) -> Iterator[tuple[tuple[int, int], str, Path, bool]]:
    """Each word that names a script, and whether it is run. One at the start may also lie in one of `homes`."""
    here = folder
    previous = ""
    is_interpreted = False
    for position, found in enumerate(_words(command, 0, len(command))):
        word = Template(re.sub("['\"]", "", found[0])).safe_substitute(os.environ, PWD=".")
        word = os.path.expanduser(word)  # noqa: PTH111, since Path's raises for an unknown user.
        name = word.replace(".", os.sep) + ".py" if previous == "-m" else word
        places = [here, *homes] if position == is_interpreted else [here]
        path = next(filter(os.path.isfile, (_normal(place / name) for place in places)), None)
        is_interpreter = bool(INTERPRETER.fullmatch(Path(word).name))
        if previous == "cd":
            here = here / word
        elif path and not is_interpreter and (path.is_relative_to(folder) or not is_compiled(path)):
            is_run = is_interpreted or (os.sep in word and os.access(path, os.X_OK))
            if is_run or path.suffix in _SCRIPT_SUFFIXES:
                yield found.span(), word, path, is_run
        has_program = path or previous in ("-m", "-c") or _GOES_ON.match(command[found.end() :].lstrip(" "))
        is_interpreted = is_interpreter or (is_interpreted and not has_program)
        previous = word


def _words(command: str, start: int, end: int) -> Iterator[re.Match[str]]:
    """The words of a part of a command, with those of the quoted script of any `sh -c` in it."""
    for found in _WORD.finditer(command, start, end):
        if found[0].startswith(("'", '"')) and BEFORE_SCRIPT.search(command[: found.start()].rstrip()):
            yield from _words(command, found.start() + 1, found.end() - 1)
        else:
            yield found


@cache
def _modules(*folders: Path) -> list[str]:
    return [entry.name.partition(".")[0] for folder in set(folders) for entry in folder.iterdir()]


@cache
def _content(path: Path) -> bytes:
    return path.read_bytes()
