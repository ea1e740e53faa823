"""The callable for automatic-speech-recognition. Its arguments and results are transformers 5's."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

from samewise.audio.spectrogram import SAMPLE_RATE
from samewise.errors import InputError, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.speech.processor import USUAL_FEATURES
from samewise.llm import LLM
from samewise.pipelines.chunks import ChunkReader
from samewise.pipelines.tasks import Pipeline
from samewise.settings.fields import read_values
from samewise.settings.kinds import FLAG, integer
from samewise.settings.resolve import beneath
from samewise.settings.speech import SPEECH_FIELDS
from samewise.settings.transformers_keywords import spelt_out

TASK = "automatic-speech-recognition"

_READ_AHEAD = 16  # Of an iterator. The engine runs as many at once.
# transformers takes them, and they change nothing in a Whisper's results.
_IDLE = ("num_workers", "ignore_warning", "decoder_kwargs", "return_segments")


@dataclass(frozen=True)
class _SpeechStyle:
    """The keywords that are not settings."""

    batch_size: int | None = None
    chunk_length_s: Any = None
    stride_length_s: Any = None
    feature_extractor: Any = None
    return_timestamps: Any = None
    """In `generate_kwargs` it is only a setting, and gives no chunks."""
    return_language: bool | None = None


def read_keywords(keywords: Mapping[str, Any]) -> tuple[_SpeechStyle, dict[str, Any]]:
    given = dict(keywords)
    style = _SpeechStyle(**{field.name: given.pop(field.name, None) for field in fields(_SpeechStyle)})
    kinds = {"batch_size": integer(1), "return_language": FLAG}
    for name, kind in {**kinds, "return_timestamps": SPEECH_FIELDS["return_timestamps"].kind}.items():
        if (value := getattr(style, name)) is not None:
            kind.parse(name, value)
    if not isinstance(inner := given.pop("generate_kwargs", None) or {}, Mapping):
        raise InputError(f"generate_kwargs is {brief(inner)}, but must be a dict of settings.")
    settings = {name: value for name, value in {**inner, **given}.items() if name not in _IDLE}
    return style, read_values(spelt_out(settings, for_speech=True), for_speech=True)


def defaults_of(spec: ModelSpec) -> dict[str, Any]:
    """transformers 5.27's, where the model is silent."""
    own = {name for layer in spec.defaults.inherited if layer.source == "model" for name in layer.values}
    own |= {"max_tokens"} if "max_length" in own else set()
    return {name: value for name, value in {"num_beams": 5, "max_tokens": 256}.items() if name not in own}


class SpeechRecognition(Pipeline):
    def __init__(self, llm: LLM, defaults: Mapping[str, Any]) -> None:
        super().__init__(TASK, llm, defaults)
        self._reader = ChunkReader(llm._spec, llm._speech.model.tokens)
        self._check_extractor(defaults.get("feature_extractor"))
        # As in transformers, a call cannot switch off the timestamps of the model's file.
        self._own_timestamps = llm._processor.resolve(None, {}, "text").return_timestamps

    def __call__(self, inputs: Any, **keywords: Any) -> Any:
        """A recording gives a dict, a list gives a list, and any other iterable an iterator that reads ahead."""
        own = {name: value for name, value in self._defaults.items() if name in vars(_SpeechStyle())}
        style, settings = read_keywords(own | keywords)
        self._check_extractor(style.feature_extractor)
        settings = self._translated(style, beneath(read_keywords(self._defaults)[1], settings))
        if _is_one(inputs):
            return self._run([inputs], style, settings)[0]
        if isinstance(inputs, list | tuple):
            return self._run(list(inputs), style, settings)
        return self._lazily(iter(inputs), style, settings)

    def _lazily(self, inputs: Iterator[Any], style: _SpeechStyle, settings: dict[str, Any]) -> Iterator[dict[str, Any]]:
        while some := list(islice(inputs, style.batch_size or _READ_AHEAD)):
            yield from self._run(some, style, settings)

    def _translated(self, style: _SpeechStyle, settings: dict[str, Any]) -> dict[str, Any]:
        if style.chunk_length_s:
            self._notices.log(
                [
                    "chunk_length_s and stride_length_s do not apply: samewise follows a long recording by its "
                    "timestamps, as transformers does without them, so the text may differ. Leave them out."
                ]
            )
        if settings.pop("do_sample", None) not in (None, bool(settings.get("temperature"))):
            self._notices.log(["do_sample has no effect: as in transformers, the temperature decides for a Whisper."])
        if timestamps := style.return_timestamps or self._own_timestamps:
            settings["return_timestamps"] = timestamps
        return settings

    def _run(self, inputs: list[Any], style: _SpeechStyle, settings: dict[str, Any]) -> list[dict[str, Any]]:
        results = self._report(self.llm.transcribe(list(map(_as_recording, inputs)), **settings))
        timestamps = style.return_timestamps or self._own_timestamps
        return [
            self._reader.read(result, timestamps, names_language=bool(style.return_language)) | _passed_on(given)
            for given, result in zip(inputs, results, strict=True)
        ]

    def _check_extractor(self, extractor: Any) -> None:
        if extractor is None:
            return
        spectrogram = self.llm._speech.spectrogram
        usual = {**USUAL_FEATURES, "feature_size": spectrogram.bins, "nb_max_frames": spectrogram.window_frames}
        if name := next((name for name, value in usual.items() if getattr(extractor, name, None) != value), None):
            raise InputError(
                f"samewise makes this model's features itself, with {name}={usual[name]}, and the feature_extractor "
                "is not one that does the same. Leave it out."
            )


def _is_one(inputs: Any) -> bool:
    """What is no recording at all counts as one, and `transcribe` says so."""
    if isinstance(inputs, str | bytes | os.PathLike | Mapping) or hasattr(inputs, "dtype") or hasattr(inputs, "read"):
        return True
    if isinstance(inputs, tuple):
        return len(inputs) == 2 and isinstance(inputs[1], int)
    return hasattr(inputs, "get_all_samples") or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__"))


def _as_recording(given: Any) -> Any:
    if hasattr(given, "get_all_samples"):  # torchcodec's decoder, which the datasets library gives.
        samples = given.get_all_samples()
        return samples.data, samples.sample_rate
    if isinstance(given, Mapping) and given.get("stride") is not None:
        raise InputError("samewise does not join overlapping pieces. Leave out stride, and give the whole recording.")
    if isinstance(given, Mapping) and not ("sampling_rate" in given and given.keys() & {"raw", "array"}):
        raise InputError(f"A dict needs sampling_rate, and its samples as raw or array, but has {brief(list(given))}.")
    return (given, SAMPLE_RATE) if hasattr(given, "shape") else given


def _passed_on(given: Any) -> dict[str, list[Any]]:
    """A dict's other entries come back with its result, each in a list."""
    if not isinstance(given, Mapping):
        return {}
    used = {"sampling_rate", "stride", *(["raw"] if "raw" in given else ["array", "path"])}
    return {name: [value] for name, value in given.items() if name not in used}
