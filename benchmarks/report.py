"""A benchmark's results as a table and as a chart."""

from pathlib import Path
from statistics import median
from typing import Any

import engines
import speech_engines

Run = dict[str, Any]


def rate(run: Run) -> float:
    return (run.get("sound_seconds") or sum(map(len, run["outputs"]))) / run["seconds"]


def is_full(engine: str) -> bool:
    return not {"int8", "int4", "Q8_0", "Q4_0", "Q4_K_M", "bfloat16"} & set(engine.split(":"))


def rivals(ours: str, heats: dict[str, Run]) -> list[str]:
    """The fastest peer that is as exact and has no more help. With a draft model, also the fastest of all.

    On a GGUF file, it is llama.cpp on that file.
    """
    if gguf_type := ours.split(":")[2:]:
        return [f"llamacpp:{gguf_type[0]}"]
    ranking = sorted(heats, key=lambda name: -rate(heats[name]))
    if not is_full(ours):
        return ranking[:1]
    full = list(filter(is_full, ranking))
    if ours.endswith(":draft"):
        return list(dict.fromkeys([*full[:1], ranking[0]]))
    return [next((name for name in full if not name.endswith(":draft")), ranking[0])]


def matches(result: dict[str, Any]) -> list[tuple[str, str]]:
    """Each of our modes with each peer that it is held against."""
    modes = [name for name in result["final"] if name.startswith("samewise")]
    return [(ours, peer) for ours in modes for peer in rivals(ours, result["heats"])]


def leads(result: dict[str, Any], ours: str, peer: str) -> list[float]:
    return [rate(own) / rate(other) for own, other in zip(result["final"][ours], result["final"][peer], strict=True)]


def agreement(workload: Path, runs: dict[str, list[Run]], heats: dict[str, Run]) -> dict[str, str]:
    from samewise.compare import reference
    from samewise.compare.judge import judge

    work = engines.read_workload(workload)
    if work["options"].get("do_sample"):
        return dict.fromkeys(runs, "sampled")
    if speech_engines.is_speech(work):
        if not (texts := heats.get("transformers:float32", {}).get("outputs")):
            return dict.fromkeys(runs, "not run")
        return {
            name: f"{sum(map(str.__eq__, timed[-1]['outputs'], texts))}/{len(texts)}" for name, timed in runs.items()
        }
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
        runs, equal = result["final"], agreement(file, result["final"], result["heats"])
        for ours, peer in matches(result):
            ratios = leads(result, ours, peer)
            seconds = " / ".join(f"{median(run['seconds'] for run in runs[name]):.2f}" for name in (ours, peer))
            theirs = [
                run["peak_mb"]
                for name, run in result["heats"].items()
                if name.startswith(("ct2", "fasterwhisper")) and is_full(name) == is_full(ours)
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

    figure = Figure(figsize=(7.5, 0.55 * len(results) + 1.4), layout="constrained")
    axes = figure.subplots()
    styles = {
        "samewise": ("#1f6fb2", "exact, over the fastest full-precision peer"),
        "samewise:draft": ("#3a9b6b", "exact with a draft model, over the fastest peer of any precision"),
        "samewise:int8": ("#e8a33d", "int8, over the fastest peer of any precision"),
    }
    legend, height = {}, 0.29
    for row, result in enumerate(results.values()):
        peers = {ours: peer for ours, peer in matches(result) if ours in styles}
        for index, (ours, peer) in enumerate(peers.items()):
            colour, label = styles[ours]
            place = row + (index - (len(peers) - 1) / 2) * height
            legend[label] = axes.barh(place, median(leads(result, ours, peer)), 0.95 * height, color=colour)
            axes.bar_label(legend[label], fmt="%.1f×", padding=3, fontsize="small")
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), list(results))
    axes.set_xlabel("samewise's speed, as a multiple of the peer's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(legend.values(), legend, loc="outside upper center", frameon=False, fontsize="small")
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samewise"}):
        figure.savefig(file, metadata={"Date": None, "Creator": None})
