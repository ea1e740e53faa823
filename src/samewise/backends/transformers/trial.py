"""A few steps at load, which show that a model runs at all, and how far it can be batched."""

from contextlib import suppress

import torch

from samewise.backends.runner import EncodedSource, StepPlan
from samewise.backends.transformers.cohort import Batching
from samewise.backends.transformers.forward import ModelCaller
from samewise.backends.transformers.sequences import HeldSequences
from samewise.errors import LoadError, first_line
from samewise.models.ops import ModelDims

_TOLERANCE = 1e-4  # Of the logits' norm: far above rounding, and far below what misplaced padding does.
# For each step, its spans as (sequence, start, tokens). Sequences 2 and 3 are late, and 4 is a fork of 1.
_STEPS = [[(0, 0, 5), (1, 0, 2)], [(1, 2, 1), (2, 0, 3), (3, 0, 3)], [(0, 5, 1), (1, 3, 1), (2, 3, 1), (4, 3, 1)]]


def find_batching(name: str, caller: ModelCaller, dims: ModelDims, most: Batching) -> Batching:
    try:
        alone = _logits(singles := HeldSequences(caller, Batching.NONE), dims)
    except Exception as error:
        raise LoadError(f"{name} does not run on token ids alone ({first_line(error)}). Use another model.") from error
    if alone.shape[1] != dims.vocab_size:
        raise LoadError(
            f"{name} scores {alone.shape[1]} tokens, but its vocab_size is {dims.vocab_size}. "
            "Use a model with one vocabulary."
        )
    if singles.has_rare_cache:  # It may pool its columns in blocks, which padding would shift.
        most = min(most, Batching.EQUAL_LENGTHS)
    for batching in map(Batching, range(most, 0, -1)):
        with suppress(Exception):  # A model may raise any kind on what it was not made for.
            errors = (_logits(HeldSequences(caller, batching), dims) - alone).norm(dim=1)
            if (errors <= _TOLERANCE * alone.norm(dim=1)).all():
                return batching
    return Batching.NONE


def _logits(sequences: HeldSequences, dims: ModelDims) -> torch.Tensor:
    def tokens(sequence: int, start: int, count: int) -> list[int]:
        return [dims.vocab_size * (20 + 7 * sequence + position) // 64 for position in range(start, start + count)]

    rows = []
    for spans in _STEPS:
        plan = StepPlan()
        for sequence, start, count in spans:
            plan.forks += [(1, 4)] * (sequence == 4)
            source = EncodedSource(-1 - (1 if sequence == 4 else sequence), 0, []) if dims.has_encoder else None
            if source and not start:
                plan.encoder.add(source.id, 0, tokens(sequence, 1, 2 + sequence), [])
            plan.decoder.add(sequence, start, tokens(sequence, start, count), [], source)
        by_span = {span: row for some, logits in sequences.run(plan) for span, row in zip(some, logits, strict=True)}
        rows += [by_span[span][-1] for span in sorted(by_span)]
    return torch.stack(rows)
