"""For check_cuda.py: random models of real sizes on the device, beside transformers in the same type."""

import random
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from tokenizers import Tokenizer, models

from samewise import LLM
from samewise.backends.transformers.loading import load_model

# The sizes of t5-base, bart-large and SmolLM2-1.7B, each with its --small form.
SIZES: dict[str, dict[str, tuple[int, int]]] = {
    "t5": {
        "vocab_size": (32128, 500),
        "d_model": (768, 64),
        "d_ff": (3072, 96),
        "num_layers": (12, 2),
        "num_heads": (12, 2),
    },
    "bart": {
        "vocab_size": (50265, 500),
        "d_model": (1024, 48),
        **dict.fromkeys(("encoder_layers", "decoder_layers"), (12, 1)),
        **dict.fromkeys(("encoder_ffn_dim", "decoder_ffn_dim"), (4096, 96)),
        **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), (16, 2)),
    },
    "llama": {
        "vocab_size": (49152, 500),
        "hidden_size": (2048, 48),
        "intermediate_size": (8192, 96),
        "num_hidden_layers": (24, 2),
        "num_attention_heads": (32, 6),
    },
}
BATCHES, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = (1, 64), 32, 32, 3


@cache
def save_model(folder: Path, device: str, small: bool, family: str) -> str:
    sizes = {name: pair[small] for name, pair in SIZES[family].items()}
    config = hf.AutoConfig.for_model(family, decoder_start_token_id=0, bos_token_id=0, eos_token_id=1, **sizes)
    kind = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    torch.manual_seed(0)
    with torch.device(device):
        kind.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / family)
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(config.vocab_size)}, "w0"))
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder / family)
    return str(folder / family)


def race(folder: Path, device: str, small: bool, family: str, dtype: str) -> str:
    name, rng = save_model(folder, device, small, family), random.Random(0)
    prompts = [rng.choices(range(3, 500), k=PROMPT_TOKENS) for _ in range(max(BATCHES))]
    theirs = load_model(name, None, dtype, device)
    options = {"device": device, "dtype": dtype, "kv_cache_memory_bytes": "3G", "enable_prefix_caching": False}
    findings = []
    for is_async in (False, True):
        with LLM(name, backend="torch", async_scheduling=is_async, use_tqdm_on_load=False, **options) as llm:
            if not is_async:
                findings.append(_check_logprobs(llm, theirs, *prompts[:2], 1e-3 if dtype == "float32" else 0.5))
            findings += [f"{'async ' * is_async}batch {size}: {_time(llm, theirs, prompts[:size])}" for size in BATCHES]
    return "<br>".join(findings)


def _check_logprobs(llm: LLM, theirs: Any, prompt: list[int], target: list[int], tolerance: float) -> str:
    inputs = {"input_ids": prompt + target}
    if theirs.config.is_encoder_decoder:
        inputs = {"input_ids": prompt, "decoder_input_ids": [0, *target]}
    with torch.no_grad():
        logits = theirs(**{name: torch.tensor([ids], device=theirs.device) for name, ids in inputs.items()}).logits[0]
    expected = logits[-len(target) - 1 : -1].float().log_softmax(-1)[range(len(target)), target].tolist()
    found = llm.score(prompt, target)[0].outputs[0].logprobs or []
    error = max(
        abs(entries[token].logprob - value) for token, entries, value in zip(target, found, expected, strict=True)
    )
    assert error <= tolerance, f"a logprob is {error:.0e} from transformers'"
    return f"logprobs within {error:.0e}"


def _time(llm: LLM, theirs: Any, prompts: list[list[int]]) -> str:
    settings = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    inputs = torch.tensor(prompts, device=theirs.device)

    def rate(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return len(prompts) * NEW_TOKENS / (time.perf_counter() - start)

    sides = (
        partial(llm.generate, prompts, use_tqdm=False, **settings),
        lambda: theirs.generate(inputs, attention_mask=torch.ones_like(inputs), **settings).tolist(),
    )
    _warm_up, *rounds = (list(map(rate, sides)) for _ in range(1 + ROUNDS))
    lead = statistics.median(ours / other for ours, other in rounds)
    return f"{statistics.median(ours for ours, _ in rounds):.0f} tokens/s, {lead:.2f} times transformers'"
