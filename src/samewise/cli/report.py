"""Prints what `samewise compare` finds."""

import shutil
from collections.abc import Iterable, Sequence
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from samewise.cli.terminal import escaped
from samewise.compare.judge import NEAR_TIE
from samewise.compare.results import Case, Cell, Distance, Likely, SpeechCase
from samewise.errors import brief

_WIDTH_OFF_TERMINAL = 140


def _console() -> Console:
    return Console(
        width=shutil.get_terminal_size((_WIDTH_OFF_TERMINAL, 0)).columns, markup=False, highlight=False, emoji=False
    )


def _say(line: str = "") -> None:
    _console().print(Text(escaped(line)), soft_wrap=True)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header:
        table.add_column(Text(escaped(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(escaped(entry)) for entry in row))
    _console().print(table)


def _texts(texts: Sequence[str] | None) -> str:
    return "\n".join(text.replace("\n", "\\n") if text.strip() else "(empty)" for text in texts or ())


def print_cell(cell: Cell) -> None:
    _say(", ".join(filter(None, (cell.model, cell.engine, cell.dtype))))
    has_native = cell.dtype not in (None, "auto", "float32")
    recordings = [case for case in cell.cases if isinstance(case, SpeechCase)]
    header = [
        "recording" if recordings else "prompt",
        "PyTorch float32",
        *([f"PyTorch {cell.dtype}"] if has_native else []),
        "samewise" if cell.dtype else "the server",
        "verdict",
    ]
    rows = []
    for case in cell.cases:
        native = _texts(case.native) + ("" if case.native_is_finite else " (NaN)")
        verdict = "error" if case.error or not case.texts else case.verdict.kind
        rows.append(
            [brief(case.prompt), _texts(case.reference), *([native] if has_native else []), _texts(case.texts), verdict]
        )
    _table(header, rows)
    for case in cell.cases:
        if not cell.error and case.verdict.kind != "equal":
            _print_mismatch(case)
    if timed := [case for case in recordings if case.seconds is not None]:
        _say(
            f"{sum(case.duration for case in timed):.1f} s of sound took samewise "
            f"{sum(case.seconds or 0 for case in timed):.2f} s, "
            f"and PyTorch {sum(case.native_seconds for case in timed):.2f} s."
        )
    if cell.distance:
        _print_distance(cell, cell.distance)
    if cell.bare_requests:
        _say(f"Requests with no settings are {cell.bare_requests}.")
        changed = cell.changed_under_concurrency
        _say(f"Under concurrency, {changed} answers changed." if changed else "Under concurrency, no answer changed.")
    for line in filter(None, (*cell.notes, cell.error)):
        _say(line)
    if cell.traces:
        _print_traces(cell)
    _say()


def _print_mismatch(case: Case) -> None:
    verdict, divergence = case.verdict, case.divergence
    place = case.place if isinstance(case, SpeechCase) else None
    if divergence is None or verdict.margin is None:
        reason = "the beam's score differs." if verdict.position is None else "the number of sequences differs."
        _say(f"{brief(case.prompt)}: {case.error or (f'{place} differs.' if place else reason)}")
        return

    def token(text: str | None) -> str:
        return "the end" if text is None else repr(text)

    def listed(candidates: list[Likely]) -> str:
        return ", ".join(f"{each.text!r} {each.logprob:.4f}" for each in candidates) or "not given"

    sequence = f" of sequence {(verdict.sequence or 0) + 1}" if len(case.reference) > 1 else ""
    place = place or f"token {(verdict.position or 0) + 1}{sequence}"
    _say(
        f"{brief(case.prompt)}: {place} is {token(divergence.token)}, "
        f"where the reference has {token(divergence.reference_token)}."
    )
    _say(
        f"  The reference's margin is {verdict.margin:.2g}: "
        f"{'a' if verdict.passes else 'not a'} near-tie (at most {NEAR_TIE:g})."
    )
    if divergence.reference_likeliest:
        _say(f"  Its likeliest tokens: {listed(divergence.reference_likeliest)}")
        _say(f"  This side's:          {listed(divergence.likeliest)}")


def _print_distance(cell: Cell, distance: Distance) -> None:
    def shown(figure: float | None, form: str) -> str:
        return "not measured" if figure is None else format(figure, form)

    _say(f"\nAgainst {cell.original}, over {distance.tokens} tokens:")
    _say(f"  Equal answers:        {cell.matches} of {len(cell.cases)}")
    if departures := [case.verdict.position + 1 for case in cell.cases if case.verdict.position is not None]:
        _say(f"  First departure:      at token {min(departures)}, and {median(departures):g} at the median")
    _say(f"  Same likeliest token: {shown(distance.same_likeliest, '.1%')}")
    _say(
        f"  KL divergence:        {shown(distance.mean_kl_divergence, '.2g')} on average, "
        f"{shown(distance.max_kl_divergence, '.2g')} at most"
    )
    _say(
        f"  Perplexity:           {shown(distance.perplexity, '.2f')}, "
        f"and the original's is {shown(distance.original_perplexity, '.2f')}"
    )


def _print_traces(cell: Cell) -> None:
    _say(f"\nTrace of {brief(cell.traced_prompt)}, against float32. The type's limit is {cell.traces[0].limit:g}.")
    columns = [
        {
            layer.name: [
                f"{layer.peak:.5g}",
                f"{layer.peak / trace.limit:.1%}",
                "not finite" if layer.error is None else f"{layer.error:.1e}",
            ]
            for layer in trace.layers
        }
        for trace in cell.traces
    ]
    header = ["layer", *(title for trace in cell.traces for title in (f"{trace.engine}: peak", "of limit", "error"))]
    _table(
        header, ([name, *(entry for column in columns for entry in column.get(name, [""] * 3))] for name in columns[0])
    )
    for trace in cell.traces:
        _say(f"{trace.engine}: {trace.fault or 'No layer departs.'}")


def print_matrix(cells: Sequence[Cell]) -> None:
    dtypes = list(dict.fromkeys(cell.dtype for cell in cells))
    rows: dict[tuple[str, str], dict[str | None, str]] = {}
    for cell in cells:
        rows.setdefault((cell.model, cell.engine), {})[cell.dtype] = _summary(cell)
    _table(
        ["model", "engine", *(dtype or "" for dtype in dtypes)],
        ([*key, *(row.get(dtype, "") for dtype in dtypes)] for key, row in rows.items()),
    )
    _say(f"{sum(cell.passes for cell in cells)} of {len(cells)} cells match transformers in float32.")


def _summary(cell: Cell) -> str:
    if cell.error:
        return "error"
    ties = sum(case.verdict.kind == "near-tie" for case in cell.cases)
    lines = [f"{cell.matches}/{len(cell.cases)} match" + (f", {ties} at near-ties" if ties else "")]
    if cell.tokens_per_second and cell.native_tokens_per_second:
        lines.append(
            f"{cell.tokens_per_second:.0f} tokens/s, "
            f"{cell.tokens_per_second / cell.native_tokens_per_second:.1f}x PyTorch"
        )
    if wrong := sum(not case.native_verdict.passes for case in cell.cases if case.native_verdict):
        lines.append(f"PyTorch itself differs on {wrong}")
    if cell.changed_under_concurrency:
        lines.append("changes under concurrency")
    return "\n".join(lines)
