"""A transcript with what each window decoded, which is more than its segments keep."""

import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

from samewise.audio.recording import Recording, scan_at_once
from samewise.audio.sounds import to_sound
from samewise.audio.spectrogram import SAMPLE_RATE, Floats
from samewise.decoding.request import Request
from samewise.decoding.window import Window
from samewise.frontend.speech.call import gather_transcriptions
from samewise.frontend.speech.transcriber import SpeechModel, Transcriber
from samewise.llm import LLM
from samewise.outputs import Transcription


class DecodedWindow(NamedTuple):
    seek: int
    prompt_ids: list[int]
    token_ids: list[int]
    """With the EOS, and with what follows the last whole segment."""


class TimedText(NamedTuple):
    """A segment. Times are rounded to hundredths of a second."""

    start: float
    end: float
    token_ids: list[int]
    text: str
    token_timestamps: list[float] | None


@dataclass(frozen=True)
class Transcript:
    windows: Sequence[DecodedWindow]
    segments: Sequence[TimedText]
    seconds: float
    """How long it took, from the samples on."""

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)

    @property
    def num_tokens(self) -> int:
        return sum(len(window.token_ids) for window in self.windows)


class _WatchedTranscriber(Transcriber):
    def __init__(self, model: SpeechModel, request: Request, recording: Recording) -> None:
        super().__init__(model, request, recording)
        self.windows: list[DecodedWindow] = []

    def finish_window(self, window: Window, weights_version: int) -> Transcription:
        assert window.attempt
        self.windows.append(DecodedWindow(window.seek, window.request.prompt_ids, window.attempt.sequence.token_ids))
        return super().finish_window(window, weights_version)


def transcribe_watched(llm: LLM, samples: Floats, settings: Mapping[str, Any]) -> Transcript:
    """As `llm.transcribe((samples, 16000), **settings)` does."""
    start, speech = time.perf_counter(), llm._speech
    [request] = speech.requests(1, settings)
    recording = scan_at_once(to_sound((samples, SAMPLE_RATE)), speech.spectrogram)
    transcriber = _WatchedTranscriber(speech.model, llm._processor.seeded(request), recording)
    with closing(llm._pieces([transcriber])) as pieces:
        [result] = gather_transcriptions(pieces, 1)
    segments = [
        TimedText(each.start, each.end, each.token_ids, each.text, each.token_timestamps) for each in result.segments
    ]
    return Transcript(transcriber.windows, segments, time.perf_counter() - start)
