"""Times the `transformers` backend against that library's own `generate` on one padded batch, in turns."""

import argparse
import random
import statistics
import time

import torch
import transformers as hf
from run import stolen_seconds

from samewise import LLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--prompt-tokens", type=int, nargs=2, default=[16, 32], metavar=("LEAST", "MOST"))
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    llm, rng = LLM(arguments.model, backend="transformers", generation_config="none"), random.Random(0)
    model = llm._engine.core.runner.model  # type: ignore[attr-defined]
    tokenizer = hf.AutoTokenizer.from_pretrained(arguments.model)
    settings = {"min_new_tokens": arguments.new_tokens, "max_new_tokens": arguments.new_tokens, "num_beams": 1}
    side = "right" if model.config.is_encoder_decoder else "left"
    for size in arguments.batches:
        prompts = [rng.choices(range(100, 9000), k=rng.randint(*arguments.prompt_tokens)) for _ in range(size)]
        batch = tokenizer.pad({"input_ids": prompts}, padding_side=side, return_tensors="pt")
        shares, begun, stolen = [], time.perf_counter(), stolen_seconds()
        for _ in range(arguments.rounds + 1):
            start = time.perf_counter()
            llm.generate(prompts, use_tqdm=False, **settings)
            middle = time.perf_counter()
            with torch.no_grad():
                model.generate(**batch, do_sample=False, **settings)
            shares.append((time.perf_counter() - middle) / (middle - start))
        del shares[0]
        print(
            f"{size} prompts: {statistics.median(shares):.2f} of transformers' throughput ({min(shares):.2f} to "
            f"{max(shares):.2f}), {(stolen_seconds() - stolen) / (time.perf_counter() - begun):.1%} stolen"
        )


if __name__ == "__main__":
    main()
