"""Reads a file of tasks, a row at a time: JSON Lines, a JSON list, CSV or Parquet. Its content tells which."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec

from gateway import limits
from gateway.errors import InvalidRequest, TooLarge
from recorder.errors import TokentapeError

ROW_BYTES = limits.CONTROL_BODY_BYTES - (64 << 10)
"""A row becomes a session's metadata, and has to fit in one call together with the other settings."""

_LONGEST_ID = 1024
_OWN_COLUMNS = ("id", "workspace", "reward_command")
_OTHER_KINDS = {b"PK\x03\x04": "a spreadsheet or a ZIP file", b"\x1f\x8b": "compressed"}
_MOST_TITLE_LINES = 20
_PARQUET_BATCH = 64

_Record = tuple[str, object]
"""Where a row is, and what is written there."""


@dataclass(frozen=True, slots=True)
class TaskRow:
    """One task as its file has it.

    Attributes:
        id: Its name, which no other row has.
        fields: The rest of the row, as JSON values.
        place: The file and the line, worded to begin an error message.
    """

    id: str
    fields: dict[str, Any]
    place: str


def read_rows(path: Path) -> Iterator[TaskRow]:
    """Yield each row, and raise at the first that can't be a task. The file is read once, so it may be a pipe."""
    seen: dict[str, str] = {}
    try:
        with path.open("rb") as file:
            for where, written in _records(file, path):
                row = _row(written, f"{path}, {where},")
                if row.id in seen:
                    raise TokentapeError(f"{row.place} repeats the id {row.id!r} of {seen[row.id]}.")
                seen[row.id] = where
                yield row
    except UnicodeError as error:
        raise TokentapeError(f"Can't read {path} as UTF-8 or UTF-16 text: {error}.") from None
    except OSError as error:
        raise TokentapeError(f"Can't read {path}: {error}.") from None
    if not seen:
        raise TokentapeError(f"{path} has no tasks.")


def _row(written: object, place: str) -> TaskRow:
    if not isinstance(written, dict):
        raise TokentapeError(f"{place} has to be an object with an id.")
    names = _distinct([_column_name(name) for name in written], place)
    fields = _as_json(dict(zip(names, written.values(), strict=True)), place)
    given_id = fields.pop("id", None)
    if given_id is None or not str(given_id).strip():
        raise TokentapeError(f"{place} has no id. Each task needs one, in a field named id.")
    if type(given_id) not in (str, int):
        raise TokentapeError(f"{place} has the id {given_id!r}, which is neither text nor a whole number.")
    task_id = str(given_id).strip()
    if len(task_id) > _LONGEST_ID or "\0" in task_id:
        raise TokentapeError(f"{place} has an id with a NUL character, or with more than {_LONGEST_ID:,} characters.")
    return TaskRow(task_id, fields, place)


def _as_json(fields: dict[str, Any], place: str) -> dict[str, Any]:
    """The fields as the gateway will have them. A date becomes text, bytes become base64 and NaN becomes null."""
    try:
        encoded = msgspec.json.encode(fields)
        if len(encoded) > ROW_BYTES:
            raise TokentapeError(
                f"{place} has {len(encoded):,} bytes, and a task may have {ROW_BYTES:,}. "
                "Put what is large into the task's workspace."
            )
        limits.check_shape(b"[" + encoded + b"]")  # In the call, it lies one level down.
        return msgspec.json.decode(encoded, type=dict[str, Any])
    except (TypeError, ValueError, RecursionError, InvalidRequest, TooLarge) as error:
        raise TokentapeError(f"{place} can't be a session's metadata: {error}") from None


def _column_name(written: str) -> str:
    """The columns that mean something to a run are known in any letter case, as in `Reward command`."""
    name = written.strip()
    plain = re.sub(r"[ -]", "_", name.lower())
    return plain if plain in _OWN_COLUMNS else name


def _distinct(names: list[str], place: str) -> list[str]:
    seen = set()
    for name in filter(None, names):
        if name in seen:
            raise TokentapeError(f"{place} has two fields named {name!r}. Rename one.")
        seen.add(name)
    return names


def _records(file: io.BufferedReader, path: Path) -> Iterator[_Record]:
    start = file.peek(4)[:4]
    if start == b"PAR1":
        return _parquet_records(file, path)
    for signature, kind in _OTHER_KINDS.items():
        if start.startswith(signature):
            raise TokentapeError(f"{path} is {kind}. Save it as plain JSON Lines, CSV or Parquet.")
    text = io.TextIOWrapper(file, encoding=json.detect_encoding(start), newline="")
    first_lines = list(islice(text, _MOST_TITLE_LINES))
    opening = "".join(first_lines).lstrip()
    lines = chain(first_lines, text)
    if not opening or opening.startswith("{"):
        return _json_lines(lines, path)
    if re.match(r"\[\s*[\]{]", opening):  # A CSV file's title may begin with a bracket too.
        items = _json("".join(lines), str(path))
        return ((f"item {number}", item) for number, item in enumerate(items, 1))
    return _csv_records(lines, _separator(first_lines, path), path)


def _json_lines(lines: Iterator[str], path: Path) -> Iterator[_Record]:
    for number, line in enumerate(lines, 1):
        if line.strip() == "{":
            raise TokentapeError(f"{path} has an object over several lines. Give one on each line, or a list of them.")
        if line.strip():
            yield f"line {number}", _json(line, f"{path}, line {number},")


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TokentapeError(f"{place} isn't JSON: {error}.") from None


def _parquet_records(file: io.BufferedReader, path: Path) -> Iterator[_Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH)
        for number, fields in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield f"row {number}", fields
    except pyarrow.ArrowException as error:
        raise TokentapeError(f"Can't read {path} as Parquet: {error}") from None


def _separator(first_lines: list[str], path: Path) -> str:
    """Whichever mark makes a header of the earliest line, and a space if one follows it there.

    What comes before that line is a title. Under a header without such spaces, a cell's are its own, as in code.
    """
    for line in first_lines:
        for delimiter in ",;\t|":
            if _is_header([cell.strip().strip('"') for cell in line.split(delimiter)]):
                return f"{delimiter} " if f"{delimiter} " in line else delimiter
    raise TokentapeError(f"{path} isn't JSON Lines or Parquet, and has no CSV header with a column named id.")


def _is_header(cells: list[str]) -> bool:
    return "id" in map(_column_name, cells)


def _csv_records(lines: Iterator[str], separator: str, path: Path) -> Iterator[_Record]:
    header: list[str] = []
    for where, cells in _csv_rows(lines, separator, path):
        if not header:
            if _is_header(cells):
                header = _distinct([_column_name(cell) for cell in cells], f"{path}, {where},")
        elif [_column_name(cell) for cell in cells] != header:  # Files that were joined end to end repeat it.
            yield where, _under_header(cells, header, f"{path}, {where},")


def _csv_rows(lines: Iterator[str], separator: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each row that isn't blank, with the line on which it begins."""
    csv.field_size_limit(ROW_BYTES)
    reader = csv.reader(lines, delimiter=separator[0], skipinitialspace=separator.endswith(" "), strict=True)
    first_line = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield f"line {first_line}", cells
            first_line = reader.line_num + 1
    except csv.Error as error:
        raise TokentapeError(f"{path}, line {first_line}, isn't CSV: {error}. Check its quotes.") from None


def _under_header(cells: list[str], header: list[str], place: str) -> dict[str, str]:
    """A row may end early, without its empty cells. A first column without a name is an index, as pandas writes it."""
    if len(cells) == 1 and len(header) > 1:
        raise TokentapeError(f"{place} has a single cell, {cells[0][:80]!r}, as a note or a footer would. Remove it.")
    fields = dict.fromkeys(filter(None, header), "")
    for index, cell in enumerate(cells):
        if index < len(header) and header[index]:
            fields[header[index]] = cell
        elif index and cell.strip():
            raise TokentapeError(f"{place} has a cell under no heading. Put quotes around a text with a delimiter.")
    return fields
