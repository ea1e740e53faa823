"""One call's requests on an engine."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from samewise.decoding.request import Request
from samewise.engine.engine import Engine
from samewise.engine.sequence_group import EngineOutput, SequenceGroup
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
        """None for a request that has ended already."""
        group = self.unfinished.pop(index, None) if output.finished else self.unfinished.get(index)
        if group is None or output.error:
            return output.error if group else None
        result = to_request_output(group, output)
        if group.request.reply_plan:
            read_replies(group.request, result, self._readers[index])
        if result.finished:
            self._readers.pop(index, None)
        return result

    def abort(self) -> None:
        if self.unfinished:
            self._engine.abort(list(self.unfinished.values()))
            self.unfinished.clear()
