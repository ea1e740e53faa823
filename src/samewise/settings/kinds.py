"""How a setting or an option is declared: the kind of value that it takes, its default and its help.

pydantic checks the values. A kind adds what pydantic lacks: words for a message, and how a command line spells it.
"""

import dataclasses
import json
import math
import numbers
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, Generic, Literal, TypeVar

from samewise.errors import InputError, brief

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MAX_ITEMS = 1 << 20
MAX_JSON_CHARACTERS = 1 << 18
MAX_JSON_DEPTH = 64
MAX_LABELS, MAX_LABEL_CHARACTERS = 1 << 23, 1 << 28


class _LimitError(Exception):
    """Its message follows a setting's name. It is no ValueError, so that pydantic lets it through."""


def _check_limit(count: int, limit: int, unit: str) -> None:
    if count > limit:
        raise _LimitError(f"{count} {unit}, and the limit is {limit}")


@dataclasses.dataclass(frozen=True, eq=False)
class Kind(Generic[T_co]):
    form: Literal["flag", "integer", "number", "choice", "text", "texts", "list", "other"]
    """What a command line needs to know of it."""
    words: str
    """Completes "X must be ..."."""
    annotation: Any
    limits: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Arguments of `pydantic.Field`."""
    prepare: Callable[[Any], Any] = lambda value: value
    """Converts the other spellings that we allow. The check is strict, or it would take "3" and True for integers."""
    items: tuple["Kind[Any]", ...] = ()
    """Of a list's items, or of a dict's keys and values."""

    def parse(self, name: str, value: Any) -> T_co:
        """A fresh copy in standard form."""
        try:
            return self._validate(self._prepared(value), strict=True)
        except _LimitError as error:
            raise InputError(f"{name} holds {error}. Shorten it.") from None
        except json.JSONDecodeError as error:
            raise InputError(f"{name} holds a text that is not valid JSON ({error}).") from None
        except (TypeError, ValueError, OverflowError, RecursionError):
            raise InputError(f"{name} is {brief(value)}, but must be {self.words}.") from None

    def from_text(self, text: str) -> Any:
        """What a command line means by this text, for `parse` to judge."""
        with suppress(ValueError, RecursionError):
            if self.form == "number" and (text.startswith((".", "-.", "+")) or text.endswith(".")):
                return float(text)
            if self.form == "list" and not text.lstrip().startswith("["):
                text = f"[{text}]"
            if self.form not in ("text", "texts"):
                return json.loads(text)
        return text

    def _prepared(self, value: Any) -> Any:
        return self.prepare(to_python(value))

    @cached_property
    def _annotated(self) -> Any:
        import pydantic  # Only now, so that `import samewise` and `samewise --help` stay quick.

        items = tuple(Annotated[item._annotated, pydantic.BeforeValidator(item._prepared)] for item in self.items)
        return Annotated[self.annotation[items] if items else self.annotation, pydantic.Field(**self.limits)]

    @cached_property
    def _validate(self) -> Callable[..., T_co]:
        import pydantic

        return pydantic.TypeAdapter(self._annotated).validate_python


@dataclasses.dataclass(frozen=True)
class Field:
    name: str
    kind: Kind[Any]
    default: Any
    help: str
    aliases: tuple[str, ...] = ()
    needs: Literal["sampling", "beams", None] = None
    """It has no effect without this."""
    also_off: tuple[Any, ...] = ()

    def is_on(self, value: Any) -> bool:
        return value not in (self.default, None, [], {}, *self.also_off)


def declare(kind: Kind[T], default: T, help: str, *aliases: str, **details: Any) -> T:
    """A dataclass's field that also gives a keyword, a flag and a line of docs/settings.md."""
    return dataclasses.field(default=default, metadata={"field": Field("", kind, default, help, aliases, **details)})


def fields_of(declaring: type[Any]) -> list[Field]:
    return [dataclasses.replace(each.metadata["field"], name=each.name) for each in dataclasses.fields(declaring)]


def pop_options(declaring: type[T], given: dict[str, Any]) -> T:
    """Takes the class's own options out of `given`, and checks them. None is unset."""
    popped = [(field, given.pop(field.name, None)) for field in fields_of(declaring)]
    return declaring(**{field.name: field.kind.parse(field.name, raw) for field, raw in popped if raw is not None})


def to_python(value: Any) -> Any:
    """NumPy's and torch's arrays and scalars as Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_text(value: object) -> bool:
    """A string without half a surrogate pair, which no tokenizer takes."""
    try:
        return isinstance(value, str) and (value.isascii() or bool(value.encode()))
    except UnicodeError:
        return False


def nests_deeper(value: Any, limit: int) -> bool:
    """Level by level, so that a container that holds itself is simply too deep."""
    level: Iterable[Any] = [value]
    for _ in range(limit + 1):
        if not (containers := {id(part): part for part in level if isinstance(part, dict | list | tuple)}.values()):
            return False
        level = [item for part in containers for item in (part.values() if isinstance(part, dict) else part)]
    return True


def load_json(text: str | bytes, max_depth: int, decoder: type[json.JSONDecoder] | None = None) -> Any:
    """`json.loads`, whose RecursionError comes at a stated depth, and not wherever the stack runs out."""
    value = json.loads(text, cls=decoder)
    brackets = text.count("[") + text.count("{") if isinstance(text, str) else text.count(b"[") + text.count(b"{")
    if brackets > max_depth and nests_deeper(value, max_depth):
        raise RecursionError
    return value


def _as_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _as_float(value: Any) -> Any:
    return float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else None


def integer(low: int, high: int = 1 << 24) -> Kind[int]:
    return Kind("integer", f"an integer from {low} to {high}", int, {"ge": low, "le": high}, _as_int)


def number(**bounds: float) -> Kind[float]:
    """Takes pydantic's ge or gt, and then le or lt."""
    wording = {"ge": "from", "gt": "above", "le": "up to", "lt": "below"}
    words = "a number " + ", ".join(f"{wording[name]} {bound:g}" for name, bound in bounds.items())
    return Kind("number", words, float, bounds, _as_float)


def one_of(*choices: T, spellings: Mapping[str, T] | None = None) -> Kind[T]:
    """`spellings` maps other names to the choices."""

    def prepare(value: Any) -> Any:
        value = (spellings or {}).get(str(value), value)
        # The choice itself, for a StrEnum's member. Not for 1, although it equals True.
        return next((choice for choice in choices if isinstance(value, str | bool) and value == choice), None)

    words = "one of " + ", ".join(str(choice).lower() for choice in choices)
    return Kind("choice", words, Literal[choices], prepare=prepare)


def text(longest: int = 4096, words: str = "", **limits: Any) -> Kind[str]:
    def prepare(value: Any) -> Any:
        _check_limit(len(value := os.fspath(value)), longest, "characters in one text")
        return value

    limits |= {"min_length": 1, "max_length": longest}
    return Kind("text", words or f"a text of 1 to {longest} characters", str, limits, prepare)


def list_of(item: Kind[T], words: str, *, least: int = 0, most: int = MAX_ITEMS) -> Kind[list[T]]:
    """A lone item stands for a list of one."""

    def prepare(value: Any) -> list[Any]:
        items = [value] if isinstance(value, str | int) else value
        if not isinstance(items, list | tuple | range | set | frozenset):
            raise ValueError
        _check_limit(len(items), most, "items in one list")
        # A flat list where lists are wanted could mean one sequence or many.
        if item.form == "list" and any(isinstance(each, int) for each in items):
            raise ValueError
        return list(items)

    limits = {"min_length": least, "fail_fast": True}
    return Kind("texts" if item.form == "text" else "list", words, list, limits, prepare, (item,))


def _as_bias(value: Any) -> Any:
    return None if -math.inf < value < -1e6 else _as_float(value)


def _as_dict(value: Any) -> Any:
    if not isinstance(value, Mapping):
        return None
    _check_limit(len(value), MAX_ITEMS, "entries")
    return dict(value)


_STRUCTURES: dict[str, Any] = {"json": dict, "json_object": bool, "regex": str, "grammar": str}


def _as_labels(value: Any) -> list[str]:
    # A set's order changes from run to run, and decides between labels that have the same tokens.
    labels = sorted(value) if isinstance(value, set | frozenset) else value
    if not isinstance(labels, list | tuple) or not labels:
        raise ValueError
    _check_limit(len(labels), MAX_LABELS, "choices")
    _check_limit(sum(map(len, labels)), MAX_LABEL_CHARACTERS, "characters of choices")
    if not is_text("".join(labels)):
        raise ValueError
    # A subclass, such as an enum's, becomes its plain text.
    return list(labels) if set(map(type, labels)) == {str} else list(map(str.__str__, labels))


def _as_structure(value: Any) -> dict[str, Any]:
    """A dict with one entry, whose body has been through JSON."""
    given = value if isinstance(value, Mapping) else vars(value)
    [(form, body)] = [(form, body) for form, body in given.items() if body is not None and body is not False]
    if form == "choice":
        return {form: _as_labels(to_python(body))}
    if form == "json":
        body = body.model_json_schema() if hasattr(body, "model_json_schema") else body
        body = json.loads(body) if isinstance(body, str) else body
    fits = isinstance(body, _STRUCTURES.get(form, ())) and (body or form == "json")
    if not fits or nests_deeper(body, MAX_JSON_DEPTH):
        raise ValueError
    written = json.dumps(body, ensure_ascii=False, allow_nan=False)
    _check_limit(len(written), MAX_JSON_CHARACTERS, "characters, as JSON")
    if not is_text(written):
        raise ValueError
    return {form: json.loads(written)}


FLAG = Kind[bool]("flag", "true or false", bool)
TOKEN_ID = dataclasses.replace(integer(0), words="a token id")
PRIORITY = integer(-(1 << 63), (1 << 63) - 1)
MAPPING = Kind[dict[str, Any]]("other", 'a mapping of settings, such as {"top_k": 5}', dict, prepare=_as_dict)
DEVICE = Kind[str | None](
    "other",
    "cpu, cuda or cuda:N",
    str | None,
    {"pattern": r"^(cpu|cuda(:(0|[1-9][0-9]?))?)$"},
    lambda value: None if value == "auto" else str(value),
)
STRUCTURE = Kind[dict[str, Any]](
    "other",
    "exactly one of json (a schema), json_object (true), regex and grammar, "
    f"of at most {MAX_JSON_CHARACTERS} characters and {MAX_JSON_DEPTH} levels, "
    f"or else choice, a list of 1 to {MAX_LABELS} texts with at most {MAX_LABEL_CHARACTERS} characters in all",
    dict,
    prepare=_as_structure,
)
# JSON has only texts for keys.
_TOKEN_KEY = dataclasses.replace(TOKEN_ID, prepare=lambda key: int(key) if isinstance(key, str) else _as_int(key))
_BIAS = Kind[float]("number", "", float, {"le": 1e6}, _as_bias)
BIASES = Kind[dict[int, float]](
    "other",
    "a mapping from token ids to numbers from -1e6 to 1e6, or to minus infinity",
    dict,
    {},
    _as_dict,
    (_TOKEN_KEY, _BIAS),
)
ID_LISTS = list_of(list_of(TOKEN_ID, "", least=1, most=256), "a list of lists of 1 to 256 token ids", most=1 << 16)


def _as_sequence_biases(value: Any) -> list[list[Any]]:
    """transformers' two forms, as the one that JSON can hold. As there, a sequence's last entry counts."""
    pairs = list(value.items() if isinstance(value, Mapping) else value)
    sequences = ID_LISTS.parse("sequence_bias", [sequence for sequence, _ in pairs])
    biases = {tuple(ids): _BIAS.parse("A bias", bias) for ids, (_, bias) in zip(sequences, pairs, strict=True)}
    return [[list(ids), bias] for ids, bias in biases.items()]


def _as_decay(value: Any) -> list[Any]:
    start, factor = value
    return [integer(0).parse("The start", start), number(gt=0, le=1e6).parse("The factor", factor)]


SEQUENCE_BIASES = Kind[list[list[Any]]](
    "other",
    "at most 65536 pairs of 1 to 256 token ids and a number from -1e6 to 1e6, such as [[[5, 7], -2.0]]",
    list,
    prepare=_as_sequence_biases,
)
DECAY = Kind[list[Any]]("list", "a number of tokens and a factor above 0, such as [15, 1.6]", list, prepare=_as_decay)
