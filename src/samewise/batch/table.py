"""An input file as rows, whatever its format."""

import importlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from samewise.batch.config import BatchConfig
from samewise.errors import InputError, brief, suggestion

MAX_ROW_CHARACTERS = 1 << 24
MAX_COLUMNS = 1 << 14
DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Reading:
    """What a reader is asked for."""

    path: Path
    wanted: Sequence[str]
    config: BatchConfig
    is_format_1: bool = False
    """A job's answers are stored by position, so one begun in format 1 must find its rows by that format's rules."""


class Record(NamedTuple):
    line: int
    cells: dict[str, Any]
    error: str | None = None
    raw: str | None = None
    """A JSON object's own text, so that the output keeps it exactly."""


@dataclass
class Table:
    path: Path
    format: str
    records: Callable[[], Iterator[Record]]
    """Reads the file anew."""
    columns: list[str]
    """Distinct keys of the cells."""
    header: list[str]
    """The same as the file spells them."""
    delimiter: str | None = None
    has_mark: bool = False
    is_openai: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def unit(self) -> str:
        return "Row" if self.format in ("parquet", "xlsx") else "Line"


def folded(name: object) -> str:
    return " ".join(str(name).replace("\ufeff", "").split()).casefold()


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def find_column(name: str, columns: Iterable[str]) -> str | None:
    """Case and spaces count only where they tell two columns apart."""
    found = [column for column in columns if folded(column) == folded(name)]
    if len(found) > 1 and name not in found:
        raise InputError(f"The columns {brief(found[0])} and {brief(found[1])} both read as {brief(name)}. Rename one.")
    return name if name in found else next(iter(found), None)


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(brief, names[:12])) + ", ..." * (len(names) > 12) or "none"


def lacking(place: str, wanted: Sequence[str], columns: Sequence[str], advice: str = "") -> InputError:
    name = next((name for name in wanted if not find_column(name, columns)), wanted[0])
    return InputError(
        f"{place} has no column {brief(name)}.{suggestion(name, columns)} Its columns: {listed(columns)}. "
        f"Name one with --column or in --template, or for a target with --target-column.{advice}"
    )


def name_columns(path: Path, header: Sequence[str], wanted: Sequence[str]) -> list[str]:
    for name in wanted:
        if header.count(find_column(name, dict.fromkeys(header))) > 1:
            raise InputError(f"{path} has two columns named {brief(name)}. Rename one.")
    seen: Counter[str] = Counter()
    columns = []
    for name in header:
        key = name
        while seen[key]:
            key = f"{name}.{seen[name]}"
            seen[name] += 1
        seen[key] += 1
        columns.append(key)
    return columns


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise InputError(
            f'This format needs {name}. Install the tables extra: pip install "samewise[tables]"'
        ) from error
