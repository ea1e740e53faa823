"""`samewise VERB MODEL ...`. Results go to stdout, and all else to stderr."""

import io
import logging
import sys
from typing import Annotated

import typer

import samewise
from samewise.batch.config import BATCH_OPTIONS
from samewise.cli.batch import batch, with_ray_address
from samewise.cli.compare import compare
from samewise.cli.explain import explain
from samewise.cli.flags import (
    ANY_MODEL_PANELS,
    BATCH_PANELS,
    SETTING_PANELS,
    SPEECH_PANELS,
    refuse_valued_switches,
    with_declared_flags,
)
from samewise.cli.generate import generate
from samewise.cli.profile import profile
from samewise.cli.serve import serve
from samewise.cli.terminal import say
from samewise.cli.transcribe import transcribe
from samewise.cli.vllm_line import with_own_flags
from samewise.errors import InputError, SamewiseError
from samewise.server.config import SERVER_OPTIONS
from samewise.settings.fields import ALL_FIELDS
from samewise.settings.options import OPTIONS

__all__ = ["main"]

_app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command, _panels in (
    (generate, SETTING_PANELS),
    (transcribe, SPEECH_PANELS),
    (explain, ANY_MODEL_PANELS),
    (compare, ANY_MODEL_PANELS),
    (profile, SETTING_PANELS),
):
    _app.command(no_args_is_help=True)(with_declared_flags(_command, _panels, {}))
_app.command(no_args_is_help=True)(with_declared_flags(batch, BATCH_PANELS, {"Rows": BATCH_OPTIONS}))
_app.command()(with_declared_flags(serve, {}, {"Server": SERVER_OPTIONS}))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"samewise {samewise.__version__}")
        raise typer.Exit


@_app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Text generation with transformers' answers, the same on every run."""


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say("note", record.getMessage())


def main(arguments: list[str] | None = None) -> int:
    """The exit status: 0, 2 for a mistake in the call, 130 after Ctrl-C, and 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")
    log, handler = logging.getLogger("samewise"), _ToStderr()
    log.addHandler(handler)
    say.cache_clear()
    try:
        arguments = with_ray_address(sys.argv[1:] if arguments is None else arguments)
        refuse_valued_switches(arguments, [*ALL_FIELDS.values(), *OPTIONS.values(), *SERVER_OPTIONS])
        status = _app(with_own_flags(arguments), prog_name="samewise", standalone_mode=False)
        sys.stdout.flush()
        return int(status or 0)
    except SamewiseError as error:
        say("error", str(error))
        return 2 if isinstance(error, InputError) else 1
    except typer.TyperException as error:
        if message := error.format_message():
            say("error", f"{message.rstrip('.')}. See --help.")
        return 2
    except OSError as error:
        say("error", f"Cannot read or write: {error.strerror or error}.")
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
