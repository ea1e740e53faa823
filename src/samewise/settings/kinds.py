"""The kinds of value that a setting can have. Each checks a value, and says in words what it takes."""

import json
import math
import numbers
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from samewise.errors import InputError, brief

MAX_ITEMS = 1 << 20
MAX_JSON_CHARACTERS = 1 << 18
MAX_JSON_DEPTH = 64


class Kind(ABC):
    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def _convert(self, value: Any) -> Any:
        """A fresh copy in standard form. Raises TypeError or ValueError."""

    def parse(self, name: str, value: Any) -> Any:
        try:
            return self._convert(_plain(value))
        except json.JSONDecodeError as error:
            raise InputError(f"{name} holds a text that is not valid JSON ({error}).") from None
        except (TypeError, ValueError, OverflowError, RecursionError):
            raise InputError(f"{name} is {brief(value)}, but must be {self}.") from None

    def from_text(self, text: str) -> Any:
        """What a command line means by this text, for `parse` to judge."""
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return text


def _plain(value: Any) -> Any:
    """NumPy's and torch's arrays and scalars as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def is_text(value: object) -> bool:
    """A string without half a surrogate pair, which no tokenizer takes."""
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode()))
    except UnicodeError:
        return False


class Flag(Kind):
    def __str__(self) -> str:
        return "true or false"

    def _convert(self, value: Any) -> bool:
        _require(isinstance(value, bool))
        return bool(value)


@dataclass(frozen=True)
class Integer(Kind):
    low: int
    high: int = 1 << 24

    def __str__(self) -> str:
        return f"an integer from {self.low} to {self.high}"

    def _convert(self, value: Any) -> int:
        _require(isinstance(value, int | float) and not isinstance(value, bool))
        _require(self.low <= value <= self.high and value == int(value))
        return int(value)


@dataclass(frozen=True)
class Number(Kind):
    low: float
    high: float
    above_low: bool = False
    below_high: bool = False

    def __str__(self) -> str:
        low, high = "above" if self.above_low else "from", "below" if self.below_high else "up to"
        return f"a number {low} {self.low:g}, {high} {self.high:g}"

    def _convert(self, value: Any) -> float:
        _require(isinstance(value, numbers.Real) and not isinstance(value, bool))
        _require(self.low < value if self.above_low else self.low <= value)
        _require(value < self.high if self.below_high else value <= self.high)
        return float(value)

    def from_text(self, text: str) -> Any:
        try:
            return float(text) if text.startswith((".", "-.", "+")) or text.endswith(".") else super().from_text(text)
        except ValueError:
            return text


class OneOf(Kind):
    """`spellings` maps other names to the choices."""

    def __init__(self, *choices: str | bool, spellings: Mapping[str, str] | None = None) -> None:
        self._choices, self._spellings = choices, spellings or {}

    def __str__(self) -> str:
        return "one of " + ", ".join(str(choice).lower() for choice in self._choices)

    def _convert(self, value: Any) -> Any:
        value = self._spellings.get(str(value), value)
        _require(isinstance(value, str | bool) and value in self._choices)
        return value


@dataclass(frozen=True)
class Text(Kind):
    longest: int = 4096
    words: str = ""

    def __str__(self) -> str:
        return self.words or f"a text of 1 to {self.longest} characters"

    def _convert(self, value: Any) -> str:
        value = os.fspath(value)
        _require(0 < len(value) <= self.longest and is_text(value))
        return str(value)

    def from_text(self, text: str) -> str:
        return text


class Device(Kind):
    def __str__(self) -> str:
        return "cpu, cuda or cuda:N"

    def _convert(self, value: Any) -> str | None:
        _require(re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", str(value)))
        return None if value == "auto" else str(value)


class TokenId(Integer):
    def __init__(self) -> None:
        super().__init__(0)

    def __str__(self) -> str:
        return "a token id"


@dataclass(frozen=True)
class Many(Kind):
    item: Kind
    words: str
    most: int = MAX_ITEMS
    least: int = 0

    def __str__(self) -> str:
        return self.words

    def _convert(self, value: Any) -> list[Any]:
        if isinstance(value, str | int) and not isinstance(self.item, Many):
            value = [value]
        _require(isinstance(value, list | tuple | range | set | frozenset) and self.least <= len(value) <= self.most)
        # A flat list where lists are wanted could mean one sequence or many.
        _require(not (isinstance(self.item, Many) and any(isinstance(item, int) for item in value)))
        return [self.item._convert(_plain(item)) for item in value]

    def from_text(self, text: str) -> Any:
        if isinstance(self.item, Text):
            return text
        return super().from_text(text if text.lstrip().startswith("[") else f"[{text}]")


class Biases(Kind):
    def __str__(self) -> str:
        return "a mapping from token ids to numbers from -1e6 to 1e6, or to minus infinity"

    def _convert(self, value: Any) -> dict[int, float]:
        _require(isinstance(value, Mapping) and len(value) <= MAX_ITEMS)
        token, bias = TokenId()._convert, Number(-1e6, 1e6)._convert
        return {
            token(int(key) if isinstance(key, str) else _plain(key)): -math.inf if by == -math.inf else bias(_plain(by))
            for key, by in value.items()
        }


class Table(Kind):
    def __str__(self) -> str:
        return 'a mapping of settings, such as {"top_k": 5}'

    def _convert(self, value: Any) -> dict[str, Any]:
        _require(isinstance(value, Mapping))
        return dict(value)


class Structure(Kind):
    """Becomes a dict with one entry."""

    def __str__(self) -> str:
        return (
            "exactly one of json (a schema), json_object (true), regex, choice (a list of texts) and grammar, "
            f"of at most {MAX_JSON_CHARACTERS} characters and {MAX_JSON_DEPTH} levels"
        )

    def _convert(self, value: Any) -> dict[str, Any]:
        given = value if isinstance(value, Mapping) else vars(value)
        [(form, body)] = [(form, body) for form, body in given.items() if body is not None and body is not False]
        if form == "json":
            body = body.model_json_schema() if hasattr(body, "model_json_schema") else body
            body = json.loads(body) if isinstance(body, str) else body
        kinds: dict[str, Any] = {
            "json": dict,
            "json_object": bool,
            "regex": str,
            "choice": list | tuple,
            "grammar": str,
        }
        _require(form in kinds and isinstance(body, kinds[form]) and (body or form == "json"))
        _require(form != "choice" or all(isinstance(choice, str) for choice in body))
        _require(depth_of(body, MAX_JSON_DEPTH + 1) <= MAX_JSON_DEPTH)
        text = json.dumps(body, ensure_ascii=False, allow_nan=False)
        _require(len(text) <= MAX_JSON_CHARACTERS and is_text(text))
        return {form: json.loads(text)}


def depth_of(value: Any, most: int) -> int:
    """How deeply containers nest, counted up to `most`. One that holds itself is that deep."""
    level: Iterable[Any] = [value]
    for depth in range(most):
        containers = {id(part): part for part in level if isinstance(part, dict | list | tuple)}.values()
        if not containers:
            return depth
        level = [item for part in containers for item in (part.values() if isinstance(part, dict) else part)]
    return most
