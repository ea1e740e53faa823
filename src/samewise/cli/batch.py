import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from samewise.cli.generate import Model
from samewise.cli.terminal import say
from samewise.errors import InputError, SamewiseError

if TYPE_CHECKING:
    from samewise.batch.run import Summary

SOME_ROWS_FAILED = 3

_ADDRESS = re.compile(r"auto|local|ray://\S+|[\w.\[\]:-]+:\d+")


def with_ray_address(arguments: Sequence[str]) -> list[str]:
    """--ray may come without its value."""
    return [
        "--ray=local" if word == "--ray" and not _ADDRESS.fullmatch(following) else word
        for word, following in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def batch(
    options: dict[str, Any],
    settings: dict[str, Any],
    model: Model,
    source: Annotated[
        Path,
        typer.Option("-i", "--input", "--input-file", help="Lines of text, JSON Lines, CSV, TSV, Parquet or xlsx."),
    ],
    target: Annotated[Path, typer.Option("-o", "--output", "--output-file", help="The same rows, with their answers.")],
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after this many rows.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Start again, and replace the output.")] = False,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Redo the rows that failed. The settings may change.")
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run on a Ray cluster. Without an address, a local one.")
    ] = None,
    ray_cpus: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="For each engine on Ray. Unset: a node's, up to 8.")
    ] = None,
) -> None:
    """Answer every row of a file. After any interruption, the same command goes on.

    Example: samewise batch google-t5/t5-small -i news.csv -o out.csv --template "summarize: {article}"
    """
    from samewise.batch.job import BatchJob
    from samewise.batch.run import Starting, in_this_process, run

    starting: Starting = in_this_process
    if ray:
        from samewise.integrations.ray import on_cluster

        starting = on_cluster(ray, ray_cpus)
    elif ray_cpus:
        raise InputError("--ray-cpus needs --ray. On one machine, use --threads.")
    start, job = time.monotonic(), BatchJob(model, source, target, options, settings, overwrite=overwrite)
    try:
        summary = run(job, starting, limit=limit, overwrite=overwrite, retries=retry_failed)
    except KeyboardInterrupt:
        say("note", "Stopped. The same command, without --overwrite, goes on from here.")
        raise
    except OSError as error:
        if isinstance(error, SamewiseError):
            raise
        raise SamewiseError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Mend that; the same command, without --overwrite, goes on."
        ) from error
    _report(summary, job.rows, time.monotonic() - start)
    if summary.failed:
        raise typer.Exit(SOME_ROWS_FAILED)


def _report(summary: "Summary", rows: int, seconds: float) -> None:
    for error in summary.errors:
        say("error", error)
    say(
        "done",
        f"{summary.rows} of {rows} rows; {summary.generated} in this run, with {summary.tokens} tokens in "
        f"{seconds:.1f} s. "
        f"{summary.failed} failed, {summary.cut} were cut by the length limit, {summary.unknown} held unknown tokens.",
    )
    for applies, label, message in (
        (summary.truncated, "note", f"{summary.truncated} prompts were truncated."),
        (summary.alteration, "note", f"{summary.alteration}."),
        (summary.failed, "hint", "--retry-failed redoes the failed rows, with other settings if you give them."),
        (summary.cut, "hint", "--max-tokens raises the length limit."),
    ):
        if applies:
            say(label, message)
