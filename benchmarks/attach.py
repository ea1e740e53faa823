"""Times a model's own `generate` against the same call after `attach`, in turns, and compares their tensors."""

import argparse
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from engines import read_workload
from run import stolen_seconds

from samewise.integrations.transformers import attach


def cases(vocabulary: list[int]) -> dict[str, dict[str, Any]]:
    """Each has the arguments that it adds to the workload's."""
    return {
        "plain": {},
        "prefix_allowed_tokens_fn": {"prefix_allowed_tokens_fn": lambda batch_id, ids: vocabulary},
        "output_scores": {"return_dict_in_generate": True, "output_scores": True},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--cases", nargs="+", default=["plain", "prefix_allowed_tokens_fn", "output_scores"])
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    for path in arguments.workloads:
        work = read_workload(path)
        config, tokenizer = (
            hf.AutoConfig.from_pretrained(work["model"]),
            hf.AutoTokenizer.from_pretrained(work["model"]),
        )
        kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        own, attached = (kind.from_pretrained(work["model"], dtype=torch.float32) for _ in range(2))
        attach(attached, enable_prefix_caching=False)
        # Sorted by length, which suits transformers best.
        prompts, size = sorted(work["prompts"], key=len), arguments.batch_size if work["together"] else 1
        padding = {"padding": size > 1, "padding_side": "right" if config.is_encoder_decoder else "left"}
        batches = [
            tokenizer(prompts[i : i + size], **padding, return_tensors="pt") for i in range(0, len(prompts), size)
        ]
        own.generate(**batches[0], max_new_tokens=2)
        # The function allows the tokens that the answers use, as a closed vocabulary would.
        used = (
            torch.cat([attached.generate(**batch, **work["options"]).flatten() for batch in batches]).unique().tolist()
        )
        for name in arguments.cases:
            settings = work["options"] | cases(used)[name]
            print(path.stem, name, compare(own, attached, batches, settings, arguments.rounds), flush=True)


def compare(own: Any, attached: Any, batches: list[Any], settings: dict[str, Any], rounds: int) -> str:
    def run(model: Any) -> tuple[float, list[list[int]]]:
        start = time.perf_counter()
        outputs = (model.generate(**batch, **settings) for batch in batches)
        rows = [row for output in outputs for row in getattr(output, "sequences", output).tolist()]
        return time.perf_counter() - start, rows

    stolen, pairs = stolen_seconds(), [(run(own), run(attached)) for _ in range(rounds)]
    theirs, ours = ([pair[side][0] for pair in pairs] for side in (0, 1))
    ratios, ((_, expected), (_, found)) = [a / b for a, b in zip(theirs, ours, strict=True)], pairs[0]
    return (
        f"{statistics.median(theirs):.2f} s / {statistics.median(ours):.2f} s: {statistics.median(ratios):.2f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}), {sum(a == b for a, b in zip(expected, found, strict=True))} of "
        f"{len(expected)} rows equal, {(stolen_seconds() - stolen) / (sum(theirs) + sum(ours)):.1%} stolen"
    )


if __name__ == "__main__":
    main()
