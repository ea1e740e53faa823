"""The sampler's filters and draws."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf
from scipy import stats

from samewise import LLM, _native
from samewise._native import LogprobsMode, SamplerParams
from tests.support.plans import SampleRequest, sample

DEVICE = _native.Device(_native.instruction_sets()[0], 2)
WARPERS = {
    "top_k": (hf.TopKLogitsWarper, [1, 5, 50, 2000]),
    "top_p": (hf.TopPLogitsWarper, [0.01, 0.5, 0.9, 0.99]),
    "min_p": (hf.MinPLogitsWarper, [0.001, 0.1, 1.0]),
    "typical_p": (hf.TypicalLogitsWarper, [0.05, 0.5, 0.95]),
    "epsilon_cutoff": (hf.EpsilonLogitsWarper, [3e-4, 0.02, 0.9]),
    "eta_cutoff": (hf.EtaLogitsWarper, [3e-4, 0.02, 0.9]),
}
PROMPT = "the red fish"


def kept(logits, keep=1, **filters):
    rules = SamplerParams(
        do_sample=True,
        min_tokens_to_keep=keep,
        computes_logprobs=True,
        logprobs=len(logits),
        logprobs_mode=LogprobsMode.processed_logprobs,
        **filters,
    )
    [result] = sample(DEVICE, logits[None], [SampleRequest(0, rules, [])])
    return {candidate.token for candidate in result.top_logprobs if candidate.logprob > -math.inf}


def warp(logits, keep=1, **filters):
    scores = torch.tensor(logits)[None]
    for name, value in filters.items():
        scores = WARPERS[name][0](value, min_tokens_to_keep=keep)(None, scores)
    return scores[0]


def draws(logits, count, **rules):
    requests = [
        SampleRequest(0, SamplerParams(do_sample=True, seed=seed, **rules), [0] * (seed % 3), seed % 5)
        for seed in range(count)
    ]
    return np.bincount(
        [result.candidates[0].token for result in sample(DEVICE, logits[None], requests)], minlength=len(logits)
    )


def fit(counts, probabilities):
    """The chi-square test's p-value, with the rare tokens pooled."""
    expected = (probabilities.double() / probabilities.double().sum()).numpy() * counts.sum()
    assert not counts[expected == 0].any()
    rare = expected < 10
    pooled = [
        np.append(values[~rare], values[rare].sum()) if expected[rare].any() else values[~rare]
        for values in (counts, expected)
    ]
    return stats.chisquare(*pooled).pvalue


@pytest.mark.parametrize("name", WARPERS)
def test_a_filter_keeps_what_transformers_keeps(name):
    rng = np.random.default_rng(0)
    for value, spread, keep, _ in itertools.product(WARPERS[name][1], [0.5, 2, 8], [1, 3], range(4)):
        logits = rng.normal(0, spread, 1001).astype(np.float32)
        expected = warp(logits, keep, **{name: value}).isfinite().nonzero().flatten().tolist()
        assert kept(logits, keep, **{name: value}) == set(expected), (value, spread, keep)


@pytest.mark.parametrize("share", [0.05, 0.4, 0.8])
def test_top_h_keeps_what_transformers_keeps_before_the_other_filters(share):
    rng = np.random.default_rng(0)
    for size, spread, _ in itertools.product([30, 1001], [0.5, 2, 8], range(8)):
        logits = rng.normal(0, spread, size).astype(np.float32)
        scores = hf.TopHLogitsWarper(share)(None, torch.tensor(logits * 2)[None])[0].numpy()
        for others in ({}, {"top_p": 0.7}):
            expected = warp(scores, **others).isfinite().nonzero().flatten().tolist()
            assert kept(logits, temperature=0.5, top_h=share, **others) == set(expected)


def test_filters_apply_in_transformers_order():
    rng = np.random.default_rng(1)
    for _ in range(200):
        logits = rng.normal(0, 2, 500).astype(np.float32)
        filters = {
            name: values[rng.integers(len(values))] for name, (_, values) in WARPERS.items() if rng.random() < 0.5
        }
        assert kept(logits, temperature=0.5, **filters) == set(
            warp(logits / 0.5, **filters).isfinite().nonzero().flatten().tolist()
        )


def test_top_k_keeps_ties_and_the_arg_max_takes_the_lowest_id():
    logits = np.array([0, 2, 1, 2, 1, -1], np.float32)
    assert kept(logits, top_k=3) == {1, 2, 3, 4}
    assert sample(DEVICE, logits[None], [SampleRequest(0, SamplerParams(), [])])[0].candidates[0].token == 1


@pytest.mark.parametrize(
    "filters",
    [
        {},
        {"top_k": 30},
        {"top_p": 0.9},
        {"min_p": 0.02},
        {"typical_p": 0.8},
        {"epsilon_cutoff": 0.003},
        {"eta_cutoff": 0.01},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_and_not_one_a_tenth_off(filters):
    logits = np.random.default_rng(2).normal(0, 1.5, 300).astype(np.float32)
    scores = warp(logits / np.float32(0.8), **filters)
    counts = draws(logits, 40_000, temperature=0.8, **filters)
    assert fit(counts, scores.softmax(0)) > 1e-3
    assert fit(counts, (scores * 0.8 / 0.9).softmax(0)) < 1e-6
    assert fit(counts, (scores / 1.1).softmax(0)) < 1e-6


def test_a_long_tail_of_rare_tokens_gets_its_share():
    logits = np.full(50_000, -13.0, np.float32)
    logits[17] = 0
    tail = 1 - float(torch.tensor(logits).softmax(0)[17])
    assert stats.binomtest(int(6000 - draws(logits, 6000)[17]), 6000, tail).pvalue > 1e-3


def test_neighbouring_seeds_streams_and_positions_are_independent():
    flat = np.zeros((1, 4), np.float32)

    def draw(seed, stream, position):
        return (
            sample(DEVICE, flat, [SampleRequest(0, SamplerParams(do_sample=True, seed=seed), [0] * position, stream)])[
                0
            ]
            .candidates[0]
            .token
        )

    for other in [(1, 1, 1), (1, 0, 1), (1, 1, 0), (0, 2, 1), (0, 1, 2)]:
        pairs = Counter((draw(2 * seed, 1, 1), draw(2 * seed + other[0], *other[1:])) for seed in range(1600))
        assert len(pairs) == 16
        assert stats.chisquare(list(pairs.values())).pvalue > 1e-3


def test_do_sample_alone_draws_from_the_models_whole_distribution(tiny):
    model = tiny("gpt2")
    results = model.llm.generate([5, 6, 7], do_sample=True, n=4000, max_tokens=1, seed=0)
    counts = np.bincount(
        [output.token_ids[0] for output in results[0].outputs], minlength=model.theirs.config.vocab_size
    )
    assert fit(counts, model.logprobs([5, 6, 7])[-1].exp()) > 1e-3
    assert np.count_nonzero(counts) > 50


def test_beam_sampling_has_transformers_distribution(tiny):
    model, count = tiny("gpt2"), 600
    settings = {"num_beams": 2, "do_sample": True, "max_new_tokens": 2, "temperature": 2.0, "top_k": 8}
    ours = Counter(
        tuple(r.outputs[0].token_ids) for r in LLM(model.name, seed=0).generate([[5, 6, 7]] * count, **settings)
    )
    torch.manual_seed(0)
    theirs = Counter(map(tuple, model.theirs.generate(torch.tensor([[5, 6, 7]] * count), **settings)[:, 3:].tolist()))
    common = [tokens for tokens, total in (ours + theirs).items() if total >= 10]
    assert len(common) > 5
    assert stats.chi2_contingency([[side[tokens] for tokens in common] for side in (ours, theirs)]).pvalue > 1e-3


def test_a_drawn_seed_replays_and_an_engines_seed_repeats(tiny):
    def seeds(**options):
        return [
            r.settings["seed"].value for r in LLM(tiny("gpt2").name, **options).generate([PROMPT] * 2, do_sample=True)
        ]

    llm = tiny("gpt2").llm
    [drawn] = llm.generate(PROMPT, n=2)
    assert llm.generate(PROMPT, n=2, seed=drawn.settings["seed"].value)[0].outputs == drawn.outputs
    assert seeds(seed=3) == seeds(seed=3)
    assert len({*seeds(seed=3), *seeds(seed=4), *seeds(), *seeds()}) == 8


def test_best_of_returns_the_best_mean_logprobs(tiny):
    llm, settings = tiny("gpt2").llm, {"seed": 5, "max_tokens": 12, "eos_token_id": list(range(30))}
    every = llm.generate(PROMPT, n=8, logprobs=0, **settings)[0].outputs
    every.sort(key=lambda output: -output.cumulative_logprob / len(output.token_ids))
    best = llm.generate(PROMPT, n=3, best_of=8, **settings)[0].outputs
    assert [(o.index, o.token_ids, o.cumulative_logprob, o.logprobs) for o in best] == [
        (i, o.token_ids, o.cumulative_logprob, None) for i, o in enumerate(every[:3])
    ]


@pytest.mark.parametrize("settings", [{"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1}])
def test_sampling_at_its_limits_is_greedy(tiny, settings):
    llm = tiny("llama").llm
    assert llm.generate(PROMPT, **settings)[0].outputs == llm.generate(PROMPT)[0].outputs


@pytest.mark.parametrize("beams", [1, 3])
def test_the_rules_that_transformers_lacks(tiny, beams):
    model, allowed = tiny("gpt2"), [5, 9, 40, 41, 100]

    def penalize(history, scores):
        counts = torch.stack([row[3:].bincount(minlength=scores.shape[1]) for row in history])
        masked = torch.full_like(scores, -math.inf)
        masked[:, allowed] = (scores - 0.4 * counts - 1.5 * (counts > 0))[:, allowed]
        return masked

    shared = {"max_new_tokens": 14, "num_beams": beams, "repetition_penalty": 1.2}
    expected = model.theirs.generate(torch.tensor([[5, 9, 7]]), logits_processor=[penalize], **shared)[0, 3:].tolist()
    [result] = model.llm.generate(
        [5, 9, 7], frequency_penalty=0.4, presence_penalty=1.5, allowed_token_ids=allowed, **shared
    )
    assert result.outputs[0].token_ids == expected
