"""Checks the arguments of `update_weights`, `sleep` and `wake_up`."""

from collections.abc import Sequence

from samewise.checkpoint.given import Given, read_given
from samewise.engine import TAGS, Change
from samewise.settings.kinds import Flag, Integer, Kind, Many, OneOf

KINDS: dict[str, Kind] = {
    "version": Integer(0, 1 << 53),
    "abort": Flag(),
    "level": Integer(1, 2),
    "mode": OneOf("wait", "abort"),
    "tags": Many(OneOf(*TAGS), "a list of weights and kv_cache"),
}


def update(weights: Given, version: int | None, abort: bool) -> Change:
    version = None if version is None else KINDS["version"].parse("version", version)
    reason = "The request was aborted for an update of the weights." if KINDS["abort"].parse("abort", abort) else None
    arrays = read_given(weights)
    return Change(lambda engine: engine.update(arrays, version), lambda engine: engine.check(arrays), reason)


def sleep(level: int, mode: str) -> Change:
    discards, aborts = KINDS["level"].parse("level", level) == 2, KINDS["mode"].parse("mode", mode) == "abort"
    reason = "The request was aborted, as the engine went to sleep." if aborts else None
    return Change(lambda engine: engine.sleep(discards=discards), abort=reason)


def wake_up(tags: Sequence[str] | None) -> Change:
    woken = TAGS if tags is None else KINDS["tags"].parse("tags", tags)
    return Change(lambda engine: engine.wake(woken) if engine.asleep else None, disturbs_requests=False)
