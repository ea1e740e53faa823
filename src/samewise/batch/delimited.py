"""CSV and TSV."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from samewise.batch.header import DataRows, Header, TopRow, find_header, header_note, no_header, rows_to_search
from samewise.batch.table import (
    DELIMITERS,
    MAX_ROW_CHARACTERS,
    Reading,
    Record,
    Table,
    find_column,
    is_blank,
    name_columns,
)
from samewise.batch.text_files import Lines, mended, undecodable
from samewise.errors import InputError, brief

_MAX_CELL_LINES = 10_000  # An open quote is given up after this many.
_BROKEN_QUOTES = 'Its quotes or line breaks are broken. Put the cell in quotes, and write a quote inside it as "".'
_STRAY_RETURN = (
    "It holds a carriage return, but the file's lines end with a line feed. Put the cell in quotes, "
    "or save the file with one kind of line end."
)


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]
    error: str | None


class _CsvFormat(NamedTuple):
    delimiter: str
    quotes: bool = True
    pads: bool = False
    """Whether a space follows each delimiter."""


def _rows(lines: Lines, dialect: _CsvFormat) -> Iterator[_CsvRow]:
    """After a broken quote, the lines that it swallowed are read again."""
    source, again, taken = iter(lines), deque[str](), list[str]()

    def feed() -> Iterator[str]:
        while len(taken) < _MAX_CELL_LINES and (line := again.popleft() if again else next(source, "")):
            taken.append(line)
            yield line.removesuffix("\r\n") + "\n" if line.endswith("\r\n") else line

    quoting: Literal[0, 3] = csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE
    number = 1
    while True:
        taken.clear()
        reader = csv.reader(
            feed(), delimiter=dialect.delimiter, quoting=quoting, skipinitialspace=dialect.pads, strict=True
        )
        try:
            if (cells := next(reader, None)) is None:
                return
            yield _CsvRow(number, list(map(mended, cells)), undecodable("".join(cells)))
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            text = mended(taken[0].rstrip("\r\n"))
            yield _CsvRow(number, text.split(dialect.delimiter), _STRAY_RETURN if "\r" in text else _BROKEN_QUOTES)
        number += len(taken)


def _misfits(lines: Lines, dialect: _CsvFormat, header: int) -> int:
    """A cell with line breaks and delimiters counts too: a quotation that runs over several rows looks like one."""
    rows = islice(_rows(lines, dialect), header, None)
    width = len(next(rows).cells)
    return sum(
        bool(error)
        or 0 < len(cells) < width
        or not all(map(is_blank, cells[width:]))
        or any("\n" in cell and dialect.delimiter in cell for cell in cells)
        for _, cells, error in rows
    )


def _top(lines: Lines, dialect: _CsvFormat, reading: Reading) -> list[TopRow]:
    return [TopRow(line, cells) for line, cells, _ in islice(_rows(lines, dialect), rows_to_search(reading))]


class _Layout(NamedTuple):
    dialect: _CsvFormat
    header: Header
    width: int


def _layouts(lines: Lines, delimiter: str, reading: Reading) -> list[_Layout]:
    """The ways to read the file with this delimiter under which it has a header."""
    plain, padded = (_top(lines, _CsvFormat(delimiter, pads=pads), reading) for pads in (False, True))
    if (header := find_header(padded, reading, "line")) is None:
        return []
    others = plain[header.position].cells[1:] if header.position < len(plain) else []
    pads = bool(others) and all(cell.startswith(" ") for cell in others)
    if header.doubt and not pads and len(plain) == len(padded):
        header = find_header(plain, reading, "line") or header  # The spaces after its commas may show a title.
    # Some write TSV with CSV's quotes, and some take a quote for a letter.
    given = reading.config.quotes
    choices = [given] if given is not None else [True, False] if delimiter == "\t" else [True]
    width = len(padded[header.position].cells)

    def keeps_header(dialect: _CsvFormat) -> bool:
        rows = _top(lines, dialect, reading)[header.position :]
        return reading.is_format_1 or any(row.fits(reading) for row in rows[:1])

    # A header with a space before its opening quote has its names only when read as padded.
    fitting = (
        filter(keeps_header, (_CsvFormat(delimiter, quotes, each) for each in (pads, True))) for quotes in choices
    )
    return [_Layout(dialect, header, width) for dialects in fitting for dialect in islice(dialects, 1)]


def _find_layout(lines: Lines, delimiters: str, spare: str, reading: Reading) -> tuple[_CsvFormat, int]:
    """The one under which the header has the most columns, and then the fewest rows fail to fit it."""
    found = [layout for each in delimiters for layout in _layouts(lines, each, reading)]
    found = found or [layout for each in spare for layout in _layouts(lines, each, reading)]
    if not found:
        dialects = (_CsvFormat(each, reading.config.quotes is not False) for each in delimiters + spare)
        raise no_header((_top(lines, dialect, reading) for dialect in dialects), reading, "line")
    width = max(layout.width for layout in found)
    widest = [layout for layout in found if layout.width == width]
    best = [(dialect, header.position) for dialect, header, _ in widest if not header.doubt]
    if not best:
        raise next(header.doubt for _, header, _ in widest if header.doubt)
    return best[0] if len(best) == 1 else min(best, key=lambda choice: _misfits(lines, *choice))


def open_delimited(reading: Reading, lines: Lines, kind: str) -> Table:
    path, wanted, config = reading.path, reading.wanted, reading.config
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    given = "\t" if config.delimiter in ("tab", "\\t") else config.delimiter
    if given and (len(given) > 1 or given in '"\r\n '):
        raise InputError(f"--delimiter is {brief(given)}, but must be one character, or tab.")
    declared = re.fullmatch(r'"?sep=([,;|\t])"?\s*', next(iter(lines), ""))
    stated = given or (declared and declared[1])
    delimiters = stated or ("\t" if kind == "tsv" else DELIMITERS)
    spare = DELIMITERS.replace("\t", "") if kind == "tsv" and not stated else ""
    dialect, index = _find_layout(lines, delimiters, spare, reading)
    start, header, _ = next(islice(_rows(lines, dialect), index, None))
    columns = name_columns(path, header, wanted)
    needed = 1 + max(columns.index(find_column(name, columns) or "") for name in wanted)
    notes = [header_note(start, "line")] if index > bool(declared) else []
    data_rows = DataRows(header, reading, "line", notes)

    def records() -> Iterator[Record]:
        for line, cells, error in data_rows(islice(_rows(lines, dialect), index + 1, None)):
            if all(map(is_blank, cells)):
                yield Record(line, {columns[0]: ""})
                continue
            while len(cells) > len(columns) and is_blank(cells[-1]):
                cells.pop()
            if not needed <= len(cells) <= len(columns):
                error = error or (
                    f"It has {len(cells)} cells, and the header has {len(columns)}. "
                    f"Put a text that holds {brief(dialect.delimiter)} or a line break in quotes."
                )
                cells[len(columns) - 1 :] = [dialect.delimiter.join(cells[len(columns) - 1 :])] * (
                    len(cells) >= len(columns)
                )
            yield Record(line, dict(zip(columns, cells + [""] * len(columns), strict=False)), error)

    written = "," if len(columns) == 1 and delimiters == DELIMITERS else dialect.delimiter
    return Table(path, kind, records, columns, header, written, lines.has_mark, notes=notes)
