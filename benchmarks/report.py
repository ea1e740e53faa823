"""A benchmark's results as a table and as a chart."""

import json
from pathlib import Path
from statistics import median
from typing import Any

import engines

Run = dict[str, Any]


def rate(run: Run) -> float:
    return sum(map(len, run["outputs"])) / run["seconds"]


def is_full(engine: str) -> bool:
    return not {"int8", "Q8_0", "bfloat16"} & set(engine.split(":"))


def fastest(heats: dict[str, Run]) -> tuple[str, str]:
    """The peer at full precision, and the peer at any."""
    ranking = sorted(heats, key=lambda name: -rate(heats[name]))
    return next(filter(is_full, ranking), ranking[0]), ranking[0]


def matches(result: dict[str, Any]) -> list[tuple[str, str]]:
    """Each of our modes with the peer that it is held against."""
    full, overall = fastest(result["heats"])
    return [(name, full if is_full(name) else overall) for name in result["final"] if name.startswith("samewise")]


def leads(result: dict[str, Any], ours: str, peer: str) -> list[float]:
    return [rate(own) / rate(other) for own, other in zip(result["final"][ours], result["final"][peer], strict=True)]


def agreement(workload: Path, runs: dict[str, list[Run]]) -> dict[str, str]:
    from samewise.compare import reference
    from samewise.compare.judge import judge

    work = json.loads(workload.read_text())
    if work["options"].get("do_sample"):
        return dict.fromkeys(runs, "sampled")
    model, tokenizer = engines.load_transformers(work["model"])
    equal = dict.fromkeys(runs, 0)
    for index, prompt in enumerate(work["prompts"]):
        expected = reference.generate(model, tokenizer, tokenizer(prompt).input_ids, work["options"])
        each = len(expected.outputs)
        for name, timed in runs.items():
            own = timed[-1]["outputs"][index * each : (index + 1) * each]
            equal[name] += judge(expected, [reference.Output(ids, None) for ids in own]).kind == "equal"
    return {name: f"{count}/{len(work['prompts'])}" for name, count in equal.items()}


def print_table(results: dict[Path, dict[str, Any]]) -> None:
    print("| Workload | Mode | Fastest peer | Seconds | Lead (range) | Equal to the reference | Peak MB, and CT2's |")
    print("|---|---|---|---|---|---|---|")
    for file, result in results.items():
        runs, equal = result["final"], agreement(file, result["final"])
        for ours, peer in matches(result):
            ratios = leads(result, ours, peer)
            seconds = " / ".join(f"{median(run['seconds'] for run in runs[name]):.2f}" for name in (ours, peer))
            theirs = [
                run["peak_mb"]
                for name, run in result["heats"].items()
                if name.startswith("ct2") and is_full(name) == is_full(ours)
            ]
            print(
                f"| `{file.stem}` | {ours.partition(':')[2] or 'exact'} | `{peer}` | {seconds} "
                f"| **{median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f}) "
                f"| {', '.join(dict.fromkeys([equal[ours], equal[peer]]))} "
                f"| {runs[ours][-1]['peak_mb']:.0f} / {min(theirs, default=float('nan')):.0f} |",
                flush=True,
            )


def draw(results: dict[str, dict[str, Any]], file: Path) -> None:
    import matplotlib as mpl
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 0.5 * len(results) + 1.2), layout="constrained")
    axes = figure.subplots()
    for ours, shift, colour, label in (
        ("samewise", -0.2, "#1f6fb2", "exact, over the fastest full-precision peer"),
        ("samewise:int8", 0.2, "#e8a33d", "int8, over the fastest peer of any precision"),
    ):
        lengths = [median(leads(result, ours, dict(matches(result))[ours])) for result in results.values()]
        bars = axes.barh([row + shift for row in range(len(results))], lengths, 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.1f×", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xlabel("samewise's tokens per second, as a multiple of the peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, fontsize="small")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samewise"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
