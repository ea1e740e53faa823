"""Reads a request's JSON within the limits, and writes JSON replies."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from samewise.errors import AsleepError, GenerationError, InputError, brief, first_line
from samewise.server.config import MAX_NESTING
from samewise.server.dialect import Dialect, HttpError, Json, Site, encode
from samewise.settings.kinds import depth_of

_log = logging.getLogger("samewise.server")

_BODY_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 1 << 20  # What has arrived buys more time.


async def read_parts(request: Request, limit: int, *, fix: str = "Split it.") -> AsyncIterator[bytes]:
    too_large = HttpError(413, f"The request is larger than the limit of {limit} bytes. {fix}")
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    parts, size, start = request.stream(), 0, asyncio.get_running_loop().time()
    while True:
        try:
            async with asyncio.timeout_at(start + _BODY_SECONDS + size / _SLOWEST_BYTES_PER_SECOND):
                part = await anext(parts, None)
        except (TimeoutError, ClientDisconnect) as error:
            raise HttpError(408, f"The request did not arrive whole within {_BODY_SECONDS} seconds.") from error
        if part is None:
            return
        if (size := size + len(part)) > limit:
            raise too_large
        yield part


async def read_body(request: Request, limit: int) -> Json:
    data = b"".join([part async for part in read_parts(request, limit)])
    too_deep = InputError(f"The request nests deeper than the limit of {MAX_NESTING} levels.")
    try:
        body = json.loads(data)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InputError(f"The request is not JSON ({first_line(error)}).") from error
    if not isinstance(body, dict):
        raise InputError(f"The request must be a JSON object, not {brief(body)}.")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and depth_of(body, MAX_NESTING + 1) > MAX_NESTING:
        raise too_deep
    return body


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(encode(content), status, headers, "application/json")


def as_http_error(site: Site, error: Exception) -> HttpError:
    if isinstance(error, HttpError):
        return error
    if reason := site.fault():
        return HttpError(503, reason)
    if isinstance(error, InputError):
        return HttpError(503 if isinstance(error, AsleepError) else 400, str(error))
    if isinstance(error, GenerationError) and error.__cause__ is None:
        return HttpError(422, str(error))
    _log.error("A request failed.", exc_info=error)
    return HttpError(500, "The server failed on this request. Its log has the cause.")


def error_response(dialect: type[Dialect], error: HttpError) -> Response:
    status, content = dialect.error(error.status, str(error))
    return json_response(content, status, {"Retry-After": str(error.retry_after)} if error.retry_after else None)
