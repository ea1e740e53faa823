"""A call whose caller chooses every token, for all its prompts at once, as a loop over a model's forward pass does."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from queue import SimpleQueue

import numpy as np

from samewise.decoding.callbacks import Callbacks
from samewise.decoding.logits import Logits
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
        self._groups, self._vocab_size = self._submission.unfinished, requests[0].vocab_size
        for group in self._groups.values():
            group.in_lockstep = True
        self._places: dict[int, dict[Output, int]] = {}
        """For each request, the index of each output among its sequences."""

    def logits_after(self, outputs: list[list[int]]) -> Logits:
        """At first all rows are empty. Later, each is one of its request's last rows, with one more token."""
        width, before = self._width, self._places
        rows = {index: list(map(tuple, outputs[index * width : (index + 1) * width])) for index in self._groups}
        self._places = {index: {row: i for i, row in enumerate(dict.fromkeys(own))} for index, own in rows.items()}
        if before:
            self._engine.resume_groups(
                [
                    NextTokens(self._groups[index], [before[index][row[:-1]] for row in new], [row[-1] for row in new])
                    for index, new in self._places.items()
                ]
            )
        else:
            self._submission.start()
        logits = np.zeros((len(outputs), self._vocab_size), np.float32)
        for _ in rows:
            index, output = next_in(self._inbox)
            if output.error:
                raise output.error
            assert output.logits
            for place, row in enumerate(rows[index], index * width):
                logits[place] = output.logits[self._places[index][row]].logits
        return logits

    def drop(self, indices: Iterable[int]) -> None:
        """These requests run no further, and their rows' logits are zeros from now on."""
        if groups := [self._groups.pop(index) for index in indices if index in self._groups]:
            self._engine.abort(groups)

    def close(self) -> None:
        self._submission.abort()
