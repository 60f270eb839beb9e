"""The tasks of a run: the rows of a file, each with the harness's command filled in from it, or Harbor's folders.

A row's `id`, `task_id` or `instance_id` becomes its sessions' `task`, or else its digest does. Its `workspace`, which
starts at the file's folder, and its `reward_command` take the place of those flags. Its other fields of up to 1 MiB
become the sessions' metadata once the group has ended, since until then a session could read its answer there.
"""

import gzip
import hashlib
import json
import logging
import os
import pickle
import re
import tempfile
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import msgspec

from recorder.errors import TokentapeError
from tokentape.runs import programs
from tokentape.runs.harness import Harness
from tokentape.runs.scorer import scorer_of
from tokentape.terminal import warn_once
from trainer_bridge.client.control import Json
from trainer_bridge.client.episode import Session
from trainer_bridge.client.runner import Score
from trainer_bridge.tables import Row, plain, read_table

_IDS = ("id", "task_id", "instance_id")
_OWN_FIELDS = (*_IDS, "workspace", "reward_command")
_NEMO_GYMS_FIELD = "responses_create_params"
_LONGEST_ID = 1000
_ID_IN_FOLDER_NAME = 100


@dataclass(frozen=True, slots=True)
class Task:
    """What one group plays.

    Attributes:
        play: Plays the member of a given number in a session.
        id: Its name, which becomes its sessions' `task`. The one task of a run without a dataset has none.
        digest: Changes when the task does.
        metadata: What its sessions are to record of it. That may hold its answer.
        is_scored: Whether it has a scorer. If not, even a session that runs out of time is left to be scored later.
    """

    play: Callable[[Session, int], Awaitable[Score]]
    id: str = ""
    digest: str = ""
    metadata: Json = field(default_factory=dict)
    is_scored: bool = True


Dataset = Callable[[], Iterator[Task]]
"""Goes through tasks that have been checked, any number of times."""


def command_task(template: Harness, reward_command: str | None, jobs: int) -> Task:
    """The one task of a run without a dataset."""
    for word in template.command:
        if re.fullmatch(r"(--[\w-]+=)?\{[^\W\d]\w*\}", word):
            raise TokentapeError(f"The command has {word}, and only --tasks has fields to fill in.")
    harness = _with_programs(template, reward_command)
    if not harness.is_in_place:
        harness.workspace.require_room(jobs)
    return Task(harness.play, is_scored=bool(reward_command))


def _with_programs(harness: Harness, reward_command: str | None, *homes: Path) -> Harness:
    """Find a harness's program and its scorer, before any episode is spent on a typo."""
    folder = harness.workspace.folder
    scorer = scorer_of(reward_command, folder, *homes, Path.cwd()) if reward_command else None
    return replace(harness, command=programs.located(harness.command, folder), scorer=scorer)


@contextmanager
def file_tasks(path: Path, template: Harness, reward_command: str | None, jobs: int) -> Iterator[Dataset]:
    """Read a whole file of tasks, and raise at the first that couldn't be run. `template` has the flags' values.

    The rows are kept in a nameless file of this process's own. They take no memory, and no edit changes them.
    """
    task_of = partial(_task, template=template, reward_command=reward_command, files_folder=path.absolute().parent)
    with tempfile.TemporaryFile() as file:
        count = 0
        folders = set()
        with gzip.open(file, "wb", compresslevel=1) as packed:
            for task_id, row in _named_rows(path, template.command):
                try:
                    _, harness = task_of(task_id, row)
                    if not harness.is_in_place and harness.workspace.folder not in folders:
                        folders.add(harness.workspace.folder)
                        harness.workspace.require_room(jobs)
                except TokentapeError as error:
                    raise TokentapeError(f"{row.place} can't be run. {error}") from None
                pickle.dump((task_id, row), packed)
                count += 1
        if not count:
            raise TokentapeError(f"{path} has no tasks.")

        def tasks() -> Iterator[Task]:
            file.seek(0)
            with gzip.open(file, "rb") as packed:
                for _ in range(count):
                    yield task_of(*pickle.load(packed))[0]

        yield tasks


def _named_rows(path: Path, command: list[str]) -> Iterator[tuple[str, Row]]:
    """Each row, with JSON values and a name that no other has."""
    wanted = {name for word in command for name in programs.placeholders(word) if plain(name) != "id"}

    def is_header(names: Collection[str]) -> bool:
        if wanted:
            return all(plain(name) in names for name in wanted)
        return any(plain(name) in names for name in _OWN_FIELDS)

    seen: Counter[str] = Counter()
    for written in read_table(path, is_header, " and ".join(sorted(wanted)) or "an id"):
        try:  # A date becomes text, bytes become base64 and NaN becomes null.
            row = replace(written, fields=msgspec.json.decode(msgspec.json.encode(written.fields)))
        except (TypeError, ValueError, RecursionError) as error:
            raise TokentapeError(f"{written.place} can't be written as JSON: {error}") from None
        given = _given_id(row)
        task_id = given or _digest(row.fields)
        seen[task_id] += 1
        if seen[task_id] > 1:
            if given and _NEMO_GYMS_FIELD not in row.fields:  # NeMo Gym names a task by its line, whatever its id.
                raise TokentapeError(f"{row.place} repeats the id {task_id!r}. Give each task its own.")
            task_id = f"{task_id}#{seen[task_id]}"
        yield task_id, row


def _given_id(row: Row) -> str | None:
    given = next((row.get(name) for name in _IDS if row.get(name) is not None), None)
    if given is None:
        return None
    if type(given) not in (str, int):
        raise TokentapeError(f"{row.place} has the id {given!r}, which is neither text nor a whole number.")
    task_id = str(given).strip()
    if not task_id or len(task_id) > _LONGEST_ID or "\0" in task_id:
        raise TokentapeError(f"{row.place} has an id that is empty, has a NUL or is over {_LONGEST_ID:,} characters.")
    return task_id


def _digest(fields: Json) -> str:
    text = json.dumps({plain(name): value for name, value in fields.items()}, sort_keys=True)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _task(
    task_id: str, row: Row, template: Harness, reward_command: str | None, files_folder: Path
) -> tuple[Task, Harness]:
    assert template.log_folder
    id_heading = row.heading("id")
    fields = {name: value for name, value in row.fields.items() if name != id_heading}
    whole_row = replace(row, fields={"id": task_id, **fields})
    harness = replace(
        template,
        command=programs.filled(template.command, whole_row),
        row=whole_row.fields,
        # Two tasks may get the same name. Their sessions' ids keep them apart.
        log_folder=template.log_folder / re.sub(r"^\.|[^A-Za-z0-9._-]", "_", task_id[:_ID_IN_FOLDER_NAME]),
    )
    if written := _text(row, "workspace"):
        folder = files_folder / os.path.expanduser(written)  # noqa: PTH111, since Path's raises for an unknown user.
        if not os.path.isdir(folder):  # noqa: PTH112, since Path's raises for a name that is too long.
            raise TokentapeError(f"Its workspace {written} is no folder. A relative path starts at the file's folder.")
        workspace = replace(template.workspace, folder=folder.resolve(), is_asked_for=True)
        harness = replace(harness, workspace=workspace, is_in_place=False)
    if own_command := _text(row, "reward_command"):
        harness = _with_programs(harness, own_command, files_folder)
    else:
        harness = _with_programs(harness, reward_command)
    if not harness.scorer:
        warn_once("Some tasks have no reward command, so their sessions get no reward.")
    elif names := list(filter(whole_row.heading, programs.placeholders(harness.scorer.command))):
        warn_once(f"{{{names[0]}}} isn't filled in for a reward command. It gets the row in $TOKENTAPE_TASK_FILE.")
    return Task(harness.play, task_id, _digest(row.fields), fields, bool(harness.scorer)), harness


def _text(row: Row, name: str) -> str | None:
    value = row.get(name)
    if value is None:
        return None
    if not isinstance(value, str) or "\0" in value:
        raise TokentapeError(f"Its {name} has to be plain text, and is {value!r}.")
    return value.strip()


def harbor_tasks(folder: Path, agent: str | None, config: Json, reward: str | None, log_folder: Path) -> Dataset:
    """Check Harbor's tasks, its agent and its environment. The arguments are those of `harbor_agent`."""
    try:
        from trainer_bridge import harbor
    except ModuleNotFoundError as error:
        raise TokentapeError(
            "--harbor needs Python 3.12 or later and the extra, as in pip install '.[harbor]', in an environment "
            f"without vLLM or SGLang: {error}."
        ) from None

    # Each trial writes its debugging lines to a file of its own, and would send them to the terminal as well.
    logging.getLogger("harbor").propagate = False
    rows = harbor.harbor_tasks(folder)
    play = harbor.harbor_agent(agent, config=config | {"trials_dir": log_folder}, reward=reward)

    def task_of(row: Json) -> Task:
        path = Path(row["label"])
        instructions = {str(each.relative_to(path)): each.read_text() for each in path.rglob("instruction.md")}
        return Task(lambda session, _: play(session, row), row["id"], _digest(instructions), {"harbor_task": str(path)})

    return partial(iter, list(map(task_of, rows)))
