from typing import Annotated, Any

import typer

import samewise
from samewise.cli.generate import Model
from samewise.cli.terminal import read_stdin, write, write_json
from samewise.errors import InputError
from samewise.settings.fields import read_values


def profile(
    options: dict[str, Any],
    settings: dict[str, Any],
    model: Model,
    prompts: Annotated[
        list[str] | None,
        typer.Argument(metavar="PROMPT", help="Without any, each line of stdin is one.", show_default=False),
    ] = None,
    one_by_one: Annotated[bool, typer.Option("--one-by-one", help="Make a call for each prompt.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Show where the time of the cpu backend's steps goes, and how near each kernel is to the machine's limits.

    Example: samewise profile google-t5/t5-small "translate English to German: Thank you."
    """
    from samewise.cli.profiler import measure

    read_values(settings)
    if not (texts := prompts or [line for line in read_stdin().split("\n") if line.strip()]):
        raise InputError("There is no prompt. Give one after the model, or on standard input.")
    with samewise.LLM(model, **options) as llm:
        report = measure(llm, [[text] for text in texts] if one_by_one else [texts], settings)
    if as_json:
        write_json(report, indent=2)
        return
    width = max(len(part.name) for part in report.parts)
    lines = [
        f"{report.tokens} tokens in {report.steps} steps and {report.seconds:.2f} s ({report.engine}).",
        f"{report.screened} tokens were screened, and {report.right_guesses} of {report.draft_tokens} draft "
        "tokens were accepted.",
        f"This machine reads {report.bytes_per_second / 1e9:.1f} GB/s, and computes "
        f"{report.operations_per_second / 1e9:.0f} GFLOP/s or "
        f"{report.integer_operations_per_second / 1e9:.0f} GOP/s in int8.",
        "",
        f"{'':{width}}  ms/step   Share  Waiting  Of bandwidth  Of arithmetic",
    ]
    for part in report.parts:
        shares = [(part.waiting, 9), (part.of_bandwidth, 14), (part.of_arithmetic, 15)]
        lines.append(
            f"{part.name:{width}}{1000 * part.seconds / report.steps:9.3f}{part.seconds / report.seconds:8.1%}"
            + "".join(" " * room if share is None else f"{share:{room}.0%}" for share, room in shares).rstrip()
        )
    lines += ["", f"Python takes {report.python:.1%} of a step, and waiting at barriers {report.waiting:.1%}."]
    write("\n".join(lines) + "\n")
