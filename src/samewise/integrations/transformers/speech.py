"""One call of Whisper's `generate`. transformers goes from window to window, and samewise runs the model on each."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from samewise._native import align_tokens
from samewise.audio.spectrogram import Floats
from samewise.decoding.window import Window
from samewise.errors import GenerationError, InputError
from samewise.frontend.lockstep import LockstepCall
from samewise.integrations.transformers import obstacles
from samewise.integrations.transformers.live_model import LiveModel
from samewise.integrations.transformers.obstacles import ObstacleError, refuse_first
from samewise.integrations.transformers.windows import WindowBatch, next_token_request
from samewise.llm import LLM
from samewise.models.whisper import FRAMES_PER_POSITION

_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer")
_REPLACED = ("detect_language", "_need_fallback", "_retrieve_avg_logprobs", "_extract_token_timestamps")
_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


def generate_speech(live: LiveModel, arguments: dict[str, Any]) -> Any:
    """Raises ObstacleError."""
    live.check()
    refuse_first(obstacles.in_arguments(arguments))
    refuse_first(_in_speech_arguments(live.model, arguments))
    llm = live.engine()
    try:
        with ExitStack() as stack:
            call = _SpeechCall(llm, live.model, stack)
            return WhisperGenerationMixin.generate(call.model, **arguments | {"custom_generate": call.decode})
    except (InputError, GenerationError) as error:
        # transformers has an answer of its own, or its own way to fail.
        raise ObstacleError(f"it refuses the call: {error}") from None


def _in_speech_arguments(model: Any, arguments: Mapping[str, Any]) -> Iterator[str]:
    def asked(name: str) -> Any:
        configs = (arguments.get("generation_config"), model.generation_config)
        values = (arguments.get(name), *(getattr(config, name, None) for config in configs))
        return next((value for value in values if value is not None), None)

    for name in _REPLACED:
        if name in vars(model) or getattr(type(model), name) is not getattr(WhisperGenerationMixin, name):
            yield f"the model has a {name} of its own"
    features = arguments.get("input_features")
    if not isinstance(features, torch.Tensor) or features.dim() != 3 or not features.is_floating_point():
        yield "the call has no batch of input_features"
        return
    if features.shape[1] != model.config.num_mel_bins or not features.numel():
        yield "the input_features do not have the model's shape"
    yield from (f"the call has {name}" for name in _CALLBACKS if arguments.get(name))
    yield from (f"the call has {name}" for name in _OUTPUTS if asked(name))
    has_beams, times_tokens = (asked("num_beams") or 1) > 1, arguments.get("return_token_timestamps")
    if asked("return_dict_in_generate") and (has_beams or times_tokens or asked("logprob_threshold") is not None):
        yield "return_dict_in_generate would give this call beam_indices, scores or attentions"
    if has_beams and times_tokens and len(features) * (asked("num_return_sequences") or 1) > 1:
        yield "under beams, transformers times a batch's tokens with attention from its other rows"


class _SpeechCall:
    """Its `model` is a copy on which every method that would run the layers goes to the engine."""

    def __init__(self, llm: LLM, model: Any, stack: ExitStack) -> None:
        self._llm, self._detection = llm, stack.enter_context(ExitStack())
        self._features: torch.Tensor
        self._batch: WindowBatch
        """Both are of the latest windows."""
        self.model = own = copy.copy(model)
        own.detect_language = self._detect_language
        own._maybe_prepare_encoder_kwargs_for_generation = self._skip_encoder
        own._need_fallback = self._need_fallback
        own._retrieve_avg_logprobs = lambda mean, *_: mean
        own._extract_token_timestamps = self._token_timestamps

    def _detect_language(self, input_features: Any, generation_config: Any, num_segment_frames: int, **_: Any) -> Any:
        """Its requests stay paused, so that the first windows find their sound encoded."""
        if input_features.shape[-1] < num_segment_frames:
            raise ObstacleError("the input_features are shorter than a window")
        start = [generation_config.decoder_start_token_id]
        requests = [next_token_request(self._llm, each[:, :num_segment_frames], start) for each in input_features]
        call = self._detection.enter_context(closing(LockstepCall(self._llm._engine, requests)))
        languages = np.array(sorted(generation_config.lang_to_id.values()))
        return torch.from_numpy(languages[call.logits_after([[]] * len(requests))[:, languages].argmax(1)])

    def _skip_encoder(self, features: Any, model_kwargs: dict[str, Any], *_: Any) -> dict[str, Any]:
        self._features = features
        return {**model_kwargs, "encoder_outputs": BaseModelOutput(torch.empty(len(features), 0, 0))}

    def decode(
        self,
        model: Any,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **model_kwargs: Any,
    ) -> Any:
        """A custom loop. transformers asks for attentions only to time the tokens."""
        model_kwargs.pop("output_attentions", None)
        refuse_first(obstacles.in_prepared_call(generation_config, model_kwargs, None))
        mask, rules = model_kwargs.get("decoder_attention_mask"), [*logits_processor, *stopping_criteria]
        self._batch = WindowBatch(self._llm, self._features, input_ids, mask, generation_config, rules)
        with self._detection:
            return self._batch.decode()

    def _need_fallback(self, tokens: Any, _: Any, index: int, *others: Any) -> Any:
        """Where transformers looks for a window's scores it finds their mean, which the engine has taken."""
        means = [{"scores": _mean_logprob(window)} for window in self._batch.windows]
        return WhisperGenerationMixin._need_fallback(self.model, tokens, means, index, *others)

    def _token_timestamps(
        self, outputs: Any, _: Any, time_precision: float = 0.02, *, num_frames: Any, num_input_ids: int
    ) -> torch.Tensor:
        times = torch.zeros(outputs.sequences.shape)
        if outputs.sequences.shape[1] == num_input_ids + 1:
            return times
        # transformers cuts by slices, twice if all rows are alike, which shows where a window starts past the sound.
        ends = [None] * len(times) if num_frames is None else (num_frames // FRAMES_PER_POSITION).tolist()
        for row, attention in enumerate(self._batch.attention()):
            for _cut in range(2 if len(set(ends)) == 1 else 1):
                attention = attention[..., : ends[row]]
            starts = _starts(attention, self.model.config.median_filter_width)
            times[row, num_input_ids:] = torch.tensor([*starts, starts[-1]], dtype=torch.float64) * time_precision
        return times


def _starts(attention: Floats, filter_width: int) -> list[int]:
    if not attention.size:
        return [-1] * len(attention)  # Where transformers' path through no positions ends.
    if len(attention) > 1 and (attention == attention[0]).all(0).any():
        raise ObstacleError("an alignment head weighs a position alike for all tokens, which transformers makes NaN")
    return align_tokens(np.ascontiguousarray(attention), filter_width)


def _mean_logprob(window: Window) -> float | None:
    assert window.attempt
    return window.attempt.avg_logprob
