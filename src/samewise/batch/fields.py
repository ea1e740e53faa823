"""A row's value by name: a column, or a field inside one, such as translation.en or answers.text.0."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import Enum
from itertools import islice
from typing import Any

from samewise.batch.table import Reading, find_column, lacking
from samewise.errors import InputError

_SUBSCRIPT = re.compile(r"""\[(['"]?)([^\[\]]+)\1\]""")
_SHOWN_ROWS, _SHOWN_FIELDS = 20, 1000


class Lack(Enum):
    NO_FIELD = 1
    NULL_ABOVE = 2
    """What would hold the field is null, so it is empty; or else its name is misspelt."""


def _splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to part a key from the rest, the longest key first, since a key may have dots of its own."""
    dotted = _SUBSCRIPT.sub(r".\2", name)
    for dot in reversed([match.start() for match in re.finditer(r"\.", dotted)]):
        yield dotted[:dot], dotted[dot + 1 :]


def column_of(name: str, columns: Iterable[str]) -> str | None:
    """The column that is the field, or that may hold it."""
    columns = list(columns)
    keys = [name, *(key for key, _ in _splits(name))]
    return next((column for key in keys if (column := find_column(key, columns)) is not None), None)


def _members(value: Any) -> Mapping[str, Any]:
    if not isinstance(value, list):
        return value if isinstance(value, Mapping) else {}
    if value and all(isinstance(item, tuple) for item in value):  # Arrow's map.
        return {str(key): item for key, item in value}
    return {str(index): item for index, item in enumerate(value)}


def find_field(name: str, cells: Mapping[str, Any]) -> Any:
    """The value, or a `Lack`."""
    if (key := name if name in cells else find_column(name, cells)) is not None:
        return cells[key]
    for outer, rest in _splits(name):
        if (key := find_column(outer, cells)) is not None:
            value = Lack.NULL_ABOVE if cells[key] is None else find_field(rest, _members(cells[key]))
            if value is not Lack.NO_FIELD:
                return value
    return Lack.NO_FIELD


def field_names(cells: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    """For a message, so a list's first item stands for all."""
    for key, value in cells.items():
        members = _members(value)
        if "0" in members and isinstance(value, list):
            members = {"0": members["0"]}
        yield from field_names(members, f"{prefix}{key}.") if members else [f"{prefix}{key}"]


def missing_fields(names: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """Those that no row has."""
    missing = list(names)
    for cells in rows:
        if not (missing := [name for name in missing if isinstance(find_field(name, cells), Lack)]):
            break
    return missing


def no_field(reading: Reading, missing: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> InputError:
    shown = (name for cells in islice(rows, _SHOWN_ROWS) for name in islice(field_names(cells), _SHOWN_FIELDS))
    return lacking(str(reading.path), missing, list(dict.fromkeys(shown)))
