"""Parquet and xlsx."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from samewise.batch.fields import column_of, missing_fields, no_field
from samewise.batch.header import DataRows, TopRow, find_header, header_note, no_header, rows_to_search
from samewise.batch.table import Reading, Record, Table, find_column, library, name_columns
from samewise.errors import InputError, SamewiseError, brief, first_line

PARQUET_ROWS = 1024


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except SamewiseError:
        raise
    except Exception as error:  # Both libraries raise every kind.
        raise InputError(f"Cannot read {path} as {kind} ({first_line(error)}). Save it again, unprotected.") from error


def parquet_batches(path: Path, columns: list[str] | None = None) -> Iterator[Any]:
    with _reading(path, "Parquet"), library("pyarrow.parquet").ParquetFile(path, buffer_size=1 << 20) as file:
        yield from file.iter_batches(PARQUET_ROWS, columns=columns, use_threads=False)


def _parquet_rows(path: Path, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
    with _reading(path, "Parquet"):
        yield from (cells for batch in parquet_batches(path, columns) for cells in batch.to_pylist())


def open_parquet(reading: Reading, others: Sequence[str] | None) -> Table:
    """With `others`, the records hold only those and the wanted columns."""
    path, wanted = reading.path, reading.wanted
    with _reading(path, "Parquet"):
        rows = library("pyarrow.parquet").read_metadata(path).num_rows
        header = library("pyarrow.parquet").read_schema(path).names
    columns = name_columns(path, header, header)

    def holding(names: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(column for name in names if (column := column_of(name, columns))))

    missing = [name for name in wanted if not column_of(name, columns)]
    if not missing and (inner := [name for name in wanted if not find_column(name, columns)]) and rows:
        missing = missing_fields(inner, _parquet_rows(path, holding(inner)))
    if missing:
        raise no_field(reading, missing, _parquet_rows(path) if rows else [dict.fromkeys(header)])
    read = None if others is None else holding([*wanted, *others])

    def records() -> Iterator[Record]:
        return (Record(number, cells) for number, cells in enumerate(_parquet_rows(path, read), 1))

    return Table(path, "parquet", records, columns, header)


@contextmanager
def _workbook(path: Path, *, values: bool) -> Iterator[Any]:
    with _reading(path, "xlsx"), path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):
            book = library("openpyxl").load_workbook(file, read_only=True, data_only=values, keep_links=False)
        with closing(book):
            for sheet in book.worksheets:
                sheet.reset_dimensions()  # Some programs write wrong ones, which would cut rows off.
            yield book


def _find_sheet(reading: Reading) -> tuple[str, int, list[str], list[str]]:
    path, given = reading.path, reading.config.sheet
    with _workbook(path, values=True) as book:
        titles = [sheet.title for sheet in book.worksheets]
        if given and not (given := find_column(given, titles)):
            shown = brief(reading.config.sheet)
            raise InputError(f"{path} has no sheet {shown}. Its sheets: {', '.join(map(brief, titles))}.")
        tops = {
            title: [TopRow(*row) for row in enumerate(islice(book[title].values, rows_to_search(reading)), 1)]
            for title in ([given] if given else titles)
        }
        headers = {title: each for title, top in tops.items() if (each := find_header(top, reading, "row"))}
        found = {title: header.position for title, header in headers.items() if not header.doubt}
        if not found:
            doubts = (header.doubt for header in headers.values() if header.doubt)
            raise next(doubts, None) or no_header(tops.values(), reading, "row")
        if len(found) > 1:
            raise InputError(f"The sheets {', '.join(map(brief, found))} of {path} all fit. Choose one with --sheet.")
        [(title, index)] = found.items()
        rows = islice(book[title].values, index, None)
        width = max(column for row in rows for column, cell in enumerate(row, 1) if cell is not None)
    header = ["" if cell is None else str(cell) for cell in [*tops[title][index].cells, *[None] * width][:width]]
    notes = [f"The output holds the values of the sheet {brief(title)} alone."] * (len(titles) > 1)
    return title, index, header, notes + [header_note(index + 1, "row")] * bool(index)


def open_xlsx(reading: Reading) -> Table:
    path, wanted = reading.path, reading.wanted
    title, index, header, notes = _find_sheet(reading)
    columns = name_columns(path, header, wanted)
    needed = [columns.index(find_column(name, columns) or "") for name in wanted]
    unescape = library("openpyxl.utils.escape").unescape
    keeps_last_blanks = reading.is_format_1 and len(columns) == 1
    data_rows = DataRows(header, reading, "row", notes)

    def records() -> Iterator[Record]:
        with _workbook(path, values=True) as results, _workbook(path, values=False) as formulas:
            both = zip(formulas[title].values, results[title].rows, strict=True)
            rows = islice(((number, *pair) for number, pair in enumerate(both, 1)), index + 1, None)
            for number, written, row in rows if keeps_last_blanks else data_rows(rows):
                error = None
                for column in (column for column in needed if column < len(row)):
                    if row[column].data_type == "e":
                        error = f"Its cell holds the error {row[column].value}. Mend the formula."
                    elif row[column].value is None and written[column] is not None and row[column].data_type == "n":
                        error = "Its formula has no stored result. Open the file in a spreadsheet, and save it."
                values = [unescape(cell.value) if isinstance(cell.value, str) else cell.value for cell in row]
                yield Record(number, dict(zip(columns, values + [None] * len(columns), strict=False)), error)

    return Table(path, "xlsx", records, columns, header, notes=notes)
