"""transformers' own `generate`, one unpadded prompt at a time, with the margin of each of its decisions."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from samewise.backends.transformers.positions import dynamic_ropes, forget_lengths

History = tuple[int, ...]

_JUNK = -1e8  # transformers starts all beams but one at -1e9.
_ROUNDING = 1e-6  # Of one float32 addition, with room to spare.


class Output(NamedTuple):
    token_ids: list[int]
    score: float | None


class _BeamStep(NamedTuple):
    """Margins are in units of a beam's sum."""

    beams: list[History]
    """Their generated tokens, before the step."""
    sums: list[float]
    to_go_on: float
    to_finish: float
    """The lowest sums that did."""
    narrowest: float


@dataclass(frozen=True)
class Run:
    outputs: list[Output]
    scores: Sequence[Any]
    """For each position and row, after the rules."""
    seconds: float
    beam_steps: Sequence[_BeamStep] = ()

    def margin(self, token_ids: list[int], position: int) -> float:
        if self.beam_steps:
            return self._beam_margin(token_ids)
        if position >= min(len(token_ids), len(self.scores)):
            return math.inf
        row = self.scores[position][0]
        margin = float(row.max() - row[token_ids[position]])
        return math.inf if math.isnan(margin) else margin

    def _beam_margin(self, token_ids: list[int]) -> float:
        """A close decision can change all that follows, but it excuses only a sequence that was still in the race."""
        narrowest = math.inf
        for length, (step, scores) in enumerate(zip(self.beam_steps, self.scores, strict=True)):
            prefix = tuple(token_ids[:length])
            if length >= len(token_ids) or prefix not in step.beams:
                return narrowest
            row, is_last = step.beams.index(prefix), length + 1 == len(token_ids)
            deficit = (
                (step.to_finish if is_last else step.to_go_on) - step.sums[row] - float(scores[row][token_ids[length]])
            )
            if not deficit <= _ROUNDING * max(1, abs(step.to_finish)):
                return min(narrowest, deficit)
            narrowest = min(narrowest, *(later.narrowest for later in (self.beam_steps if is_last else [step])))
        return narrowest


class _Histories(list[list[History]]):
    """A logits processor that only notes what each step saw. transformers inspects a plain function far more slowly."""

    def __call__(self, history: Any, scores: Any) -> Any:
        self.append(list(map(tuple, history.tolist())))
        return scores


def generate(
    model: Any, tokenizer: Any, token_ids: list[int], settings: Mapping[str, Any], decoder_ids: list[int] | None = None
) -> Run:
    inputs = {"input_ids": [token_ids], "attention_mask": [[1] * len(token_ids)]}
    if decoder_ids:
        inputs["decoder_input_ids"] = [decoder_ids]
    tensors = {name: torch.tensor(value, device=model.device) for name, value in inputs.items()}
    forget_lengths(dynamic_ropes(model))
    penalty = settings.get("length_penalty", model.generation_config.length_penalty)
    search = partial(model.generate, **tensors, **settings, tokenizer=tokenizer)
    return watch(search, [], 1.0 if penalty is None else penalty, settings.get("max_new_tokens"))


def watch(search: Callable[..., Any], rules: Sequence[Any], penalty: float, longest: int | None) -> Run:
    """`search` is a `generate` with its arguments, among them that length penalty and that most of new tokens."""
    histories, start = _Histories(), time.perf_counter()
    with torch.inference_mode():
        result = search(logits_processor=[*rules, histories], return_dict_in_generate=True, output_scores=True)
    rows = result.sequences[:, len(histories[0][0]) :].tolist()
    seconds = time.perf_counter() - start
    if getattr(result, "beam_indices", None) is None:
        return Run([Output(row, None) for row in rows], result.scores, seconds)
    lengths, scores = (result.beam_indices >= 0).sum(1).tolist(), result.sequences_scores.tolist()
    # Where the rules leave too few sequences, transformers fills up with junk.
    found = zip(rows, lengths, scores, strict=True)
    outputs = [Output(row[:length], score) for row, length, score in found if score * max(length, 1) ** penalty > _JUNK]
    steps = _replay(histories, result.scores, penalty, longest)
    return Run(outputs, result.scores, seconds, list(steps))


def _replay(
    histories: list[list[History]], scores: Sequence[Any], penalty: float, longest: int | None
) -> Iterator[_BeamStep]:
    """Works out the search's decisions from the beams that each step saw."""
    start = len(histories[0][0])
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
        margins = [ranked[cut][1] - ranked[cut + 1][1] for cut in (last_live, width - 1) if cut + 1 < len(ranked)]
        to_go_on, to_finish = (
            ranked[min(cut, len(ranked) - 1)][1] if ranked else math.inf for cut in (last_live, width - 1)
        )

        scale, sum_of = length**penalty, dict(reversed(ranked))
        finished += [total / scale for beam, total in ranked[:width] if beam not in following]
        finished.sort(reverse=True)
        margins += [(better - worse) * scale for better, worse in pairwise(finished[: width + 1])]
        del finished[width:]
        next_sums = [sum_of.pop(beam, -1e9) for beam in following]
        if following and len(finished) == width:
            margins += [abs(next_sums[0] - finished[-1] * hoped**penalty) for hoped in (length, longest or length)]
        yield _BeamStep([beam[start:] for beam in beams], sums, to_go_on, to_finish, min(margins, default=math.inf))
        sums = next_sums
