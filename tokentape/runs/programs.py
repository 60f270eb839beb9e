"""The programs of a run: their commands, with a row's fields filled in, and their processes and scratch files.

Each runs under `keeper.py`, so that nothing it starts outlives its block, or this process.

`{field}` stays one argument, and becomes JSON if it isn't text. Case, spaces, `_` and `-` in its name don't matter,
`{params.input[0].content}` reaches into a field, and `{{field}}` gives plain braces. One inside the script of `sh -c`
or `su -c` is refused. Other programs that run their arguments as code, such as `ssh`, aren't known.
"""

import asyncio
import contextlib
import json
import os
import re
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE
from typing import Any

from recorder.errors import TokentapeError
from tokentape.runs.workspace import SCRATCH_PREFIX
from trainer_bridge.tables import Row

_ARGUMENT_BYTES = (128 << 10) - 1
"""The most that Linux passes in one argument."""

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|(?<!\$)\{(?P<name>[^{}]+)\}")
_FIELD_PATH = re.compile(r" *[^\W\d][\w -]*(\.[\w -]+|\[\d+\])*")
_OPTIONS = r"( ([-+][A-Za-z]*[oO]|--rcfile|--init-file) \S*| [-+]\S*)*"
_SCRIPT_FLAG = r"(-[A-Za-z]*c[A-Za-z]*|--command)"
BEFORE_SCRIPT = re.compile(
    rf"(?<![\w.-])((a|ba|da|z|k|c|tc|fi)?sh(?={_OPTIONS} {_SCRIPT_FLAG}( |$)){_OPTIONS}"
    rf"|(su|runuser|flock|script)( .*)? {_SCRIPT_FLAG})$"
)
"""How the words before a shell's script end, as in `docker run image bash -lc SCRIPT` or `su agent -c SCRIPT`."""

INTERPRETER = re.compile(r"(ba|da|z|k)?sh|python[\d.]*|node|ruby|perl")

_KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("keeper.py")))
_ECHO_SECONDS = 0.2
_REMOVER = 'read _ || sleep 1; rm -rf "$0" || { chmod -R u+rwX "$0"; rm -rf "$0"; }'
"""If the run has died, the keepers get a second to end what still writes into the folder."""


def placeholders(text: str) -> list[str]:
    """The fields that a text asks for in braces. Of a path, such as `{params.input[0]}`, that is its first step."""
    names = [found["name"] for found in _BRACES.finditer(text) if _FIELD_PATH.fullmatch(found["name"] or "")]
    return [_steps(name)[0] for name in names]


def filled(command: Sequence[str], row: Row) -> list[str]:
    """Replace each `{field}` in a command's arguments. `{{field}}` gives `{field}`, and other braces stay."""
    words = [re.sub(r"\s", "_", word) for word in command]
    for position, argument in enumerate(command):
        for found in _BRACES.finditer(argument):
            is_field = found["name"] and _value(found["name"], row) is not None
            if is_field and BEFORE_SCRIPT.search(" ".join(words[:position])):
                raise TokentapeError(
                    f"The shell would run the text of {found[0]} as code. "
                    f"""Pass it as an argument, as in: sh -c 'agent "$1"' sh '{found[0]}'"""
                )
    arguments = [_BRACES.sub(lambda found: _replacement(found, row), argument) for argument in command]
    for template, argument in zip(command, arguments, strict=True):
        if "\0" in argument or len(_as_bytes(argument)) > _ARGUMENT_BYTES:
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


def located(command: Sequence[str], folder: Path) -> list[str]:
    """A harness's command for a `folder`. A program or script that it lacks is the current folder's, or an error."""
    words = list(command)
    has_script = (
        len(words) > 1 and INTERPRETER.fullmatch(Path(words[0]).name) and re.fullmatch(r"[^-].*\.\w+", words[1])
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


@dataclass(slots=True)
class Child:
    """A running program, together with whatever it has started. `status` is its exit status, once `wait` returns."""

    _keeper: asyncio.subprocess.Process
    _news: asyncio.StreamReader
    _line: asyncio.StreamWriter
    _id: int | None = None
    status: int | None = None

    async def wait(self) -> None:
        """Return when the program has ended. Its descendants may run on."""
        self.status = int(await self._news.readline() or -signal.SIGKILL)

    async def kill(self) -> None:
        """End the program and its descendants at once. It does no harm if they have ended already."""
        self._line.close()
        if await self._keeper.wait() and self._id:  # The program has killed its keeper.
            with contextlib.suppress(OSError):
                os.killpg(self._id, signal.SIGKILL)


@contextlib.asynccontextmanager
async def running_child(
    command: Sequence[str], folder: Path, environment: Mapping[str, str], output: Path, errors: Path | None
) -> AsyncIterator[Child]:
    """Start a program, and kill it and its descendants when the block ends.

    Args:
        command: The program and its arguments. No shell reads them.
        folder: Where it runs.
        environment: All of its variables.
        output: The file for its standard output. A pipe would stay open for as long as any descendant lives.
        errors: The file for its standard error, unless that is to go where this program's does.
    """
    near_end, far_end = socket.socketpair()
    news, line = await asyncio.open_connection(sock=near_end)
    with contextlib.closing(line):
        with far_end, output.open("wb") as out, errors.open("wb") if errors else contextlib.nullcontext() as err:
            keeper = await asyncio.create_subprocess_exec(
                *_KEEPER,
                *map(_as_bytes, command),
                cwd=folder,
                env={name: _as_bytes(value) for name, value in environment.items()},
                stdin=far_end.fileno(),
                stdout=out,
                stderr=err,
                start_new_session=True,
            )
        child = Child(keeper, news, line)
        try:
            answer = (await news.readline()).decode().strip()
            if answer and not answer.isdigit():
                raise OSError(answer)
            child._id = int(answer or 0)
            yield child
        finally:
            await child.kill()


@contextlib.asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    """Make a folder, which a process of its own removes when the block ends or this process dies."""
    folder = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX))
    remover = await asyncio.create_subprocess_exec(
        "sh", "-c", _REMOVER, folder, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    )
    try:
        yield folder
    finally:
        await remover.communicate(b"\n")


@contextlib.contextmanager
def unlisted_file(text: str) -> Iterator[str]:
    """Give the path of a file with this text. On Linux it is in no folder, where another episode could come upon it."""
    is_linux = sys.platform == "linux"
    with (tempfile.TemporaryFile if is_linux else tempfile.NamedTemporaryFile)() as file:
        file.write(_as_bytes(text))
        file.flush()
        yield f"/proc/{os.getpid()}/fd/{file.fileno()}" if is_linux else file.name


def _as_bytes(text: str) -> bytes:
    """What a program is given for a text: UTF-8, whatever the locale."""
    return text.encode(errors="surrogateescape")


async def echo(output: Path) -> None:
    """Copy a growing file to the terminal until cancelled."""
    with output.open("rb") as file:
        while True:
            try:
                await asyncio.sleep(_ECHO_SECONDS)
            finally:
                sys.stdout.buffer.write(file.read())
                sys.stdout.flush()
