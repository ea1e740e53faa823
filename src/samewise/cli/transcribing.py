"""One run of `samewise transcribe`: its checks, its bars and its messages."""

import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tqdm import tqdm

from samewise.audio.sounds import Sound, load_decoder, to_sound
from samewise.batch.speech.destinations import Destination, PrintedTranscripts, SavedTranscripts
from samewise.batch.speech.formats import FORMATS, SUBTITLES, read_formats
from samewise.batch.speech.job import SpeechJob
from samewise.batch.speech.paths import STANDARD_STREAM, find_recordings, is_stream, name_transcripts
from samewise.cli.terminal import say, write
from samewise.errors import InputError, SamewiseError, some
from samewise.llm import LLM
from samewise.outputs import Transcription

_SECONDS_BAR = "{l_bar}{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"


class TranscribeRun:
    """Making one refuses what is wrong with the paths and formats, before the model is looked for."""

    def __init__(self, paths: Sequence[str], formats: Sequence[str], output: str | None) -> None:
        self._formats, self._found = read_formats(formats), find_recordings(paths)
        recordings = self._found.recordings
        if not recordings:
            raise InputError(self._found.errors[0])
        streams = list(filter(is_stream, recordings))
        self._prints = output == STANDARD_STREAM or (output is None and len(streams) == len(recordings))
        if self._prints:
            _check_printable(self._formats, len(recordings))
        elif streams:
            raise InputError(f"{streams[0]} is a pipe, whose transcript can only be printed. Give -o -, or a file.")
        else:
            self._targets = name_transcripts(recordings, _output_folder(output), self._formats)
        if Path(STANDARD_STREAM) in recordings and (not sys.stdin or sys.stdin.isatty()):
            raise InputError("- reads a recording from standard input, but nothing is piped in. Name a file.")
        load_decoder()
        self.num_failed = self._num_done = self._num_skipped = 0
        self._seconds_done = 0.0

    def transcribe(
        self, model: str, options: Mapping[str, Any], settings: Mapping[str, Any], *, overwrite: bool
    ) -> None:
        start, has_subtitles = time.monotonic(), any(form in SUBTITLES for form in self._formats)
        if has_subtitles and settings.get("return_timestamps") is False:
            raise InputError("Subtitles need timestamps. Leave out --return-timestamps false, or write txt or json.")
        job = SpeechJob(model, options, settings, needs_timestamps=has_subtitles)
        destination: Destination
        if self._prints:
            destination = PrintedTranscripts(self._found.recordings, self._formats[0], _print)
        else:
            destination = SavedTranscripts(self._targets, job.identity, _note, overwrite=overwrite)
        self._report_findings(job)
        try:
            self._read(job, destination)
            if job.seconds:
                with LLM(model, **options) as llm:
                    self._run(job, llm, destination)
        except KeyboardInterrupt:
            if not self._prints:
                _note(f"Stopped, with {self._num_done} transcribed and saved. The same command does the rest.")
            raise
        if isinstance(destination, SavedTranscripts):
            self._summarize(destination.written, time.monotonic() - start)

    def _report_findings(self, job: SpeechJob) -> None:
        for error in self._found.errors:
            self._fail(error)
        if passed_over := self._found.passed_over:
            _note(f"Left out, as not named like a recording: {some(passed_over, 3)}. Name one to have it read.")
        for notice in job.notices:
            if notice.code != "inherited":  # The model tells of those as it loads.
                _note(notice)

    def _read(self, job: SpeechJob, destination: Destination) -> None:
        with _bar(iterable=self._found.recordings, desc="Checking", unit="file") as paths:
            for path in paths:
                try:
                    if destination.claim(path):
                        job.add(path, _sound_of(path))
                    else:
                        self._num_skipped += 1
                except InputError as error:
                    self._fail(str(error))
                    destination.deliver(path, None)

    def _run(self, job: SpeechJob, llm: LLM, destination: Destination) -> None:
        bar = _bar(total=job.seconds, desc="Transcribing", bar_format=_SECONDS_BAR)
        with bar, closing(job.run(llm)) as reports:
            for path, seconds, outcome in reports:
                bar.update(min(seconds, bar.total - bar.n))  # The sum may round to more than the total.
                if isinstance(outcome, SamewiseError):
                    self._fail(f"{path}: {outcome}")
                    destination.deliver(path, None)
                elif outcome:
                    self._finish(path, outcome, job, destination)

    def _finish(self, path: Path, transcription: Transcription, job: SpeechJob, destination: Destination) -> None:
        try:
            destination.deliver(path, transcription)
        except InputError as error:
            self._fail(str(error))
            return
        self._num_done += 1
        self._seconds_done += transcription.duration
        for notice in transcription.notices:
            if notice not in job.notices:
                _note(f"{path}: {notice}")

    def _fail(self, message: str) -> None:
        self.num_failed += 1
        with tqdm.external_write_mode():
            say("error", message)

    def _summarize(self, written: Sequence[Path], seconds: float) -> None:
        say(
            "done",
            f"{self._num_done} transcribed ({self._seconds_done:.0f} s of audio in {seconds:.1f} s), "
            f"{self._num_skipped} already finished, {self.num_failed} failed."
            + (f" Wrote {some(written, 4)}." if written else ""),
        )


def _check_printable(formats: Sequence[str], num_recordings: int) -> None:
    if len(formats) > 1:
        raise InputError(f"Only one format can be printed, not {some(formats)}. Choose one, or save them with -o.")
    if formats[0] in SUBTITLES and num_recordings > 1:
        raise InputError(f"The subtitles of {num_recordings} recordings cannot be printed as one. Save them with -o.")


def _output_folder(given: str | None) -> Path | None:
    if given is None:
        return None
    folder = Path(given)
    if not folder.is_dir() and (folder.exists() or folder.suffix[1:].lower() in FORMATS):
        raise InputError(f"-o takes a folder, and {given} names a file. To choose the file's name, use -o - > {given}")
    return folder


def _sound_of(path: Path) -> Sound:
    return to_sound(sys.stdin.buffer, "Standard input") if str(path) == STANDARD_STREAM else to_sound(path)


def _bar(**labels: Any) -> Any:
    return tqdm(**labels, disable=None, leave=False, dynamic_ncols=True)  # None shows it only on a terminal.


def _note(message: str) -> None:
    with tqdm.external_write_mode():
        say("note", message)


def _print(text: str) -> None:
    with tqdm.external_write_mode():
        write(text)
