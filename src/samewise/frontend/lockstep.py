"""A call whose caller chooses every token, for all its prompts at once, as a loop over a model's forward pass does."""

from collections.abc import Sequence
from dataclasses import replace
from queue import SimpleQueue

from samewise._native import SampleResult
from samewise.decoding.callbacks import Callbacks
from samewise.decoding.logits import Logits, stacked
from samewise.decoding.request import Request
from samewise.engine.engine import Engine
from samewise.engine.sequence_group import EngineOutput, NextTokens
from samewise.frontend.submission import Submission
from samewise.frontend.waiting import next_in

Output = tuple[int, ...]


class LockstepCall:
    """Each request has as many rows as its `num_sequences`. Equal rows of one request are computed once."""

    def __init__(self, engine: Engine, requests: Sequence[Request]) -> None:
        self._engine, self._width = engine, requests[0].params.num_sequences
        self._inbox = inbox = SimpleQueue[tuple[int, EngineOutput]]()
        external = [replace(request, callbacks=Callbacks()) for request in requests]
        self._submission = Submission(engine, external, lambda *entry: inbox.put(entry), streams=False)
        self._groups = list(self._submission.unfinished.values())
        for group in self._groups:
            group.in_lockstep = True
        self._places: list[dict[Output, int]] = []
        """For each request, the index of each output among its sequences."""

    def logits_after(self, outputs: list[list[int]]) -> Logits:
        """At first all rows are empty. Later, each is one of its request's last rows, with one more token."""
        rows = [list(map(tuple, outputs[start : start + self._width])) for start in range(0, len(outputs), self._width)]
        before = self._places
        self._places = [{output: index for index, output in enumerate(dict.fromkeys(own))} for own in rows]
        if before:
            self._engine.resume_groups(
                [
                    NextTokens(group, [old[output[:-1]] for output in new], [output[-1] for output in new])
                    for group, old, new in zip(self._groups, before, self._places, strict=True)
                ]
            )
        else:
            self._submission.start()
        results = self._collect()
        return stacked(results[index][self._places[index][row]] for index, own in enumerate(rows) for row in own)

    def close(self) -> None:
        self._submission.abort()

    def _collect(self) -> dict[int, list[SampleResult]]:
        results: dict[int, list[SampleResult]] = {}
        while len(results) < len(self._groups):
            index, output = next_in(self._inbox)
            if output.error:
                raise output.error
            results[index] = output.logits or []
        return results
