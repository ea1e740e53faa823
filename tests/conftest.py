import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import functools
import gc
import io
import signal
import sys

import hypothesis
import pytest
import typer.main

from samewise.backends.cpu import runner
from samewise.cli import main
from tests.support.models import Model, save_tiny

pytest_plugins = ["tests.support.servers", "tests.support.speech"]

# A shell ignores Ctrl-C in what it runs in the background, and the tests of it would hang.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


# The test processes fill the cores already, and a second thread would only spin. Tests of threads ask for them.
runner.usable_cores = lambda: 1
# Otherwise each of several thousand commands would build all the flags again.
typer.main.get_command = functools.cache(typer.main.get_command)


def pytest_collection_finish():
    """Every full collection would walk the millions of objects that PyTorch and transformers have made by now."""
    gc.freeze()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(family, **config) is a random model, made once. Tests that change its files use `copy`."""
    made = {}

    def get(family, **config):
        key = repr((family, config))
        if key not in made:
            made[key] = Model(save_tiny(tmp_path_factory.mktemp(family), family, **config))
        return made[key]

    return get


@pytest.fixture(scope="session")
def real():
    return functools.cache(Model)


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs the CLI in this process, and gives its status, stdout and stderr."""

    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main(list(map(str, arguments))), *capsys.readouterr()

    return call
