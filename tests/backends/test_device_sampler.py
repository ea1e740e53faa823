"""The sampler on tensors against the native one. The seeded cases have exact ties, and no near-tie."""

import random

import numpy as np
import pytest
import torch

from samewise._native import LogprobsMode, SampleFailure, SamplerParams
from samewise.backends.runner import placeholder
from samewise.backends.torch_sampler import sampler
from samewise.backends.torch_sampler.sampler import DeviceSampler
from tests.support.effort import repetitions
from tests.support.plans import SampleRequest, plan_of, sample
from tests.support.runners import DEVICE

CPU = torch.device("cpu")
RARE = [
    {"sequence_bias": [([1, 2], 3.0)]},
    {"bad_words_ids": [[1, 2]]},
    {"encoder_repetition_penalty": 1.5, "source": [1, 2]},
    {"encoder_no_repeat_ngram_size": 1, "source": [1, 2]},
    {"decay_start": 1, "decay_factor": 1.5, "all_stop_token_ids": [1]},
    {"first_timestamp": 5, "end_of_text": 3},
    *({"do_sample": True, name: 0.3} for name in ("top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")),
    {"computes_logprobs": True, "logprobs": 1000},
    {"no_repeat_ngram_size": 100},
]


def random_request(rng, row, vocabulary):
    def tokens(most, least=1):
        """Mostly of a few, so that n-grams recur and rules meet."""
        return [rng.randrange(rng.choice([3, 3, vocabulary])) for _ in range(rng.randint(least, most))]

    makers = {
        "logit_bias": lambda: [(token, rng.uniform(-5, 5)) for token in set(tokens(4))],
        "repetition_penalty": lambda: rng.uniform(0.5, 3),
        "presence_penalty": lambda: rng.uniform(-2, 2),
        "frequency_penalty": lambda: rng.uniform(-2, 2),
        "no_repeat_ngram_size": lambda: rng.randint(1, 4),
        "bad_words_ids": lambda: [[token] for token in tokens(2)],
        "min_tokens": lambda: rng.randint(1, 6),
        "max_tokens": lambda: rng.randint(1, 3),
        **dict.fromkeys(("forced_bos", "forced_eos", "suppress_tokens", "begin_suppress_tokens"), lambda: tokens(2)),
        "allowed_token_ids": lambda: tokens(12),
        "temperature": lambda: rng.choice([1e-5, 0.3, 0.7, 1.9]),
        "top_k": lambda: rng.choice([1, 2, 5, 50, vocabulary]),
        "top_p": lambda: rng.choice([0.0, rng.random(), rng.uniform(0.9, 0.99)]),
        "min_p": lambda: rng.choice([1.0, rng.random() / 4]),
        "min_tokens_to_keep": lambda: rng.randint(2, 4),
        "renormalize_logits": lambda: True,
        "is_beam_search": lambda: True,
        "num_candidates": lambda: rng.choice([2, 4, 10]),
    }
    params = SamplerParams(
        **{name: make() for name, make in makers.items() if rng.random() < 0.3},
        prompt=tokens(rng.choice([1, 9])),
        all_stop_token_ids=tokens(2),
        do_sample=rng.random() < 0.6,
        seed=rng.getrandbits(64),
        computes_logprobs=rng.random() < 0.6,
        logprobs=rng.choice([-1, 0, 3, 20]),
        logprobs_mode=rng.choice(list(LogprobsMode)),
    )
    mask = rng.choice([b"", b"", b"", rng.randbytes(vocabulary // 8 + 4), b"\3" + bytes(vocabulary // 8)])
    target = rng.randrange(vocabulary) if rng.random() < 0.1 else -1
    return SampleRequest(row, params, tokens(rng.choice([0, 2, 12]), 0), rng.randrange(4), -rng.random(), mask, target)


def random_step(seed):
    rng = random.Random(seed)
    vocabulary, rows = rng.choice([7, 61, 500, 5003]), rng.choice([1, 3, 24])
    logits = np.random.default_rng(seed).normal(0, 3, (rows, vocabulary)).astype(np.float32)
    logits[:, :3] += 3
    for row in logits:
        if rng.random() < 0.2:
            row[:] = row.round()
        if rng.random() < 0.05:
            row[rng.randrange(vocabulary)] = rng.choice([np.nan, np.inf, -np.inf])
    return logits, [random_request(rng, row, vocabulary) for row in sorted(rng.choices(range(rows), k=rows))]


def submit(logits, requests, device_sampler=None):
    samples = plan_of(samples=requests).samples
    device_sampler = device_sampler or DeviceSampler(CPU, logits.shape[1])
    return device_sampler.submit(samples, range(len(samples)), lambda rows: torch.tensor(logits[rows]))


def fields(result):
    listed = [*result.candidates, *result.top_logprobs]
    exact = result.failure, result.lifts_bans, len(result.candidates), [(each.token, each.rank) for each in listed]
    return exact, [value for each in listed for value in (each.logprob, each.beam_score, each.sort_key)]


def assert_agree(found, expected):
    assert len(found) == len(expected)
    for index, result in enumerate(expected):
        (exact, numbers), (expected_exact, expected_numbers) = fields(found[index]), fields(result)
        assert exact == expected_exact, index
        assert numbers == pytest.approx(expected_numbers, rel=1e-5, abs=1e-5), index


def test_it_agrees_with_the_native_sampler_and_leaves_it_only_the_failures():
    outcomes = set()
    for seed in range(repetitions(300, 3000)):
        logits, requests = random_step(seed)
        expected, pending, handed_over = sample(DEVICE, logits, requests), submit(logits, requests), []
        pending.logits_of = lambda rows, asked=handed_over, given=logits: (
            asked.extend(rows) or torch.tensor(given[rows])
        )
        assert_agree(pending.collect(), expected)
        unusual = [
            request.row
            for request, each in zip(requests, expected, strict=True)
            if each.lifts_bans or not each.candidates
        ]
        assert set(handed_over) == set(unusual)
        outcomes |= {(each.failure, each.lifts_bans) for each in expected}
    assert outcomes == {(SampleFailure.none, True), *((failure, False) for failure in SampleFailure)}


def test_a_requests_bits_depend_on_neither_its_neighbours_nor_the_blocks(monkeypatch):
    for seed in range(repetitions(40, 400)):
        logits, requests = random_step(seed)
        monkeypatch.setattr(sampler, "_BLOCK_SCORES", logits.shape[1] * [5, 100][seed % 2])
        together = submit(logits, requests).collect()
        for index, request in enumerate(requests):
            assert fields(submit(logits, [request]).collect()[0]) == fields(together[index])


def test_only_the_rows_with_a_rare_rule_go_to_the_host():
    logits = np.random.default_rng(0).normal(0, 3, (len(RARE) + 4, 9)).astype(np.float32)
    members = [{}, *RARE[:5], {"top_k": 2}, {"do_sample": True}, *RARE[5:], {}]
    requests = [SampleRequest(row, SamplerParams(prompt=[1], **each), [2, 1]) for row, each in enumerate(members)]
    pending = submit(logits, requests)
    assert [members[index] for index in pending.for_host] == RARE
    assert_agree(pending.collect(), sample(DEVICE, logits, requests))


def test_a_token_outside_the_vocabulary_is_refused_and_bans_nothing_in_the_next_row():
    requests = [SampleRequest(row, SamplerParams(suppress_tokens=[9]), []) for row in (0, 1)]
    with pytest.raises(ValueError, match="outside the vocabulary"):
        submit(np.zeros((2, 9), np.float32), requests).collect()


def test_a_placeholder_counts_as_the_token_that_the_last_step_chose():
    logits = np.tile(np.array([5, 4, 3, 2, 1], np.float32), (3, 1))
    device_sampler, all_candidates = DeviceSampler(CPU, 5), {"prompt": [2], "num_candidates": 5}
    submit(
        logits, [SampleRequest(0, SamplerParams(allowed_token_ids=[token]), []) for token in (2, 0, 1)], device_sampler
    )
    rules = [{"no_repeat_ngram_size": 2}, {"repetition_penalty": 9.0}, {"frequency_penalty": 1.25}]

    def requests(last_tokens):
        pairs = enumerate(zip(rules, last_tokens, strict=True))
        return [SampleRequest(row, SamplerParams(**rule, **all_candidates), [1, last]) for row, (rule, last) in pairs]

    found = submit(logits, requests(map(placeholder, range(3))), device_sampler).collect()
    assert_agree(found, sample(DEVICE, logits, requests([2, 0, 1])))
