"""Which of a table's first rows is its header, and which of those below it are data."""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from samewise.batch.table import Reading, folded, is_blank, lacking, listed
from samewise.errors import InputError, brief

_HEADER_ROWS, _HEADER_ROWS_OF_FORMAT_1 = 100, 20
_NUMBER = re.compile(r"[-+]?\d[\d.,]*")
_COMMENT = re.compile(r"(#|//) ?\w")
_KEY = re.compile(r"[:：=]$|: ")

Row = TypeVar("Row", bound=tuple[Any, ...])


class TopRow:
    """A row that is high enough to be the header."""

    def __init__(self, number: int, cells: Sequence[Any]) -> None:
        self.number, self.cells = number, cells
        self.texts = [str(cell) for cell in cells if not is_blank(cell)]
        self.names = set(map(folded, self.texts))

    def fits(self, reading: Reading) -> bool:
        return self.names.issuperset(map(folded, reading.wanted))

    @cached_property
    def extent(self) -> int:
        return max((column for column, cell in enumerate(self.cells, 1) if not is_blank(cell)), default=0)

    @cached_property
    def has_number(self) -> bool:
        return any(map(_NUMBER.fullmatch, self.names))

    @cached_property
    def is_remark(self) -> bool:
        """A blank row, a comment, or a key with its value."""
        return not self.texts or self.is_key or bool(_COMMENT.match(self.texts[0].strip()))

    @cached_property
    def is_key(self) -> bool:
        """Such as `Exported by:,Anna`."""
        return bool(self.texts and _KEY.search(self.texts[0].strip()))

    def is_title_of(self, later: "TopRow") -> bool:
        """Fewer names do not show that: a header may repeat one, or leave its first cell empty, as pandas does."""
        return self.is_key or len(self.names) == 1 < len(later.names) or self.extent < later.extent


class Header(NamedTuple):
    position: int
    """Among the rows."""
    doubt: InputError | None = None


def rows_to_search(reading: Reading) -> int:
    return _HEADER_ROWS_OF_FORMAT_1 if reading.is_format_1 else reading.config.header_row or _HEADER_ROWS


def find_header(rows: Sequence[TopRow], reading: Reading, unit: str) -> Header | None:
    """It names all the wanted columns. So may a title, a key's value or a row of data, by chance."""
    fitting = [index for index, row in enumerate(rows) if row.fits(reading)]
    if number := reading.config.header_row:
        return next((Header(index) for index in fitting if rows[index].number == number), None)
    if not fitting:
        return None
    if reading.is_format_1:
        return _header_of_format_1(rows, fitting)

    chosen = fitting[0]
    for index in fitting[1:]:
        header, later = rows[chosen], rows[index]
        if later.has_number or later.is_remark or later.names == header.names:
            continue
        is_next = all(row.is_remark for row in rows[chosen + 1 : index])
        is_set_off = not rows[index - 1].texts and len(later.names) >= len(header.names)
        if is_next and header.is_title_of(later):
            chosen = index
        elif is_set_off or (is_next and header.is_remark):
            doubt = InputError(
                f"The {unit}s {header.number} and {later.number} of {reading.path} could both be its header. "
                f"Say which: --header-row {header.number}, or {later.number}."
            )
            return Header(index, doubt)
    if not (rivals := _rivals(rows[:chosen], rows[chosen])):
        return Header(chosen)
    rival, number = rivals[0], rows[chosen].number
    name = next((name for name in reading.wanted if folded(name) not in rival.names), reading.wanted[0])
    doubt = InputError(
        f"{reading.path} has no column {brief(name)} if {unit} {rival.number} is its header: {listed(rival.texts)}. "
        f"Name one of those with --column or in --template. If {unit} {number} is the header, give "
        f"--header-row {number}."
    )
    return Header(chosen, doubt)


def _rivals(above: Sequence[TopRow], header: TopRow) -> list[TopRow]:
    """The rows above that may be a table, of which the supposed header is then just a row."""
    filled = [row for row in above if row.texts]
    if header.has_number:
        return [row for row in filled if row.extent >= header.extent]
    if above and not above[-1].texts:
        # A blank row sets off a title, and keys with their values.
        rivals = [row for row in filled if not row.is_remark and len(row.names) >= max(len(header.names), 3)]
        return rivals if len(rivals) > 1 else []
    rivals = [row for row in filled if not row.is_remark and len(row.names) >= len(header.names)]
    is_title = len(rivals) == 1 and all(text.startswith(" ") for text in rivals[0].texts[1:])  # `News, in full`
    return [] if is_title and not header.texts[-1].startswith(" ") else rivals


def _header_of_format_1(rows: Sequence[TopRow], fitting: list[int]) -> Header | None:
    chosen, *later = fitting
    is_title = later and len(rows[chosen].names) == 1 < len(rows[later[0]].names)
    if is_title and sum(bool(row.texts) for row in rows[: later[0]]) == 1:
        chosen = later[0]
    fullest = max((len(row.names) for row in rows[:chosen]), default=0)
    return Header(chosen) if fullest < max(len(rows[chosen].names), 2) else None


def no_header(tables: Iterable[Sequence[TopRow]], reading: Reading, unit: str) -> InputError:
    """Shows the row that looks most like a header, under any of the ways to read the file."""
    if number := reading.config.header_row:
        given = [row.texts for rows in tables for row in rows if row.number == number]
        return lacking(f"{unit.title()} {number} of {reading.path}", reading.wanted, max(given, key=len, default=[]))
    likely = max(map(_likely_header, tables), key=len, default=[])
    advice = f" A table needs a header, and one below {unit} {_HEADER_ROWS} needs --header-row."
    return lacking(str(reading.path), reading.wanted, likely, advice)


def _likely_header(rows: Sequence[TopRow]) -> list[str]:
    """The first row that is as wide as the next."""
    filled = [row for row in rows if not row.is_remark] or [row for row in rows if row.texts]
    fitting = (row.texts for row, below in pairwise(filled) if row.extent >= below.extent)
    return next(fitting, filled[0].texts if filled else [])


def header_note(number: int, unit: str) -> str:
    return f"The header is {'in' if unit == 'row' else 'on'} {unit} {number}; what stands above it is left out."


class DataRows:
    """Leaves out blank rows, and the header where joined files or printed pages repeat it."""

    def __init__(self, header: Sequence[Any], reading: Reading, unit: str, notes: list[str]) -> None:
        self._names, self._is_single = self._spelt(header), len(header) == 1
        self._is_format_1, self._unit, self._notes = reading.is_format_1, unit, notes
        self._has_noted = False

    def __call__(self, rows: Iterable[Row]) -> Iterator[Row]:
        """Each row starts with its number and its cells."""
        blanks: list[Row] = []  # In a single column, a blank row is an empty cell, unless only blank rows follow.
        for row in rows:
            number, cells, *_ = row
            if all(map(is_blank, cells)):
                blanks += [row] * self._is_single
                continue
            if not self._is_format_1 and self._repeats_header(cells):
                self._note(number)
                if not self._is_single:  # There it may be a word to translate.
                    continue
            yield from blanks
            blanks.clear()
            yield row

    def _spelt(self, cells: Sequence[Any]) -> list[str]:
        return [folded(cell) for cell in cells if not is_blank(cell)]

    def _repeats_header(self, cells: Sequence[Any]) -> bool:
        first = next(cell for cell in cells if not is_blank(cell))
        return folded(first) == self._names[0] and self._spelt(cells) == self._names

    def _note(self, number: int) -> None:
        if not self._has_noted:
            fate = "are answered like any other, as the table has one column" if self._is_single else "are left out"
            self._notes.append(f"{self._unit.title()} {number} repeats the header. Such {self._unit}s {fate}.")
        self._has_noted = True
