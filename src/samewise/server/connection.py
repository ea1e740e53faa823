"""The limits on one connection: how large and how slow a request's head may be, and how long a reply may lie unread.

The hooks of uvicorn's protocol are not public API, which is why pyproject.toml bounds its version.
"""

import asyncio
import socket
import struct
from contextlib import suppress

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 1 << 16
HEAD_SECONDS = 60.0
STALL_SECONDS = 60.0
"""A client that takes nothing of its reply from one look to the next is dropped."""
_UNSENT_IN_KERNEL = 1 << 16
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class _HeadLimits(HttpToolsProtocol):
    """uvicorn has no timeout for a head, and limits its size only in its slow parser."""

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


class LimitedConnection(_HeadLimits):
    """A reply outlives its task in the transport's buffer, and even closing waits until the client has read it."""

    _unsent_before = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Otherwise the kernel takes megabytes at a time, and a slow reader's progress would not show for minutes.
        with suppress(AttributeError, OSError):
            transport.get_extra_info("socket").setsockopt(
                socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_IN_KERNEL
            )
        self._next_look = self.loop.call_later(STALL_SECONDS, self._look_for_stall)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent_before = 0  # The buffer may fill to the same size again.
        super().resume_writing()

    def _look_for_stall(self) -> None:
        unsent = self.transport.get_write_buffer_size()
        if unsent and unsent == self._unsent_before:
            self._reset()
        else:
            self._unsent_before = unsent
            self._next_look = self.loop.call_later(STALL_SECONDS, self._look_for_stall)

    def _reset(self) -> None:
        # uvloop does not abort a transport that is closing, but it does give up on a write that fails.
        with suppress(OSError), self.transport.get_extra_info("socket").dup() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            connection.shutdown(socket.SHUT_RDWR)
        self.transport.abort()
