import threading
import time
from contextlib import ExitStack

import pytest

from samewise import AsyncLLM
from samewise.server.config import ServerConfig
from samewise.server.http_server import HttpServer, reserve_port
from samewise.settings.kinds import pop_options
from tests.support.http import Served


@pytest.fixture(scope="module")
def serve(tiny):
    """serve(family, **options) is a real server on this machine, started once for the module."""
    servers = {}

    def start(model, **options):
        options = {"port": 0, "served_model_name": "m", "drain_seconds": 1, **options}
        config = pop_options(ServerConfig, options)
        llm = stack.enter_context(AsyncLLM(model.name, **options))
        listener, server = stack.enter_context(reserve_port(config)), HttpServer(llm, config)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        while not server.started:
            assert thread.is_alive()
            time.sleep(0.01)
        return Served(port, llm, model, server)

    def get(model, **options):
        model = tiny(model) if isinstance(model, str) else model
        if (key := repr((model.name, options))) not in servers:
            servers[key] = start(model, **options)
        return servers[key]

    with ExitStack() as stack:
        yield get
