"""Parquet and xlsx."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from samewise.batch.table import (
    HEADER_ROWS,
    Record,
    Table,
    find_column,
    find_header,
    is_blank,
    lacking,
    library,
    name_columns,
)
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


def open_parquet(path: Path, wanted: Sequence[str], others: Sequence[str] | None) -> Table:
    """With `others`, the records hold only those and the wanted columns."""
    with _reading(path, "Parquet"):
        header = library("pyarrow.parquet").read_schema(path).names
    if not all(find_column(name, header) for name in wanted):
        raise lacking(path, wanted, header)
    columns = name_columns(path, header, header)
    read = (
        None
        if others is None
        else [*{found: None for name in (*wanted, *others) if (found := find_column(name, columns))}]
    )

    def records() -> Iterator[Record]:
        with _reading(path, "Parquet"):
            rows = (cells for batch in parquet_batches(path, read) for cells in batch.to_pylist())
            yield from (Record(number, cells) for number, cells in enumerate(rows, 1))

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


def _find_sheet(path: Path, wanted: Sequence[str], given: str | None) -> tuple[str, int, list[str], list[str]]:
    with _workbook(path, values=True) as book:
        titles = [sheet.title for sheet in book.worksheets]
        if given and given not in titles:
            raise InputError(f"{path} has no sheet {brief(given)}. Its sheets: {', '.join(map(brief, titles))}.")
        tops = {title: list(islice(book[title].values, HEADER_ROWS)) for title in ([given] if given else titles)}
        found = {title: index for title, top in tops.items() if (index := find_header(top, wanted)) is not None}
        if not found:
            first: Sequence[Any] = next((row for top in tops.values() for row in top if any(row)), [])
            raise lacking(path, wanted, [str(cell) for cell in first if cell is not None])
        if len(found) > 1:
            raise InputError(f"The sheets {', '.join(map(brief, found))} of {path} all fit. Choose one with --sheet.")
        [(title, index)] = found.items()
        rows = islice(book[title].values, index, None)
        width = max(column for row in rows for column, cell in enumerate(row, 1) if cell is not None)
    header = ["" if cell is None else str(cell) for cell in [*tops[title][index], *[None] * width][:width]]
    notes = [f"The output holds the values of the sheet {brief(title)} alone."] * (len(titles) > 1)
    return (
        title,
        index,
        header,
        notes + [f"The header is in row {index + 1}; what stands above it is left out."] * bool(index),
    )


def open_xlsx(path: Path, wanted: Sequence[str], sheet: str | None) -> Table:
    title, index, header, notes = _find_sheet(path, wanted, sheet)
    columns = name_columns(path, header, wanted)
    needed = [columns.index(find_column(name, columns) or "") for name in wanted]
    unescape = library("openpyxl.utils.escape").unescape

    def records() -> Iterator[Record]:
        with _workbook(path, values=True) as results, _workbook(path, values=False) as formulas:
            rows = enumerate(zip(results[title].rows, formulas[title].values, strict=True), 1)
            for number, (row, written) in islice(rows, index + 1, None):
                if all(map(is_blank, written)) and len(columns) > 1:
                    continue
                error = None
                for column in (column for column in needed if column < len(row)):
                    if row[column].data_type == "e":
                        error = f"Its cell holds the error {row[column].value}. Mend the formula."
                    elif row[column].value is None and written[column] is not None and row[column].data_type == "n":
                        error = "Its formula has no stored result. Open the file in a spreadsheet, and save it."
                values = [unescape(cell.value) if isinstance(cell.value, str) else cell.value for cell in row]
                yield Record(number, dict(zip(columns, values + [None] * len(columns), strict=False)), error)

    return Table(path, "xlsx", records, columns, header, notes=notes)
