"""What int8 costs in quality, for samewise and for CTranslate2, on parallel text such as NTREX-128."""

import argparse
import math
from pathlib import Path

import engines
import sacrebleu

from samewise import LLM

TRANSLATOR, LANGUAGE_MODEL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"


def translate(sources: list[str], targets: list[str]) -> None:
    tokenizer = engines.bare_tokenizer(TRANSLATOR)
    prompts, exact = [f"translate English to German: {line}" for line in sources], None
    for name in ("samewise", "samewise:int8", "ct2:int8"):
        outputs = engines.load(name, TRANSLATOR, {"max_new_tokens": 128})(prompts)
        exact = exact or outputs
        bleu = sacrebleu.corpus_bleu(tokenizer.decode_batch(outputs), [targets]).score
        equal = sum(own == other for own, other in zip(outputs, exact, strict=True))
        print(f"{name}: BLEU {bleu:.2f}, and {equal} of {len(exact)} outputs equal to float32's", flush=True)


def perplexity(lines: list[str]) -> None:
    """Each line on its own."""
    for quantization in (None, "int8"):
        with LLM(LANGUAGE_MODEL, quantization=quantization) as llm:
            results = llm.generate(lines, max_tokens=0, prompt_logprobs=0)
        logprobs = [
            entries[token].logprob
            for result in results
            for token, entries in zip(result.prompt_token_ids, result.prompt_logprobs, strict=True)
            if entries
        ]
        print(f"{quantization or 'float32'}: perplexity {math.exp(-sum(logprobs) / len(logprobs)):.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("english", type=Path)
    parser.add_argument("german", type=Path)
    parser.add_argument("--lines", type=int, default=500)
    arguments = parser.parse_args()
    english, german = (
        path.read_text(encoding="utf-8").splitlines()[: arguments.lines]
        for path in (arguments.english, arguments.german)
    )
    perplexity(english)
    translate(english, german)


if __name__ == "__main__":
    main()
