"""Callbacks for transformers' `generate` that depend on all that they are given."""

import torch


class Ripple:
    """Moves each score by the row's last token and its length."""

    def __call__(self, input_ids, scores):
        phase = input_ids[:, -1:] * 0.37 + input_ids.shape[1]
        return scores + 2 * torch.sin(torch.arange(scores.shape[1]) + phase)


class SumIsDivisible:
    def __init__(self, divisor):
        self.divisor = divisor

    def __call__(self, input_ids, scores, **_):
        return input_ids.sum(1) % self.divisor == 0


def allowing(vocabulary, offset=0):
    """A prefix_allowed_tokens_fn. It leaves enough tokens for any number of beams here."""
    return lambda batch_id, ids: list(range((batch_id + offset + int(ids[-1])) % 3, vocabulary, 3))
