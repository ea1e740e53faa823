"""Times a batch in which four LoRA adapters take turns against the same batch on the model alone."""

import argparse
import json
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from safetensors.numpy import save_file

from samewise import LLM, LoRARequest


def save_random_adapter(llm: LLM, folder: Path, rank: int, seed: int) -> LoRARequest:
    """In PEFT's format and in float32, on every linear layer but the output layer, as its all-linear does."""
    targets, draw = llm._engine.core.runner.lora_targets, np.random.default_rng(seed)
    tensors = {}
    for name, (outputs, inputs) in targets.shapes.items():
        if llm.model_info.vocab_size not in (outputs, inputs):
            for part, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
                tensors[f"{name}.lora_{part}.weight"] = draw.normal(0, 0.01, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, seed + 1, str(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--batches", type=int, nargs="+", default=[4, 16, 64])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--new-tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    # Drafts would follow the text, which differs with the adapter.
    llm = LLM(arguments.model, enable_prefix_caching=False, enable_speculation=False)

    def seconds(prompts: list[list[int]], loras: list[LoRARequest] | None) -> float:
        start = time.perf_counter()
        llm.generate(prompts, lora_request=loras, max_tokens=arguments.new_tokens, ignore_eos=True, num_beams=1)
        return time.perf_counter() - start

    with TemporaryDirectory() as folder:
        adapters = [save_random_adapter(llm, Path(folder, str(i)), arguments.rank, i) for i in range(4)]
        seconds([[5]] * 4, adapters)  # It reads them, and makes the screen.
        for size in arguments.batches:
            prompts = np.random.default_rng(0).integers(100, 10_000, (size, arguments.prompt_tokens)).tolist()
            loras = [adapters[i % 4] for i in range(size)]
            ratios = [seconds(prompts, None) / seconds(prompts, loras) for _ in range(arguments.rounds)]
            print(
                f"{size} requests: {statistics.median(ratios):.2f} of the model's throughput "
                f"({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    main()
