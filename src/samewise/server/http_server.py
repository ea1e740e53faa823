"""Runs the app on uvicorn: the port, and an orderly end."""

import asyncio
import logging
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn

from samewise.async_llm import AsyncLLM
from samewise.errors import InputError, brief
from samewise.server.app import build_app
from samewise.server.config import ServerConfig
from samewise.server.connection import LimitedConnection

_log = logging.getLogger("samewise.server")

_SWITCH_SECONDS = 0.0005
_LAST_WORD_SECONDS = 2
_KEEP_ALIVE_SECONDS = 75  # Load balancers keep idle connections for 60, and fail on one that we have closed.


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
                build_app(llm, config),
                lifespan="off",
                http=LimitedConnection,
                ws="none",
                workers=1,
                **timeouts,
                **quiet,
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
    if llm._spec.dims.features:
        limits = config.max_upload_bytes / (1 << 20), config.max_audio_seconds
        _log.info("Send recordings of up to %g MB and %d s to /v1/audio/transcriptions", *limits)
    # After each step or system call, the engine or the loop waits this long for a busy lane's GIL. Python's is 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    server.run([listener])
