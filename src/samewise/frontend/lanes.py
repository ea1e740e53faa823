"""Takes work off an event loop, so that light work never waits for heavy work.

A *lane* is one thread, for work of one class of weights. A weight is about the bytes that the work reads or writes.
More threads would finish no sooner, and each would take the GIL from the loop and from the engine.
"""

import asyncio
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from math import prod
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from samewise.settings import SamplingParams

T = TypeVar("T")

LIGHT, MEDIUM, HEAVY = 1 << 12, 1 << 16, 1 << 19
"""Where one class of weights ends and the next begins."""
ITEM_WEIGHT = 8
"""Of a number, or of any other entry in a list."""

Lanes = dict[tuple[int, bool], ThreadPoolExecutor]
_lanes: WeakKeyDictionary[asyncio.AbstractEventLoop, Lanes] = WeakKeyDictionary()


async def run_in_lane(weight: int, work: Callable[[], T], *, compiles: bool = False) -> T:
    """Work that `compiles` a constraint has lanes of its own, since a short grammar can take long."""
    loop = asyncio.get_running_loop()
    if loop not in _lanes:
        _lanes[loop] = defaultdict(lambda: ThreadPoolExecutor(1, "samewise-lane"))
    lane = _lanes[loop][bisect_right((LIGHT, MEDIUM, HEAVY), weight), compiles]
    return await loop.run_in_executor(lane, copy_context().run, work)


async def run_by_weight(weight: int, work: Callable[[], T]) -> T:
    """For work whose time follows from its weight. If it is light, a change of threads would cost more than it does."""
    return work() if weight < LIGHT else await run_in_lane(weight, work)


def weight_of(*values: Any) -> int:
    """Of a call's arguments. It stops at HEAVY, so it is quick whatever they hold."""
    weight, unseen = 0, list(values)
    while unseen and weight < HEAVY:
        value = unseen.pop()
        if isinstance(value, str):
            weight += len(value)
        elif isinstance(value, Mapping | SamplingParams):
            entries = value if isinstance(value, Mapping) else vars(value)
            if (weight := weight + 2 * ITEM_WEIGHT * len(entries)) < HEAVY:
                unseen += [*entries, *entries.values()]
        elif isinstance(value, list | tuple | set | frozenset | range):
            weight += ITEM_WEIGHT * len(value[:HEAVY] if isinstance(value, range) else value)
            if weight < HEAVY and not isinstance(next(iter(value), 0), int):
                unseen += value
        elif isinstance(shape := getattr(value, "shape", None), tuple):
            weight += ITEM_WEIGHT * prod(shape)
    return weight
