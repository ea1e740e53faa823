"""One call's requests on an engine."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from samewise._native import SampleResult
from samewise.decoding.logits import stacked
from samewise.decoding.request import Request
from samewise.decoding.search import Search
from samewise.decoding.searches import new_search
from samewise.engine.engine import Engine
from samewise.engine.sequence_group import EngineOutput, NextTokens, SequenceGroup
from samewise.errors import GenerationError
from samewise.frontend.reply_reader import ReplyReader, read_replies
from samewise.frontend.results import Outcome, to_request_output


class Submission:
    """`listener` is called on the engine's thread. It must pass its arguments on to the caller's, for `receive`."""

    def __init__(
        self,
        engine: Engine,
        requests: Sequence[Request],
        listener: Callable[[int, EngineOutput], None],
        *,
        streams: bool,
    ) -> None:
        self._engine = engine
        self._readers = defaultdict[int, dict[int, ReplyReader]](dict)
        """For each chat, those of its outputs."""
        self._searches = {index: new_search(request) for index, request in enumerate(requests) if request.callbacks}
        """They run here, so that a slow callback holds up no other call."""
        self._choices: list[NextTokens] = []
        self.unfinished = {
            index: SequenceGroup(request, partial(listener, index), streams=streams)
            for index, request in enumerate(requests)
        }

    def start(self, call_key: object = None) -> None:
        """Submissions with one key are scheduled as one call."""
        for group in self.unfinished.values():
            group.call_key = call_key
        self._engine.submit(list(self.unfinished.values()))

    def receive(self, index: int, output: EngineOutput) -> Outcome | None:
        """None if there is nothing new. It raises what a callback raises."""
        if output.logits and index in self.unfinished:
            output = self._advance(self.unfinished[index], self._searches[index], output.logits)
            if not (output.finished or output.deltas):
                return None
        group = self.unfinished.pop(index, None) if output.finished else self.unfinished.get(index)
        if group is None or output.error:
            return output.error if group else None
        result = to_request_output(group, output)
        if group.request.reply_plan:
            read_replies(group.request, result, self._readers[index])
        if result.finished:
            self._readers.pop(index, None)
        return result

    def resume(self) -> None:
        """Call it before waiting for the next output. The groups go on together, so that they share their steps."""
        if self._choices:
            self._engine.resume_groups(self._choices)
            self._choices = []

    def abort(self) -> None:
        if self.unfinished:
            self._engine.abort(list(self.unfinished.values()))
            self.unfinished.clear()

    def _advance(self, group: SequenceGroup, search: Search, logits: list[SampleResult]) -> EngineOutput:
        """Gives what the engine would have, had it run the search."""
        try:
            parents = search.advance_from_logits(stacked(logits))
        except GenerationError as error:
            self._engine.abort([group])
            return EngineOutput([], True, error)
        if not search.sequences:
            self._engine.abort([group])
            group.search.notices = search.notices
            return EngineOutput(search.take_deltas(), finished=True)
        tokens = [sequence.token_ids[-1] for sequence in search.sequences]
        self._choices.append(NextTokens(group, parents or list(range(len(tokens))), tokens))
        return EngineOutput(search.take_deltas() if group.streams else [], finished=False)
