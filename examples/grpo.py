"""Trains distilgpt2 with GRPO, on a CPU, to write digits. Needs: pip install ".[trl]" """

import os
import tempfile

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from samewise.integrations.trl import rollout_func

PROMPTS = ["The total is", "It costs", "The score was", "She counted", "The answer is", "He was born in"]


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


with tempfile.TemporaryDirectory() as folder:
    config = GRPOConfig(
        folder,
        max_steps=24,
        learning_rate=1e-4,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=12,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,  # It would move the trainer's logprobs away from the policy that sampled.
    )
    trainer = GRPOTrainer(
        "distilbert/distilgpt2",
        share_of_digits,
        config,
        train_dataset=Dataset.from_dict({"prompt": PROMPTS}),
        rollout_func=rollout_func,
    )
    trainer.train()

print("Mean reward at each step:", *(f"{log['reward']:.2f}" for log in trainer.state.log_history if "reward" in log))
