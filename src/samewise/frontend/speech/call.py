"""One call's recordings on an engine. Each has one window there at a time."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from samewise.decoding.window import Window
from samewise.engine.engine import Engine
from samewise.engine.sequence_group import EngineOutput, SequenceGroup
from samewise.errors import GenerationError, InputError
from samewise.frontend.results import results_or_raise
from samewise.frontend.speech.transcriber import Transcriber
from samewise.outputs import Transcription

Piece = tuple[int, Transcription | GenerationError]
"""A recording's index, and what one window adds to it or why it has failed."""

# Each holds a file open, and a window's keys and values, which every step reads. More would hardly share more work.
_MOST_AT_ONCE = 16


class TranscriptionCall:
    """`listener` is called on the engine's thread. It must pass its arguments on to another, for `receive`."""

    def __init__(
        self, engine: Engine, transcribers: Sequence[Transcriber], listener: Callable[[int, EngineOutput], None]
    ) -> None:
        engine.check_awake()
        self._engine, self._transcribers, self._listener = engine, transcribers, listener
        self._waiting = deque(range(len(transcribers)))
        self._running: dict[int, tuple[Window, SequenceGroup]] = {}
        self._keys = defaultdict[int, object](object)
        """Its windows of one priority are scheduled as one call."""
        self._lock, self._is_aborted = threading.RLock(), False
        """`abort` may come from another thread, while a window is being read."""

    @property
    def is_over(self) -> bool:
        return not (self._waiting or self._running)

    @property
    def can_start_another(self) -> bool:
        return bool(self._waiting) and len(self._running) < _MOST_AT_ONCE

    def start_another(self) -> list[Piece]:
        return self._submit_window(self._waiting.popleft())

    def receive(self, index: int, output: EngineOutput) -> list[Piece]:
        if index not in self._running:
            return []
        window, group = self._running.pop(index)
        if output.error:
            return self._fail(index, output.error)
        piece = self._transcribers[index].finish_window(window, group.weights_version)
        return [(index, piece), *([] if piece.finished else self._submit_window(index))]

    def abort(self) -> None:
        with self._lock:
            self._is_aborted, running = True, self._running.copy()
        if running:
            self._engine.abort([group for _, group in running.values()])
        for index in running:
            self._transcribers[index].close()

    def _submit_window(self, index: int) -> list[Piece]:
        try:
            window = self._transcribers[index].next_window()
            group = SequenceGroup(window.request, partial(self._listener, index), searches=window.searches())
            group.call_key = self._keys[window.request.priority]
            with self._lock:
                if not self._is_aborted:
                    self._running[index] = window, group
                    self._engine.submit([group])
        except (InputError, GenerationError) as error:  # The file has changed, or the engine has gone to sleep.
            return self._fail(index, GenerationError(str(error)))
        return []

    def _fail(self, index: int, error: GenerationError) -> list[Piece]:
        self._running.pop(index, None)
        self._transcribers[index].close()
        return [(index, error)]


def joined(pieces: Sequence[Transcription]) -> Transcription:
    """All of one recording's."""
    segments = [segment for piece in pieces for segment in piece.segments]
    return replace(pieces[-1], text="".join(piece.text for piece in pieces), segments=segments)


def gather_transcriptions(pieces: Iterable[Piece], count: int) -> list[Transcription]:
    found: Mapping[int, list[Transcription]] = {index: [] for index in range(count)}
    failures = {}
    for index, piece in pieces:
        if isinstance(piece, GenerationError):
            failures[index] = piece
        else:
            found[index].append(piece)
    return results_or_raise([failures.get(index) or joined(own) for index, own in found.items()], "Recording")
