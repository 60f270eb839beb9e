"""Reads rewards that were computed later, from CSV or JSON Lines as people save them. It never guesses."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from recorder.errors import TokentapeError

_COLUMNS = {"session": ("sessionid", "session", "id"), "reward": ("reward", "score"), "group": ("group",)}
_NEEDED = "a session_id and a reward"
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?")
_MAY_BE_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")

_Cells = dict[str, object]


@dataclass(frozen=True, slots=True)
class LateReward:
    reward: float | None
    group: str | None
    place: str = field(compare=False)


def read_rewards(path: Path) -> dict[str, LateReward]:
    """By session id."""
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))
    except (OSError, UnicodeError) as error:
        raise TokentapeError(f"Can't read {path} as UTF-8 or UTF-16 text: {error}.") from None
    is_json = text.lstrip().startswith("{")
    delimiter, lines = (",", list(_json_lines(text, path))) if is_json else _csv_lines(text, path)
    mark = _decimal_mark([cells["reward"] for _, cells in lines], delimiter)
    rewards: dict[str, LateReward] = {}
    for place, cells in lines:
        session_id, group = (_text(cells.get(name)) for name in ("session", "group"))
        late = LateReward(_number(cells["reward"], mark, place), group or None, place)
        if not session_id:
            raise TokentapeError(f"{place} has no session id.")
        if (first := rewards.setdefault(session_id, late)) != late:
            raise TokentapeError(f"{place} and {first.place} disagree about session {session_id}. Remove one.")
    return rewards


def _json_lines(text: str, path: Path) -> Iterator[tuple[str, _Cells]]:
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            place = f"{path}, line {number},"
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise TokentapeError(f"{place} isn't JSON: {error}.") from None
            if not (columns := isinstance(fields, dict) and _columns(list(fields), place)):
                raise TokentapeError(f"{place} has to be an object with {_NEEDED}.")
            yield place, {name: list(fields.values())[at] for name, at in columns.items()}


def _csv_lines(text: str, path: Path) -> tuple[str, list[tuple[str, _Cells]]]:
    """The delimiter is whichever makes a header of some line. What comes before that line is a title."""
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        rows = ((f"{path}, line {reader.line_num},", row) for row in reader if "".join(row).strip())
        try:
            for place, header in rows:
                if columns := _columns(header, place):
                    return delimiter, [(at, _cells(row, header, columns, at)) for at, row in rows if row != header]
        except csv.Error as error:
            raise TokentapeError(f"{path}, line {reader.line_num}, isn't CSV: {error}.") from None
    raise TokentapeError(f"{path} has no header line that names {_NEEDED}.")


def _columns(names: Sequence[str], place: str) -> dict[str, int] | None:
    """Where each field lies, whatever the letter case and spacing of its name. None unless both needed ones do."""
    plain, columns = [re.sub(r"[\W_]", "", name).lower() for name in names], {}
    for column, aliases in _COLUMNS.items():
        if alias := next((alias for alias in aliases if alias in plain), None):
            if plain.count(alias) > 1:
                raise TokentapeError(f"{place} has two fields named {names[plain.index(alias)]!r}. Remove one.")
            columns[column] = plain.index(alias)
    return columns if {"session", "reward"} <= columns.keys() else None


def _cells(row: list[str], header: list[str], columns: dict[str, int], place: str) -> _Cells:
    after = columns["reward"] + 1  # Where the digits after a decimal comma would have landed.
    is_split = "".join(row[after : after + 1]).isdigit() and (len(row) > len(header) or not header[after].strip())
    if is_split or "".join(row[len(header) :]).strip():
        raise TokentapeError(f"{place} has more cells than the header. Put quotes around a number with a comma.")
    return {name: row[at] if at < len(row) else "" for name, at in columns.items()}


def _decimal_mark(values: list[object], delimiter: str) -> str | None:
    """That of the values which can be read only one way. With none of those, commas between cells imply a point."""
    texts = [_text(value) for value in values if isinstance(value, str)]
    marks = {mark for text in texts if not _MAY_BE_THOUSANDS.fullmatch(text) for mark in ".," if mark in text}
    return marks.pop() if len(marks) == 1 else "." if not marks and delimiter == "," else None


def _number(value: object, decimal_mark: str | None, place: str) -> float | None:
    if not (text := _text(value).replace("\N{MINUS SIGN}", "-")):
        return None
    if not _NUMBER.fullmatch(text) or not math.isfinite(number := float(text.replace(",", "."))):
        raise TokentapeError(f"{place} has the reward {value!r}, which isn't a plain, finite number.")
    if isinstance(value, str) and _MAY_BE_THOUSANDS.fullmatch(text) and text[-4] != decimal_mark:
        raise TokentapeError(
            f"{place} has the reward {text}, which may be {number:g} or {number * 1000:g}. "
            f"Write it as {text}0 or as {number * 1000:.0f}."
        )
    return number


def _text(value: object) -> str:
    return "" if value is None else str(value).strip()
