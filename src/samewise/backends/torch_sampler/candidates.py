"""From a block of logits to its candidates and their logprobs, as in csrc/sampler/sampler.cpp."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from samewise._native import Candidate, LogprobsMode, SampleFailure, SampleResult
from samewise.backends.torch_sampler.block import RequestBlock
from samewise.backends.torch_sampler.filters import apply_filters
from samewise.backends.torch_sampler.noise import gumbel_noise
from samewise.backends.torch_sampler.params import DeviceParams
from samewise.backends.torch_sampler.rules import apply_rules
from samewise.backends.torch_sampler.scores import best_tokens, log_softmax, ranks

Candidates = dict[str, Tensor]
"""A row for each request, and as many columns as any needs. A field that none asks for is left out."""

_OF_SCORES = (LogprobsMode.processed_logprobs, LogprobsMode.untempered_logprobs)


def choose_tokens(block: RequestBlock) -> Candidates:
    scores = block.logits.clone()
    _normalize_rows(block, scores, block.rows_where(lambda each: each.is_beam_search))
    apply_rules(block, scores)
    if block.rows_where(lambda each: each.temperature != 1):
        scores /= block.column(lambda each: each.temperature if each.do_sample or each.renormalize_logits else 1)
    apply_filters(block, scores)
    _normalize_rows(block, scores, block.rows_where(lambda each: each.renormalize_logits))
    keys = scores
    if block.rows_where(lambda each: each.do_sample):
        keys = torch.where(block.column(lambda each: each.do_sample, bool), scores + gumbel_noise(block), scores)

    tokens = best_tokens(keys, min(max(each.num_candidates for each in block.params), block.vocab_size))
    best_keys = keys.gather(1, tokens)
    so_far = block.send([[block.requests.beam_scores[index]] for index in block.indices], np.float32)
    found = {
        "tokens": tokens,
        "counts": (best_keys > -math.inf).sum(1) * (_are_finite(block.logits) & best_keys[:, 0].isfinite()),
        "beam_scores": so_far + scores.gather(1, tokens),
        "sort_keys": so_far + best_keys,
    }
    if not block.rows_where(lambda each: each.computes_logprobs):
        return found
    measured = _tempered_logits(block)
    if block.rows_where(lambda each: each.logprobs_mode in _OF_SCORES):
        factor = block.column(lambda each: _temperature_in(each, LogprobsMode.untempered_logprobs))
        is_of_scores = block.column(lambda each: each.logprobs_mode in _OF_SCORES, bool)
        measured = torch.where(is_of_scores, scores * factor, measured)
    return found | _logprobs(block, measured, tokens)


def score_targets(block: RequestBlock) -> Candidates:
    """No rule applies to a token that is given."""
    tokens = block.send([[block.requests.targets[index]] for index in block.indices])
    found = {"tokens": tokens, "counts": _are_finite(block.logits).long()}
    return found | _logprobs(block, _tempered_logits(block), tokens)


def read_results(params: list[DeviceParams], found: Candidates, *, are_targets: bool) -> Iterator[SampleResult | None]:
    """From a copy on the host. None where there is no candidate, of which the host's sampler can tell the cause."""
    lists = {name: tensor.tolist() for name, tensor in found.items()}
    zeros = [[0] * found["tokens"].shape[1]] * len(params)
    for row, each in enumerate(params):
        has_logprobs = are_targets or each.computes_logprobs
        num_top = each.logprobs if has_logprobs else -1
        columns = (
            lists["tokens"][row][: min(lists["counts"][row], each.num_candidates)],
            (lists["logprobs"] if has_logprobs else zeros)[row],
            (lists["ranks"] if num_top >= 0 else zeros)[row],
            lists.get("beam_scores", zeros)[row],
            lists.get("sort_keys", zeros)[row],
        )
        top = (lists["top_tokens"][row], lists["top_logprobs"][row], range(1, num_top + 1)) if num_top > 0 else ()
        candidates = list(map(Candidate, *columns))
        top_logprobs = list(map(Candidate, *top)) if top else []
        yield SampleResult(SampleFailure.none, candidates, top_logprobs) if candidates else None


def _normalize_rows(block: RequestBlock, scores: Tensor, rows: list[int]) -> None:
    if rows:
        chosen = block.send(rows)
        scores[chosen] = log_softmax(scores[chosen])


def _are_finite(logits: Tensor) -> Tensor:
    return logits.amin(1).isfinite() & logits.amax(1).isfinite()


def _temperature_in(params: DeviceParams, mode: LogprobsMode) -> float:
    return params.temperature if params.logprobs_mode is mode else 1.0


def _tempered_logits(block: RequestBlock) -> Tensor:
    if not block.rows_where(lambda each: _temperature_in(each, LogprobsMode.temperature_logprobs) != 1):
        return block.logits
    return block.logits / block.column(lambda each: _temperature_in(each, LogprobsMode.temperature_logprobs))


def _logprobs(block: RequestBlock, scores: Tensor, tokens: Tensor) -> Candidates:
    logprobs, most = log_softmax(scores), max(each.logprobs for each in block.params)
    found = {"logprobs": logprobs.gather(1, tokens)}
    if most >= 0:
        found["ranks"] = ranks(scores, tokens)
    if most > 0:
        found["top_tokens"] = best_tokens(scores, min(most, block.vocab_size))
        found["top_logprobs"] = logprobs.gather(1, found["top_tokens"])
    return found
