"""Reads a request's JSON within the limits, and writes JSON replies."""

import asyncio
import json
import json.scanner
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from samewise.errors import InputError, brief, first_line
from samewise.frontend.lanes import HEAVY, run_by_weight
from samewise.protocols.dialect import Dialect, HttpError, Json, encode, encode_in_turns
from samewise.settings.kinds import load_json

T = TypeVar("T")

MAX_NESTING = 80
STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
_BODY_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 1 << 20  # What has arrived buys more time.


class _DecoderInTurns(json.JSONDecoder):
    """Slower than the one in C, which would hold the GIL for as long as millions of values take."""

    def __init__(self) -> None:
        super().__init__()
        self.scan_once = json.scanner.py_make_scanner(self)  # type: ignore[attr-defined]


async def read_parts(
    request: Request, limit: int, *, fix: str = "Split it.", slowest: int = _SLOWEST_BYTES_PER_SECOND
) -> AsyncIterator[bytes]:
    too_large = HttpError(413, f"The request is larger than the limit of {limit} bytes. {fix}")
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    parts, size, start = request.stream(), 0, asyncio.get_running_loop().time()
    while True:
        try:
            async with asyncio.timeout_at(start + _BODY_SECONDS + size / slowest):
                part = await anext(parts, None)
        except (TimeoutError, ClientDisconnect) as error:
            raise HttpError(408, f"The request did not arrive whole within {_BODY_SECONDS} seconds.") from error
        if part is None:
            return
        if (size := size + len(part)) > limit:
            raise too_large
        yield part


async def read_in_lane(request: Request, limit: int, read: Callable[[bytes], T]) -> T:
    data = await read_bytes(request, limit)
    return await run_by_weight(len(data), lambda: read(data))


async def read_bytes(request: Request, limit: int) -> bytes:
    return b"".join([part async for part in read_parts(request, limit)])


def parse_body(data: bytes) -> Json:
    try:
        body = load_json(data, MAX_NESTING, None if len(data) < HEAVY else _DecoderInTurns)
    except RecursionError:
        raise InputError(f"The request nests deeper than the limit of {MAX_NESTING} levels.") from None
    except ValueError as error:
        raise InputError(f"The request is not JSON ({first_line(error)}).") from error
    if not isinstance(body, dict):
        raise InputError(f"The request must be a JSON object, not {brief(body)}.")
    return body


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(content), status, headers, "application/json")


async def weighed_response(weight: int, content: Callable[[], Any]) -> Response:
    """Makes the content, and writes it out, in the lane for its weight."""
    write = encode if weight < HEAVY else encode_in_turns
    return Response(await run_by_weight(weight, lambda: write(content())), media_type="application/json")


def error_response(dialect: type[Dialect], error: HttpError) -> Response:
    status, content = (
        dialect.overflow_error(error.overflow) if error.overflow else dialect.error(error.status, str(error))
    )
    return json_response(content, status, {"Retry-After": str(error.retry_after)} if error.retry_after else None)
