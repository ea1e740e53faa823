"""The general way: transformers' own processors and criteria decode the whole batch, on logits from the engine."""

import copy
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutput

from samewise import _native
from samewise.backends.runner import SampleRequests
from samewise.decoding.logits import lone_thread
from samewise.errors import GenerationError, InputError
from samewise.frontend.lockstep import LockstepCall
from samewise.integrations.transformers.batch import PaddedBatch
from samewise.integrations.transformers.in_engine import as_output
from samewise.integrations.transformers.obstacles import ObstacleError
from samewise.llm import LLM
from samewise.settings import SamplingParams


def decode_in_lockstep(
    llm: LLM,
    model: Any,
    batch: PaddedBatch,
    config: Any,
    processors: Any,
    criteria: Any,
    streamer: Any,
    seeds: Sequence[int] | None,
    has_own_processors: bool,
) -> Any:
    try:
        params = SamplingParams(**batch.framing(config), n=batch.width, do_sample=True, seed=0)
        call = LockstepCall(llm._engine, llm._generate_requests(batch.prompts, params, {}))
    except InputError as error:
        raise ObstacleError(f"it refuses the call: {error.reason or error}") from None

    returns_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    rows = _EngineRows(call, batch, are_all_read=has_own_processors or returns_scores)
    draws = _KeyedDraws(seeds, batch) if seeds else None
    with closing(call):
        if config.num_beams > 1:
            return _search_beams(model, rows, batch, config, processors, criteria, draws)
        sequences, records = _sample(rows, batch, config, processors, criteria, streamer, draws)
    return as_output(llm, config, sequences, **records)


class _EngineRows:
    def __init__(self, call: LockstepCall, batch: PaddedBatch, *, are_all_read: bool) -> None:
        self._call, self._batch, self._are_all_read = call, batch, are_all_read

    def logits_after(self, ids: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(self._call.logits_after(ids[:, self._batch.prompt_length :].tolist()))

    def end(self, is_over: torch.Tensor) -> None:
        """A prompt whose rows are all over needs no more logits, unless the caller gets to see them."""
        if not self._are_all_read:
            self._call.drop(is_over.view(-1, self._batch.width).all(1).nonzero().flatten().tolist())


class _KeyedDraws:
    """Draws as the engine does, so that a callback or a streamer does not change a sample."""

    def __init__(self, seeds: Sequence[int], batch: PaddedBatch) -> None:
        self._seeds, self._batch, self._device = seeds, batch, lone_thread()

    def draw(self, scores: torch.Tensor, length: int, count: int) -> list[_native.SampleResult]:
        """For each row, `count` tokens without replacement. `length` is that of the rows so far."""
        samples, width = SampleRequests(), self._batch.width
        for seed in self._seeds:
            params = _native.SamplerParams(do_sample=True, seed=seed, num_candidates=count)
            for stream in range(width):
                samples.add(0, params, [0] * (length - self._batch.prompt_length), stream)
        given, unused = scores.float().contiguous().numpy(), np.zeros((1, scores.shape[1]), np.float32)
        return _native.sample(self._device, unused, samples, 0, [0] * len(samples), given)

    def tokens(self, scores: torch.Tensor, length: int) -> torch.Tensor:
        results = self.draw(scores, length, 1)
        if scores.isnan().any() or not all(result.candidates for result in results):
            raise GenerationError("No token can be drawn: the scores are NaN or infinite, or every token is banned.")
        return torch.tensor([result.candidates[0].token for result in results])

    def keep_drawn(self, sums: torch.Tensor, length: int, count: int) -> torch.Tensor:
        """Of each prompt's continuations, over all its beams, only `count` drawn ones stay above minus infinity."""
        width = self._batch.width
        results, kept = self.draw(sums.view(len(sums) * width, -1), length, count), torch.full_like(sums, -torch.inf)
        for prompt in range(len(sums)):
            drawn = _native.top_candidates(results[prompt * width : (prompt + 1) * width], count)
            places = [beam * (sums.shape[1] // width) + candidate.token for beam, candidate in drawn]
            kept[prompt, places] = sums[prompt, places]
        return kept


def _sample(
    rows: _EngineRows,
    batch: PaddedBatch,
    config: Any,
    processors: Any,
    criteria: Any,
    streamer: Any,
    draws: _KeyedDraws | None,
) -> tuple[torch.Tensor, dict[str, tuple[torch.Tensor, ...]]]:
    """Greedy decoding and sampling. Returns the sequences, and the scores and logits that were asked for."""
    ids, is_over = batch.input_ids, torch.zeros(len(batch.input_ids), dtype=torch.bool)
    asked = [
        name for name in ("scores", "logits") if config.return_dict_in_generate and getattr(config, f"output_{name}")
    ]
    records: dict[str, tuple[torch.Tensor, ...]] = dict.fromkeys(asked, ())
    # Without an EOS, transformers lets a row that has stopped write on.
    pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    if streamer is not None:
        streamer.put(ids)
    while not is_over.all():
        logits = rows.logits_after(ids)
        step = {"logits": logits, "scores": processors(ids, logits)}
        records = {name: (*earlier, step[name]) for name, earlier in records.items()}
        tokens = draws.tokens(step["scores"], ids.shape[1]) if draws else step["scores"].argmax(-1)
        tokens = torch.where(is_over, config._pad_token_tensor, tokens) if pads else tokens
        ids = torch.cat([ids, tokens[:, None]], 1)
        is_over |= criteria(ids, records.get("scores"))
        rows.end(is_over & pads)
        if streamer is not None:
            streamer.put(tokens)
    if streamer is not None:
        streamer.end()
    return ids, records


def _search_beams(
    model: Any,
    rows: _EngineRows,
    batch: PaddedBatch,
    config: Any,
    processors: Any,
    criteria: Any,
    draws: _KeyedDraws | None,
) -> Any:
    """transformers' beam search, on a stand-in for the model. Without a cache, it gives that every row whole."""

    def forward(input_ids: Any = None, decoder_input_ids: Any = None, **_: Any) -> Any:
        ids = input_ids if decoder_input_ids is None else decoder_input_ids
        return CausalLMOutput(logits=rows.logits_after(ids)[:, None])

    def goes_on(can_improve: Any, is_finished: Any, *others: Any) -> Any:
        rows.end(is_finished & (~can_improve | (config.early_stopping is True)))
        return model._beam_search_has_unfinished_sequences(can_improve, is_finished, *others)

    def continuations(draws: _KeyedDraws, accumulated_log_probs: Any, **given: Any) -> Any:
        kept = draws.keep_drawn(accumulated_log_probs, given["cur_len"], given["beams_to_keep"])
        return model._get_top_k_continuations(kept, **given | {"do_sample": False})

    stand_in, config = copy.copy(model), copy.copy(config)
    stand_in.forward, config.prefill_chunk_size = forward, None
    stand_in._beam_search_has_unfinished_sequences = goes_on
    if draws:
        stand_in._get_top_k_continuations = partial(continuations, draws)
    return stand_in._beam_search(batch.input_ids, processors, criteria, config, use_cache=False, encoder_outputs={})
