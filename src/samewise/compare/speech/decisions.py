"""The reference's decisions, for the judge. Margins are worked out on demand, since an hour's scores would not fit."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation.logits_process import WhisperNoSpeechDetection, WhisperTimeStampLogitsProcessor

from samewise.compare.reference import History, Output, Run, watch
from samewise.compare.speech.transcript import DecodedWindow


class LanguageChoice:
    """Its output is the one token of the language."""

    def __init__(self, model: Any, features: Any, token: int) -> None:
        self._model, self._features, self.outputs = model, features, [Output([token], None)]

    def margin(self, token_ids: list[int], position: int) -> float:
        config = self._model.generation_config
        if token_ids[position] not in config.lang_to_id.values():
            return math.inf
        start = torch.tensor([[config.decoder_start_token_id]], device=self._model.device)
        with torch.inference_mode():
            logits = self._model(input_features=self._features, decoder_input_ids=start, use_cache=False).logits[0, -1]
        return float(logits[self.outputs[0].token_ids[0]] - logits[token_ids[position]])


class WindowSearch:
    def __init__(self, model: Any, features: Any, window: DecodedWindow, config: Any, rules: Sequence[Any]) -> None:
        self._model, self._features, self._prompt, self._config = model, features, window.prompt_ids, config
        self._rules = [copy.copy(rule) for rule in rules if not isinstance(rule, WhisperNoSpeechDetection)]
        self.outputs = [Output(window.token_ids, None)]

    def margin(self, token_ids: list[int], position: int) -> float:
        """The search's own, or else that of the timestamp rule, if its other choice would have led to these tokens."""
        leads: dict[History, float] = {}
        run = self._run(leads, None)
        margin = run.margin(token_ids, position)
        # Under beams, a choice for any beam can change the race.
        history = min(leads, key=leads.__getitem__, default=None) if run.beam_steps else tuple(token_ids[:position])
        if history not in leads or leads[history] >= margin:
            return margin
        other = self._run({}, history)
        is_ours = any(output.token_ids == token_ids for output in other.outputs)
        return min(margin, max(leads[history], 0 if is_ours else other.margin(token_ids, position)))

    def _run(self, leads: dict[History, float], overturned: History | None) -> Run:
        config, model = copy.deepcopy(self._config), self._model
        config.output_attentions = False
        rules = [
            _TimestampChoice(rule, leads, overturned) if isinstance(rule, WhisperTimeStampLogitsProcessor) else rule
            for rule in self._rules
        ]
        prompt = torch.tensor([self._prompt], device=model.device)
        inputs = {"decoder_input_ids": prompt, "suppress_tokens": None, "begin_suppress_tokens": None}

        def search(logits_processor: list[Any], **outputs: bool) -> Any:
            config.update(**outputs)
            generate = partial(GenerationMixin.generate, model, self._features, config)
            return generate(logits_processor=logits_processor, **inputs)

        longest = config.max_new_tokens or config.max_length - len(self._prompt)
        return watch(search, rules, config.length_penalty, longest)


class _TimestampChoice:
    """The timestamp rule bans text where all timestamps together are likelier than any other token.

    This notes by how much either side leads after each history, and decides the other way after `overturned`.
    """

    def __init__(self, rule: Any, leads: dict[History, float], overturned: History | None) -> None:
        self._rule, self._leads, self._overturned = copy.copy(rule), leads, overturned
        self._rule._detect_timestamp_from_logprob = False

    def __call__(self, histories: Any, scores: Any) -> Any:
        scores, first = self._rule(histories, scores), self._rule.timestamp_begin
        logprobs = scores.log_softmax(-1)
        leads = logprobs[:, first:].logsumexp(-1) - logprobs[:, :first].max(-1).values
        outputs = map(tuple, histories[:, self._rule.begin_index :].tolist())
        for row, (history, lead) in enumerate(zip(outputs, leads.tolist(), strict=True)):
            if math.isfinite(lead):
                self._leads[history] = abs(lead)
            if (lead > 0) != (history == self._overturned):
                scores[row, :first] = -math.inf
        return scores
