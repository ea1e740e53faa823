"""Which weights an engine has, and whether it is awake. Changes come only while no request runs."""

from collections.abc import Collection, Mapping
from typing import Any

from samewise.engine.cache import Cache
from samewise.errors import InputError, LoadError
from samewise.plan import Runner

TAGS = ("weights", "kv_cache")


class Lifecycle:
    def __init__(self, runner: Runner, cache: Cache) -> None:
        self._runner, self._cache = runner, cache
        self.version = 0
        self.asleep: frozenset[str] = frozenset()
        self._has_weights = True

    @property
    def refusal(self) -> str | None:
        if not self._has_weights:
            return "Sleep at level 2 discarded the weights. Call update_weights with all of them, and wake_up."
        return "The engine is asleep. Call wake_up, without tags, first." if self.asleep else None

    def check(self, weights: Mapping[str, Any]) -> None:
        self._runner.check(weights)

    def update(self, weights: Mapping[str, Any], version: int | None) -> int:
        try:
            self._runner.update(weights)
        except LoadError as error:
            raise InputError(str(error)) from error
        self._cache.forget()
        self.version, self._has_weights = self.version + 1 if version is None else version, True
        self.wake(())
        return self.version

    def sleep(self, *, discards: bool) -> None:
        self._cache.forget()
        self.asleep, self._has_weights = frozenset(TAGS), self._has_weights and not discards
        self._runner.sleep(discards=discards)

    def wake(self, tags: Collection[str]) -> None:
        if not (rest := self.asleep.difference(tags)) and self._has_weights:
            self._runner.wake()
        self.asleep = rest
