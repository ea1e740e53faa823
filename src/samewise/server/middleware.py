"""What every request passes: its id, the key, the check on other sites' pages, and the log."""

import base64
import hmac
import logging
import re
import time
import uuid
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from samewise.errors import brief
from samewise.server.bodies import json_response
from samewise.server.config import ServerConfig
from samewise.server.playground_files import wants_playground

_log = logging.getLogger("samewise.server")

HEALTH_PATHS = ("/health", "/ping")
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)


class RequestMiddleware:
    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app, self._origins = app, config.allowed_origins or []
        self._keys = [key.encode() for key in config.api_key or ()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, start, status = Headers(scope=scope), time.perf_counter(), "dropped"
        given = headers.get("x-request-id", "")
        scope["request_id"] = request_id = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [
                    *message["headers"],
                    (b"x-request-id", request_id.encode()),
                    (b"x-content-type-options", b"nosniff"),
                ]
            await send(message)

        try:
            await (self._refusal(scope, headers) or self._app)(scope, receive, send_with_id)
        finally:
            level = logging.DEBUG if scope["path"] in (*HEALTH_PATHS, "/metrics") else logging.INFO
            _log.log(
                level,
                "%s %s %s %s %.3f s",
                request_id,
                scope["method"],
                brief(scope["path"]),
                status,
                time.perf_counter() - start,
            )

    def _refusal(self, scope: Scope, headers: Headers) -> Response | None:
        if scope["path"] in HEALTH_PATHS or wants_playground(scope):
            return None
        if self._keys and not any(hmac.compare_digest(_key_in(headers), key) for key in self._keys):
            # Never a Basic challenge, at which a browser would open its own dialog over the playground.
            return json_response({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
        # Without CORS another site's page cannot read a reply, but it could still set the engine to work.
        is_foreign = scope["method"] == "POST" and headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if is_foreign and not {"*", headers.get("origin")}.intersection(self._origins):
            return json_response({"error": "This page's origin is not among the server's --allowed-origins."}, 403)
        return None


def _key_in(headers: Headers) -> bytes:
    scheme, _, text = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            return base64.b64decode(text).partition(b":")[2]
    return text.encode("latin-1") if scheme.lower() == "bearer" else b""
