"""Reads rewards that were computed later, from CSV, JSON Lines or a JSON list as people save them. It never guesses."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from gateway.options import Scoring, Signals, explain
from recorder.errors import TokentapeError

_ALIASES = {"session": ("sessionid", "session", "id"), "reward": ("reward", "score"), "group": ("group",)}
_ALIASES |= {name: (name.replace("_", ""),) for name in Signals.model_fields}
_SCORES = {"reward", "rewards", "turn_rewards", "untrained"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_OTHER_KINDS = {b"PK\x03\x04": "a spreadsheet or a ZIP file", b"PAR1": "Parquet", b"\x1f\x8b": "compressed"}
_NEEDED = "a session_id and a reward"
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(?P<mark>[.,])[0-9]{3}")


@dataclass(frozen=True, slots=True)
class LateReward:
    """What a rewards file says about one session.

    Attributes:
        scoring: The reward, which is None if its cell is empty, and any other signals.
        group: The session's group, if the file names one.
        place: The file and the line, worded to begin an error message.
    """

    scoring: Scoring
    group: str | None
    place: str = field(compare=False)


@dataclass(frozen=True, slots=True)
class _Line:
    place: str
    cells: dict[str, object]
    """The values as they were written, under the keys of `_ALIASES`."""


def read_rewards(path: Path) -> dict[str, LateReward]:
    """Read a rewards file, and return what it says by session id. A line that could mean two things is an error."""
    try:
        content = path.read_bytes()
        _refuse_other_kinds(content, path)
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise TokentapeError(f"Can't read {path} as UTF-8 or UTF-16 text: {error}.") from None
    delimiter = ","
    if text.lstrip().startswith("{"):
        lines = list(_json_lines(text, path))
    elif re.match(r"\s*\[\s*([\]{\[\"]|$)", text):  # A CSV file's title may begin with a bracket too.
        lines = list(_json_list(text, path))
    else:
        delimiter, lines = _csv_lines(text, path)
    decimal_mark = _decimal_mark(lines, delimiter)

    rewards: dict[str, LateReward] = {}
    for line in lines:
        late = LateReward(_scoring(line, decimal_mark), _text(line.cells.get("group")) or None, line.place)
        session_id = _text(line.cells["session"])
        if not session_id:
            raise TokentapeError(f"{line.place} has no session id.")
        first = rewards.setdefault(session_id, late)
        if first != late:
            raise TokentapeError(f"{line.place} and {first.place} disagree about session {session_id}. Remove one.")
    return rewards


def _refuse_other_kinds(content: bytes, path: Path) -> None:
    for start, kind in _OTHER_KINDS.items():
        if content.startswith(start):
            raise TokentapeError(f"{path} is {kind}. Save it as plain CSV, JSON Lines or a JSON list.")


def _scoring(line: _Line, decimal_mark: str | None) -> Scoring:
    """A reward's cell holds a number, or an object with the fields of a score."""
    reward = line.cells.get("reward")
    if isinstance(reward, str) and _is_object(reward):
        reward = _json(reward, line.place)
    fields = reward if isinstance(reward, dict) else {"reward": reward}
    for name in Signals.model_fields:
        signal = _signal(name, line.cells.get(name), line.place)
        if signal and fields.setdefault(name, signal) != signal:
            raise TokentapeError(f"{line.place} gives {name} twice. Remove one.")
    fields["reward"] = _number(fields.get("reward"), decimal_mark, line.place)
    try:
        return Scoring.as_written(fields)
    except ValidationError as error:
        raise TokentapeError(f"{line.place} can't be used: {explain(error.errors())}") from None


def _signal(name: str, cell: object, place: str) -> object:
    """In CSV, and in a file that was made from a Parquet export, a signal is text."""
    if name == "metadata":  # People use this name for any note of their own, which is passed over.
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell) if isinstance(cell, str) else cell
        return cell if isinstance(cell, dict) else None
    if not isinstance(cell, str):
        return cell
    if name == "untrained":  # However the list is punctuated. A word that is no turn's id is refused later.
        return re.findall(r"[^\s,;|'\"()\[\]]+", cell)
    return _json(cell, f"{place} under {name},") if _is_object(cell) else cell.strip()


def _is_object(cell: str) -> bool:
    return cell.lstrip().startswith("{")


def _json_lines(text: str, path: Path) -> Iterator[_Line]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip() == "{":
            raise TokentapeError(f"{path} has an object over several lines. Give one on each line, or a list of them.")
        if line.strip():
            place = _place(path, number)
            yield _json_line(_json(line, place), place)


def _json_list(text: str, path: Path) -> Iterator[_Line]:
    for number, fields in enumerate(_json(text, str(path)), 1):
        yield _json_line(fields, f"{path}, item {number},")


def _json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TokentapeError(f"{place} isn't JSON: {error}.") from None


def _json_line(fields: object, place: str) -> _Line:
    if isinstance(fields, dict) and (columns := _columns(list(fields), place)):
        values = list(fields.values())
        return _Line(place, {name: values[index] for name, index in columns.items()})
    raise TokentapeError(f"{place} has to be an object with {_NEEDED}.")


def _csv_lines(text: str, path: Path) -> tuple[str, list[_Line]]:
    """The delimiter, and the lines below the header.

    The delimiter is whichever makes a header of some line. What comes before that line is a title.
    """
    for delimiter in ",;\t|":
        rows = _csv_rows(text, delimiter, path)
        for header_place, header in rows:
            columns = _columns(header, header_place)
            if columns:
                # Files that were joined end to end repeat their header.
                return delimiter, [_csv_line(row, header, columns, place) for place, row in rows if row != header]
    raise TokentapeError(f"{path} has no header line that names {_NEEDED}, and doesn't begin as JSON does.")


def _csv_rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each row that isn't blank, with its place."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if not _is_blank(row):
                yield _place(path, reader.line_num), row
    except csv.Error as error:
        raise TokentapeError(f"{_place(path, reader.line_num)} isn't CSV: {error}.") from None


def _csv_line(row: list[str], header: list[str], columns: dict[str, int], place: str) -> _Line:
    is_split = "reward" in columns and _is_split_at_comma(row, header, columns["reward"])
    if is_split or not _is_blank(row[len(header) :]):
        raise TokentapeError(f"{place} has more cells than the header. Put quotes around a number with a comma.")
    return _Line(place, {name: _cell(row, index) for name, index in columns.items()})


def _is_split_at_comma(row: list[str], header: list[str], reward_index: int) -> bool:
    """Whether the digits after a reward's decimal comma seem to have landed in a cell of their own."""
    following = reward_index + 1
    if not _cell(row, following).isdigit():
        return False
    return len(row) > len(header) or not header[following].strip()


def _columns(names: Sequence[str], place: str) -> dict[str, int] | None:
    """The index of each field among `names`, whatever their case and spacing. None if a needed one is missing."""
    plain_names = [re.sub(r"[\W_]", "", name).lower() for name in names]
    columns = {}
    for column, aliases in _ALIASES.items():
        present = [alias for alias in aliases if alias in plain_names]
        if not present:
            continue
        index = plain_names.index(present[0])
        if plain_names.count(present[0]) > 1:
            raise TokentapeError(f"{place} has two fields named {names[index]!r}. Remove one.")
        columns[column] = index
    if "session" in columns and not _SCORES.isdisjoint(columns):
        return columns
    return None


def _decimal_mark(lines: list[_Line], delimiter: str) -> str | None:
    """The file's decimal mark, as shown by the rewards that can be read only one way. None if it can't be told."""
    marks: set[str] = set()
    for line in lines:
        value = line.cells.get("reward")
        if isinstance(value, str) and not _is_object(value) and not _MAY_BE_THOUSANDS.fullmatch(value.strip()):
            marks.update(mark for mark in ".," if mark in value)
    if len(marks) == 1:
        return marks.pop()
    if not marks and delimiter == ",":  # Whoever puts commas between cells writes a decimal point.
        return "."
    return None


def _number(value: object, decimal_mark: str | None, place: str) -> float | None:
    text = _text(value).replace("\N{MINUS SIGN}", "-")
    if not text:
        return None
    if text.lower() in _TRUTHS:
        return _TRUTHS[text.lower()]
    number = float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else math.nan
    if not math.isfinite(number):
        raise TokentapeError(f"{place} has the reward {value!r}, which isn't a plain, finite number.")
    ambiguous = _MAY_BE_THOUSANDS.fullmatch(text)
    if isinstance(value, str) and ambiguous and ambiguous["mark"] != decimal_mark:
        raise TokentapeError(
            f"{place} has the reward {text}, which may be {number:g} or {number * 1000:g}. "
            f"Write it as {text}0 or as {number * 1000:.0f}."
        )
    return number


def _place(path: Path, line_number: int) -> str:
    return f"{path}, line {line_number},"


def _cell(row: list[str], index: int) -> str:
    """A row may end early, without its empty cells."""
    return row[index] if index < len(row) else ""


def _is_blank(cells: list[str]) -> bool:
    return not "".join(cells).strip()


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()
