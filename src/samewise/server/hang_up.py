"""Stops a request's work when its client goes away."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.types import Receive


async def until_hang_up(answering: Coroutine[Any, Any, None], receive: Receive) -> None:
    """For a request whose body has been read."""
    tasks = [asyncio.create_task(answering), asyncio.create_task(_hang_up(receive))]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
