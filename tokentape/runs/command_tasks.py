"""The tasks of `--tasks`: each row of a file, with the harness's command filled in from it."""

import os
import pickle
import re
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

from recorder.errors import TokentapeError
from recorder.terms import Outcome
from tokentape.runs import programs
from tokentape.runs.ending import Ending
from tokentape.runs.harness import Harness, HarnessRun, warn_of_shared_folder
from tokentape.runs.task_file import TaskRow, read_rows
from tokentape.terminal import warn_once
from trainer_bridge.client.control import Json
from trainer_bridge.client.recorder import Recorder, control_of

_SET_BY_THE_RUN = ("exit_status", "log_folder", "why_unscored")
_ID_IN_FOLDER_NAME = 100


@dataclass(frozen=True, slots=True)
class CommandTask:
    """A row, and the harness that plays it. `log_folder` gets a folder for each of its sessions."""

    id: str
    metadata: Json
    harness: Harness
    log_folder: Path

    async def play(self, recorder: Recorder, options: Json, index: int, retry: bool) -> Ending:
        """Run and score the harness in a new session."""
        control = control_of(recorder)
        session_id = secrets.token_hex(12)
        log_folder = self.log_folder / session_id
        metadata = options["metadata"] | {"log_folder": str(log_folder)}
        session = await control.create_session(options | {"id": session_id, "metadata": metadata})
        ending = await HarnessRun(self.harness, control, session, index, log_folder, retry).play_and_finish()
        if ending.outcome is Outcome.ABORTED:
            # Only its trajectory tells what that has done to its group. The gateway may have let it expire.
            return Ending.of(await control.trajectory(session_id), log_folder)
        return ending


@dataclass(frozen=True, slots=True)
class CheckedTasks:
    """Tasks in a nameless file of this process's own. They take no memory, and no edit of the dataset changes them."""

    _file: IO[bytes]
    _count: int

    def __iter__(self) -> Iterator[CommandTask]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)


@contextmanager
def checked_tasks(path: Path, template: Harness, log_folder: Path, jobs: int) -> Iterator[CheckedTasks]:
    """Read a whole file of tasks, and raise at the first that couldn't be run. `template` has the flags' values."""
    with tempfile.TemporaryFile() as file:
        count = 0
        for row in read_rows(path):
            try:
                harness = _harness_for(row, template, path.parent)
            except TokentapeError as error:
                raise TokentapeError(f"{row.place} can't be run. {error}") from None
            warn_of_shared_folder(harness, jobs)
            pickle.dump(CommandTask(row.id, row.fields, harness, log_folder / _folder_name(row.id)), file)
            count += 1
        yield CheckedTasks(file, count)


def _harness_for(row: TaskRow, template: Harness, files_folder: Path) -> Harness:
    for name in _SET_BY_THE_RUN:
        if name in row.fields:
            raise TokentapeError(f"The run puts its own {name} into a session's metadata. Rename that field.")
    whole_row = {"id": row.id, **row.fields}
    workspace = _workspace(row, files_folder) or template.workspace
    command = programs.located(programs.filled(template.command, whole_row), workspace)

    reward_command = template.reward_command
    homes = [Path()]
    if own_command := _text(row, "reward_command"):
        reward_command = own_command
        homes.insert(0, files_folder)
    if reward_command:
        reward_command = programs.located_in_shell(reward_command, workspace, homes)
        programs.require_in_shell(reward_command, workspace)
        for name in programs.named_fields(reward_command, whole_row):
            warn_once(f"{{{name}}} isn't filled in for a reward command. It gets the row in $TOKENTAPE_TASK_FILE.")
    else:
        warn_once("Some tasks have no reward command, so their sessions get no reward.")
    return replace(template, command=command, workspace=workspace, reward_command=reward_command, row=whole_row)


def _workspace(row: TaskRow, files_folder: Path) -> Path | None:
    written = _text(row, "workspace")
    if not written:
        return None
    workspace = files_folder / os.path.expanduser(written)  # noqa: PTH111, since Path's raises for an unknown user.
    if not os.path.isdir(workspace):  # noqa: PTH112, since Path's raises for a name that is too long.
        raise TokentapeError(f"Its workspace {workspace} is no folder. A relative path starts at the file's folder.")
    return workspace.resolve()


def _text(row: TaskRow, name: str) -> str | None:
    value = row.fields.get(name)
    if value is None:
        return None
    if not isinstance(value, str) or "\0" in value:
        raise TokentapeError(f"Its {name} has to be plain text, and is {value!r}.")
    return value.strip()


def _folder_name(task_id: str) -> str:
    """Two tasks may get the same name. Their sessions' ids keep them apart."""
    return re.sub(r"^\.|[^A-Za-z0-9._-]", "_", task_id[:_ID_IN_FOLDER_NAME])
