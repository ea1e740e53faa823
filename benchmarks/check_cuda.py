"""Checks the torch backend on a GPU and times it beside transformers, on random weights. Needs no network.

Exits with 1 if a check fails. `--device cpu --small` runs the same steps without a GPU.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models

from samewise import LLM, SamewiseError
from samewise.backends.transformers.loading import load_model
from samewise.compare import reference
from samewise.compare.judge import judge

# The sizes of t5-base, bart-base, gpt2 and SmolLM2-135M, each with its --small form.
SIZES: dict[str, dict[str, tuple[int, int]]] = {
    "t5": {"d_model": (768, 64), "d_ff": (3072, 96), "num_layers": (12, 2), "num_heads": (12, 2)},
    "bart": {
        "d_model": (768, 48),
        "encoder_layers": (6, 1),
        "decoder_layers": (6, 1),
        "encoder_ffn_dim": (3072, 96),
        "decoder_ffn_dim": (3072, 96),
        "encoder_attention_heads": (12, 2),
        "decoder_attention_heads": (12, 2),
    },
    "gpt2": {"n_embd": (768, 48), "n_layer": (12, 2), "n_head": (12, 2)},
    "llama": {
        "hidden_size": (576, 48),
        "intermediate_size": (1536, 96),
        "num_hidden_layers": (30, 2),
        "num_attention_heads": (9, 6),
        "num_key_value_heads": (3, 3),
    },
}
Check = tuple[str, bool | None]


def save_model(folder: str, family: str, small: bool) -> int:
    vocabulary = 500 if small else 32000
    sizes = {name: pair[small] for name, pair in SIZES[family].items()}
    config = hf.AutoConfig.for_model(
        family, vocab_size=vocabulary, decoder_start_token_id=0, bos_token_id=0, eos_token_id=1, **sizes
    )
    torch.manual_seed(0)
    (hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM).from_config(
        config
    ).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(vocabulary)}, "w0"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return vocabulary


def logprobs(model: Any, prompt: list[int], target: list[int]) -> Any:
    inputs = (
        {"input_ids": prompt, "decoder_input_ids": [0, *target]}
        if model.config.is_encoder_decoder
        else {"input_ids": prompt + target}
    )
    with torch.no_grad():
        logits = model(**{name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}).logits[0]
    return logits[-len(target) - 1 : -1].float().log_softmax(-1)[range(len(target)), target].cpu()


def check(llm: LLM, wide: Any, native: Any, prompts: list[list[int]]) -> Iterator[Check]:
    """None marks a finding that is no promise."""
    if native is wide:
        for name, search in (("greedy", {}), ("beam", {"num_beams": 4})):
            settings = {"max_new_tokens": 20, "no_repeat_ngram_size": 2, **search}
            results = zip(prompts, llm.generate(prompts, **settings), strict=True)
            yield (
                f"{name} ids equal the reference's",
                all(
                    judge(reference.generate(wide, None, ids, settings), result.outputs).passes
                    for ids, result in results
                ),
            )
    ours = theirs = 0.0
    for prompt, target in zip(prompts, reversed(prompts), strict=True):
        expected, [scored] = logprobs(wide, prompt, target), llm.score(prompt, target)[0].outputs
        found = torch.tensor(
            [entries[token].logprob for token, entries in zip(target, scored.logprobs or [], strict=True)]
        )
        ours = max(ours, float((found - expected).abs().max()))
        theirs = max(theirs, float((logprobs(native, prompt, target) - expected).abs().max()))
    yield f"logprobs are off by {ours:.1e}, and transformers' by {theirs:.1e}", ours <= max(2 * theirs, 1e-3)

    sampling = {"do_sample": True, "seed": 0, "logprobs": 0}
    llm.reset_prefix_cache()
    alone = [llm.generate(prompt, **sampling)[0].outputs for prompt in prompts]
    llm.reset_prefix_cache()
    same = alone == [result.outputs for result in llm.generate(prompts, **sampling)]
    yield f"the bits {'do not depend' if same else 'depend'} on the batch", None


def race(llm: LLM, native: Any, prompts: list[list[int]], tokens: int) -> Check:
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens}
    inputs = torch.tensor(prompts, device=native.device)

    def rate(run: Callable[[], object]) -> float:
        llm.reset_prefix_cache()
        start = time.perf_counter()
        run()
        return len(prompts) * tokens / (time.perf_counter() - start)

    sides = (
        lambda: llm.generate(prompts, use_tqdm=False, **settings),
        lambda: native.generate(inputs, attention_mask=torch.ones_like(inputs), **settings).tolist(),
    )
    ours, theirs = map(statistics.median, zip(*[list(map(rate, sides)) for _ in range(4)][1:], strict=True))
    return f"batch {len(prompts)}: {ours:.0f} tokens/s, {ours / theirs:.2f} times transformers' {theirs:.0f}", None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--family", nargs="+", default=list(SIZES), choices=list(SIZES))
    parser.add_argument("--dtype", nargs="+", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    rng, failures = random.Random(0), 0
    for family in arguments.family:
        with tempfile.TemporaryDirectory() as folder:
            tokens = range(3, save_model(folder, family, arguments.small))
            mixed, even = (
                [rng.choices(tokens, k=length) for length in (1, 16, 17, 45, 200)],
                [rng.choices(tokens, k=48) for _ in range(64)],
            )
            for dtype in arguments.dtype:
                with LLM(
                    folder, backend="torch", device=arguments.device, dtype=dtype, max_num_batched_tokens=4096
                ) as llm:
                    wide = load_model(folder, None, "float32", arguments.device)
                    native = wide if dtype == "float32" else load_model(folder, None, dtype, arguments.device)
                    length = 4 if arguments.small else 64
                    for finding, passed in (
                        *check(llm, wide, native, mixed),
                        race(llm, native, even[:1], length),
                        race(llm, native, even, length),
                    ):
                        print(
                            f"{ {True: 'ok', False: 'FAILED', None: ''}[passed]:6} {family} {dtype}: {finding}",
                            flush=True,
                        )
                        failures += passed is False
    return 1 if failures else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SamewiseError as error:
        sys.exit(f"error: {error}")
