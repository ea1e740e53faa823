"""Checks an installed samewise on a tiny model, with no download. Prints the best instruction set and a digest."""

import hashlib
import json
import os
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from samewise import LLM, _native

WIDTH, WORDS = 32, 64
EXPECTED = "62 34 0 7 49 34 41 0"


def write_model(folder: Path) -> None:
    shapes = {"wte.weight": (WORDS, WIDTH), "wpe.weight": (WORDS, WIDTH)}
    for name in ("h.0.ln_1", "h.0.ln_2", "ln_f"):
        shapes |= {f"{name}.weight": (WIDTH,), f"{name}.bias": (WIDTH,)}
    products = {"attn.c_attn": (1, 3), "attn.c_proj": (1, 1), "mlp.c_fc": (1, 4), "mlp.c_proj": (4, 1)}
    for name, (inputs, outputs) in products.items():
        shapes |= {f"h.0.{name}.weight": (inputs * WIDTH, outputs * WIDTH), f"h.0.{name}.bias": (outputs * WIDTH,)}
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers are the same in every NumPy.
    weights = {name: random.randint(-99, 100, shape).astype(np.float32) / 256 for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")

    sizes = {"vocab_size": WORDS, "n_positions": WORDS, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    tokenizer = Tokenizer(models.WordLevel({str(word): word for word in range(WORDS)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))


def answer(folder: str, instruction_set: str) -> tuple[str, str]:
    """The greedy text, and a digest that also covers sampling, beams and int8."""
    os.environ["SAMEWISE_ISA"] = instruction_set
    outputs = []
    for quantization in (None, "int8"):
        with LLM(folder, quantization=quantization, threads=2, kv_cache_memory_bytes=1 << 20) as llm:
            for settings in ({"repetition_penalty": 2.0}, {"do_sample": True, "seed": 1}, {"num_beams": 2}):
                outputs += llm.generate("1 2 3", max_tokens=8, logprobs=0, **settings)[0].outputs
    bits = repr([(list(output.token_ids), output.cumulative_logprob.hex()) for output in outputs])
    return outputs[0].text.strip(), hashlib.sha256(bits.encode()).hexdigest()[:16]


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
    write_model(Path(folder))
    answers = {name: answer(folder, name) for name in _native.instruction_sets()}
text, digest = answers["portable"]
assert len(set(answers.values())) == 1, answers
assert text == EXPECTED, text
print(next(iter(answers)), digest)
