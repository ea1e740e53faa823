import os
import sys
from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samewise.cli.terminal import read_file, read_stdin, write_json
from samewise.errors import InputError
from samewise.settings.fields import read_values
from samewise.settings.options import OPTIONS, read_options

if TYPE_CHECKING:
    from samewise.compare.results import Cell
    from samewise.compare.speech.cells import SpeechComparison

BUILT_IN_PROMPTS = (
    "Who are you?",
    "How do you like your egg made",
    "translate English to German: The ferry leaves at noon.",
    "summarize: The council voted on Monday to replace the old ferry with two electric boats. Fishermen objected "
    "that the charging pier would take their berths, and the mayor promised to find them others before next spring.",
)


def compare(
    options: dict[str, Any],
    settings: dict[str, Any],
    models: Annotated[
        list[str],
        typer.Argument(
            metavar="MODEL",
            help="Hub ids, folders or GGUF files; or one Whisper, and then its recordings.",
            show_default=False,
        ),
    ],
    prompt: Annotated[
        list[str] | None,
        typer.Option(
            help="In place of the built-in prompts. Repeatable. For a Whisper, the text that the speech follows.",
            show_default=False,
        ),
    ] = None,
    prompts_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="A prompt on each line; - is stdin.", show_default=False)
    ] = None,
    original: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Judge by this model, which the others were made from.", show_default=False),
    ] = None,
    trace: Annotated[bool, typer.Option("--trace", help="Find the first layer that departs or is not finite.")] = False,
    against: Annotated[
        str | None, typer.Option(metavar="URL", help="Check this OpenAI-compatible server instead.", show_default=False)
    ] = None,
    served_model_name: Annotated[
        str | None, typer.Option(help="What that server calls the model.", show_default=False)
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar="SAMEWISE_API_KEY", help="That server's key.", show_default=False)
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Check the answers against transformers'. Exits with 1 if any differ.

    Here --dtype and --backend take lists, such as float16,bfloat16,float32.

    Example: samewise compare google-t5/t5-small --dtype float16,float32 --prompt "Who are you?"

    Example: samewise compare openai/whisper-tiny talk.mp3 --return-timestamps true
    """
    from samewise.backends.registry import require_torch

    read_values(settings, for_speech=True)
    if "" in (against, prompts_file, served_model_name):
        raise InputError("--against, --prompts-file and --served-model-name need a value, but one is empty.")
    if original is not None and (against or not original):
        raise InputError("--original needs a model's name, and does not go with --against.")
    if against and (trace or len(models) > 1 or {"dtype", "backend", "quantization"} & options.keys()):
        raise InputError(
            "--against checks one model as the server runs it. "
            "Leave out other models, --dtype, --backend, --quantization and --trace."
        )
    if "chat_template" in options:
        raise InputError(
            "compare sends each prompt as plain text. Leave out --chat-template, and write the prompt out."
        )
    if served_model_name and not against:
        raise InputError("--served-model-name needs --against.")
    dtypes, backends = (_listed(name, options.pop(name, "auto")) for name in ("dtype", "backend"))
    prompts = [*(prompt or ()), *(_lines(prompts_file) if prompts_file else ())] or list(BUILT_IN_PROMPTS)
    require_torch("samewise compare")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

    from samewise.cli import report
    from samewise.compare.baseline import Baseline
    from samewise.compare.cells import compare_backends
    from samewise.compare.remote import RemoteServer, compare_server

    server = RemoteServer(against, api_key) if against else None
    found: Iterator[Cell]
    if _is_whisper(models[0], options):
        given = {"--prompts-file": prompts_file, "--original": original, "--trace": trace, "--against": against}
        if flag := next((name for name, value in given.items() if value), None):
            raise InputError(f"{flag} is for models that read text, and {models[0]} is a Whisper. Leave it out.")
        found = _speech_comparison(models[0], models[1:], prompt or [], options, settings).cells(backends, dtypes)
    else:
        # All are checked before any runs, and each is dropped, with its weights, once it has.
        baselines = [Baseline(model, prompts, options, settings, original) for model in models]
        if server:
            found = (compare_server(baselines.pop(0), server, served_model_name) for _ in models)
        else:
            found = chain.from_iterable(
                compare_backends(baselines.pop(0), backends, dtypes, traces=trace) for _ in models
            )
    cells = []
    for cell in found:
        cells.append(cell)
        if not as_json:
            report.print_cell(cell)
    passes = all(cell.passes for cell in cells)
    if as_json:
        write_json(
            {
                "passes": passes,
                "cells": [{"passes": cell.passes, "matches": cell.matches, **vars(cell)} for cell in cells],
            }
        )
    else:
        report.print_matrix(cells)
    raise typer.Exit(0 if passes else 1)


def _is_whisper(model: str, options: dict[str, Any]) -> bool:
    from samewise.checkpoint import Checkpoint
    from samewise.models.registry import model_type_of

    return bool(model_type_of(Checkpoint(model, read_options(options)).config) == "whisper")


def _speech_comparison(
    model: str, files: list[str], prompts: list[str], options: dict[str, Any], settings: dict[str, Any]
) -> "SpeechComparison":
    from samewise.compare.speech.cells import SpeechComparison

    if not files:
        raise InputError(f"{model} transcribes speech. Name some recordings after it.")
    if len(prompts) > 1:
        raise InputError("For a Whisper, --prompt is the one text that the speech follows. Give it once.")
    own = {"task": options.pop("task", None), "prompt": prompts[0] if prompts else None}
    return SpeechComparison(model, files, options, settings | own)


def _listed(option: str, text: Any) -> list[str]:
    return list(dict.fromkeys(OPTIONS[option].kind.parse(option, part.strip()) for part in str(text).split(",")))


def _lines(file: str) -> list[str]:
    lines = [line for line in (read_stdin() if file == "-" else read_file(file)).split("\n") if line.strip()]
    if not lines:
        raise InputError(f"{file} has no prompts. Put one on each line.")
    return lines
