"""Standard input and output."""

import json
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

from samewise.batch.text_files import encoding_by_mark
from samewise.errors import InputError
from samewise.outputs import to_jsonable

MAX_INPUT_BYTES = 64 << 20

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def escaped(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


@cache
def say(label: str, message: str) -> None:
    """One line on stderr, once."""
    print(f"{label}: {escaped(' '.join(message.splitlines()))}", file=sys.stderr)


def write(text: str) -> None:
    """A model's text must not steer the terminal. A pipe gets it unchanged."""
    if sys.stdout.isatty():
        text = escaped(text).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
    print(text, end="", flush=True)


def write_json(value: Any, indent: int | None = None) -> None:
    print(json.dumps(to_jsonable(value), ensure_ascii=sys.stdout.isatty(), allow_nan=False, indent=indent))


def read_stdin() -> str:
    return _decode(sys.stdin.buffer.read(MAX_INPUT_BYTES + 1) if sys.stdin else b"", "standard input")


def read_file(name: str) -> str:
    try:
        with Path(name).open("rb") as file:
            return _decode(file.read(MAX_INPUT_BYTES + 1), name)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from error


def _decode(data: bytes, origin: str) -> str:
    """With Unix line ends, and without the last one."""
    if len(data) > MAX_INPUT_BYTES:
        raise InputError(f"The limit for {origin} is {MAX_INPUT_BYTES >> 20} MB. Split it.")
    encoding = encoding_by_mark(data) or "utf-8"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"Line {line} of {origin} is not UTF-8 text; it may be in a Windows code page. Save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(
            f"There are NUL bytes in {origin}, so it is binary, or UTF-16 without a mark. Save it as UTF-8."
        )
    return re.sub(r"\r\n?", "\n", text).removesuffix("\n")
