"""The torch backend's same bits in any batch, as checked under Triton's interpreter and by `make check-cuda`."""

import random

from samewise import LLM, SamplingParams
from tests.support.engines import cache_bytes
from tests.support.requests import bits, random_ids
from tests.support.speech import RATE, tones

SEARCHES = [
    {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3, "prompt_logprobs": 1},
    {"num_beams": 2, "no_repeat_ngram_size": 2},
    {"do_sample": True, "n": 2, "top_k": 20, "logprobs_mode": "processed_logprobs"},
    {},
]


def assert_same_bits_in_any_batch(model, *, count, tokens, schedules, loras=(None,), **options):
    """Each of `count` requests runs alone and whole, and then with the others, in chunks and from the prefix cache."""
    rng, vocabulary = random.Random(0), model.theirs.config.vocab_size
    stem, options = random_ids(rng, vocabulary, 40), options | {"kv_cache_memory_bytes": cache_bytes(model, 64)}
    # The first passes the tiny models' window by more than a page.
    prompts = [stem[:length] + random_ids(rng, vocabulary, 1) for length in ([40, 17, 0, 33] * count)[:count]]
    params = [SamplingParams(seed=i, max_tokens=tokens, logprobs=2, **SEARCHES[i % 4]) for i in range(count)]
    requests = list(zip(prompts, params, loras * count, strict=False))
    with LLM(model.name, backend="torch", enable_prefix_caching=False, **options) as llm:
        alone = [bits(llm.generate([prompt], each, lora_request=lora)[0]) for prompt, each, lora in requests]
    for schedule in range(schedules):
        limits = {"max_num_batched_tokens": [37, 7, 512][schedule % 3], "async_scheduling": schedule % 2 == 0}
        order = rng.sample(range(count), count) if schedule else range(count)
        prompts, params, own_loras = map(list, zip(*(requests[index] for index in order), strict=True))
        with LLM(model.name, backend="torch", **options, **limits) as llm:
            results = llm.generate(prompts, params, lora_request=own_loras, use_tqdm=False)
        assert list(map(bits, results)) == [alone[index] for index in order], f"the bits differ with {limits}"


def assert_same_transcripts_in_any_batch(model, *, tokens, **options):
    sounds = [(tones(seconds, seed), RATE) for seed, seconds in enumerate([0.4, 0.9])]
    settings = {"language": "en", "logprobs": 1, "max_tokens": tokens, "use_tqdm": False}
    limits = {"enable_prefix_caching": False, "kv_cache_memory_bytes": cache_bytes(model, 64)}
    with LLM(model.name, backend="torch", **limits, **options) as llm:
        alone = [llm.transcribe(sound, **settings)[0] for sound in sounds]
        assert llm.transcribe(sounds, **settings) == alone, "the transcripts depend on the batch"
