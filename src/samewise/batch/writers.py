"""Writes the input's rows with their answers. The same rows always give the same bytes."""

import csv
import datetime
import io
import json
import re
import tempfile
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from samewise.batch.binary_files import PARQUET_ROWS, parquet_batches
from samewise.batch.columns import Column
from samewise.batch.config import BatchConfig
from samewise.batch.openai import output_line
from samewise.batch.table import Record, Table, library
from samewise.batch.tasks import Answer, as_text
from samewise.batch.text_files import mended

BINARY_FORMATS = ("parquet", "xlsx")
XLSX_ROWS = (1 << 20) - 1

_XLSX_CHARACTERS = 32767
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
_EPOCH = datetime.datetime(1980, 1, 1)


class Writer(ABC):
    def __init__(self, file: BinaryIO, table: Table, config: BatchConfig, kind: str, columns: list[Column]) -> None:
        self.file, self.table, self.config, self.kind, self.columns = file, table, config, kind, columns
        self.added = [column.name for column in columns]
        self.altered = 0
        self.begin()

    alteration = ""
    """What `altered` counts, for the summary."""

    def begin(self) -> None:  # noqa: B027
        """Before the first row."""

    @abstractmethod
    def write(self, position: int, record: Record, answer: Answer, error: str | None) -> None: ...

    def end(self) -> None:  # noqa: B027
        """After the last row."""

    def close(self) -> None:  # noqa: B027
        """Also after a failure."""

    def cells(self, record: Record) -> list[Any]:
        return [record.cells.get(column) for column in self.table.columns]

    def new_cells(self, answer: Answer, error: str | None) -> list[Any]:
        return [column.value(answer, error) for column in self.columns]


class _TextWriter(Writer):
    alteration = "texts had line breaks, which became spaces"

    def write(self, position: int, record: Record, answer: Answer, error: str | None) -> None:
        line = " ".join((answer.text or "").splitlines())
        self.altered += line != (answer.text or "")
        self.file.write(f"{line}\n".encode())


class _JsonLinesWriter(Writer):
    def write(self, position: int, record: Record, answer: Answer, error: str | None) -> None:
        added = dict(zip(self.added, self.new_cells(answer, error), strict=True))
        if self.table.is_openai:
            line = self._encode(output_line(position, record.cells.get("custom_id"), answer, error))
        elif record.raw and record.cells:
            line = f"{record.raw[:-1].rstrip()}, {self._encode(added)[1:]}"
        else:
            line = self._encode({name: _strict(value) for name, value in record.cells.items()} | added)
        # Some readers end a line at these.
        line = re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line.replace("\r", " "))
        self.file.write(f"{line}\n".encode(errors="backslashreplace"))

    def _encode(self, value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=str)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict | list):
        return {k: _strict(v) for k, v in value.items()} if isinstance(value, dict) else list(map(_strict, value))
    return None if isinstance(value, float) and value - value != 0 else value


class _DelimitedWriter(Writer):
    alteration = "cells got a ' in front, so that a spreadsheet does not run them (--no-escape-formulas)"

    def begin(self) -> None:
        table = self.table
        self._delimiter = "\t" if self.kind == "tsv" else table.delimiter if table.format == "csv" else ","
        # Excel reads UTF-8 only after a mark.
        if self.kind == "csv" or table.has_mark:
            self.file.write("\ufeff".encode())
        self._write_row(table.header, self.added)

    def write(self, position: int, record: Record, answer: Answer, error: str | None) -> None:
        self._write_row(self.cells(record), self.new_cells(answer, error))

    def _write_row(self, own: list[Any], added: list[Any]) -> None:
        # What was a spreadsheet's cell already, such as -5, stays as it was.
        kept = own if self.table.delimiter else map(self._inert, own)
        text = io.StringIO()
        csv.writer(text, delimiter=self._delimiter or ",").writerow(map(as_text, [*kept, *map(self._inert, added)]))
        self.file.write(mended(text.getvalue()).encode())

    def _inert(self, value: Any) -> Any:
        if not (self.config.escape_formulas and isinstance(value, str) and _FORMULA.match(value)):
            return value
        self.altered += 1
        return f"'{value}"


class _ParquetWriter(Writer):
    """A Parquet input's columns are copied with their types. Any other input's become text."""

    def begin(self) -> None:
        self._arrow, parquet = library("pyarrow"), library("pyarrow.parquet")
        arrow, table = self._arrow, self.table
        self._copies = table.format == "parquet"
        self._batches, self._batch = parquet_batches(table.path), None
        self._rows: list[list[Any]] = []
        schema = parquet.read_schema(table.path) if self._copies else arrow.schema([])
        self._made = ([] if self._copies else [Column(name, "text") for name in table.columns]) + self.columns
        for column in self._made:
            schema = schema.append(arrow.field(mended(column.name), self._type_of(column)))
        self._schema, self._writer = schema, parquet.ParquetWriter(self.file, schema)

    def write(self, position: int, record: Record, answer: Answer, error: str | None) -> None:
        if self._copies and not self._rows:
            self._batch = next(batch for batch in self._batches if len(batch))
        cells = zip(
            self._made, ([] if self._copies else self.cells(record)) + self.new_cells(answer, error), strict=True
        )
        self._rows.append(
            [cell if cell is None or column.is_number else mended(as_text(cell)) for column, cell in cells]
        )
        if len(self._rows) == (PARQUET_ROWS if self._batch is None else len(self._batch)):
            self._flush()

    def end(self) -> None:
        if self._rows:
            self._flush()
        self._writer.close()

    def close(self) -> None:
        """Left to the collector, it would write to a closed file and print the error."""
        with suppress(OSError):
            self._writer.close()

    def _flush(self) -> None:
        arrow = self._arrow
        copied: list[Any] = [] if self._batch is None else self._batch.slice(0, len(self._rows)).columns
        columns = zip(self._made, zip(*self._rows, strict=True), strict=True)
        made = [arrow.array(cells, self._type_of(column)) for column, cells in columns]
        self._writer.write_batch(arrow.record_batch(copied + made, schema=self._schema))
        self._rows.clear()

    def _type_of(self, column: Column) -> Any:
        return self._arrow.float64() if column.is_number else self._arrow.string()


class _Archive(zipfile.ZipFile):
    """Without the time of writing."""

    def open(self, name: Any, mode: Any = "r", pwd: Any = None, *, force_zip64: bool = False) -> Any:
        if mode == "w":
            name.date_time, name.external_attr = _EPOCH.timetuple()[:6], 0o600 << 16
        return super().open(name, mode, pwd, force_zip64=force_zip64)


@contextmanager
def _as_os_error() -> Iterator[None]:
    """openpyxl writes to the temporary folder first, through lxml if that is installed."""
    try:
        yield
    except Exception as error:
        if type(error).__name__ != "SerialisationError":
            raise
        raise OSError(f"{error} in {tempfile.gettempdir()}") from error


class _XlsxWriter(Writer):
    alteration = f"cells lost control characters or were cut at {_XLSX_CHARACTERS} characters, as xlsx demands"

    def begin(self) -> None:
        self._book, self._new_cell = (
            library("openpyxl").Workbook(write_only=True),
            library("openpyxl.cell").WriteOnlyCell,
        )
        self._sheet = self._book.create_sheet("Sheet1")
        self._append(self.table.header + self.added)

    def write(self, position: int, record: Record, answer: Answer, error: str | None) -> None:
        self._append(self.cells(record) + self.new_cells(answer, error))

    def end(self) -> None:
        self._book.properties.created = self._book.properties.modified = _EPOCH
        with _as_os_error(), _Archive(self.file, "w", zipfile.ZIP_DEFLATED) as archive:
            library("openpyxl.writer.excel").ExcelWriter(self._book, archive).save()

    def close(self) -> None:
        """Left to the collector, the sheet's two generators would print a full disk's error again."""
        for name in ("_rows", "_writer"):
            with suppress(Exception):
                getattr(self._sheet, name).close()

    def _append(self, values: list[Any]) -> None:
        with _as_os_error():
            self._sheet.append(list(map(self._cell, values)))

    def _cell(self, value: Any) -> Any:
        is_number = isinstance(value, int | float) and abs(value) < 1e15  # It keeps no more digits.
        is_time = isinstance(value, datetime.date | datetime.time) and not getattr(value, "tzinfo", None)
        if value is None or is_number or is_time:
            return value
        text = as_text(value)
        fitted = _NOT_IN_XML.sub("\ufffd", mended(text))[:_XLSX_CHARACTERS]
        self.altered += fitted != text
        cell = self._new_cell(self._sheet, fitted)
        cell.data_type = "s"  # Text, even if it starts like a formula.
        return cell


WRITERS: dict[str, type[Writer]] = {
    "txt": _TextWriter,
    "jsonl": _JsonLinesWriter,
    "csv": _DelimitedWriter,
    "tsv": _DelimitedWriter,
    "parquet": _ParquetWriter,
    "xlsx": _XlsxWriter,
}
