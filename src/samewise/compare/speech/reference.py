"""transformers' own `generate` on one recording, with what it takes to run each of its windows again."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import WhisperFeatureExtractor

from samewise.audio.spectrogram import FRAME_SECONDS, SAMPLE_RATE, Floats
from samewise.compare.speech.arguments import call_arguments, check_comparable, config_values
from samewise.compare.speech.decisions import LanguageChoice, WindowSearch
from samewise.compare.speech.transcript import DecodedWindow, TimedText, Transcript
from samewise.models.whisper import FRAMES_PER_POSITION
from samewise.settings.resolve import ResolvedParams


@dataclass(frozen=True)
class ReferenceTranscript(Transcript):
    searches: Sequence[WindowSearch]
    """One for each window."""
    language: LanguageChoice | None
    """None unless it was detected."""


def transcribe_reference(model: Any, tokenizer: Any, samples: Floats, params: ResolvedParams) -> ReferenceTranscript:
    """`model` and `tokenizer` are transformers', and `samples` are mono at 16 kHz."""
    check_comparable(params)
    sizes, own = model.config, copy.copy(model)
    own.generation_config = config = copy.deepcopy(model.generation_config)
    vars(config).update(config_values(params, sizes.max_target_positions))
    watcher = _Watcher(own)
    window_seconds = round(sizes.max_source_positions * FRAMES_PER_POSITION * FRAME_SECONDS)
    extractor = WhisperFeatureExtractor(sizes.num_mel_bins, chunk_length=window_seconds)
    whole = {"truncation": False, "padding": "longest"} if len(samples) > extractor.n_samples else {}

    start = time.perf_counter()
    inputs = extractor(samples, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True, **whole)
    is_long = inputs["input_features"].shape[-1] > extractor.nb_max_frames
    is_multilingual = getattr(config, "is_multilingual", True)
    arguments = call_arguments(params, tokenizer, is_multilingual=is_multilingual, is_long=is_long)
    if "prompt_ids" in arguments:
        arguments["prompt_ids"] = arguments["prompt_ids"].to(model.device)
    # Timing the tokens would leave the model with a slower attention for good.
    attention = sizes._attn_implementation
    try:
        with torch.inference_mode():
            inputs = inputs.to(model.device, model.dtype)
            [segments] = type(model).generate(own, **inputs, **arguments, return_segments=True)["segments"]
    finally:
        sizes._attn_implementation = attention
    seconds = time.perf_counter() - start

    texts = [_timed_text(segment, tokenizer, params) for segment in segments]
    return ReferenceTranscript(watcher.windows, texts, seconds, watcher.searches, watcher.language)


def _timed_text(segment: dict[str, Any], tokenizer: Any, params: ResolvedParams) -> TimedText:
    ids, times = segment["tokens"].tolist(), segment.get("token_timestamps")
    return TimedText(
        round(float(segment["start"]), 2),
        round(float(segment["end"]), 2),
        ids,
        tokenizer.decode(ids, skip_special_tokens=params.skip_special_tokens),
        None if times is None else [round(each, 2) for each in times.tolist()],
    )


class _Watcher:
    """Takes the place of some of a model's methods, to note what passes through them."""

    def __init__(self, model: Any) -> None:
        self._model = copy.copy(model)
        self.windows: list[DecodedWindow] = []
        self.searches: list[WindowSearch] = []
        self.language: LanguageChoice | None = None
        model.detect_language, model.generate_with_fallback = self._detect_language, self._decode_window
        model._retrieve_segment = self._cut_segments

    def _detect_language(self, **given: Any) -> Any:
        tokens = self._model.detect_language(**given)
        features = given["input_features"][..., : given["num_segment_frames"]]
        self.language = LanguageChoice(self._model, features, int(tokens[0]))
        return tokens

    def _decode_window(self, **given: Any) -> Any:
        answer = self._model.generate_with_fallback(**given)
        [output], prompt = answer[1], given["decoder_input_ids"][0].tolist()
        ids = (output["sequences"] if isinstance(output, dict) else output).tolist()[len(prompt) :]
        if isinstance(output, dict):
            # The segments would keep every window's scores and attentions.
            for name in output.keys() - {"sequences", "token_timestamps"}:
                del output[name]
        window = DecodedWindow(int(given["seek"][0]), prompt, ids)
        config, rules = copy.deepcopy(given["generation_config"]), given["logits_processor"] or []
        self.windows.append(window)
        self.searches.append(WindowSearch(self._model, given["segment_input"], window, config, rules))
        return answer

    def _cut_segments(self, **given: Any) -> Any:
        """transformers has times before the window, where a segment opens with a word or a window has no sound."""
        segments, frames_done = self._model._retrieve_segment(**given)
        earliest = self.windows[-1].seek * FRAME_SECONDS
        for segment in segments:
            times = segment.keys() & {"start", "token_timestamps"}
            segment |= {name: segment[name].clamp(min=earliest) for name in times}
        return segments, frames_done
