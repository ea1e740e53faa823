"""The `samewise` process. Its first Ctrl-C stops the work in good order, and a second ends the process at once."""

import signal
from types import FrameType


def run() -> int:
    # A shell has its background jobs ignore Ctrl-C, and they should go on doing so.
    listens = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    at_once, in_order = (signal.SIG_DFL, _interrupt) if listens else (signal.SIG_IGN, signal.SIG_IGN)
    # During the imports and the exit there is nothing to save, and a KeyboardInterrupt would print a traceback.
    signal.signal(signal.SIGINT, at_once)
    from samewise.cli import main

    signal.signal(signal.SIGINT, in_order)
    try:
        return main()
    finally:
        signal.signal(signal.SIGINT, at_once)


def _interrupt(number: int, frame: FrameType | None) -> None:
    # A second KeyboardInterrupt would end the wait for the engine, and Python aborts if it exits during a native step.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    raise KeyboardInterrupt


if __name__ == "__main__":
    raise SystemExit(run())
