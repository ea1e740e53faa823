"""Times one sequence on random models of real shapes, against the memory's bandwidth and against transformers."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from run import stolen_seconds

from samewise import LLM, _native

_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size")
SHAPES = {
    "qwen3.5-0.8b": (
        "qwen3_5_text",
        (1024, 24, 8, 2, 256, 248320),
        {"intermediate_size": 3584, "linear_num_value_heads": 16},
    ),
    # Granite 3.0 1B-A400M's sizes, in Qwen3's layers.
    "moe-1b-a400m": ("qwen3_moe", (1024, 24, 16, 8, 64, 49155), {"num_experts": 32, "moe_intermediate_size": 512}),
}
PROMPT = list(range(100, 132))


def save_random(name: str, folder: Path) -> None:
    kind, sizes, others = SHAPES[name]
    config = hf.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **others, tie_word_embeddings=True)
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def seconds_per_token(generate: Callable[[int], Any], tokens: int) -> float:
    """Without the prefill."""
    times = []
    for count in (1, tokens + 1):
        start = time.perf_counter()
        generate(count)
        times.append(time.perf_counter() - start)
    return (times[1] - times[0]) / tokens


def ours(llm: LLM, count: int) -> None:
    # The penalty keeps a random model from repeating one token, which would keep its experts in the cache.
    llm.generate([PROMPT], max_tokens=count, ignore_eos=True, repetition_penalty=9.0, detokenize=False)


def theirs(model: Any, count: int) -> None:
    model.generate(torch.tensor([PROMPT]), min_new_tokens=count, max_new_tokens=count, repetition_penalty=9.0)


def bytes_per_token(llm: LLM, device: _native.Device, tokens: int) -> float:
    totals = []
    for count in (1, tokens + 1):
        _native.start_profiler(device)
        ours(llm, count)
        totals.append(sum(cost.bytes for cost in _native.stop_profiler(device).values()))
    return (totals[1] - totals[0]) / tokens


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def measure(folder: Path, tokens: int, rounds: int) -> None:
    options = {
        "tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "enable_prefix_caching": False,
        "enable_speculation": False,
    }
    plain, screening = LLM(folder, enable_vocabulary_screening=False, **options), LLM(folder, **options)
    runs = {"plain": partial(ours, plain), "screening": partial(ours, screening)}
    for dtype in (torch.float32, torch.bfloat16):
        runs[str(dtype)] = partial(theirs, hf.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))
    for run in runs.values():
        run(2)
    device = plain._engine.core.runner.device  # type: ignore[attr-defined]
    size, start, stolen = bytes_per_token(plain, device, tokens), time.perf_counter(), stolen_seconds()
    times: dict[str, list[float]] = {name: [] for name in runs}
    shares = []
    for _ in range(rounds):
        bandwidth = _native.measure_peaks(device).bytes
        for name, run in runs.items():
            times[name].append(seconds_per_token(run, tokens))
        shares.append(size / times["plain"][-1] / bandwidth)
    print(f"{folder.name}: {size / 1e6:.0f} MB a token, at {spread(shares)} of the bandwidth")
    for name, each in times.items():
        ratios = [other / own for other, own in zip(each, times["screening"], strict=True)]
        print(f"  {name}: {1 / statistics.median(each):.1f} tokens/s, {spread(ratios)} times the time with screening")
    print(f"  {(stolen_seconds() - stolen) / (time.perf_counter() - start):.1%} stolen")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=list(SHAPES))
    parser.add_argument("--folder", type=Path, default=Path("build/shapes"))
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for name in arguments.shapes:
        if not (folder := arguments.folder / name).exists():
            save_random(name, folder)
        measure(folder, arguments.tokens, arguments.rounds)


if __name__ == "__main__":
    main()
