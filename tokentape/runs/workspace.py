"""A session's own copies of its workspace and of the harness's home, from which nothing leads back to the originals.

Each absolute path into the folder leads into the copy: in both commands, in variables, in links and in editable
installs. The copy lacks the tasks, the logs, stores and exports. If git has the tasks or the logs, the copy gets a new
repository with one commit. A folder that the user hasn't named is refused above 1 GiB or 100,000 files.

`HOME`, `TMPDIR`, `CODEX_HOME`, `CLAUDE_CONFIG_DIR` and XDG's folders are new. Small files in hidden folders are copied,
three levels deep. The rest is linked and so shared, such as `.cache` and files that only the user may read.
"""

import contextlib
import os
import re
import shutil
import subprocess
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from recorder.errors import TokentapeError
from recorder.store.schema import shard_path
from tokentape.terminal import warn_once

SCRATCH_PREFIX = "tokentape-session-"

_UNASKED_BYTES = 1 << 30
_UNASKED_FILES = 100_000
_SMALL_BYTES = 1 << 20
_HOMES = ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "CODEX_HOME", "CLAUDE_CONFIG_DIR")
_HOME_DEPTH = 3
_HOME_ENTRIES = 64
_KNOWS_ITS_PLACE = re.compile(r".*/(bin/[^/]+|[^/]+\.pth|__editable__[^/]+|\.git/config)")
"""Where a virtual environment, an editable install and git write down the path of the folder that they lie in."""

_EXPORTS_MARKS = {".parquet": b"tokentape_format", ".jsonl": b'"task_digest":'}
_NEW_REPOSITORY = "git init && git add -A && git -c user.name=tokentape -c user.email= commit --allow-empty -m Start"


@dataclass(frozen=True, slots=True)
class Workspace:
    """A folder of which each session gets a copy.

    Attributes:
        left_out: The run's own files. Stores and exports are left out too, and a repository that has one of these.
        is_asked_for: Whether the user has named it. If not, it is merely the current folder.
    """

    folder: Path
    left_out: frozenset[Path]
    is_asked_for: bool
    tasks_file: Path | None

    def require_room(self, copies: int) -> None:
        """Refuse a folder of which so many copies don't fit on the disk, or a large one that nobody asked to copy."""
        room = shutil.disk_usage(tempfile.gettempdir()).free // copies
        if not self.is_asked_for:
            room = min(room, _UNASKED_BYTES)
        size = 0
        for count, (source, _, link) in enumerate(self._entries()):
            size += 0 if link else source.stat().st_size
            has_too_many = count > _UNASKED_FILES and not self.is_asked_for
            if size > room or has_too_many:
                excess = f"{_UNASKED_FILES:,} files" if has_too_many else f"{room / 1e9:.1f} GB"
                raise TokentapeError(
                    f"{self.folder} is too large to copy for each session: it has more than {excess}. Name the "
                    f"folder to copy with --workspace, which takes any that fits into {tempfile.gettempdir()}, "
                    "or let the sessions share it with --in-place."
                )

    def environment_in(self, copy: Path, environment: Mapping[str, str], homes: Path) -> dict[str, str]:
        """The `environment` as it leads into a copy, and to new homes, which are made in the folder `homes`."""
        own = {name: self.repointed(value, copy) for name, value in environment.items()}
        for name in _HOMES:
            if own.get(name) and own[name] == environment[name] and Path(own[name]).is_dir():
                mirror = homes / name.lower()
                self._mirror(Path(own[name]).resolve(), mirror, copy, depth=0 if name == "HOME" else 1)
                own[name] = str(mirror)
        copy.with_name("tmp").mkdir(exist_ok=True)
        return own | {"TMPDIR": str(copy.with_name("tmp"))}

    def copy_to(self, copy: Path) -> None:
        for source, place, link in self._entries():
            target = copy / place
            if link:
                target.symlink_to(link if link.is_absolute() else os.path.relpath(copy / link, target.parent))
            elif source.is_dir():
                target.mkdir(exist_ok=True)
            elif place.name == ".git":
                _copy_repository(source, target)
            elif _KNOWS_ITS_PLACE.fullmatch(f"/{place}") and source.stat().st_size < _SMALL_BYTES:
                target.write_bytes(self.as_copied(place, source.read_bytes(), copy))
                shutil.copystat(source, target)
            else:
                shutil.copy2(source, target)
        if (self.folder / ".git").exists() and self._is_left_out(self.folder / ".git"):
            _git(_NEW_REPOSITORY, copy)

    def link_tasks_file(self, copy: Path) -> None:
        """Give a copy the file of tasks after all, in place of whatever the policy has put there."""
        if self.tasks_file and self.tasks_file.is_relative_to(self.folder):
            link = copy / self.tasks_file.relative_to(self.folder)
            if not Path(os.path.realpath(link.parent)).is_relative_to(os.path.realpath(copy.parent)):
                raise NotADirectoryError(f"{link.parent} leads out of the copy")
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(self.tasks_file)

    def repointed(self, text: str, copy: Path) -> str:
        """A text in which each absolute path into the workspace leads into its copy."""
        spellings = {str(self.folder), str(self.folder.resolve())}
        if (shells := os.environ.get("PWD")) and Path(shells).resolve() == self.folder.resolve():
            spellings.add(shells)
        either = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
        return re.sub(rf"(?<![\w.])({either})(?![\w-]|\.\w)", lambda _: str(copy), text)

    def as_copied(self, place: Path, content: bytes, copy: Path) -> bytes:
        """What the copy has of the file at this `place` in the workspace."""
        if place.is_absolute() or not _KNOWS_ITS_PLACE.fullmatch(f"/{place}") or b"\0" in content:
            return content
        return os.fsencode(self.repointed(os.fsdecode(content), copy))

    def _entries(self) -> Iterator[tuple[Path, Path, Path | None]]:
        """Each file and folder to copy, with its place in the copy, and where it leads if it is to be a link.

        A link to what is copied leads to that copy. What lies outside is copied into the link's place, but for a
        device or a compiled program, such as a virtual environment's Python.
        """
        places = {self.folder.resolve(): Path()}
        waiting = deque(places.items())
        while waiting:
            folder, folders_place = waiting.popleft()
            yield folder, folders_place, None
            if not os.access(folder, os.R_OK | os.X_OK):
                raise TokentapeError(f"{folder} can't be read, and so not copied. Give --workspace or --in-place.")
            for entry in folder.iterdir():
                place = folders_place / entry.name
                source = Path(os.path.realpath(entry)) if entry.is_symlink() else entry
                if self._is_left_out(source):
                    continue
                is_elsewhere = source != entry or source in places
                root = is_elsewhere and next((each for each in (source, *source.parents) if each in places), None)
                if root:
                    yield source, place, places[root] / source.relative_to(root)
                elif is_elsewhere and (source.is_char_device() or is_compiled(source)):
                    yield source, place, source
                elif source.is_dir():
                    places[source] = place
                    waiting.append((source, place))
                elif source.is_file():
                    yield source, place, None

    def _mirror(self, home: Path, mirror: Path, copy: Path, depth: int) -> None:
        """Copy a home's settings, which are the small files of its small hidden folders, and link to the rest.

        Caches are worth sharing. Nor is a file copied that only its owner may read, since it may hold a credential.
        """
        mirror.mkdir()
        workspace = self.folder.resolve()
        for entry in home.iterdir():
            own = mirror / entry.name
            may_be_copied = os.access(entry, os.R_OK) and depth <= _HOME_DEPTH
            is_hidden = (depth > 0 or entry.name.startswith(".")) and entry.name != ".cache"
            if entry == workspace:
                own.symlink_to(copy)
            elif self._is_left_out(entry):
                continue
            elif may_be_copied and _is_setting(entry):
                with contextlib.suppress(FileNotFoundError):  # The user's own programs are at work there.
                    shutil.copy2(entry, own)
            elif may_be_copied and is_hidden and depth < _HOME_DEPTH and _is_small_folder(entry):
                self._mirror(entry, own, copy, depth + 1)
            elif workspace.is_relative_to(entry) or entry.name == "site-packages":
                self._mirror(entry, own, copy, _HOME_DEPTH + 1)
            else:
                own.symlink_to(entry)

    def _is_left_out(self, path: Path) -> bool:
        leads_to_worktrees = path.name == "worktrees" and path.parent.name == ".git"
        if path in self.left_out or path.name.startswith(SCRATCH_PREFIX) or leads_to_worktrees:
            return True
        if path.name == ".git":
            return any(each.is_relative_to(path.parent) and _is_in_git(each) for each in self.left_out)
        return _is_export(path) or os.path.exists(shard_path(path, 0))  # noqa: PTH110, since Path's may raise.


def is_compiled(path: Path) -> bool:
    """Tell whether a file is a program, and no script."""
    if not (path.is_file() and os.access(path, os.X_OK)):
        return False
    with path.open("rb") as file:
        return b"\0" in file.read(64)


def _is_export(path: Path) -> bool:
    if path.suffix not in _EXPORTS_MARKS or not os.access(path, os.R_OK) or not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4 * _SMALL_BYTES))
        return _EXPORTS_MARKS[path.suffix] in file.read()


@cache
def _is_in_git(path: Path) -> bool:
    is_known = path.parent.is_dir() and _git('git ls-files "$0"; git log --all -1 -- "$0"', path.parent, path.name)
    if is_known:
        warn_once(f"{path} is in git, where a policy could read it. So a session's copy gets none of that history.")
    return bool(is_known)


def _git(script: str, folder: Path, name: str = "") -> bytes:
    """It gets none of the user's variables, which could name another repository, a hook or a key to sign with."""
    environment = {"PATH": os.environ["PATH"]}
    return subprocess.run(["sh", "-c", script, name], cwd=folder, env=environment, capture_output=True).stdout


def _copy_repository(pointer: Path, target: Path) -> None:
    """The `.git` of a worktree or a submodule is a file that names a folder elsewhere. The copy gets its own."""
    own = pointer.parent / pointer.read_text().removeprefix("gitdir:").strip()
    if not own.is_dir():
        return
    if (own / "commondir").exists():
        common = own / (own / "commondir").read_text().strip()
        shutil.copytree(common, target, ignore=lambda folder, _: ["worktrees"] if Path(folder) == common else [])
    shutil.copytree(own, target, ignore=shutil.ignore_patterns("commondir", "gitdir"), dirs_exist_ok=True)
    with (target / "config").open("a") as config:
        config.write("\n[core]\n\tbare = false\n\tworktree = ..\n")


def _is_setting(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < _SMALL_BYTES and bool(path.stat().st_mode & 0o044)


def _is_small_folder(path: Path) -> bool:
    return path.is_dir() and len(list(path.iterdir())) <= _HOME_ENTRIES
