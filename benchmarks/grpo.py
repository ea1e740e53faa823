"""The rollout phase of GRPOTrainer, weight sync included: samewise against TRL's own generation, both in float32."""

import argparse
import json
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from samewise.integrations.trl import rollout_func


class TakingTurns(GRPOTrainer):
    """At each step both generate from the same weights, and training goes on with the second one's samples."""

    rates: list[dict[str, float]]

    def _generate(self, prompts: list):
        rates = {}
        for name in ("trl", "samewise")[:: 1 if len(self.rates) % 2 else -1]:
            self.rollout_func = rollout_func if name == "samewise" else None
            start = time.perf_counter()
            result = super()._generate(prompts)
            seconds = time.perf_counter() - start
            rates[name] = sum(map(len, result[1])) / seconds
            print(f"{name}: {seconds:.2f} s", flush=True)
        self.rates.append(rates)
        return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="with num_return_sequences and max_new_tokens among its options")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    work = json.loads(arguments.workload.read_text())
    samples = work["options"]["num_return_sequences"]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            max_steps=arguments.rounds + 1,
            per_device_train_batch_size=samples,
            gradient_accumulation_steps=len(work["prompts"]),
            num_generations=samples,
            max_completion_length=work["options"]["max_new_tokens"],
            gradient_checkpointing=False,
            learning_rate=1e-5,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
            bf16=False,
        )
        trainer = TakingTurns(
            AutoModelForCausalLM.from_pretrained(work["model"], dtype="float32"),
            lambda completions, **_: [float(len(text)) for text in completions],
            config,
            train_dataset=Dataset.from_dict({"prompt": work["prompts"]}),
        )
        trainer.rates = []
        trainer.train()
    # The first round loads the engine, and its weights have not been trained into all 32 bits yet.
    leads = [rates["samewise"] / rates["trl"] for rates in trainer.rates[1:]]
    print(
        f"samewise's lead in tokens per second: {statistics.median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f})"
    )


if __name__ == "__main__":
    main()
