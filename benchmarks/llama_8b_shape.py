"""Decodes with a Llama of 8B's shape in Q4_K_M, with random weights, and holds that against the memory's bandwidth.

It writes a file of 4.9 GB into a temporary folder, and needs about as much memory.
"""

import argparse
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import gguf
import numpy as np
from engines import peak_megabytes
from gguf import GGMLQuantizationType as Kind
from run import stolen_seconds

from samewise import LLM, _native

WIDTH, INNER, LAYERS, HEADS, KEY_HEADS, VOCABULARY = 4096, 14336, 32, 32, 8, 128256
# Where a block has its float16 scales, and values that give weights near 0.02.
SCALES = {Kind.Q4_K: {0: 1e-4, 2: 7.5e-4}, Kind.Q6_K: {208: 1.5e-5}}


def matrices() -> Iterator[tuple[str, int, int, Kind]]:
    """Q4_K_M gives more bits to the output layer, and to two matrices in half of the layers."""
    yield "token_embd", VOCABULARY, WIDTH, Kind.Q4_K
    yield "output", VOCABULARY, WIDTH, Kind.Q6_K
    keys = WIDTH // HEADS * KEY_HEADS
    for layer in range(LAYERS):
        finer = Kind.Q6_K if layer % 2 else Kind.Q4_K
        for name, outputs in (
            ("attn_q", WIDTH),
            ("attn_k", keys),
            ("attn_output", WIDTH),
            ("ffn_gate", INNER),
            ("ffn_up", INNER),
        ):
            yield f"blk.{layer}.{name}", outputs, WIDTH, Kind.Q4_K
        yield f"blk.{layer}.attn_v", keys, WIDTH, finer
        yield f"blk.{layer}.ffn_down", WIDTH, INNER, finer


def write(path: Path) -> int:
    """Returns the bytes that a step reads, which are all but the embedding's."""
    writer, rng, made = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0), {}
    sizes = {"embedding_length": WIDTH, "feed_forward_length": INNER, "block_count": LAYERS, "context_length": 8192}
    for key, size in (sizes | {"attention.head_count": HEADS, "attention.head_count_kv": KEY_HEADS}).items():
        writer.add_uint32(f"llama.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"t{number}" for number in range(3, VOCABULARY))])
    writer.add_eos_token_id(2)
    for name in ("output", *(f"blk.{layer}.{part}" for layer in range(LAYERS) for part in ("attn", "ffn"))):
        writer.add_tensor(f"{name}_norm.weight", np.ones(WIDTH, np.float32))
    read = 0
    for name, outputs, inputs, kind in matrices():
        if (key := (outputs, inputs, kind)) not in made:
            weights, size = gguf.GGML_QUANT_SIZES[kind]
            blocks = rng.integers(0, 256, (outputs * inputs // weights, size), np.uint8)
            for place, scale in SCALES[kind].items():
                blocks[:, place : place + 2] = np.array([scale], np.float16).view(np.uint8)
            made[key] = blocks.reshape(outputs, -1)
        writer.add_tensor(f"{name}.weight", made[key], raw_dtype=kind)
        read += made[key].nbytes * (name != "token_embd")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--exact", action="store_true", help="keep the activations in float32")
    parser.add_argument("--rounds", type=int, default=13)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        step_bytes = write(path := Path(folder, "model.gguf"))
        llm = LLM(path, quantization=None if arguments.exact else "int8", enable_speculation=False)
        print(f"Peak memory is {peak_megabytes(os.getpid()) * 2**20 / path.stat().st_size:.2f} times the file.")
    shares = []
    for _ in range(arguments.rounds):
        before = stolen_seconds()
        [result] = llm.generate({"prompt_token_ids": [1, 2, 3]}, max_tokens=17, ignore_eos=True, use_tqdm=False)
        times, stolen = result.metrics.token_times, stolen_seconds() - before
        if stolen > 0.05 * (times[-1] - times[0]):
            continue
        rate, bandwidth = (
            (len(times) - 1) / (times[-1] - times[0]),
            _native.measure_peaks(llm._engine.core.runner.device).bytes,
        )
        shares.append(rate * step_bytes / bandwidth)
        print(f"{rate:.1f} tokens/s, which is {shares[-1]:.0%} of {bandwidth / 1e9:.1f} GB/s", flush=True)
    print(f"The median is {median(shares):.0%}." if shares else "The host was too busy for a fair time.")


if __name__ == "__main__":
    main()
