"""Documents from CSV and TSV files.

The standard library reads them, because its strict mode refuses a quote that is never closed, where
pyarrow's reader would take the rest of the file for one cell.
"""

import csv
import itertools
from collections.abc import Iterable, Iterator

from stoker.errors import InputError

_MOST_LINES_ABOVE = 20
_MOST_CELL_CHARACTERS = 1 << 27
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|", "raw-tsv": "\t"}


def read_cells(lines: Iterable[str], name: str, form: str, column: str) -> Iterator[str | None]:
    """Each row's cell in `column`, or None where it is empty. `name` stands for it in errors."""
    csv.field_size_limit(_MOST_CELL_CHARACTERS)
    lines = iter(lines)
    start = list(itertools.islice(lines, _MOST_LINES_ABOVE + 1))
    above, delimiter, header = _find_header(start, name, form, column)
    index = _index_of(column, header, name)
    rows = csv.reader(
        itertools.chain(start[above + 1 :], lines),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if form == "raw-tsv" else csv.QUOTE_MINIMAL,
        skipinitialspace=start[above].count(delimiter + " ") >= max(len(header) - 1, 1),
        strict=True,
    )
    line = above + 2
    try:
        for row in rows:
            if any(map(str.strip, row)) and not _repeats(header, row):
                if len(row) < len(header) or any(row[len(header) :]):
                    raise csv.Error(f"the row has {len(row)} cells and the header {len(header)}")
                yield row[index] or None
            line = above + 2 + rows.line_num
    except csv.Error as error:
        fix = "complete the row, and put quotes around a cell that holds a delimiter or a line end"
        if form == "tsv":
            fix += "; if quotes are ordinary text in this file, read it with --format raw-tsv"
        raise InputError(f"{name}, line {line}: {error}; {fix}") from error


def _find_header(start: list[str], name: str, form: str, column: str) -> tuple[int, str, list[str]]:
    """How many lines lie above the header, the delimiter under which it has `column`, its names.

    A line above it is blank, or a title of one cell.
    """
    for delimiter in _DELIMITERS[form]:
        titled = False
        for number, line in enumerate(start):
            cells = _cells_of(line, delimiter)
            filled = sum(map(bool, cells))
            if column.casefold() in map(str.casefold, cells) and (filled > 1 or not titled):
                return number, delimiter, cells
            if filled > 1:
                break
            titled = titled or filled == 1
    first = next((line.strip() for line in start if line.strip()), "")
    raise InputError(
        f'{name} has no column named "{column}" (it starts with: {first[:200]}); name one with '
        "--column, or read the file as one document with --format text"
    )


def _cells_of(line: str, delimiter: str) -> list[str]:
    """The names in a header, without the empty cells that a spreadsheet adds after them."""
    rows = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(rows, [])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _index_of(column: str, header: list[str], name: str) -> int:
    if column not in header:
        column, header = column.casefold(), [cell.casefold() for cell in header]
    if header.count(column) > 1:
        raise InputError(f'{name} has more than one column named "{column}"; keep one')
    return header.index(column)


def _repeats(header: list[str], row: list[str]) -> bool:
    """Whether the row is the header of a file that was joined on."""
    return (
        len(header) > 1
        and row[1 : len(header)] == header[1:]
        and row[0].removeprefix("\ufeff").strip('"') == header[0]
    )
