from collections.abc import Sequence
from functools import cached_property

from samewise.decoding.drafts import Drafter
from samewise.decoding.hypothesis import Delivery
from samewise.decoding.request import Request
from samewise.decoding.search import Search
from samewise.outputs import CompletionOutput, mean_logprob
from samewise.plan import Choice, Pick


class SampleSearch(Search):
    """Independent sequences from one prompt, greedy or sampled. All draw their first token from the one first row."""

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._rules = request.rules()
        self._samples = [*self.live, *(self.live[0].fork() for _ in range(request.rows - 1))]
        self._deliveries = [Delivery(request, index) for index in range(request["n"])]
        # The samples that each live row stands for.
        self._streams = [range(request.rows if request["max_tokens"] else 0)]
        # A guess needs a row of its own, no mask, and room for the token after it.
        self._draft_limit = 0 if request.rows > 1 or request.grammar else request["max_tokens"] - 1

    def picks(self, row: int, position: int) -> list[Pick]:
        hypothesis = self.live[row]
        mask = hypothesis.mask()
        return [Pick(position, self._rules, hypothesis.tokens, stream, 0.0, mask) for stream in self._streams[row]]

    @cached_property
    def _drafter(self) -> Drafter:
        return Drafter(self.request)

    def draft(self, most: int, position: int) -> tuple[list[int], list[Pick]]:
        output = self.live[0].tokens
        if (room := self._draft_limit - len(output)) <= 0 or not (
            draft := self._drafter.propose(output, min(most, room))
        ):
            return [], []
        return draft, [Pick(position + i, self._rules, output + draft[: i + 1]) for i in range(len(draft))]

    def has_chosen(self, guess: int) -> bool:
        if is_right := self.live[0].tokens[-1] == guess:
            self._drafter.reward()
        return is_right

    def advance(self, choices: Sequence[Choice]) -> list[int] | None:
        going = []
        remaining = iter(choices)
        for row, streams in enumerate(self._streams):
            for stream in streams:
                sample, choice = self._samples[stream], next(remaining)
                if not (chosen := choice.chosen):
                    raise self.failure(choice, sample)
                sample.extend(chosen[0], choice)
                if sample.finish_reason:
                    self.note_ending(sample)
                else:
                    going.append((row, stream))
        if len(going) == len(choices) == len(self.live):
            return None
        self.live = [self._samples[stream] for _, stream in going]
        self._streams = [range(stream, stream + 1) for _, stream in going]
        return [row for row, _ in going]

    def drain(self) -> list[CompletionOutput]:
        samples = self._samples
        if len(samples) > len(self._deliveries):
            if self.live:
                return []
            samples = sorted(samples, key=lambda sample: -mean_logprob(sample.cumulative_logprob, sample.tokens))
        return [
            piece
            for delivery, sample in zip(self._deliveries, samples, strict=False)
            if (piece := delivery.piece(sample))
        ]
