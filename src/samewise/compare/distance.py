"""How far a model's distributions are from the original's, on the prompts and the original's answers to them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samewise._native import SamplerParams
from samewise.backends.registry import load_runner
from samewise.backends.runner import Source, plan_for_one
from samewise.backends.transformers.runner import TransformersRunner
from samewise.compare.baseline import Baseline, Question
from samewise.compare.results import Distance
from samewise.frontend.model_spec import ModelSpec
from samewise.models.ops import Model, Observer, Ops, T

_ROWS_AT_ONCE = 64


class _WithObservedLogits:
    def __init__(self, model: Model, observer: Observer) -> None:
        self._model, self._observer = model, observer
        self.dims, self.tensor_prefix, self.embedding_ties = model.dims, model.tensor_prefix, model.embedding_ties

    def encode(self, ops: Ops[T]) -> None:
        self._model.encode(ops)

    def decode(self, ops: Ops[T]) -> T:
        return self._model.decode(ops)

    def logits(self, ops: Ops[T], hidden: T) -> T:
        ops.observe(logits := self._model.logits(ops, hidden), self._observer)
        return logits


def _load_scorer(baseline: Baseline, spec: ModelSpec) -> Callable[[Question, list[int]], Any]:
    """Gives what `Baseline.all_logits` gives, from our side."""
    rows: list[Any] = []
    model = spec.family and _WithObservedLogits(spec.family, rows.append)
    runner = load_runner(spec.backend, spec.checkpoint, model, spec.dims, spec.options)

    def score(question: Question, output: list[int]) -> Any:
        if isinstance(runner, TransformersRunner):
            return baseline.all_logits(runner.model, question, output)
        history, params = question.history + output, SamplerParams()
        plan, _ = plan_for_one(runner.layout, history, Source(question.token_ids) if spec.dims.has_encoder else None)
        for row in range(len(history)):
            plan.samples.add(row, params, [])
        rows.clear()
        runner.execute(plan)
        return torch.from_numpy(np.concatenate(rows))

    return score


def measure(baseline: Baseline, spec: ModelSpec) -> Distance | None:
    """None if there is no token to predict."""
    score, measured = _load_scorer(baseline, spec), []
    for question, run in zip(baseline.questions, baseline.runs, strict=True):
        answer = run.outputs[0].token_ids
        targets = torch.tensor((question.history + answer)[1:], dtype=torch.long)
        # A model is sure of its own answers, so where it predicts the user's text, the perplexity is that text's.
        counts = torch.arange(len(targets)) < (len(targets) if spec.dims.has_encoder else len(question.history) - 1)
        sides = score(question, answer[:-1]), baseline.all_logits(baseline.model, question, answer[:-1])
        width = min(side.shape[1] for side in sides)  # A converter may drop an embedding's padding.
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            part = slice(start, min(start + _ROWS_AT_ONCE, len(targets)))
            ours, theirs = (side[part, :width].cpu().double().log_softmax(-1) for side in sides)
            losses = (-side.gather(1, targets[part, None])[:, 0] for side in (ours, theirs))
            divergence = (theirs.exp() * (theirs - ours)).sum(-1).clamp(min=0)
            measured.append(torch.stack([divergence, ours.argmax(-1) == theirs.argmax(-1), *losses, counts[part]]))
    if not measured:
        return None
    divergence, is_same, our_losses, their_losses, counted = torch.cat(measured, dim=1)
    perplexities = (losses[counted.bool()].mean().exp().item() for losses in (our_losses, their_losses))
    figures = divergence.mean().item(), divergence.max().item(), is_same.mean().item(), *perplexities
    return Distance(len(divergence), *(figure if math.isfinite(figure) else None for figure in figures))
