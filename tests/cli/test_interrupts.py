"""Ctrl-C at the moments when it would print a traceback or abort the process."""

import signal
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, runpy, signal, sys

def press():
    signal.raise_signal(signal.SIGINT)

def press_before(owner, name):
    method = getattr(owner, name)
    setattr(owner, name, lambda *arguments: (press(), method(*arguments))[1])

{presses}
runpy.run_module("samewise", run_name="__main__")
"""
IMPORTS = "sys.addaudithook(lambda event, arguments: event == 'import' and arguments[0] == 'typer' and press())"
FLAGS = "import samewise.cli; press_before(samewise.cli, 'with_own_flags')"
WORK = "from samewise.engine.engine import Engine; press_before(Engine, 'submit')"


@pytest.mark.parametrize(
    ("presses", "status"),
    [
        pytest.param(IMPORTS, -signal.SIGINT, id="imports"),
        pytest.param(FLAGS, 130, id="flags"),
        pytest.param(f"{WORK}; press_before(Engine, 'close')", -signal.SIGINT, id="twice"),
        pytest.param("atexit.register(press)", -signal.SIGINT, id="exit"),
        pytest.param(f"signal.signal(signal.SIGINT, signal.SIG_IGN); {IMPORTS}; {WORK}", 0, id="in the background"),
    ],
)
def test_ctrl_c_is_silent(tiny, presses, status):
    arguments = ["generate", tiny("gpt2").name, "a", "--allowed-token-ids", "0"]  # EOS, so that no note follows.
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(presses=presses), *arguments], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (status, "")
