"""A task's two commands: the harness's, with a row's fields filled in, and the scorer's, as it was before the run."""

import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from string import Template
from typing import Any

from recorder.errors import TokentapeError
from tokentape.runs.processes import as_bytes
from tokentape.runs.workspace import Workspace, is_compiled
from tokentape.terminal import warn_once
from trainer_bridge.tables import Row

_ARGUMENT_BYTES = (128 << 10) - 1
"""The most that Linux passes in one argument."""

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|(?<!\$)\{(?P<name>[^{}]+)\}")
_FIELD_PATH = re.compile(r" *[^\W\d][\w -]*(\.[\w -]+|\[\d+\])*")
_SHELL = re.compile(r"(a|ba|da|z|k|c|tc|fi)?sh")
_SHELLS_FLAG_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")
_STARTS_A_SHELL = ("su", "runuser", "flock", "script")
_SCRIPT_FLAG = re.compile(r"-[A-Za-z]*c[A-Za-z]*|--command")
_INTERPRETER = re.compile(r"(ba|da|z|k)?sh|python[\d.]*|node|ruby|perl")
_PLAIN_CALL = re.compile(rf"([\w.+-]*/|({_INTERPRETER.pattern}) )[\w./ +-]*")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>`"'])+|[;&|()`\n]""")


def placeholders(text: str) -> list[str]:
    """The fields that a text asks for in braces. Of a path, such as `{params.input[0]}`, that is its first step."""
    names = [found["name"] for found in _BRACES.finditer(text) if _FIELD_PATH.fullmatch(found["name"] or "")]
    return [_steps(name)[0] for name in names]


def filled(command: Sequence[str], row: Row) -> list[str]:
    """Replace each `{field}` in a command's arguments. `{{field}}` gives `{field}`, and other braces stay."""
    for script in _shell_scripts(command):
        for found in _BRACES.finditer(script):
            if found["name"] and _value(found["name"], row) is not None:
                raise TokentapeError(
                    f"The shell would run the text of {found[0]} as code. "
                    f"""Pass it as an argument, as in: sh -c 'agent "$1"' sh '{found[0]}'"""
                )
    arguments = [_BRACES.sub(lambda found: _replacement(found, row), argument) for argument in command]
    for template, argument in zip(command, arguments, strict=True):
        if "\0" in argument or len(as_bytes(argument)) > _ARGUMENT_BYTES:
            raise TokentapeError(
                f"The argument {template[:80]!r} gets a NUL character or more than {_ARGUMENT_BYTES:,} bytes, "
                "which no program can be given. Put the text into the task's workspace."
            )
    return arguments


def _replacement(found: re.Match[str], row: Row) -> str:
    name = found["name"] or found["escaped"]
    if not (row.heading(name) or _FIELD_PATH.fullmatch(name)):
        return found[0]
    if found["escaped"]:
        return f"{{{name}}}"
    value = _value(name, row)
    if value in (None, [], {}) or not str(value).strip():
        present = ", ".join(field for field, held in row.fields.items() if held not in (None, ""))
        raise TokentapeError(
            f"The command has {{{name}}}, which is missing or empty. The row has: {present}. "
            f"For plain braces, write {{{{{name}}}}}."
        )
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _value(name: str, row: Row) -> Any:
    if row.heading(name) or not _FIELD_PATH.fullmatch(name):
        return row.get(name)
    field, *steps = _steps(name)
    value = row.get(field)
    for step in steps:
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _steps(path: str) -> list[str]:
    return re.findall(r"[^.\[\]]+", path.strip())


def _shell_scripts(command: Sequence[str]) -> Iterator[str]:
    """The arguments that a shell will run, as in `docker run image bash -lc SCRIPT` or `su agent -c SCRIPT`."""
    for position, word in enumerate(command):
        program = Path(word).name
        arguments = command[position + 1 :]
        if _SHELL.fullmatch(program):
            yield from _script_of_shell(arguments)
        elif program in _STARTS_A_SHELL:
            yield from (script for flag, script in pairwise(arguments) if _SCRIPT_FLAG.fullmatch(flag))


def _script_of_shell(arguments: Sequence[str]) -> Iterator[str]:
    """A shell's first argument that is no option is its script, if one of the options was `-c`."""
    has_script_flag = False
    for previous, word in pairwise(["", *arguments]):
        if _SCRIPT_FLAG.fullmatch(word):
            has_script_flag = True
        elif not word.startswith(("-", "+")) and not _SHELLS_FLAG_WITH_VALUE.fullmatch(previous):
            if has_script_flag:
                yield word
            return


def located(command: Sequence[str], folder: Path) -> list[str]:
    """A harness's command for a `folder`. A program or script that it lacks is the current folder's, or an error."""
    words = list(command)
    has_script = (
        len(words) > 1 and _INTERPRETER.fullmatch(Path(words[0]).name) and re.fullmatch(r"[^-].*\.\w+", words[1])
    )
    for position in (0, 1) if has_script else (0,):
        word = words[position]
        if (position or os.sep in word) and not (folder / word).exists():
            words[position] = str(Path(word).absolute())
    if not shutil.which(folder / words[0] if os.sep in words[0] else words[0]):
        raise TokentapeError(f"There is no program {command[0]!r}, or it isn't executable.")
    if has_script and not (folder / words[1]).exists():
        raise TokentapeError(f"There is no script {command[1]!r}.")
    return words


@dataclass(frozen=True, slots=True)
class _Script:
    """A file that a reward command runs, as it was before the run.

    Attributes:
        span: Where the command names it.
        word: The path that stands there.
        path: Where it lies. That is relative to the workspace if it lies in there.
    """

    span: tuple[int, int]
    word: str
    path: Path
    content: bytes
    mode: int

    def is_intact(self, folder: Path) -> bool:
        path = folder / self.path
        if not path.is_file() or (path.stat().st_mode, path.stat().st_size) != (self.mode, len(self.content)):
            return False
        return path.read_bytes() == self.content

    @contextlib.contextmanager
    def original(self, folder: Path) -> Iterator[str]:
        """Put the original beside the changed script, where it finds its neighbours, and give the word for it."""
        warn_once(f"{self.path} has changed since the run began. Sessions are scored by it as it was then.")
        name = f".{secrets.token_hex(4)}-{self.path.name}"
        path = (folder / self.path).with_name(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            path.write_bytes(self.content)
            path.chmod(self.mode)
            yield str(path) if self.path.is_absolute() else self.word.removesuffix(self.path.name) + name
        finally:
            path.unlink(missing_ok=True)


@dataclass(frozen=True, slots=True)
class Scorer:
    """A reward command, and the scripts that it runs."""

    command: str
    scripts: tuple[_Script, ...]

    def in_copy(self, workspace: Workspace, copy: Path) -> "Scorer":
        """The scorer with its scripts as a fresh copy of the workspace has them."""
        scripts = list(self.scripts)
        for index, script in enumerate(scripts):
            if not script.path.is_absolute():
                scripts[index] = replace(script, content=workspace.as_copied(script.path, script.content, copy))
        return Scorer(self.command, tuple(scripts))

    def marks(self, folder: Path) -> list[int]:
        """Figures that change whenever something writes to one of the scripts."""
        paths = [folder / script.path for script in self.scripts]
        return [path.stat().st_ctime_ns if path.is_file() else 0 for path in paths]

    @contextlib.contextmanager
    def as_before(self, folder: Path) -> Iterator[str]:
        """Give the command to run in a session's `folder`, whatever its episode has done to the scripts."""
        command = self.command
        with contextlib.ExitStack() as originals:
            for script in reversed(self.scripts):
                start, end = script.span
                word = command[start:end]
                if not script.is_intact(folder):
                    word = shlex.quote(originals.enter_context(script.original(folder)))
                elif script.path.is_absolute():
                    word = shlex.quote(str(script.path))
                command = command[:start] + word + command[end:]
            yield command


@cache
def scorer_of(command: str, folder: Path, *homes: Path) -> Scorer:
    """Take down the scripts of a reward command. One at its start that the `folder` lacks may lie in one of `homes`.

    A script is an executable that is named by its path, or the file after an interpreter. The words that follow it
    are its arguments, and may well be the policy's to write.
    """
    scripts = []
    previous = ""
    here = folder
    awaits_script = True
    for position, found in enumerate(_WORD.finditer(command)):
        word = Template(re.sub("['\"]", "", found[0])).safe_substitute(os.environ, PWD=".")
        word = os.path.expanduser(word)  # noqa: PTH111, since Path's raises for an unknown user.
        is_interpreted = bool(_INTERPRETER.fullmatch(Path(previous).name))
        if word in ";&|()`\n":
            awaits_script = True
        elif previous == "cd":
            here = here / word
        elif awaits_script and (is_interpreted or os.sep in word):
            places = [here, *homes] if position == is_interpreted else [here]
            path = _script_at([Path(os.path.normpath(place / word)) for place in places], folder, is_interpreted)
            if path:
                kept_path = path.relative_to(folder) if path.is_relative_to(folder) else path
                scripts.append(_Script(found.span(), word, kept_path, _content(path), path.stat().st_mode))
                awaits_script = False
        if not word.startswith("-"):
            previous = word
    if not scripts and _PLAIN_CALL.fullmatch(command):
        located(command.split(), folder)  # It raises, before any episode is spent on a typo.
    return Scorer(command, tuple(scripts))


def _script_at(paths: list[Path], folder: Path, is_interpreted: bool) -> Path | None:
    path = next(filter(os.path.isfile, paths), None)
    if not path or _INTERPRETER.fullmatch(path.name) or (is_compiled(path) and not path.is_relative_to(folder)):
        return None
    return path if is_interpreted or os.access(path, os.X_OK) else None


@cache
def _content(path: Path) -> bytes:
    return path.read_bytes()
