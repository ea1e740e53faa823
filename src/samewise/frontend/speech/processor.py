"""From a call's recordings and settings to transcribers. Whatever can be refused is refused before anything runs."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from samewise.audio.recording import Recording, scan_at_once
from samewise.audio.sounds import to_sound
from samewise.audio.spectrogram import FRAME_SAMPLES, HOP_SAMPLES, SAMPLE_RATE, Spectrogram
from samewise.decoding.callbacks import CALLBACK_NAMES
from samewise.decoding.request import Request
from samewise.errors import InputError, LoadError, Notice, brief
from samewise.frontend.input_processor import InputProcessor, blaming, read_priorities, with_lora
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.speech.special_tokens import SpecialTokens
from samewise.frontend.speech.transcriber import SpeechModel, Transcriber
from samewise.models.whisper import FRAMES_PER_POSITION, Whisper
from samewise.settings import SamplingParams, Setting
from samewise.settings.explanation import Explanation
from samewise.settings.resolve import ResolvedParams

USUAL_FEATURES = {"sampling_rate": SAMPLE_RATE, "n_fft": FRAME_SAMPLES, "hop_length": HOP_SAMPLES, "dither": 0}
USUAL_FEATURES |= {"padding_value": 0}
_FOR_EACH = ("language", "task", "prompt", "initial_prompt")


class SpeechProcessor:
    def __init__(self, spec: ModelSpec, processor: InputProcessor) -> None:
        family = spec.family
        assert isinstance(family, Whisper)
        _check_features(spec, family.num_mel_bins)
        self._spec, self._processor = spec, processor
        self.spectrogram = Spectrogram(family.num_mel_bins, FRAMES_PER_POSITION * family.max_source_positions)
        self.model = SpeechModel(SpecialTokens(spec), self.spectrogram, spec.max_model_len, family.median_filter_width)

    def process(self, recordings: list[Any], keywords: Mapping[str, Any]) -> list[Transcriber]:
        """The settings come first, since they are quicker to check."""
        requests, transcribers = self.requests(len(recordings), keywords), []
        for index, (given, request) in enumerate(zip(recordings, requests, strict=True)):
            with blaming("Recording", index, len(recordings)):
                transcribers.append(self.transcriber(request, scan_at_once(to_sound(given), self.spectrogram)))
        return transcribers

    def requests(self, count: int, keywords: Mapping[str, Any]) -> list[Request]:
        """For so many recordings: all that their windows have in common, with no source or prompt yet."""
        keywords = dict(keywords)
        if callback := next((name for name in CALLBACK_NAMES if keywords.get(name)), None):
            raise InputError(f"transcribe takes no {callback}. Use suppress_tokens, logit_bias or structured_outputs.")
        priorities = read_priorities(keywords.pop("priority", None), count)
        loras = self._processor.loras_for(keywords.pop("lora_request", None), count)
        lists = {name: keywords.pop(name) for name in _FOR_EACH if isinstance(keywords.get(name), list | tuple)}
        for name, values in lists.items():
            if len(values) != count:
                raise InputError(
                    f"{name} has {len(values)} values for {count} recordings. Give one for all, or one for each."
                )
        made: dict[str, Request] = {}
        requests = []
        for index in range(count):
            own = {name: values[index] for name, values in lists.items()}
            if repr(own) not in made:
                made[repr(own)] = self._request(self._processor.resolve(None, keywords | own, "text"))
            requests.append(with_lora(replace(made[repr(own)], priority=priorities[index]), loras[index]))
        return requests

    def explain(self, prompt: Any, given: SamplingParams | None, keywords: Mapping[str, Any]) -> Explanation:
        """It refuses what `transcribe` would. The prompt is a setting: the text before the speech."""
        keywords = {**keywords, "prompt": prompt}
        self._request(self._processor.resolve(given, keywords, "text"))
        return self._processor.explain(None, given, keywords, "text")

    def transcriber(self, request: Request, recording: Recording) -> Transcriber:
        return Transcriber(self.model, self._processor.seeded(request), recording)

    def _request(self, params: ResolvedParams) -> Request:
        spec, tokens = self._spec, self.model.tokens
        if params.times_tokens and not tokens.alignment_heads:
            raise InputError(
                f"Words are timed by the alignment_heads in generation_config.json, and {spec.name} has none that fit "
                "its layers. Copy them from the model that it was trained from, or use return_timestamps=True."
            )
        if params.condition_on_prev_tokens and tokens.earlier_text is None:
            raise InputError(f"{spec.name} has no token for earlier text. Leave out condition_on_prev_tokens.")
        if params.times_tokens and params.task == "translate":
            params = params.updated(
                Notice("assumed", "A translation's words do not follow the sound, so their times are rough.")
            )
        if spec.options.seed is not None and params.settings["seed"].source == "default":
            params = params.updated(seed=Setting(spec.options.seed, "override"))
        request = self._processor.speech_request(params, self._prompt_ids(params))
        self.model.first_prompt(request, has_timestamps=bool(params.return_timestamps))
        return request

    def _prompt_ids(self, params: ResolvedParams) -> list[int]:
        if not params.prompt:
            return params.prompt_ids or []
        if params.prompt_ids:
            raise InputError(f"There are both {params.cite('prompt')} and prompt_ids. Give only one.")
        tokenizer, marker = self._spec.tokenizer, self.model.tokens.earlier_text
        if marker is None:
            raise InputError(f"{self._spec.name} has no token for earlier text. Leave out the prompt.")
        ids = tokenizer.encode(" " + params.prompt, add_special_tokens=False)
        if special := [token for token in ids if token >= min(tokenizer.special_ids, default=marker)]:
            raise InputError(f"The prompt holds the special token {brief(tokenizer.piece(special[0]))}. Take it out.")
        return [marker, *ids]


def _check_features(spec: ModelSpec, bins: int) -> None:
    """Every published model has these. Many fine-tunes lack the file."""
    files = spec.checkpoint.files
    inner = (files.read_json("processor_config.json") or {}).get("feature_extractor")
    stated = inner if isinstance(inner, dict) else files.read_json("preprocessor_config.json") or {}
    for key, usual in {**USUAL_FEATURES, "feature_size": bins}.items():
        if stated.get(key) not in (None, usual):
            raise LoadError(
                f"The feature extractor of {spec.name} has {key}={brief(stated[key])}, and samewise makes this model's "
                f"features only with {usual}. If that is a mistake, mend its preprocessor_config.json."
            )
