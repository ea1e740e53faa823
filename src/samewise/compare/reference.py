"""transformers' own `generate`, one unpadded prompt at a time, with the margin of each of its decisions."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch

History = tuple[int, ...]

_JUNK = -1e8  # transformers starts all beams but one at -1e9.


class Output(NamedTuple):
    token_ids: list[int]
    score: float | None


@dataclass(frozen=True)
class Run:
    outputs: list[Output]
    scores: Sequence[Any]
    """For each position and row, after the rules."""
    seconds: float
    beam_margin: float | None = None

    def margin(self, position: int, token: int | None) -> float:
        if self.beam_margin is not None:
            return self.beam_margin
        if token is None or position >= len(self.scores):
            return math.inf
        row = self.scores[position][0]
        margin = float(row.max() - row[token])
        return math.inf if math.isnan(margin) else margin


def generate(
    model: Any, tokenizer: Any, token_ids: list[int], settings: Mapping[str, Any], decoder_ids: list[int] | None = None
) -> Run:
    histories: list[list[History]] = []

    def watch(history: Any, scores: Any) -> Any:
        histories.append(list(map(tuple, history.tolist())))
        return scores

    inputs = {"input_ids": [token_ids], "attention_mask": [[1] * len(token_ids)]}
    if decoder_ids:
        inputs["decoder_input_ids"] = [decoder_ids]
    tensors = {name: torch.tensor(value, device=model.device) for name, value in inputs.items()}
    start = time.perf_counter()
    result = model.generate(
        **tensors,
        **settings,
        tokenizer=tokenizer,
        logits_processor=[watch],
        return_dict_in_generate=True,
        output_scores=True,
    )
    rows = result.sequences[:, len(histories[0][0]) :].tolist()
    seconds = time.perf_counter() - start
    if getattr(result, "beam_indices", None) is None:
        return Run([Output(row, None) for row in rows], result.scores, seconds)
    lengths, scores = (result.beam_indices >= 0).sum(1).tolist(), result.sequences_scores.tolist()
    penalty = settings.get("length_penalty", model.generation_config.length_penalty)
    penalty = 1.0 if penalty is None else penalty
    # Where the rules leave too few sequences, transformers fills up with junk.
    found = zip(rows, lengths, scores, strict=True)
    outputs = [Output(row[:length], score) for row, length, score in found if score * max(length, 1) ** penalty > _JUNK]
    margins = _beam_margins(histories, result.scores, penalty, settings.get("max_new_tokens"))
    return Run(outputs, result.scores, seconds, min(margins, default=math.inf))


def _beam_margins(
    histories: list[list[History]], scores: Sequence[Any], penalty: float, longest: int | None
) -> Iterator[float]:
    """Replays the search from the beams that each step saw. Margins are in units of a beam's sum."""
    width, vocabulary = scores[0].shape
    sums = [0.0] + [-1e9] * (width - 1)
    finished: list[float] = []
    for length, (beams, step) in enumerate(zip(histories, scores, strict=True), 1):
        totals = step + step.new_tensor(sums)[:, None]
        values, indices = totals.flatten().topk(min(8 * width, totals.numel()))
        ranked = [
            ((*beams[i // vocabulary], i % vocabulary), total)
            for total, i in zip(values.tolist(), indices.tolist(), strict=True)
            if total > _JUNK
        ]
        following = histories[length] if length < len(histories) else []
        # The cuts: into the next beams, and into the first `width`, from which alone a beam may finish.
        last_live = max((rank for rank, (beam, _) in enumerate(ranked) if beam in following), default=width - 1)
        yield from (ranked[cut][1] - ranked[cut + 1][1] for cut in {last_live, width - 1} if cut + 1 < len(ranked))

        scale = length**penalty
        if following:
            finished += [total / scale for beam, total in ranked[:width] if beam not in following]
            best_of = dict(reversed(ranked))
            sums = [best_of.pop(beam, -1e9) for beam in following]
        else:
            finished += [total / scale for _, total in ranked[:width]]
        finished.sort(reverse=True)
        yield from ((better - worse) * scale for better, worse in pairwise(finished[: width + 1]))
        del finished[width:]
        if following and len(finished) == width:
            yield from (abs(sums[0] - finished[-1] * hoped**penalty) for hoped in (length, longest or length))
