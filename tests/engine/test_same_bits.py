"""A request's bits do not depend on what else runs, or on how the engine is set up."""

import random
from itertools import cycle, islice

import pytest

from samewise import LLM, GenerationError, SamplingParams, _native
from samewise.backends.machine import MEMORY_BOUND_TOKENS
from tests.support.drafts import draft_at_random, spoil_proposals
from tests.support.effort import IS_THOROUGH, cases
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.models import DISTINCT, FAMILIES, RELATIVES
from tests.support.requests import bits, random_ids, random_rules, random_search
from tests.support.runners import SHORTEST

NO_SHORTCUTS = {"enable_vocabulary_screening": False, "enable_speculation": False}
SAMPLERS = [
    {"top_k": 20},
    {"top_p": 0.9},
    {"top_h": 0.6},
    {"min_p": 0.02},
    {"typical_p": 0.8},
    {"eta_cutoff": 0.01},
    {"temperature": 1.3},
]


@pytest.fixture(autouse=True)
def shortcuts_on_every_instruction_set(monkeypatch):
    """By default they are on only where they were timed, which leaves out ARM."""
    for name in _native.instruction_sets():
        monkeypatch.setitem(MEMORY_BOUND_TOKENS, name, MEMORY_BOUND_TOKENS.get(name, 3))


def instruction_sets(count):
    """The portable one once, since it is many times slower, and the others in turn."""
    return [*islice(cycle(_native.instruction_sets()[:-1] or ["portable"]), count - 1), "portable"]


def shortcuts_taken(llm):
    """How many tokens were screened, and how many draft tokens accepted."""
    return inspect(llm, lambda core: (core.runner.num_screened, llm.get_draft_stats().accepted_tokens))


def random_requests(rng, config, count):
    stems = [random_ids(rng, config.vocab_size, 50) for _ in range(3)]
    for _ in range(count):
        ids = rng.choice(stems)[: rng.choice([1, 16, 17, 33, 50])] + random_ids(
            rng, config.vocab_size, rng.choice([0, 0, 3])
        )
        has_decoder_prompt = config.is_encoder_decoder and rng.random() < 0.4
        prompt = {"encoder_prompt": ids, "decoder_prompt": rng.choice(stems)[:35]} if has_decoder_prompt else ids
        settings = random_rules(rng, config.vocab_size, range(4, 90)) | random_search(rng)
        if rng.random() < 0.5:
            settings |= {"do_sample": True, "seed": rng.randrange(100), **rng.choice(SAMPLERS)}
            settings |= {} if "num_beams" in settings else rng.choice([{}, {"n": 3}, {"n": 2, "best_of": 4}])
        elif settings.get("num_beams") in (2, 4):
            settings |= rng.choice([{}, {"num_beam_groups": 2, "diversity_penalty": 0.7}])
        settings |= {"max_tokens": rng.randint(1, 40), "logprobs": 2, "prompt_logprobs": rng.choice([None, None, 1])}
        yield prompt, SamplingParams(**settings, logprobs_mode=rng.choice(["raw_logprobs", "processed_logprobs"]))


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((f, d) for f in FAMILIES for d in ("float32", "int8")),
        # The last two have operations of their own: local attention, and queries that grow with the position.
        *((f, "float32") for f in RELATIVES if f in (*DISTINCT, "longt5", "ministral3")),
        *((f, "int8") for f in ("qwen3_moe", "phi3")),
        ("t5", "bfloat16"),
        ("bart", "int4"),
        ("llama", "int4"),
        ("llama", "float16"),
    ],
)
def test_every_schedule_gives_the_same_bits(tiny, monkeypatch, family, dtype):
    model, rng = tiny(family), random.Random(family + dtype)
    requests = list(random_requests(rng, model.theirs.config, 40))
    is_quantized = dtype in ("int8", "int4")
    precision = {"quantization" if is_quantized else "dtype": dtype}
    # These start small and grow, so they are all admitted and then cannot all stay.
    growing = {"do_sample": True, "temperature": 3.0, "max_tokens": 100, "ignore_eos": True, "logprobs": 0}
    requests += [
        ([7, seed], SamplingParams(seed=seed, n=4, num_beams=[1, 4][seed % 2], **growing)) for seed in range(6)
    ]
    # Screening serves only steps in which hardly any request needs logprobs, so these get a call of their own.
    for prompt, _ in requests[:8]:
        settings = rng.choice([{}, {"temperature": 0.7, "seed": rng.randrange(100), "n": 2}])
        requests.append((prompt, SamplingParams(max_tokens=12, repetition_penalty=1.1, **settings)))
    with LLM(model.name, threads=1, enable_prefix_caching=False, **precision, **NO_SHORTCUTS) as plain:
        alone = [bits(plain.generate([prompt], params)[0]) for prompt, params in requests]

    hits = 0
    draft_at_random(monkeypatch, rng)
    trials = list(enumerate(instruction_sets(9)))
    # In a quick run most cases get three: with a small cache, with a draft model, and with a large cache.
    if not (IS_THOROUGH or (dtype == "float32" and family in ("t5", "llama", "qwen3_5_text"))):
        trials = [trials[0], trials[4], trials[8 if family in FAMILIES else 6]]
    for trial, name in trials:
        monkeypatch.setenv("SAMEWISE_ISA", name)
        options = {
            "threads": rng.choice([1, 2, 3, 5]),
            "max_num_batched_tokens": rng.choice([1, 7, 16, 50, 512]) if trial else 512,
            "max_num_seqs": 256 if trial < 4 else rng.choice([3, 16, 256]),
            "max_step_seconds": SHORTEST if trial % 2 else None,  # Then the longer sources take several steps.
            "enable_prefix_caching": trial % 4 != 3,
            "kv_cache_memory_bytes": cache_bytes(model, 36 if trial < 6 else 2000) // (2 if is_quantized else 1),
        }
        options |= {"speculative_config": {"model": model.name}} if trial % 3 == 1 else {}
        order = rng.sample(range(40), 40) + rng.sample(range(40, 46), 6)
        with LLM(model.name, **precision, **options) as llm:
            # Streams that are under way make the batch arrive among rows of every age.
            early = [llm.stream(*requests[index], priority=rng.randint(-1, 1)) for index in order[:4]]
            pieces = [[next(stream)] for stream in early]
            priorities = rng.choices([0, 0, 1], k=len(order))
            results = llm.generate(
                *map(list, zip(*(requests[index] for index in order), strict=True)), priority=priorities
            )
            for index, result in zip(order, results, strict=True):
                assert bits(result) == alone[index], (options, requests[index])
            for index, first, rest in zip(order, pieces, early, strict=False):
                tokens = [t for piece in (*first, *rest) for o in piece.outputs if o.index == 0 for t in o.token_ids]
                assert tokens == alone[index][0][0][0]
            screenable = llm.generate(*map(list, zip(*requests[46:], strict=True)))
            assert list(map(bits, screenable)) == alone[46:], options
            # A quantized output layer has 8 bits already, and the bounds do not pass a cap or a scale on the logits.
            screens = not is_quantized and family not in ("gemma2", "gemma4_text", "t5gemma", "granite")
            assert (shortcuts_taken(llm)[0] > 0) == screens
            if trial == 0:
                # Among the others these may start one after another, as the clock has it. Alone they start together.
                grown = llm.generate(*map(list, zip(*requests[40:46], strict=True)))
                assert list(map(bits, grown)) == alone[40:46], options
                assert inspect(llm, lambda core: core.scheduler.num_preemptions) > 0
            assert inspect(llm, is_empty)
            hits += sum(result.num_cached_tokens for result in results)
    assert hits > 0


@pytest.mark.parametrize("family", cases(["bart", "llama"], FAMILIES))
def test_the_shortcuts_change_no_bit(tiny, monkeypatch, family):
    model, rng = tiny(family), random.Random(family)
    config, requests = model.theirs.config, []
    for _ in range(150):
        settings = random_rules(rng, config.vocab_size, range(4, 90)) | {"max_tokens": rng.randint(1, 60)}
        settings |= rng.choice(
            [
                {},
                {},
                {"logprobs": 1},
                {
                    "seed": rng.randrange(100),
                    "temperature": rng.choice([1e-9, 0.3, 1.0, 5.0]),
                    "n": rng.choice([1, 1, 3]),
                },
                {"seed": rng.randrange(100), "top_k": 3},
                {"logit_bias": {rng.randrange(4, 90): rng.choice([-5.0, 4.0, 1e6]) for _ in range(9)}},
                {"presence_penalty": -1.5, "frequency_penalty": 0.1},
                {"allowed_token_ids": rng.sample(range(4, 90), 12)},
            ]
        )
        requests.append((random_ids(rng, config.vocab_size, rng.randint(1, 40)), SamplingParams(**settings)))

    def run(llm, some):
        try:
            results = llm.generate(*map(list, zip(*some, strict=True)))
        except GenerationError as error:
            results = error.results
        return [result and bits(result) for result in results]

    with LLM(model.name, **NO_SHORTCUTS) as plain:
        expected = run(plain, requests)
        assert shortcuts_taken(plain) == (0, 0)
    draft_at_random(monkeypatch, rng)
    for name, size in zip(instruction_sets(5), (1, 2, 4, 150, 3), strict=True):
        monkeypatch.setenv("SAMEWISE_ISA", name)
        with LLM(model.name, threads=2) as llm:
            assert [each for i in range(0, 150, size) for each in run(llm, requests[i : i + size])] == expected
            screened, accepted = shortcuts_taken(llm)
            assert screened > 100
            assert accepted > 20 or size > 1


@pytest.mark.parametrize(
    ("family", "precision"),
    [
        *((family, {}) for family in ("t5", "umt5", "bart", "marian", "m2m_100", "pegasus", "longt5", "t5gemma")),
        ("t5", {"quantization": "int8"}),
    ],
    ids=str,
)
def test_a_source_that_is_encoded_over_many_steps_gets_the_same_bits(tiny, family, precision):
    model, rng = tiny(family), random.Random(family)
    sources = [random_ids(rng, model.theirs.config.vocab_size, length) for length in (49, 97, 250)]
    sources[2][3] = model.theirs.config.pad_token_id  # In M2M100 it shifts all the later positions.
    prompts = [{"prompt_token_ids": ids, "attention_mask": [1] * len(ids)} for ids in sources]
    settings = {"max_tokens": 2, "logprobs": 3}
    with (
        LLM(model.name, **precision) as whole,
        LLM(model.name, max_step_seconds=SHORTEST, threads=3, **precision) as split,
    ):
        assert list(map(bits, split.generate(prompts, **settings))) == list(
            map(bits, whole.generate(prompts, **settings))
        )
        assert inspect(split, lambda core: core.num_steps) > 8 > inspect(whole, lambda core: core.num_steps)
        assert split.generate(prompts[2], **settings)[0].num_cached_tokens == 250


@pytest.mark.parametrize("proposer", ["ngram", "self", "good", "another", "always wrong"])
@pytest.mark.parametrize("family", ["t5", "llama"])
def test_no_proposer_changes_a_bit(tiny, monkeypatch, family, proposer):
    model, rng = tiny(family), random.Random(family + proposer)
    vocab_size, requests = model.theirs.config.vocab_size, []
    for index in range(48):
        settings = {"max_tokens": rng.randint(30, 70), "logprobs": rng.choice([None, 1])}
        settings |= rng.choice([{}, {"seed": index, "temperature": 0.5}, {"seed": index, "top_p": 0.8}])
        settings |= [
            random_rules(rng, vocab_size, range(4, 90)),
            {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": -0.4},
            {"structured_outputs": {"regex": "(one|two|red)( fish| blue| [a-f]{2,9}){3,20}"}},
            {"structured_outputs": {"choice": ["one fish two fish", "one fish red fish", "blue"]}},
            {"stop": ["ee", "a b"], "stop_token_ids": rng.sample(range(4, 90), 3)},
            {"ignore_eos": True, "allowed_token_ids": [5, 6, 7]},
        ][index % 6]
        requests.append((random_ids(rng, vocab_size, rng.choice([1, 15, 40])), SamplingParams(**settings)))

    def run(llm, size):
        calls = (requests[start : start + size] for start in range(0, len(requests), size))
        return [bits(result) for call in calls for result in llm.generate(*map(list, zip(*call, strict=True)))]

    with LLM(model.name, **NO_SHORTCUTS) as plain:
        expected = run(plain, 48)
    draft_at_random(monkeypatch, rng, ngrams=proposer == "ngram")
    if proposer == "always wrong":
        spoil_proposals(monkeypatch)
    config = {
        "ngram": {"method": "ngram"},
        "self": None,
        "another": {"model": tiny(family, vocab_size=vocab_size + 20).name, "quantization": "int4"},
    }.get(proposer, {"model": model.name, "quantization": "none"})
    with LLM(model.name, speculative_config=config, kv_cache_memory_bytes=cache_bytes(model, 9), threads=2) as llm:
        assert run(llm, 1) == expected
        _, drafted, accepted = llm.get_draft_stats()
        assert run(llm, 3) == expected
        assert inspect(llm, lambda core: core.scheduler.num_preemptions) > 0
        assert inspect(llm, is_empty)
    assert drafted > 200
    # A model that drafts for itself is right every time, which shows that it has the request's rules and noise.
    least, most = {"good": (0.9, 1), "self": (0.3, 0.99), "ngram": (0.05, 0.9)}.get(proposer, (0, 0.5))
    assert least <= accepted / drafted <= (0 if proposer == "always wrong" else most)
