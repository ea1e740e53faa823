"""Where transcripts go: into files, which a later run finds again, or to standard output."""

import os
import tempfile
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from samewise.batch.speech.formats import render
from samewise.batch.speech.ledger import Ledger, Provenance
from samewise.batch.state import differences, digest
from samewise.errors import InputError, some
from samewise.outputs import Transcription

_WAYS_OUT = "Choose another folder with -o, or replace it with --overwrite."


class Destination(Protocol):
    """An InputError concerns just the one recording."""

    def claim(self, recording: Path) -> bool:
        """Before any work on it: whether it still needs transcribing."""

    def deliver(self, recording: Path, transcription: Transcription | None) -> None:
        """None if it has failed."""


class PrintedTranscripts:
    """In the order of the recordings, whichever finishes first."""

    def __init__(self, recordings: Iterable[Path], form: str, write: Callable[[str], None]) -> None:
        self._form, self._write = form, write
        self._texts: dict[Path, str | None] = dict.fromkeys(recordings)
        self._has_headings = form == "txt" and len(self._texts) > 1

    def claim(self, recording: Path) -> bool:
        return True

    def deliver(self, recording: Path, transcription: Transcription | None) -> None:
        heading = f"==> {os.fsencode(recording).decode(errors='replace')} <==\n" * self._has_headings
        self._texts[recording] = heading + render(transcription, self._form, str(recording)) if transcription else ""
        while self._texts and (text := self._texts[first := next(iter(self._texts))]) is not None:
            del self._texts[first]
            self._write(text)


class SavedTranscripts:
    def __init__(
        self,
        targets: Mapping[Path, Mapping[str, Path]],
        identity: dict[str, Any],
        note: Callable[[str], None],
        *,
        overwrite: bool,
    ) -> None:
        self._targets, self._identity, self._note, self._overwrite = targets, identity, note, overwrite
        self._ledger_of, self._check_writable = cache(Ledger), cache(_check_writable)
        self._claims: dict[Path, tuple[Provenance, dict[str, str | None]]] = {}
        """For each format that is due, the digest of the file that it may replace."""
        self.written: list[Path] = []

    def claim(self, recording: Path) -> bool:
        targets = self._targets[recording]
        folder = next(iter(targets.values())).parent
        try:
            present = {form: _digest_if_any(target) for form, target in targets.items()}
            provenance = self._provenance(recording, folder, present)
            due = {
                form: old for form, old in present.items() if not old or self._is_due(targets[form], old, provenance)
            }
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename or recording}: {error.strerror}. Check the path and its permissions."
            ) from error
        if due:
            self._check_writable(folder)
            self._claims[recording] = provenance, due
        return bool(due)

    def deliver(self, recording: Path, transcription: Transcription | None) -> None:
        if not transcription:
            return
        provenance, due = self._claims.pop(recording)
        for form, old in due.items():
            target = self._targets[recording][form]
            try:
                if _digest_if_any(target) not in (None, old):
                    raise InputError(f"Something else has written {target} during this run. {_WAYS_OUT}")
                content = render(transcription, form, recording.name).encode()
                self._ledger_of(target.parent).write(target.name, content, provenance)
            except OSError as error:
                raise InputError(f"Cannot write {target}: {error.strerror}. Mend that, and run this again.") from error
            self.written.append(target)

    def _provenance(self, recording: Path, folder: Path, present: Mapping[str, str | None]) -> Provenance:
        status = recording.stat()
        if not recording.is_file():
            raise InputError(f"{recording} is a device. Give a recording's file.")
        path = os.path.relpath(recording.parent.resolve() / recording.name, folder.resolve())
        stamp = status.st_size, status.st_mtime_ns
        for form, old in present.items():
            entry = old and self._ledger_of(folder).find(self._targets[recording][form].name, old)
            if entry and (entry.provenance.recording, entry.provenance.stamp) == (path, stamp):
                return Provenance(path, stamp, entry.provenance.digest, self._identity)
        return Provenance(path, stamp, digest(recording), self._identity)

    def _is_due(self, target: Path, content_digest: str, now: Provenance) -> bool:
        """Whether to replace a file. Unasked, that is only our own transcript of a recording that has changed."""
        entry = self._ledger_of(target.parent).find(target.name, content_digest)
        is_untouched = entry is not None and entry.digest == content_digest
        is_current = entry is not None and (entry.provenance.digest, entry.provenance.identity) == (
            now.digest,
            now.identity,
        )
        if is_untouched and is_current:
            return False
        if self._overwrite:
            return True
        if entry is None:
            raise InputError(f"{target} exists, and samewise has no record of writing it. {_WAYS_OUT}")
        before = entry.provenance
        if is_current:
            self._note(f"{target} was edited after it was written, and is kept.")
            return False
        if before.digest != now.digest and before.recording != now.recording:
            raise InputError(f"{target} is the transcript of another recording, {before.recording}. {_WAYS_OUT}")
        if changes := differences(before.identity, now.identity):
            raise InputError(f"{target} was made in another way: {some(changes, 3)}. {_WAYS_OUT}")
        if not is_untouched:
            raise InputError(f"{target} was edited, and its recording has changed too. {_WAYS_OUT}")
        self._note(f"The recording of {target} has changed, so it is transcribed again.")
        return True


def _digest_if_any(target: Path) -> str | None:
    if not os.path.lexists(target):
        return None
    if not target.is_file():
        raise InputError(f"{target} is in the way, and is no ordinary file. Move it, or choose another folder with -o.")
    return digest(target)


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"Cannot write in {folder}: {error.strerror}. Choose another folder with -o.") from error
