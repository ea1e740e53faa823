"""What a job keeps beside its output, in the folder OUTPUT.samewise: a manifest, and a journal of the answers.

The output is only ever written from the input and the journal, so it can be made again at any time.
"""

import hashlib
import io
import json
import os
import time
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

from filelock import FileLock, Timeout
from pydantic import Field, TypeAdapter

from samewise.batch.tasks import Answer
from samewise.errors import InputError, brief

FORMAT_VERSION = 2
"""Format 1 stores the same, but finds the rows of some files by other rules. A job stays in its format."""

_SYNC_SECONDS = 5


@dataclass
class Manifest:
    identity: dict[str, Any]
    """All that decides the output: the input, the model's revision, the settings."""
    seed: int
    finished_rows: Annotated[int, Field(ge=0, lt=1 << 62)] | None = None
    """If the last run reached its end."""
    outputs: list[str] = field(default_factory=list)
    """The SHA-256 of the outputs that it may replace, being its own."""
    retry: dict[str, Any] | None = None
    """The identity of a retry that is under way."""
    past_retries: list[dict[str, Any]] = field(default_factory=list)
    format_version: int = FORMAT_VERSION


_MANIFEST, _ANSWER = TypeAdapter(Manifest), TypeAdapter(Answer)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        return "unset" if value is None else brief(value)

    return [
        f"{name} was {shown(before.get(name))} and is now {shown(now.get(name))}"
        for name in {**before, **now}
        if before.get(name) != now.get(name)
    ]


class JobFolder:
    def __init__(self, output: Path) -> None:
        self.folder = folder = output.with_name(f"{output.name}.samewise")
        self.journal, self.retry_journal = folder / "answers.jsonl", folder / "retry.jsonl"
        self.staged, self._manifest = folder / "output", folder / "manifest.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.folder.mkdir(exist_ok=True)
        try:
            lock = FileLock(self.folder / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another job is using {self.folder}. Wait for it, or choose another output.") from None
        with lock:
            yield

    def read(self) -> Manifest | None:
        if not self._manifest.exists():
            return None
        try:
            content = json.loads(self._manifest.read_bytes())
            if (version := content["format_version"]) not in (1, FORMAT_VERSION):
                raise InputError(f"{self._manifest} has format {brief(version)}, which needs a newer samewise.")
            manifest = _MANIFEST.validate_python(content)
        except InputError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InputError(f"{self._manifest} is damaged. Start again with --overwrite.") from error
        return manifest

    def write(self, manifest: Manifest) -> None:
        draft = self._manifest.with_suffix(".new")
        with draft.open("w") as file:
            json.dump(asdict(manifest), file, indent=2)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self._manifest)

    def clear(self) -> None:
        for path in (self._manifest, self.journal, self.retry_journal, self.staged):
            path.unlink(missing_ok=True)


def read_journal(path: Path) -> Iterator[tuple[Answer, int]]:
    """Each whole answer, and where it ends. A kill may have left part of a line, and a power cut anything."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                answer = _ANSWER.validate_python(json.loads(line))
            except (ValueError, RecursionError):
                return
            if line.endswith(b"\n"):
                yield answer, file.tell()


class Journal:
    def __init__(self, path: Path) -> None:
        last = deque(enumerate(read_journal(path), 1), maxlen=1)
        self.rows, end = (last[0][0], last[0][1][1]) if last else (0, 0)
        self._file, self._synced = path.open("ab"), time.monotonic()
        self._file.truncate(end)

    def append(self, answer: Answer) -> None:
        fields = {name: value for name, value in vars(answer).items() if value or value == ""}
        self._file.write(json.dumps(fields, separators=(",", ":")).encode() + b"\n")
        self._file.flush()
        if time.monotonic() > self._synced + _SYNC_SECONDS:
            self._sync()

    def close(self) -> None:
        with self._file:
            self._sync()

    def _sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()


def changed_output(path: Path) -> InputError:
    return InputError(
        f"{path} is not what this job wrote. Move it away to have it written again from the saved answers, "
        "or start over with --overwrite."
    )


class ResumedFile(io.BufferedIOBase):
    """A file that is written from its start, but only compared for as far as it goes already."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("a+b")
        self._left = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)

    def write(self, data: Any) -> int:
        known = self._file.read(min(len(data), self._left))
        self._left -= len(known)
        if not data.startswith(known):
            raise changed_output(self._path)
        if rest := data[len(known) :]:
            self._file.write(rest)
            self._file.flush()
        return len(data)

    def check_end(self) -> None:
        if self._left:
            raise changed_output(self._path)

    def close(self) -> None:
        self._file.close()
