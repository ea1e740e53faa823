import http.client
import json
import socket
import time
from typing import NamedTuple

import pytest

ENDLESS = {"max_tokens": 200_000, "ignore_eos": True}


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text, parse_constant=pytest.fail)

    @property
    def chunks(self):
        lines = (
            line.removeprefix("data: ") for line in self.text.split("\n") if line and not line.startswith("event: ")
        )
        return [json.loads(line, parse_constant=pytest.fail) for line in lines if line != "[DONE]"]


class Served:
    """A server on this machine, and `model.llm` for the same model offline."""

    def __init__(self, port, llm=None, model=None, server=None):
        self.server = server
        self.port, self.url, self.llm, self.model = port, f"http://127.0.0.1:{port}", llm, model

    def call(self, path, body=None, method=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict | list) else body
        try:
            connection.request(
                method or ("GET" if body is None else "POST"),
                path,
                data,
                {name.replace("_", "-"): value for name, value in headers.items()},
            )
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read().decode())
        finally:
            connection.close()

    def begin(self, path, body, receive_buffer=None, headers=()):
        """Sends a request, and leaves the socket open and unread."""
        data, connection = body if isinstance(body, bytes) else json.dumps(body).encode(), socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        head = "".join(f"{name}: {value}\r\n" for name, value in dict(headers, host="x").items())
        connection.sendall(f"POST {path} HTTP/1.1\r\n{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return connection

    def wait_for(self, running, waiting=0):
        deadline = time.monotonic() + 30
        while (stats := self.llm.get_stats())[:2] != (running, waiting) or (not running and stats.cache_usage):
            assert time.monotonic() < deadline, stats
            time.sleep(0.005)
