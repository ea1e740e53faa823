"""Transcribes many recordings, of which each may fail alone."""

import json
from collections import defaultdict
from collections.abc import Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from samewise.audio.recording import Recording, scan_at_once
from samewise.audio.sounds import Sound
from samewise.errors import InputError, SamewiseError
from samewise.frontend.input_processor import InputProcessor
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.speech.call import joined
from samewise.frontend.speech.processor import SpeechProcessor
from samewise.llm import LLM
from samewise.outputs import Transcription, to_jsonable
from samewise.settings.fields import ALL_FIELDS
from samewise.settings.options import OPTIONS, read_options

# The other options change no transcript, or show in the model's fingerprint or in the settings.
_DECISIVE_OPTIONS = ("backend", "device", "dtype", "quantization", "max_model_len")


class SpeechProgress(NamedTuple):
    recording: Path
    seconds: float
    """Since the last report on it."""
    outcome: Transcription | SamewiseError | None
    """None until it ends."""


class SpeechJob:
    """Checks the model and the settings, without the weights."""

    def __init__(
        self, model: str, options: Mapping[str, Any], settings: Mapping[str, Any], *, needs_timestamps: bool
    ) -> None:
        spec = ModelSpec(model, read_options(options))
        if not spec.dims.features:
            raise InputError(f"{spec.name} reads text, and no sound. Use a Whisper, such as openai/whisper-small.")
        speech = SpeechProcessor(spec, InputProcessor(spec))
        [request] = speech.requests(1, settings)
        values = {name: setting.value for name, setting in request.params.settings.items()}
        identity = {name: value for name, value in values.items() if value != ALL_FIELDS[name].default}
        for name in _DECISIVE_OPTIONS:
            if (value := getattr(spec.options, name)) != OPTIONS[name].default:
                identity[name] = value
        identity["model"] = spec.checkpoint.fingerprint()
        self.identity: dict[str, Any] = json.loads(json.dumps(to_jsonable(identity)))
        """Without the timestamps that subtitles turn on, so that a later run may add a format."""
        if needs_timestamps and not request.params.return_timestamps:
            settings = {**settings, "return_timestamps": True}
            [request] = speech.requests(1, settings)
        self.notices = request.params.notices
        self._settings, self._spectrogram = settings, speech.spectrogram
        self._recordings: dict[Path, Recording] = {}

    @property
    def seconds(self) -> float:
        return sum(recording.duration for recording in self._recordings.values())

    def add(self, path: Path, sound: Sound) -> None:
        """Reads it through, to check and measure it."""
        self._recordings[path] = scan_at_once(sound, self._spectrogram)

    def run(self, llm: LLM) -> Generator[SpeechProgress, None, None]:
        [request], transcribers = llm._speech.requests(1, self._settings), {}
        for path, recording in self._recordings.items():
            try:
                transcribers[path] = llm._speech.transcriber(request, recording)
            except InputError as error:  # Some settings suit only a short recording.
                yield SpeechProgress(path, recording.duration, error)
        paths, windows = list(transcribers), defaultdict[int, list[Transcription]](list)
        with closing(llm._pieces(list(transcribers.values()))) as pieces:
            for index, piece in pieces:
                path, before = paths[index], windows[index][-1].seconds_done if windows[index] else 0
                if isinstance(piece, SamewiseError):
                    yield SpeechProgress(path, self._recordings[path].duration - before, piece)
                else:
                    windows[index].append(piece)
                    whole = joined(windows.pop(index)) if piece.finished else None
                    yield SpeechProgress(path, piece.seconds_done - before, whole)
