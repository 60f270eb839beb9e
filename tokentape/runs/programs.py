"""A task's two commands: the harness's, with a row's fields filled in, and the scorer's, as it was before the run.

Each runs under `keeper.py`, so that nothing it starts outlives its block, or this process.

`{field}` stays one argument, and becomes JSON if it isn't text. Case, spaces, `_` and `-` in its name don't matter,
`{params.input[0].content}` reaches into a field, and `{{field}}` gives plain braces. One inside the script of `sh -c`
or `su -c` is refused. Other programs that run their arguments as code, such as `ssh`, aren't known.

A script that the reward command names is the scorer's if it lies outside the workspace, has a form of score, reward,
grade, judge, check, test, verify or eval in its path, or is the one that prints the reward. So is a script or a Python
module that one of those names or imports, if it lies outside or has such a word, or helper, in its path. The run names
the others before it samples.
A module that the policy adds, such as `json.py`, can't hide an installed one from the scorer. Python's modules are
guarded by a `sitecustomize` on `PYTHONPATH`, so add to that variable and don't replace it.
"""

import ast
import asyncio
import contextlib
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path
from string import Template
from subprocess import DEVNULL, PIPE
from typing import IO, Any, NamedTuple

from recorder.errors import TokentapeError
from tokentape.runs.workspace import SCRATCH_PREFIX, Workspace, is_compiled
from tokentape.terminal import warn_once
from trainer_bridge.tables import Row

_ARGUMENT_BYTES = (128 << 10) - 1
"""The most that Linux passes in one argument."""

_BRACES = re.compile(r"\{\{(?P<escaped>[^{}]+)\}\}|(?<!\$)\{(?P<name>[^{}]+)\}")
_FIELD_PATH = re.compile(r" *[^\W\d][\w -]*(\.[\w -]+|\[\d+\])*")
_OPTIONS = r"( ([-+][A-Za-z]*[oO]|--rcfile|--init-file) \S*| [-+]\S*)*"
_SCRIPT_FLAG = r"(-[A-Za-z]*c[A-Za-z]*|--command)"
_BEFORE_SCRIPT = re.compile(
    rf"(?<![\w.-])((a|ba|da|z|k|c|tc|fi)?sh(?={_OPTIONS} {_SCRIPT_FLAG}( |$)){_OPTIONS}"
    rf"|(su|runuser|flock|script)( .*)? {_SCRIPT_FLAG})$"
)
"""How the words before a shell's script end, as in `docker run image bash -lc SCRIPT` or `su agent -c SCRIPT`."""

_INTERPRETER = re.compile(r"(ba|da|z|k)?sh|python[\d.]*|node|ruby|perl")
_PLAIN_CALL = re.compile(rf"([\w.+-]*/|({_INTERPRETER.pattern}) )[\w./ +-]*")
_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>`"'])+""")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".js", ".mjs", ".ts", ".rb", ".pl")
_SCRIPT_IN_TEXT = re.compile(
    rf"(?<![\w./-])([\w./-]*/)?(?P<name>[\w.-]+({'|'.join(map(re.escape, _SCRIPT_SUFFIXES))}))\b"
)
_SCORERS_NAME = re.compile(
    r"(?<![a-z])(scor|reward|grad|judg|check|test|verif[yi]|eval|evaluat)(e?s?|[eo]r|ing|ion)(?![a-z])", re.I
)
_GOES_ON = re.compile(r"(?<!\|)\|(?!\|| *tail)|(&&|;|\n)\s*\S")
"""After a program, a sign that its output isn't the reward, but is something that the command examines."""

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
            if is_field and _BEFORE_SCRIPT.search(" ".join(words[:position])):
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


class _Script(NamedTuple):
    """A scorer's script as it was before the run. Its `path` starts at the workspace, unless it lies outside.

    The `word` at `span` names it, in the reward command or in another script. It names the `inner` ones in turn.
    """

    span: tuple[int, int]
    word: str
    path: Path
    content: bytes
    mode: int
    inner: tuple["_Script", ...]


@dataclass(frozen=True, slots=True)
class Scorer:
    """A reward command, and its files as they were before the run.

    Attributes:
        scripts: Those that the command itself names.
        files: The content of those, of the scripts that they name, and of the Python modules that they import.
        modules: The names of all that lay beside its scripts, or in the workspace.
    """

    command: str
    scripts: tuple[_Script, ...]
    files: dict[Path, bytes]
    modules: list[str]

    def mentions(self, name: str) -> bool:
        texts = [self.command, *map(os.fsdecode, self.files.values()), *os.environ.values()]
        return any(name in text for text in texts)

    def python_sources(self, folder: Path) -> dict[str, bytes]:
        """Those of its files, each by the path under which an import would look for it."""
        places = [place for place in self.files if place.suffix == ".py"]
        return {f"{os.path.realpath((folder / place).parent)}/{place.name}": self.files[place] for place in places}

    def marks(self, folder: Path) -> list[int]:
        """Figures that change whenever something writes to one of its files."""
        paths = [folder / path for path in self.files]
        return [path.stat().st_ctime_ns if path.is_file() else 0 for path in paths]

    @contextlib.contextmanager
    def as_before(self, workspace: Workspace, folder: Path) -> Iterator[str]:
        """Give the command to run in a session's `folder`, whatever its episode has done to the scripts.

        The original of one that has changed is put beside it, among its neighbours, and is named in its place.
        """

        def with_originals(text: str, scripts: Sequence[_Script]) -> str:
            for (start, end), word, place, content, mode, inner in reversed(scripts):
                path = folder / place
                content = os.fsencode(with_originals(os.fsdecode(content), inner))
                content = workspace.as_copied(place, content, folder)
                if not (_holds(path, content) and path.stat().st_mode == mode):
                    prefix = f"_{secrets.token_hex(4)}_"
                    name = path.name if word.endswith(path.name) else path.stem
                    word = word.removesuffix(name) + prefix + name
                    beside = path.with_name(prefix + path.name)
                    beside.parent.mkdir(parents=True, exist_ok=True)
                    originals.callback(beside.unlink, missing_ok=True)
                    beside.write_bytes(content)
                    beside.chmod(mode)
                if word != text[start:end]:
                    text = text[:start] + shlex.quote(word) + text[end:]
            return text

        for place, content in self.files.items():
            if content and not _holds(folder / place, workspace.as_copied(place, content, folder)):
                warn_once(f"{place} has changed since the run began. Sessions are scored by it as it was then.")
        with contextlib.ExitStack() as originals:
            yield workspace.repointed(with_originals(self.command, self.scripts), folder)


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content


@cache
def scorer_of(command: str, folder: Path, *homes: Path) -> Scorer:
    """Take down the scorer's files. Any other that the reward command leads to may be the policy's to write."""
    files: dict[Path, bytes] = {}

    def place_of(path: Path) -> Path:
        return path.relative_to(folder) if path.is_relative_to(folder) else path

    def is_helper(path: Path) -> bool:
        return _is_scorers(place_of(path)) or "helper" in str(place_of(path))

    def taken_down(span: tuple[int, int], word: str, path: Path, *callers: Path) -> _Script:
        files[place_of(path)] = _content(path)
        take_down_imports(path, path.parent)
        inner = []
        for found in _SCRIPT_IN_TEXT.finditer("" if is_compiled(path) else os.fsdecode(_content(path))):
            # What looks absolute may follow a variable, as in "$HERE/grade.sh".
            paths = [folder / found[0], path.parent / found[0].lstrip("/"), folder / found[0].lstrip("/")]
            named = next((each for each in map(_normal, paths) if os.path.isfile(each) and is_helper(each)), None)  # noqa: PTH113
            if named and named not in (*callers, path):
                inner.append(taken_down(found.span("name"), found["name"], named, *callers, path))
        return _Script(span, word, place_of(path), _content(path), path.stat().st_mode, tuple(inner))

    def take_down_imports(path: Path, scripts_folder: Path) -> None:
        for module in _imported(path, [scripts_folder, folder]):
            if not is_helper(module):
                _warn_of(place_of(module))
            elif place_of(module) not in files:
                files[place_of(module)] = _content(module)
                if is_helper(module.parent) and not (module.parent / "__init__.py").exists():
                    files[place_of(module.parent / "__init__.py")] = b""  # One that the policy adds would be run.
                take_down_imports(module, scripts_folder)

    scripts = []
    has_last = False
    for span, word, path, is_run in _named_scripts(command, folder, homes):
        is_last = is_run and not has_last and not _GOES_ON.search(command, span[1])
        has_last |= is_last
        if is_last or _is_scorers(place_of(path)):
            scripts.append(taken_down(span, word if path.is_relative_to(folder) else str(path), path))
        elif is_run:
            _warn_of(place_of(path))
    if not scripts and _PLAIN_CALL.fullmatch(command):
        located(command.split(), folder)  # It raises, before any episode is spent on a typo.
    return Scorer(command, tuple(scripts), files, _modules(folder, *((folder / each.path).parent for each in scripts)))


def _is_scorers(place: Path) -> bool:
    return place.is_absolute() or bool(_SCORERS_NAME.search(str(place)))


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
        for path, name in product(starts, names):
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
        is_interpreter = bool(_INTERPRETER.fullmatch(Path(word).name))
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
        if found[0].startswith(("'", '"')) and _BEFORE_SCRIPT.search(command[: found.start()].rstrip()):
            yield from _words(command, found.start() + 1, found.end() - 1)
        else:
            yield found


@cache
def _modules(*folders: Path) -> list[str]:
    return [entry.name.partition(".")[0] for folder in set(folders) for entry in folder.iterdir()]


@cache
def _content(path: Path) -> bytes:
    return path.read_bytes()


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
async def scratch_folder(folder: Path | None = None) -> AsyncIterator[Path]:
    """Make a folder, which a process of its own removes when the block ends or this process dies."""
    folder = folder or Path(tempfile.gettempdir(), SCRATCH_PREFIX + secrets.token_hex(6))
    folder.mkdir(0o700)
    remover = await asyncio.create_subprocess_exec(
        "sh", "-c", _REMOVER, folder, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    )
    try:
        yield folder
    finally:
        await remover.communicate(b"\n")


async def tar(action: str, folder: Path, archive: IO[bytes]) -> bool:
    """Pack a folder with the action `-c`, or unpack into one with `-xp`, and tell whether that worked."""
    archive.seek(0)
    words = ("tar", action, "-f", "-", "-C", folder, ".")
    process = await asyncio.create_subprocess_exec(*words, stdin=archive, stdout=archive, stderr=DEVNULL)
    return await process.wait() == 0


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
