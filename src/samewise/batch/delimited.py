"""CSV and TSV."""

import csv
import re
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from samewise.batch.config import BatchConfig
from samewise.batch.table import (
    DELIMITERS,
    HEADER_ROWS,
    MAX_ROW_CHARACTERS,
    Record,
    Table,
    find_column,
    find_header,
    is_blank,
    lacking,
    name_columns,
)
from samewise.batch.text_files import Lines, mended, undecodable
from samewise.errors import InputError, brief

_MAX_CELL_LINES = 10_000  # An open quote is given up after this many.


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
            error = 'Its quotes or line breaks are broken. Put the cell in quotes, and write a quote inside it as "".'
            yield _CsvRow(number, mended(taken[0].rstrip("\r\n")).split(dialect.delimiter), error)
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


def _find_dialect(
    path: Path, lines: Lines, wanted: Sequence[str], delimiters: str, quotes: bool | None
) -> tuple[_CsvFormat, int]:
    """The one under which the header has the most columns, and then the fewest rows fail to fit it."""
    found, widest = [], list[str]()
    for delimiter in delimiters:
        plain, padded = (
            [row.cells for row in islice(_rows(lines, _CsvFormat(delimiter, pads=pads)), HEADER_ROWS)]
            for pads in (False, True)
        )
        widest = max(widest, next((row for row in plain if any(row)), []), key=len)
        if (header := find_header(padded, wanted)) is None:
            continue
        others = plain[header][1:] if header < len(plain) else []
        dialect = _CsvFormat(delimiter, pads=bool(others) and all(cell.startswith(" ") for cell in others))
        # Some write TSV with CSV's quotes, and some take a quote for a letter.
        for choice in [quotes] if quotes is not None else [True, False] if delimiter == "\t" else [True]:
            found.append((len(padded[header]), dialect._replace(quotes=choice), header))
    if not found:
        raise lacking(path, wanted, widest)
    best = [(dialect, header) for width, dialect, header in found if width == max(found)[0]]
    return best[0] if len(best) == 1 else min(best, key=lambda choice: _misfits(lines, *choice))


def open_delimited(path: Path, lines: Lines, wanted: Sequence[str], kind: str, config: BatchConfig) -> Table:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    given = "\t" if config.delimiter in ("tab", "\\t") else config.delimiter
    if given and (len(given) > 1 or given in '"\r\n '):
        raise InputError(f"--delimiter is {brief(given)}, but must be one character, or tab.")
    declared = re.fullmatch(r'"?sep=([,;|\t])"?\s*', next(iter(lines), ""))
    delimiters = given or (declared and declared[1]) or ("\t" if kind == "tsv" else DELIMITERS)
    dialect, index = _find_dialect(path, lines, wanted, delimiters, config.quotes)
    start, header, _ = next(islice(_rows(lines, dialect), index, None))
    columns = name_columns(path, header, wanted)
    needed = 1 + max(columns.index(find_column(name, columns) or "") for name in wanted)

    def records() -> Iterator[Record]:
        blanks: list[Record] = []  # In a single column, a blank line is an empty cell, unless only blank lines follow.
        for line, cells, error in islice(_rows(lines, dialect), index + 1, None):
            if all(map(is_blank, cells)):
                blanks += [Record(line, {columns[0]: ""})] if len(columns) == 1 else []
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
            yield from blanks
            blanks.clear()
            yield Record(line, dict(zip(columns, cells + [""] * len(columns), strict=False)), error)

    notes = [f"The header is on line {start}; what stands above it is left out."] if index > bool(declared) else []
    written = "," if len(columns) == 1 and delimiters == DELIMITERS else dialect.delimiter
    return Table(path, kind, records, columns, header, written, lines.has_mark, notes=notes)
