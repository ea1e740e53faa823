"""Control operations: updates of the weights, sleeping and waking. Each takes its place among the requests."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from samewise.backends.runner import Runner
from samewise.checkpoint.named_weights import NamedWeights, read_weights
from samewise.engine.kv_cache import KVCacheManager
from samewise.errors import InputError, LoadError
from samewise.settings.kinds import FLAG, Kind, integer, list_of, one_of

_TAGS = ("weights", "kv_cache")
ARGUMENTS: dict[str, Kind[Any]] = {
    "version": integer(0, 1 << 53),
    "abort": FLAG,
    "level": integer(1, 2),
    "mode": one_of("wait", "abort"),
    "tags": list_of(one_of(*_TAGS), "a list of weights and kv_cache"),
}


class EngineState:
    """Which weights an engine has, and whether it is awake."""

    def __init__(self, runner: Runner, kv_cache: KVCacheManager) -> None:
        self.runner, self._kv_cache = runner, kv_cache
        self.weights_version = 0
        self.asleep: frozenset[str] = frozenset()
        self._has_weights = True

    @property
    def refusal(self) -> str | None:
        """Why it takes no requests now."""
        if not self._has_weights:
            return "Sleep at level 2 discarded the weights. Call update_weights with all of them, and wake_up."
        return "The engine is asleep. Call wake_up, without tags, first." if self.asleep else None

    def update_weights(self, weights: Mapping[str, Any], version: int | None) -> int:
        try:
            self.runner.update_weights(weights)
        except LoadError as error:
            raise InputError(str(error)) from error
        self._kv_cache.reset_prefix_cache()
        self.weights_version, self._has_weights = self.weights_version + 1 if version is None else version, True
        self.wake(())  # It may have been woken already, and have lacked only the weights.
        return self.weights_version

    def sleep(self, *, discards: bool) -> None:
        self._kv_cache.reset_prefix_cache()
        self.asleep, self._has_weights = frozenset(_TAGS), self._has_weights and not discards
        self.runner.sleep(discards=discards)

    def wake(self, tags: Collection[str]) -> None:
        if not (rest := self.asleep.difference(tags)) and self._has_weights:
            self.runner.wake()
        self.asleep = rest


@dataclass(eq=False)
class ControlOp:
    """It runs before any later request starts and, unless it is a waking, after every earlier one has ended."""

    run: Callable[[EngineState], Any]
    check: Callable[[EngineState], None] = lambda state: None
    abort_message: str | None = None
    """If set, the requests before it fail with this message."""
    needs_idle_engine: bool = True
    """If not, it waits only for earlier operations."""
    future: Future[Any] = field(default_factory=Future)
    """Cancelling it withdraws an operation that has not begun."""

    def refuse_early(self, state: EngineState) -> None:
        """So that an operation which is bound to fail neither waits for requests nor aborts them."""
        try:
            self.check(state)
        except Exception as error:
            if self.future.set_running_or_notify_cancel():
                self.future.set_exception(error)

    def execute(self, state: EngineState) -> None:
        if self.future.set_running_or_notify_cancel():
            try:
                self.future.set_result(self.run(state))
            except Exception as error:
                self.future.set_exception(error)


def update_op(weights: NamedWeights, version: int | None, abort: bool) -> ControlOp:
    version = None if version is None else _parse("version", version)
    message = "The request was aborted for an update of the weights." if _parse("abort", abort) else None
    arrays = read_weights(weights)
    return ControlOp(
        lambda state: state.update_weights(arrays, version), lambda state: state.runner.check_weights(arrays), message
    )


def sleep_op(level: int, mode: str) -> ControlOp:
    discards, aborts = _parse("level", level) == 2, _parse("mode", mode) == "abort"
    message = "The request was aborted, as the engine went to sleep." if aborts else None
    return ControlOp(lambda state: state.sleep(discards=discards), abort_message=message)


def wake_op(tags: Sequence[str] | None) -> ControlOp:
    woken = _TAGS if tags is None else _parse("tags", tags)
    return ControlOp(lambda state: state.wake(woken) if state.asleep else None, needs_idle_engine=False)


def _parse(name: str, value: Any) -> Any:
    return ARGUMENTS[name].parse(name, value)
