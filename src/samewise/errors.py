"""What samewise tells its user: errors and notices. Each is one line that names the cause and the fix."""

import difflib
import logging
import reprlib
from collections.abc import Iterable, Sequence
from typing import Any, Literal, Self


class SamewiseError(Exception):
    """The base of them all."""


class InputError(SamewiseError, ValueError):
    """A prompt, setting or option is wrong. Nothing was queued.

    If it is one prompt, `prompt_index` says which, and `reason` has the message without its number.
    """

    prompt_index: int | None = None
    reason = ""


class ContextLengthError(InputError):
    """A prompt, with the output that it asks for, takes `requested` tokens, and the context has only `limit`."""

    def __init__(self, message: str, limit: int = 0, requested: int = 0) -> None:
        super().__init__(message)
        self.limit, self.requested = limit, requested


class AsleepError(InputError):
    """The engine is asleep, or has no weights."""


class LoadError(SamewiseError, OSError):
    """A model cannot be found, read or run."""


class GenerationError(SamewiseError, RuntimeError):
    """A request failed after it was queued.

    When `generate` raises it, `results` has an entry for each prompt: its output, or None where it failed.
    """

    results: Sequence[Any] = ()


# docs/python.md says what each means.
NoticeCode = Literal[
    "inherited", "not_applied", "no_effect", "override_no_effect", "ignored", "length_changed", "prompt_truncated",
    "unknown_tokens", "incomplete", "assumed", "not_parsed",
]  # fmt: skip


class Notice(str):
    """A remark on an output. Its words may change between releases, and its code does not."""

    code: NoticeCode

    def __new__(cls, code: NoticeCode, text: str) -> Self:
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[Any, ...]:
        return Notice, (self.code, str(self))


class NoticeLog:
    """Logs each of the first few distinct notices once, for an interface whose results have no room for them."""

    def __init__(self, most: int = 20) -> None:
        self._most, self._logged = most, set[str]()

    def log(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._logged and len(self._logged) < self._most:
                self._logged.add(notice)
                logging.getLogger("samewise").warning("%s", notice)


_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 80
_BRIEF.maxlevel = 2


def brief(value: object) -> str:
    """A user's value for a message: short, escaped and on one line."""
    if isinstance(value, int) and value.bit_length() > 256:
        return "a huge integer"
    return " ".join(_BRIEF.repr(value).splitlines())


def first_line(error: BaseException | str) -> str:
    """What another library's error says, for a message."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:200]


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few of a list, for a message."""
    listed = list(map(str, names))
    return ", ".join(listed[:most]) + (f" and {len(listed) - most} more" if len(listed) > most else "")


def suggestion(name: str, known: Iterable[str], cutoff: float = 0.7) -> str:
    """A sentence to append, with its leading space; empty if no known name is close."""
    close = difflib.get_close_matches(name[:100], list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""
