from typing import Annotated, Any

import typer

from samewise.cli.batch import SOME_ROWS_FAILED
from samewise.settings.fields import read_values

_WhisperModel = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A hub id, such as openai/whisper-small, or a folder.", show_default=False),
]


def transcribe(
    options: dict[str, Any],
    settings: dict[str, Any],
    model: _WhisperModel,
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE_OR_FOLDER...",
            help="Recordings or videos. A folder is searched with its subfolders, and - is stdin.",
            show_default=False,
        ),
    ],
    formats: Annotated[
        list[str] | None,
        typer.Option(
            *("-f", "--format", "--output-format"),
            metavar="FORMAT",
            help="txt, json, srt, vtt or all. Several may be given, as in srt,txt. Unset: txt.",
            show_default=False,
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option(
            *("-o", "--output-dir"),
            metavar="FOLDER",
            help="Where the transcripts go; - prints them. Unset: beside each recording.",
            show_default=False,
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that were edited, or were made in another way.")
    ] = False,
) -> None:
    """Write a transcript or subtitles for each recording. A second run skips what is finished.

    Example: samewise transcribe openai/whisper-small talks/ --format srt
    """
    from samewise.cli.transcribing import TranscribeRun

    read_values(settings, for_speech=True)
    run = TranscribeRun(paths, formats or ["txt"], output)
    run.transcribe(model, options, settings, overwrite=overwrite)
    if run.num_failed:
        raise typer.Exit(SOME_ROWS_FAILED)
