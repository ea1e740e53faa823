"""A window of each of a batch's recordings, once transformers has prepared them, as requests for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from queue import SimpleQueue
from typing import Any

import numpy as np
import torch
from transformers.generation import logits_process as processors

from samewise.audio.spectrogram import Floats
from samewise.backends.runner import Source
from samewise.decoding.request import Request, TimestampRule
from samewise.decoding.sequence import Sequence as Decoded
from samewise.decoding.window import Window
from samewise.engine.sequence_group import EngineOutput, SequenceGroup
from samewise.frontend.waiting import next_in
from samewise.integrations.transformers.batch import PaddedBatch
from samewise.integrations.transformers.in_engine import as_output, engine_settings, filler, foreign_rule, padded
from samewise.integrations.transformers.obstacles import ObstacleError
from samewise.llm import LLM
from samewise.models.whisper import FRAMES_PER_POSITION
from samewise.settings import Setting

_WHISPERS = (processors.WhisperTimeStampLogitsProcessor, processors.WhisperNoSpeechDetection)
# They would take the pad tokens before a prompt for text.
_READ_PADDING = ("no_repeat_ngram_size", "bad_words_ids", "sequence_bias")


def next_token_request(llm: LLM, features: torch.Tensor, prompt_ids: list[int]) -> Request:
    """`features` are one window's, as bins by frames."""
    return replace(_request(llm, {"max_tokens": 1}), source=_source(features), prompt_ids=prompt_ids)


def _request(llm: LLM, settings: Mapping[str, Any]) -> Request:
    params = llm._processor.resolve(None, {**settings, "detokenize": None}, "text")
    own = {"detokenize": False, "logprobs_mode": "untempered_logprobs" if params.measures_windows else "raw_logprobs"}
    return llm._processor.speech_request(params.updated(**_as_settings(own)), [])


def _as_settings(values: Mapping[str, Any]) -> dict[str, Setting]:
    return {name: Setting(value, "request") for name, value in values.items()}


def _source(features: torch.Tensor) -> Source:
    frames = features.detach().float().T.contiguous().numpy()
    return Source([], frames.reshape(len(frames) // FRAMES_PER_POSITION, -1))


class WindowBatch:
    def __init__(self, llm: LLM, features: Any, input_ids: Any, mask: Any, config: Any, rules: Sequence[Any]) -> None:
        """`input_ids` and their `mask` have a row for each beam. `rules` are the processors and the criteria."""
        self._llm, self._config, self._input_ids = llm, config, input_ids[:: config.num_beams]
        if lacking := foreign_rule(rule for rule in rules if not isinstance(rule, _WHISPERS)):
            raise ObstacleError(f"it has no {lacking} for Whisper")
        if config.num_beams > 1 and (config.num_beam_groups or 1) > 1:
            raise ObstacleError("it has no diverse beams for Whisper")
        if config.max_length > llm.model_info.max_model_len:
            raise ObstacleError("the call may go beyond max_model_len")
        if not 0 <= input_ids.min() <= input_ids.max() < llm.model_info.vocab_size:
            raise ObstacleError("a prompt has an id that the model lacks")
        by_type = {type(rule): rule for rule in rules}
        self._silence = by_type.get(processors.WhisperNoSpeechDetection)
        prompts = self._unpadded(mask)
        pairs = [{"encoder_prompt": own, "decoder_prompt": ids} for own, ids in zip(features, prompts, strict=True)]
        batch = PaddedBatch(input_ids, config.num_beams, pairs, is_padded=False)
        request = _request(llm, engine_settings(llm, batch, config) | _speech_settings(config, by_type))
        heads = list(map(tuple, config.alignment_heads)) if config.return_token_timestamps else []
        request = replace(request, timestamps=_timestamp_rule(by_type), alignment_heads=heads)
        seeds = torch.randint(1 << 62, (len(prompts),)).tolist() if config.do_sample else [0] * len(prompts)
        self.windows = [
            self._window(replace(request, source=_source(own), prompt_ids=prompt), seed)
            for own, prompt, seed in zip(features, prompts, seeds, strict=True)
        ]

    def decode(self) -> Any:
        """What transformers' own loop returns, without scores or attentions."""
        outputs = [sequence.token_ids for sequence in self._run(self.windows)]
        if self._silence:
            # A window weighs silence only if its text is unsure, and only then does transformers look.
            self._silence._no_speech_prob = [window.no_speech_prob or 0.0 for window in self.windows]
        return as_output(self._llm, self._config, padded(self._input_ids, outputs, self._config))

    def attention(self) -> list[Floats]:
        """For each window, tokens by heads by positions.

        transformers goes on feeding pad tokens to a row that has ended, and their attention moves its other times.
        """
        sequences = list(map(_sequence_of, self.windows))
        longest = max(len(sequence.token_ids) for sequence in sequences)
        short = [row for row, sequence in enumerate(sequences) if len(sequence.token_ids) < longest]
        paddings = self._run([self._padding_of(self.windows[row], longest) for row in short])
        rows = [sequence.attention[1:] for sequence in sequences]
        for row, padding in zip(short, paddings, strict=True):
            rows[row] += padding.attention
        return [np.stack(own).reshape(len(own), len(self._config.alignment_heads), -1) for own in rows]

    def _unpadded(self, mask: Any) -> list[list[int]]:
        """Earlier text is padded on the left, and transformers counts the positions from its first token."""
        prompts: list[list[int]] = self._input_ids.tolist()
        if mask is None or mask.all():
            return prompts
        masks = mask[:: self._config.num_beams].bool().tolist()
        if any(own != sorted(own) or not own[-1] for own in masks):
            raise ObstacleError("the decoder_attention_mask hides more than the start of a prompt")
        if rule := next((name for name in _READ_PADDING if getattr(self._config, name)), None):
            raise ObstacleError(f"the decoder's prompts are padded, and {rule} would read the padding")
        return [prompt[own.index(True) :] for prompt, own in zip(prompts, masks, strict=True)]

    def _window(self, request: Request, seed: int) -> Window:
        request = replace(request, params=request.params.updated(**_as_settings({"seed": seed})))
        if not self._silence:
            return Window(request, 0, 0, [], None)
        if (opening := self._silence.start_of_trans_offset) == 1:
            raise ObstacleError("it has no no_speech_threshold for a prompt of one token")
        return Window(request, len(request.prompt_ids) - opening, 0, [], self._silence.no_speech_token)

    def _padding_of(self, window: Window, longest: int) -> Window:
        done, own = _sequence_of(window).token_ids, window.request
        settings = {"max_tokens": longest - len(done), "allowed_token_ids": [filler(self._config)]}
        request = _request(self._llm, settings)
        prompt = own.prompt_ids + done
        request = replace(request, source=own.source, prompt_ids=prompt, alignment_heads=own.alignment_heads)
        return Window(request, 0, 0, [], None)

    def _run(self, windows: Sequence[Window]) -> list[Decoded]:
        inbox, engine, call_key = SimpleQueue[EngineOutput](), self._llm._engine, object()
        groups = [SequenceGroup(window.request, inbox.put, searches=window.searches()) for window in windows]
        for group in groups:
            group.call_key = call_key
        try:
            engine.submit(groups)
            for _ in groups:
                if error := next_in(inbox).error:
                    raise error
        except BaseException:
            engine.abort(groups)
            raise
        return list(map(_sequence_of, windows))


def _sequence_of(window: Window) -> Decoded:
    assert window.attempt
    return window.attempt.sequence


def _speech_settings(config: Any, rules: Mapping[type, Any]) -> dict[str, Any]:
    """Whisper takes the suppressed tokens out of its config, and keeps them in processors."""
    settings = {name: getattr(config, name, None) for name in ("logprob_threshold", "no_speech_threshold")}
    if rule := rules.get(processors.SuppressTokensLogitsProcessor):
        settings["suppress_tokens"] = rule.suppress_tokens.tolist()
    if rule := rules.get(processors.SuppressTokensAtBeginLogitsProcessor):
        settings["begin_suppress_tokens"] = rule.begin_suppress_tokens.tolist()
    return settings


def _timestamp_rule(rules: Mapping[type, Any]) -> TimestampRule | None:
    if not (rule := rules.get(processors.WhisperTimeStampLogitsProcessor)):
        return None
    if not rule._detect_timestamp_from_logprob or not isinstance(rule.eos_token_id, int):
        raise ObstacleError("the generation config changes the timestamp rule")
    return TimestampRule(rule.timestamp_begin, rule.eos_token_id, rule.max_initial_timestamp_index)
