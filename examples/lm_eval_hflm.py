"""Has lm-eval's HFLM generate, with and without `attach`. Needs: pip install ".[torch]" "lm_eval[hf]" """

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from samewise.integrations.transformers import attach

QUESTIONS = ["What is the capital of Norway?", "How many legs has a spider?", "Why is the sky blue on a clear day?"]

# What a task would ask for. The same `lm` can go to `lm_eval.simple_evaluate(model=lm, tasks=[...])`.
settings = {"until": ["\n", "."], "max_gen_toks": 16, "do_sample": False}
requests = [Instance("generate_until", {}, (f"Question: {question}\nAnswer:", settings), 0) for question in QUESTIONS]

lm = HFLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", device="cpu", batch_size=4)
without = lm.generate_until(requests)

attach(lm.model)  # The one line that is added.

with_samewise = lm.generate_until(requests)
print(*with_samewise, sep="\n")
print("The same generations:", with_samewise == without)
