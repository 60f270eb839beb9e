"""The one reader of tables, for tasks and for rewards: JSON Lines, a JSON list, CSV or Parquet, as people save them.

A file's content tells which it is. What could be read in two ways is an error that names its line.
"""

import csv
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

from recorder.errors import TokentapeError

_PARQUET_BATCH = 64
_LABEL = r"(grand |sub-? ?)?totals?|sum|summe|gesamt|average|mean|count|合计|合計"
_TOTAL = re.compile(rf"({_LABEL})([\W\d]+(score|point|reward|task|row|session)s?)?\W*|totals? ?[:(].*|```", re.I)


@dataclass(frozen=True, slots=True)
class Row:
    """One row as its file has it.

    Attributes:
        place: The file and the line, worded to begin an error message.
        fields: Its values, under their names as they were written. A CSV file's are all text.
        delimiter: What stands between a CSV file's cells, which is a clue to its decimal mark.
    """

    place: str
    fields: dict[str, Any]
    delimiter: str = ","

    def heading(self, *names: str) -> str | None:
        """How this row spells the first of these names that it has."""
        for name in names:
            if name in self.fields:
                return name
            spellings = [written for written in self.fields if plain(written) == plain(name)]
            if len(spellings) > 1:
                raise TokentapeError(f"{self.place} has two fields named {name!r}. Rename one.")
            if spellings:
                return spellings[0]
        return None

    def get(self, *names: str) -> Any:
        """The value under the first of these names that the row has, however it spells them."""
        heading = self.heading(*names)
        return None if heading is None else self.fields[heading]


def plain(name: str) -> str:
    """A name without what people vary, so that `Reward command` is `reward_command`."""
    return re.sub(r"[\s_-]", "", name).casefold()


def read_table(path: Path, is_header: Callable[[Collection[str]], bool], needed: str) -> Iterator[Row]:
    """Yield each row. The file is read once, so it may be a pipe, and it may be compressed with gzip.

    Args:
        path: The file.
        is_header: Tells a CSV file's header by its `plain` names. The lines before it are a title.
        needed: What that looks for, worded for an error.
    """
    try:
        with path.open("rb") as stored:
            file: Any = gzip.open(stored) if stored.peek(2).startswith(b"\x1f\x8b") else stored  # noqa: SIM115
            start = file.peek(4)[:4]
            if start == b"PK\x03\x04":
                raise TokentapeError(f"{path} is a spreadsheet or a ZIP file. Save it as CSV, JSON Lines or Parquet.")
            if start == b"PAR1":
                yield from _parquet_rows(file, path)
            else:
                text = io.TextIOWrapper(file, encoding=json.detect_encoding(start), newline="")
                yield from _text_rows(text, path, is_header, needed)
    except UnicodeError as error:
        raise TokentapeError(f"Can't read {path} as UTF-8 or UTF-16 text: {error}.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise TokentapeError(f"Can't read {path}: {error}.") from None


def parse_json(text: str, place: str) -> Any:
    """Decode JSON that was written at this `place` of a file."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TokentapeError(f"{place} isn't JSON: {error}.") from None


def _parquet_rows(file: io.BufferedReader, path: Path) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH)
        for number, fields in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield Row(f"{path}, row {number},", fields)
    except pyarrow.ArrowException as error:
        raise TokentapeError(f"Can't read {path} as Parquet: {error}") from None


def _text_rows(
    text: Iterator[str], path: Path, is_header: Callable[[Collection[str]], bool], needed: str
) -> Iterable[Row]:
    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
    first = next(lines, None)
    if not first:
        raise TokentapeError(f"{path} is empty.")
    opening = first[1].strip()
    if opening == "{":
        raise TokentapeError(f"{path} has an object over several lines. Give one on each line, or a list of them.")
    if re.match(r'\[\s*([\]{\["]|$)', opening):  # A CSV file's title may begin with a bracket too.
        items = parse_json("".join([first[1], *text]), str(path))
        return (_object(item, f"{path}, item {number},") for number, item in enumerate(items, 1))
    if opening.startswith("{"):
        placed = ((f"{path}, line {number},", line) for number, line in chain([first], lines))
        return (_object(parse_json(line, place), place) for place, line in placed)
    for number, line in chain([first], lines):
        for delimiter in ",;\t|":
            if is_header([plain(cell).strip('"') for cell in line.split(delimiter)]):
                return _csv_rows(_cells(line, text, delimiter, path, number), delimiter)
    raise TokentapeError(f"{path} has no header line that names {needed}, and doesn't begin as JSON does.")


def _object(fields: object, place: str) -> Row:
    if not isinstance(fields, dict):
        raise TokentapeError(f"{place} has to be an object.")
    return Row(place, fields)


def _cells(header: str, rest: Iterator[str], delimiter: str, path: Path, first: int) -> Iterator[tuple[str, list[str]]]:
    """The place and the cells of each row that isn't blank. A cell keeps its indent, unless the header has one."""
    csv.field_size_limit(sys.maxsize)
    is_padded = f"{delimiter} " in header
    reader = csv.reader(chain([header], rest), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    place = f"{path}, line {first},"
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield place, cells
            place = f"{path}, line {first + reader.line_num},"
    except csv.Error as error:
        raise TokentapeError(f"{place} isn't CSV: {error}. Check its quotes.") from None


def _csv_rows(rows: Iterator[tuple[str, list[str]]], delimiter: str) -> Iterator[Row]:
    place, cells = next(rows)
    header = [cell.strip() for cell in cells]
    names = [plain(name) for name in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise TokentapeError(f"{place} has two fields named {name!r}. Rename one.")
    for place, cells in rows:
        if [plain(cell) for cell in cells] != names:  # Files that were joined end to end repeat their header.
            _refuse_footer(cells, header, place)
            yield Row(place, _under_header(cells, header, place), delimiter)


def _refuse_footer(cells: list[str], header: list[str], place: str) -> None:
    """A row of totals has a label and figures. A task that is named `sum`, or begins so, has words of its own."""
    label, *others = [cell.strip() for cell in cells if cell.strip()]
    is_total = _TOTAL.fullmatch(label) and (others or len(header) > 1 or " " not in label)
    if is_total and not any(cell[0].isalpha() for cell in others):
        raise TokentapeError(f"{place} looks like a row of totals or a footer, with {label!r}. Remove it.")
    if len(cells) == 1 and len(header) > 1:
        raise TokentapeError(f"{place} has a single cell, {label[:80]!r}, as a note or a footer would. Remove it.")


def _under_header(cells: list[str], header: list[str], place: str) -> dict[str, str]:
    """A row may end early, without its empty cells. A first column without a name is an index, as pandas writes it."""
    fields = dict.fromkeys(filter(None, header), "")
    is_split = len(cells) > len(header) and any(a[-1:].isdigit() and b.isdigit() for a, b in pairwise(cells[1:]))
    for index, cell in enumerate(cells):
        if index < len(header) and header[index]:
            fields[header[index]] = cell
        elif index and (cell.strip() or is_split):
            raise TokentapeError(f"{place} has a cell under no heading. Put quotes around a value with a delimiter.")
    return fields
