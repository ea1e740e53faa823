"""Reads a request's JSON within the limits, and writes JSON replies."""

import asyncio
import json
import logging
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from samewise.errors import GenerationError, InputError, brief, first_line
from samewise.server.config import MAX_NESTING
from samewise.server.dialect import Dialect, HttpError, Json, Site, encode
from samewise.settings.kinds import depth_of

_log = logging.getLogger("samewise.server")

_BODY_SECONDS = 60


async def read_body(request: Request, limit: int) -> Json:
    too_large = HttpError(413, f"The request is larger than the limit of {limit} bytes. Split it.")
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                data += part
                if len(data) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect) as error:
        raise HttpError(408, f"The request did not arrive whole within {_BODY_SECONDS} seconds.") from error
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
        return HttpError(400, str(error))
    if isinstance(error, GenerationError) and error.__cause__ is None:
        return HttpError(422, str(error))
    _log.error("A request failed.", exc_info=error)
    return HttpError(500, "The server failed on this request. Its log has the cause.")


def error_response(dialect: type[Dialect], error: HttpError) -> Response:
    status, content = dialect.error(error.status, str(error))
    return json_response(content, status, {"Retry-After": str(error.retry_after)} if error.retry_after else None)
