"""Makes a task's commands: fills in its fields, and finds the programs before any episode is spent on a typo."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any

from recorder.errors import TokentapeError
from tokentape.terminal import warn_once

_ARGUMENT_BYTES = (128 << 10) - 1
"""The most that Linux passes in one argument."""

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|(?<!\$)\{(?P<name>[^{}]+)\}")
_FIELD_NAME = re.compile(r"[^\W\d][\w-]*")
_SHELL = re.compile(r"(a|ba|da|z|k|c|tc|fi)?sh")
_SHELLS_FLAG_WITH_VALUE = re.compile(r"[-+][A-Za-z]*[oO]|--rcfile|--init-file")
_STARTS_A_SHELL = ("su", "runuser", "flock", "script")
_SCRIPT_FLAG = re.compile(r"-[A-Za-z]*c[A-Za-z]*|--command")
_INTERPRETER = re.compile(r"(ba|da|z|k)?sh|python[\d.]*|node|ruby|perl")
_PLAIN_WORDS = re.compile(r"\s*(?P<program>[\w./+-]+)(?:[ \t]+(?P<argument>[\w./+-]+))?(?=[\s;&|]|$)")


def filled(command: Sequence[str], fields: Mapping[str, Any]) -> list[str]:
    """Replace each `{field}` in a command's arguments. `{{field}}` gives `{field}`, and other braces stay."""
    for script in _shell_scripts(command):
        for name in named_fields(script, fields):
            raise TokentapeError(
                f"The shell would run the text of {{{name}}} as code. "
                f"""Pass it as an argument, as in: sh -c 'agent "$1"' sh '{{{name}}}'"""
            )
    arguments = [_BRACES.sub(lambda found: _replacement(found, fields), argument) for argument in command]
    for template, argument in zip(command, arguments, strict=True):
        if "\0" in argument or len(os.fsencode(argument)) > _ARGUMENT_BYTES:
            raise TokentapeError(
                f"The argument {template[:80]!r} gets a NUL character or more than {_ARGUMENT_BYTES:,} bytes, "
                "which no program can be given. Put the text into the task's workspace."
            )
    return arguments


def named_fields(text: str, fields: Mapping[str, Any]) -> list[str]:
    """The fields that a text has in braces."""
    return [found["name"] for found in _BRACES.finditer(text) if found["name"] in fields]


def _replacement(found: re.Match[str], fields: Mapping[str, Any]) -> str:
    name = found["name"] or found["escaped"]
    if name not in fields and not _FIELD_NAME.fullmatch(name):
        return found[0]
    if found["escaped"]:
        return f"{{{name}}}"
    value = fields.get(name)
    if value is None:
        present = ", ".join(field for field in fields if fields[field] is not None)
        raise TokentapeError(
            f"The command has {{{name}}}, and the row has only: {present}. For plain braces, write {{{{{name}}}}}."
        )
    if value == "":
        warn_once(f"Some tasks have an empty {{{name}}}, and are run with it.")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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


def located(command: Sequence[str], workspace: Path | None) -> list[str]:
    """A harness's command as it can be run in a copy of the workspace. Raises if there is no such program."""
    words = _with_own_files(command, workspace, [Path()])
    program = words[0]
    if os.sep not in program:
        if not shutil.which(program):
            raise TokentapeError(f"There is no program {program!r} on the PATH.")
    else:
        _require_executable(program, workspace)
    _require_script(words, workspace)
    return words


def located_in_shell(command: str, workspace: Path | None, homes: Sequence[Path]) -> str:
    """A reward command as it can be run in a copy of the workspace. `homes` are where else its script may lie."""
    start = _PLAIN_WORDS.match(command)
    if not start:
        return command
    written = list(filter(None, start.groups()))
    words = _with_own_files(written, workspace, homes)
    for before, after in zip(written, words, strict=True):
        if before != after and "||" in command:
            # As in `python solution.py && echo 1 || echo 0`, with a model answer of that name in the current folder.
            warn_once(f"The reward command runs {after}, and no {before} that the harness writes.")
    return " ".join(map(shlex.quote, words)) + command[start.end() :]


def require_in_shell(command: str, workspace: Path | None) -> None:
    """Raise if a reward command begins with a program that isn't there. What only a shell can read is let pass."""
    start = _PLAIN_WORDS.match(command)
    if not start:
        return
    words = list(filter(None, start.groups()))
    if os.sep not in words[0] and not _is_known_to_shell(words[0]):
        raise TokentapeError(f"There is no program {words[0]!r} on the PATH, for the reward command.")
    try:
        if os.sep in words[0]:
            _require_executable(words[0], workspace)
        _require_script(words, workspace)
    except TokentapeError as error:
        if "||" not in command:
            raise TokentapeError(f"The reward command can't be run. {error}") from None
        # As in `./solution.sh && echo 1 || echo 0`, where the file is the policy's to write.
        warn_once(f"{error} Unless the harness makes it, the reward command will take its `||` branch each time.")


def _with_own_files(words: Sequence[str], workspace: Path | None, homes: Sequence[Path]) -> list[str]:
    """Give the program, and an interpreter's script, their full paths if they lie outside the workspace.

    This goes by the workspace before any episode, so a policy can't put a file of its own in a scorer's place.
    """
    words = list(words)
    positions = []
    if os.sep in words[0]:
        positions.append(0)
    if _has_script(words):
        positions.append(1)
    for position in positions:
        if not Path(workspace or "", words[position]).exists():
            elsewhere = [home / words[position] for home in homes if (home / words[position]).exists()]
            if elsewhere:
                words[position] = str(elsewhere[0].absolute())
    return words


def _has_script(words: Sequence[str]) -> bool:
    is_interpreter = _INTERPRETER.fullmatch(Path(words[0]).name)
    return bool(is_interpreter and len(words) > 1 and re.fullmatch(r"[^-].*\.\w+", words[1]))


def _require_script(words: Sequence[str], workspace: Path | None) -> None:
    if _has_script(words) and not Path(workspace or "", words[1]).exists():
        raise TokentapeError(f"There is no script {words[1]!r}.")


def _require_executable(program: str, workspace: Path | None) -> None:
    path = Path(workspace or "", program)
    if not path.is_file():
        raise TokentapeError(f"There is no program {program!r}.")
    if not os.access(path, os.X_OK):
        raise TokentapeError(f"{program!r} isn't executable. Try chmod +x.")


@lru_cache(maxsize=64)
def _is_known_to_shell(word: str) -> bool:
    """Whether it is a program, a builtin or a keyword."""
    asked = subprocess.run(["sh", "-c", 'command -v -- "$1"', "sh", word], capture_output=True, check=False)
    return asked.returncode == 0
