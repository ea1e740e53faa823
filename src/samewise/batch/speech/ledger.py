"""Each folder of transcripts has a hidden file that says which of them samewise wrote, from what and how.

An entry is appended before its transcript takes its place. So wherever a run stops, no transcript of ours is unknown.
"""

import hashlib
import json
import os
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

LEDGER_NAME = ".samewise-transcripts.jsonl"


@dataclass(frozen=True)
class Provenance:
    recording: str
    """Its path from the transcript's folder."""
    stamp: tuple[int, int]
    """Its size and time. While those stay, it need not be read for its digest."""
    digest: str
    identity: dict[str, Any]
    """The model and the settings."""


@dataclass(frozen=True)
class LedgerEntry:
    name: str
    digest: str
    provenance: Provenance


_ENTRY = TypeAdapter(LedgerEntry)


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._path = folder / LEDGER_NAME
        self._entries = defaultdict[str, list[LedgerEntry]](list)
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, RecursionError):  # A kill may have left part of a line.
                    entry = _ENTRY.validate_python(json.loads(line))
                    self._entries[entry.name].append(entry)

    def find(self, name: str, digest: str) -> LedgerEntry | None:
        """The last entry with this content, or else the last for this name."""
        entries = self._entries[name]
        return ([None, *entries] + [entry for entry in entries if entry.digest == digest])[-1]

    def write(self, name: str, content: bytes, provenance: Provenance) -> None:
        """The transcript appears whole, or not at all."""
        entry = LedgerEntry(name, hashlib.sha256(content).hexdigest(), provenance)
        draft = self._path.with_name(f".samewise-{uuid.uuid4().hex}")
        try:
            _append(draft, content)
            _append(self._path, b"\n" + json.dumps(asdict(entry)).encode())
            draft.replace(self._path.with_name(name))
        finally:
            draft.unlink(missing_ok=True)


def _append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
