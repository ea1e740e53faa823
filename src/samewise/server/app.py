import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp

from samewise.async_llm import AsyncLLM
from samewise.errors import InputError, SamewiseError, brief
from samewise.server import lookups, weights
from samewise.server.admission import Admission
from samewise.server.bodies import as_http_error, error_response
from samewise.server.config import Config
from samewise.server.dialect import Dialect, HttpError, Json, Site
from samewise.server.gate import Gate
from samewise.server.generation import Generation
from samewise.server.lmi import Lmi
from samewise.server.metrics import Metrics
from samewise.server.openai import Chat, Completions
from samewise.server.protocol import Protocol
from samewise.server.tgi import Tgi, TgiGenerate, TgiStream

_log = logging.getLogger("samewise.server")

_DIALECTS: dict[str, type[Dialect]] = {
    "/v1/completions": Completions,
    "/v1/chat/completions": Chat,
    "/": Tgi,
    "/generate": TgiGenerate,
    "/generate_stream": TgiStream,
}
_LAST_WORD_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75  # Load balancers keep idle connections for 60, and fail on one that we have closed.
_LMI_PATHS = ("/invocations", "/predictions/{model:path}", "/models/{model:path}/invoke")


def _by_key(body: Json) -> type[Dialect]:
    return Completions if "prompt" in body else Chat if "messages" in body and "inputs" not in body else Lmi


def build_app(llm: AsyncLLM, config: Config) -> ASGIApp:
    site = Site(llm, config)
    admission, metrics = Admission(config), Metrics(site)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, dialect in _DIALECTS.items():
        app.router.routes.append(Route(path, Generation(site, admission, metrics, dialect), methods=["POST"]))
    for path in _LMI_PATHS:
        app.router.routes.append(Route(path, Generation(site, admission, metrics, Lmi, _by_key), methods=["POST"]))
    app.include_router(lookups.operations(site, metrics))
    app.include_router(lookups.tokenizing(site))
    if config.enable_weight_routes:
        app.include_router(weights.routes(site))

    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = HttpError(error.status_code, f"There is no route {request.method} {brief(request.scope['path'])}.")
        return error_response(Completions, as_http_error(site, error))

    app.add_exception_handler(SamewiseError, refuse)
    app.add_exception_handler(HTTPException, refuse)
    gated = Gate(app, config)
    if not config.allowed_origins:
        return gated
    return CORSMiddleware(
        gated, config.allowed_origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["x-request-id"]
    )


@contextmanager
def _listening(config: Config) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {brief(config.host)}, port {config.port}: {reason}. Choose another --host or --port."
        ) from error


@contextmanager
def reserve_port(config: Config) -> Iterator[socket.socket]:
    """Before the model loads, so that a port in use shows at once. It refuses connections until the server is up."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        with _listening(config):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((config.host, config.port))
        yield listener


class Server(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, config: Config) -> None:
        self._llm, self._drain_seconds = llm, config.drain_seconds
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        timeouts: dict[str, Any] = {
            "timeout_graceful_shutdown": config.drain_seconds + _LAST_WORD_SECONDS,
            "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
        }
        super().__init__(
            uvicorn.Config(
                build_app(llm, config), lifespan="off", http=Protocol, ws="none", workers=1, **timeouts, **quiet
            )
        )

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Closing the engine gives each request that is left an error in its own dialect."""
        if requests := self.server_state.tasks:
            _log.info(
                "Finishing %d requests, for up to %d s. Ctrl-C again stops them.", len(requests), self._drain_seconds
            )
        asyncio.get_running_loop().call_later(self._drain_seconds, self._llm.close)
        await super().shutdown(sockets)
        self._llm.close()
        if requests:
            await asyncio.wait(requests, timeout=_LAST_WORD_SECONDS)


def serve(llm: AsyncLLM, config: Config, listener: socket.socket) -> None:
    server = Server(llm, config)
    # uvicorn drains, and then raises the signal again for this handler. An orderly end is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    with _listening(config):
        listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    _log.info("Serving at http://%s:%d, with a page to try at /playground", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
