"""What rounding costs in quality, for samewise, CTranslate2 and llama.cpp, on parallel text such as NTREX-128."""

import argparse
import math
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import engines
import sacrebleu
from conversions import gguf_file

from samewise import LLM

TRANSLATOR, LANGUAGE_MODEL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
# llama-perplexity's method: the text is cut into chunks, and the second half of each is scored.
CHUNK_TOKENS = 512


def translate(sources: list[str], targets: list[str]) -> None:
    tokenizer = engines.bare_tokenizer(TRANSLATOR)
    prompts, exact = [f"translate English to German: {line}" for line in sources], None
    for name in ("samewise", "samewise:int8", "samewise:int4", "ct2:int8"):
        outputs = engines.load(name, TRANSLATOR, {"max_new_tokens": 128})(prompts)
        exact = exact or outputs
        bleu = sacrebleu.corpus_bleu(tokenizer.decode_batch(outputs), [targets]).score
        equal = sum(own == other for own, other in zip(outputs, exact, strict=True))
        print(f"{name}: BLEU {bleu:.2f}, and {equal} of {len(exact)} outputs equal to float32's", flush=True)


def our_perplexity(model: str, text: str, quantization: str | None) -> float:
    ids = engines.bare_tokenizer(model).encode(text).ids
    chunks = [ids[end - CHUNK_TOKENS : end] for end in range(CHUNK_TOKENS, len(ids) + 1, CHUNK_TOKENS)]
    with LLM(model, quantization=quantization) as llm:
        results = llm.generate([{"prompt_token_ids": chunk} for chunk in chunks], max_tokens=0, prompt_logprobs=0)
    logprobs = [
        result.prompt_logprobs[position][chunk[position]].logprob
        for chunk, result in zip(chunks, results, strict=True)
        for position in range(CHUNK_TOKENS // 2 + 1, CHUNK_TOKENS)
    ]
    return math.exp(-sum(logprobs) / len(logprobs))


def llamacpp_perplexity(model: str, text: str, dtype: str) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        print(text, file=file, flush=True)
        flags = ["--model", gguf_file(model, dtype), "--file", file.name, "--ctx-size", str(CHUNK_TOKENS)]
        done = subprocess.run(["llama-perplexity", *flags], capture_output=True, text=True, check=True)
    return float(re.search(r"Final estimate: PPL = (\S+)", done.stdout + done.stderr)[1])


def perplexity(model: str, text: str) -> None:
    for quantization in (None, "int8", "int4"):
        print(f"{quantization or 'float32'}: perplexity {our_perplexity(model, text, quantization):.3f}", flush=True)
    for dtype in ("BF16", "Q4_0") if shutil.which("llama-perplexity") else ():
        print(f"llamacpp:{dtype}: perplexity {llamacpp_perplexity(model, text, dtype):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("english", type=Path)
    parser.add_argument("german", type=Path)
    parser.add_argument("--lines", type=int, default=500)
    parser.add_argument("--model", default=LANGUAGE_MODEL, help="whose perplexity is measured")
    arguments = parser.parse_args()
    english, german = (
        path.read_text(encoding="utf-8").splitlines()[: arguments.lines]
        for path in (arguments.english, arguments.german)
    )
    perplexity(arguments.model, "\n".join(english))
    translate(english, german)


if __name__ == "__main__":
    main()
