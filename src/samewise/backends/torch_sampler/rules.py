"""The common rules of csrc/sampler/rules.cpp, in its order. Each changes the scores in place."""

import math
from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from samewise.backends.torch_sampler.block import RequestBlock
from samewise.backends.torch_sampler.params import DeviceParams, Ids


def apply_rules(block: RequestBlock, scores: Tensor) -> None:
    flat = scores.view(-1)
    _add_logit_bias(block, flat)
    _penalize_repetition(block, flat)
    _penalize_presence_and_frequency(block, flat)
    for size in sorted({params.no_repeat_ngram_size for params in block.params} - {0}):
        _ban_ngrams(block, flat, size)
    _apply_bans_and_masks(block, scores)


def _add_logit_bias(block: RequestBlock, flat: Tensor) -> None:
    if biases := {
        row: np.array(block.params[row].logit_bias) for row in block.rows_where(lambda each: each.logit_bias)
    }:
        places = block.places({row: [pairs[:, 0]] for row, pairs in biases.items()})
        flat[places] += block.send(np.concatenate([pairs[:, 1] for pairs in biases.values()]), np.float32)


def _penalize_repetition(block: RequestBlock, flat: Tensor) -> None:
    """A token that comes twice is given the same new score twice."""
    if rows := block.rows_where(lambda each: each.repetition_penalty != 1):
        places = block.places({row: [block.params[row].distinct_prompt, block.output(row)] for row in rows})
        penalty = block.column(lambda each: each.repetition_penalty)[places // block.vocab_size, 0]
        seen = flat[places]
        flat[places] = torch.where(seen < 0, seen * penalty, seen / penalty)


def _penalize_presence_and_frequency(block: RequestBlock, flat: Tensor) -> None:
    if rows := block.rows_where(lambda each: each.presence_penalty or each.frequency_penalty):
        places = block.places({row: [block.output(row)] for row in rows})
        counts = torch.zeros_like(flat, dtype=torch.int32)
        counts.index_add_(0, places, torch.ones_like(places, dtype=torch.int32))
        frequency = block.column(lambda each: each.frequency_penalty)[places // block.vocab_size, 0]
        presence = block.column(lambda each: each.presence_penalty)[places // block.vocab_size, 0]
        flat[places] -= frequency * counts[places] + presence


def _ban_ngrams(block: RequestBlock, flat: Tensor, size: int) -> None:
    rows = block.rows_where(lambda each: each.no_repeat_ngram_size == size)
    histories = [np.concatenate([block.params[row].prompt, block.output(row)]) for row in rows]
    padding, width = block.vocab_size, max(size, *map(len, histories))
    padded = np.full((len(rows), width), padding)
    for line, history in zip(padded, histories, strict=True):
        line[width - len(history) :] = history
    tokens = block.send_tokens(padded)
    ngrams, ending = tokens.unfold(1, size, 1), tokens[:, None, width - size + 1 :]
    would_repeat = (ngrams[..., :-1] == ending).all(2) & (ngrams[..., 0] != padding)
    places = block.send(rows)[:, None] * block.vocab_size + ngrams[..., -1].clamp(max=padding - 1)
    ceilings = torch.full_like(places, math.inf, dtype=flat.dtype).masked_fill_(would_repeat, -math.inf)
    flat.scatter_reduce_(0, places.flatten(), ceilings.flatten(), "amin")


def _apply_bans_and_masks(block: RequestBlock, scores: Tensor) -> None:
    """A forced token overrides the bans and the masks, but not a suppression."""
    banned, forced, suppressed = (defaultdict[int, list[Ids]](list) for _ in range(3))
    masks, size = {}, -(-block.vocab_size // 8)
    for row, (params, generated) in enumerate(zip(block.params, block.num_generated, strict=True)):
        if len(params.bad_words_ids):
            banned[row].append(params.bad_words_ids)
        if generated < params.min_tokens:
            banned[row].append(params.all_stop_token_ids)
        if len(params.suppress_tokens):
            suppressed[row].append(params.suppress_tokens)
        if len(params.begin_suppress_tokens) and generated == int(_forces_first(params)):
            suppressed[row].append(params.begin_suppress_tokens)
        if (tokens := _forced_tokens(params, generated)) is not None:
            forced[row].append(tokens)
            masks[row] = _as_mask(tokens, size)
            continue
        if mask := block.requests.masks[block.indices[row]]:
            masks[row] = np.frombuffer(mask, np.uint8, size)
        if len(params.allowed_token_ids):
            allowed = _as_mask(params.allowed_token_ids, size)
            masks[row] = allowed & masks.get(row, allowed)
    for chosen, score in ((banned, -math.inf), (forced, 0.0), (suppressed, -math.inf)):
        if chosen:
            scores.view(-1).index_fill_(0, block.places(chosen), score)
    if masks:
        rows, packed = block.send(list(masks)), block.send(list(masks.values()), np.uint8)
        bits = (packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=scores.device)) & 1
        scores[rows] = scores[rows].masked_fill_(bits.flatten(1)[:, : block.vocab_size] == 0, -math.inf)


def _forces_first(params: DeviceParams) -> bool:
    return len(params.forced_bos) > 0 and len(params.prompt) == 1


def _forced_tokens(params: DeviceParams, generated: int) -> Ids | None:
    if len(params.forced_eos) and generated + 1 == params.max_tokens:
        return params.forced_eos
    return params.forced_bos if generated == 0 and _forces_first(params) else None


def _as_mask(tokens: Ids, size: int) -> NDArray[np.uint8]:
    is_allowed = np.zeros(8 * size, bool)
    is_allowed[tokens] = True
    return np.packbits(is_allowed, bitorder="little")
