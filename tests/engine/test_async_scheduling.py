"""A step that is planned while the last one runs changes no answer."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise import LLM, GenerationError, SamplingParams
from samewise.backends.runner import CacheLayout
from samewise.engine.core import EngineCore
from samewise.engine.page_table import PageNeeds
from tests.engine.test_layouts import LAYOUTS
from tests.engine.test_scheduler import LIMITS, PROMPTS, check_schedule
from tests.support.effort import repetitions
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.runners import CheckingRunner, PagedRunner, finish, limits, make_groups
from tests.support.speech import RATE, tones


def submitting(runner):
    """It runs a step at once, as a device would in its turn, and notes when it is asked for the results."""
    runner.memory_bound_tokens, runner.events, last = 0, [], []

    def submit(plan):
        number = sum(kind == "submit" for kind, _ in runner.events)
        runner.events.append(("submit", number))
        for tokens in (plan.decoder.tokens.values, plan.samples.outputs.values):
            for place, token in enumerate(tokens):
                tokens[place] = last[~token].candidates[0].token if token < 0 else token
        last[:] = results = runner.execute(plan)
        return SimpleNamespace(
            has_tokens_on_device=True, collect=lambda: runner.events.append(("collect", number)) or results
        )

    runner.submit = submit
    return runner


def new_core(pages=100, sequences=8):
    runner = submitting(PagedRunner(pages))
    return EngineCore(runner, replace(limits(sequences, 512), async_scheduling=True)), runner


SEARCHES = [
    *({}, {"ignore_eos": True}, {"ignore_eos": True, "repetition_penalty": 1.5}, {"prompt_logprobs": 0}),
    *({"n": 4, "seed": 1}, {"n": 4, "seed": 2, "temperature": 3.0}, {"num_beams": 3}),
]
CALLS = st.builds(
    lambda search, most, priority: {**search, "max_tokens": most, "priority": priority},
    *(st.sampled_from(SEARCHES), st.integers(0, 32), st.sampled_from([0, 0, -1, 1])),
)
EVENTS = st.sampled_from(["", "", "join", "join", "abort", "forget"])
ARRIVALS = st.lists(st.tuples(st.tuples(PROMPTS, CALLS), st.integers(0, 6), EVENTS), min_size=1, max_size=9)


@settings(max_examples=repetitions(100, 1500))
@given(
    family=st.sampled_from(["gpt2", "t5"]),
    arrivals=ARRIVALS,
    layout=st.none() | LAYOUTS,
    spare=st.integers(0, 9),
    config=LIMITS,
)
def test_any_schedule_gives_each_request_its_answer_alone(tiny, family, arrivals, layout, spare, config):
    pages = 4 * PageNeeds(layout or CacheLayout(), config.max_num_batched_tokens).of_sequence(80) + spare
    runner = submitting(CheckingRunner(pages, layout) if layout else PagedRunner(pages))
    check_schedule(tiny(family), arrivals, runner, replace(config, async_scheduling=True))


@pytest.mark.parametrize(
    ("search", "expected"),
    [
        ({}, "s0 s1 c0 s2 c1 c2"),
        ({"n": 2, "seed": 0}, "s0 c0 s1 s2 c1 c2"),
        ({"num_beams": 2}, "s0 c0 s1 c1 s2 c2"),
    ],
)
def test_a_step_is_submitted_before_the_last_is_collected_where_it_can_be(tiny, search, expected):
    core, runner = new_core()
    core.add(make_groups(tiny("gpt2"), [([5] * 9, {"max_tokens": 3, "ignore_eos": True, **search})])[0])
    finish(core)
    assert " ".join(f"{kind[0]}{number}" for kind, number in runner.events) == expected


def test_a_page_that_a_placeholder_fills_joins_the_prefix_cache(tiny):
    core, _ = new_core()
    groups, heard = make_groups(tiny("gpt2"), [([5] * 9, {"max_tokens": 30, "ignore_eos": True})])
    core.add(groups)
    finish(core)
    [later], _ = make_groups(tiny("gpt2"), [([5] * 9 + list(heard[0][0].deltas[0].token_ids), {"max_tokens": 1})])
    core.add([later])
    finish(core)
    assert later.num_cached_tokens == 32


def test_a_fault_in_a_step_in_flight_fails_its_groups_once_and_the_next_ones_run(tiny, monkeypatch):
    core, runner = new_core(sequences=1)
    groups, heard = make_groups(tiny("gpt2"), [([5] * 40, {"ignore_eos": True})] * 2)
    core.add(groups)
    with monkeypatch.context() as patch:
        submit = runner.submit
        patch.setattr(runner, "submit", lambda plan: SimpleNamespace(**vars(submit(plan)) | {"collect": lambda: 1 / 0}))
        core.step()
    finish(core)
    assert ["ZeroDivisionError" in str(output.error) for outputs in heard for output in outputs] == [True, False]
    assert is_empty(core)


@pytest.mark.parametrize("family", ["t5", "qwen3_5_text"])
def test_the_torch_backend_gives_the_cpu_backends_tokens(tiny, family):
    model, rng = tiny(family), random.Random(0)
    kinds = [
        *({}, {"repetition_penalty": 1.5}, {"no_repeat_ngram_size": 2}, {"frequency_penalty": 1.0, "logprobs": 1}),
        *({"n": 3, "temperature": 2.0, "top_p": 0.9, "stop": ["e", "o"]}, {"temperature": 1.0, "ignore_eos": True}),
    ] * 2
    kinds += [{"num_beams": 2}, {"temperature": 1.0, "typical_p": 0.5}, {"structured_outputs": {"regex": "[a-f]{9}"}}]
    prompts = [rng.choices(range(5, 50), k=rng.choice([1, 15, 40])) for _ in kinds]
    params = [SamplingParams(seed=1, max_tokens=rng.randint(20, 40), **kind) for kind in kinds]
    options = {"async_scheduling": True, "kv_cache_memory_bytes": cache_bytes(model, 24), "max_num_batched_tokens": 32}
    with LLM(model.name, backend="torch", device="cpu", **options) as llm:
        found, expected = (
            [[output.token_ids for output in result.outputs] for result in each.generate(prompts, params)]
            for each in (llm, model.llm)
        )
        assert found == expected
        assert inspect(llm, is_empty)


def test_a_request_that_runs_out_of_tokens_fails_alone_and_only_if_it_needs_one(tiny):
    model, prompts = tiny("gpt2"), [[5, 6]] * 4
    kinds = [
        {"allowed_token_ids": [10, 11, 12], "no_repeat_ngram_size": 1},
        {"allowed_token_ids": [10], "no_repeat_ngram_size": 2},
        {"allowed_token_ids": [10], "no_repeat_ngram_size": 1, "stop_token_ids": [10]},
        {},
    ]

    def outcomes(llm):
        with pytest.raises(GenerationError, match="mask every token") as caught:
            llm.generate(prompts, [SamplingParams(max_tokens=9, **kind) for kind in kinds])
        return [getattr(each, "outputs", None) and each.outputs[0].token_ids for each in caught.value.results]

    with LLM(model.name, backend="torch", device="cpu", async_scheduling=True) as llm:
        found = outcomes(llm)
    assert found == outcomes(model.llm)
    assert list(map(bool, found)) == [False, False, True, True]


def test_a_windows_searches_follow_each_other(whisper):
    model, sounds = whisper(), [(tones(0.9, seed), RATE) for seed in range(3)]
    fallback = {"temperature": [0, 0.5], "compression_ratio_threshold": 0, "return_timestamps": False}
    with LLM(model.name, backend="torch", device="cpu", async_scheduling=True) as llm:
        found, expected = ([result.text for result in each.transcribe(sounds, **fallback)] for each in (llm, model.llm))
    assert found == expected
