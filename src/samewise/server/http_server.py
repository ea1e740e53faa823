"""Runs the app on uvicorn: the port, the limits on a request's head, and an orderly end."""

import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from samewise.async_llm import AsyncLLM
from samewise.errors import InputError, brief
from samewise.server.app import build_app
from samewise.server.config import ServerConfig

_log = logging.getLogger("samewise.server")

MAX_HEAD_BYTES = 1 << 16
HEAD_SECONDS = 60.0
_LAST_WORD_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75  # Load balancers keep idle connections for 60, and fail on one that we have closed.


class _HeadLimits(HttpToolsProtocol):
    """uvicorn has no timeout for a head, and limits its size only in its slow parser.

    These hooks are not public API, which is why pyproject.toml bounds uvicorn's version.
    """

    _head_bytes = 0
    _deadline: asyncio.TimerHandle | None = None
    """Set while a head is due."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._expect_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_head()
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._expect_head()

    def on_headers_complete(self) -> None:
        self._end_head()
        super().on_headers_complete()

    def data_received(self, data: bytes) -> None:
        """Only a read that lies wholly inside a head counts, so a head may be longer by its first and last reads."""
        deadline = self._deadline
        super().data_received(data)
        if deadline and deadline is self._deadline:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers pass the limit of {MAX_HEAD_BYTES} bytes.")

    def _expect_head(self) -> None:
        self._deadline = self._deadline or self.loop.call_later(HEAD_SECONDS, self.transport.close)

    def _end_head(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        self._deadline, self._head_bytes = None, 0


@contextmanager
def _listening(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(
            f"Cannot listen on {brief(config.host)}, port {config.port}: {reason}. Choose another --host or --port."
        ) from error


@contextmanager
def reserve_port(config: ServerConfig) -> Iterator[socket.socket]:
    """Before the model loads, so that a port in use shows at once. It refuses connections until the server is up."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    with socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        with _listening(config):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((config.host, config.port))
        yield listener


class HttpServer(uvicorn.Server):
    def __init__(self, llm: AsyncLLM, config: ServerConfig) -> None:
        self._llm, self._drain_seconds = llm, config.drain_seconds
        quiet: dict[str, Any] = {"log_config": None, "access_log": False, "server_header": False}
        timeouts: dict[str, Any] = {
            "timeout_graceful_shutdown": config.drain_seconds + _LAST_WORD_SECONDS,
            "timeout_keep_alive": _KEEP_ALIVE_SECONDS,
        }
        super().__init__(
            uvicorn.Config(
                build_app(llm, config), lifespan="off", http=_HeadLimits, ws="none", workers=1, **timeouts, **quiet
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


def serve(llm: AsyncLLM, config: ServerConfig, listener: socket.socket) -> None:
    server = HttpServer(llm, config)
    # uvicorn drains, and then raises the signal again for this handler. An orderly end is no failure.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    with _listening(config):
        listener.listen(server.config.backlog)
    host, port = listener.getsockname()[:2]
    _log.info("Serving at http://%s:%d, with a page to try at /playground", f"[{host}]" if ":" in host else host, port)
    server.run([listener])
