"""Windows, recurrent states and longrope's switch, in the cache's accounts."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise import LLM, InputError
from samewise.backends.layer_groups import group_layers
from samewise.backends.runner import CacheLayout
from samewise.engine.core import EngineCore
from samewise.engine.page_table import PageNeeds
from samewise.models.ops import KVLayer, ModelDims
from tests.engine.test_same_bits import NO_SHORTCUTS
from tests.engine.test_scheduler import ARRIVALS, LIMITS, check_schedule
from tests.support.drafts import draft_at_random
from tests.support.effort import repetitions
from tests.support.engines import cache_bytes, inspect, is_empty
from tests.support.requests import bits, random_ids
from tests.support.runners import CheckingRunner, finish, limits, make_groups

LAYOUTS = st.builds(
    CacheLayout,
    st.lists(st.sampled_from([0, 2, 16, 17, 40]), min_size=1, max_size=3).map(tuple),
    st.sampled_from([0, 0, 1, 3]),
    st.sampled_from([0, 0, 16, 37]),
)


@settings(max_examples=repetitions(100, 400))
@given(
    family=st.sampled_from(["gpt2", "t5"]), arrivals=ARRIVALS, layout=LAYOUTS, spare=st.integers(0, 9), config=LIMITS
)
def test_any_layout_and_schedule_gives_each_request_its_answer_alone(tiny, family, arrivals, layout, spare, config):
    needs = PageNeeds(layout, config.max_num_batched_tokens)
    check_schedule(tiny(family), arrivals, CheckingRunner(4 * needs.of_sequence(80) + spare, layout), config)


def run_alone(core, model, prompt, **settings):
    groups, heard = make_groups(model, [(prompt, {"ignore_eos": True, **settings})])
    core.add(groups)
    finish(core)
    assert heard[0][0].error is None
    return groups[0].num_cached_tokens


def test_behind_a_window_the_pages_are_used_again(tiny):
    runner = CheckingRunner(1000, CacheLayout((20, 20)), max_idle_pages=0)
    run_alone(EngineCore(runner, limits(8, 32)), tiny("gpt2"), [5] * 120, max_tokens=130)
    assert len({page for page, _ in runner.slots}) <= 2 * (2 + 2)


def test_a_window_lets_a_sequence_be_longer_than_the_cache(tiny):
    model, ids = tiny("mistral"), random_ids(random.Random(0), 200, 230)
    with LLM(model.name, kv_cache_memory_bytes=cache_bytes(model, 9), max_num_batched_tokens=32) as llm:
        model.check(ids, llm, max_new_tokens=20)
        with pytest.raises(InputError, match="the cache's room, for 2 sequences"):
            llm.generate([ids], num_beams=2)


def test_a_state_is_kept_at_a_prompts_last_page_and_where_two_prompts_part(tiny):
    core, model = EngineCore(CheckingRunner(500, CacheLayout((0,), 2), 200), limits(8, 512)), tiny("gpt2")
    prompts = [[5] * 70 + [last] * 60 for last in (6, 6, 7, 8)]
    assert [run_alone(core, model, prompt, max_tokens=2) for prompt in prompts] == [0, 128, 0, 64]


@pytest.mark.parametrize("drafter", ["ngram", "self", "model"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "phi3", "qwen3_moe"])
def test_drafts_change_no_bit(tiny, monkeypatch, family, drafter):
    model, rng = tiny(family), random.Random(family)
    prompts = [random_ids(rng, 200, length) for length in (1, 15, 40, 70)]
    options = {"max_tokens": 60, "ignore_eos": True, "logprobs": 1, "allowed_token_ids": list(range(5, 12))}
    options["frequency_penalty"] = 0.3  # Or a tiny Gemma repeats one token.
    with LLM(model.name, **NO_SHORTCUTS) as plain:
        expected = list(map(bits, plain.generate(prompts, **options)))
    draft_at_random(monkeypatch, rng, ngrams=drafter == "ngram")
    config = {"ngram": {"method": "ngram"}, "model": {"model": model.name, "quantization": "none"}}.get(drafter)
    with LLM(model.name, speculative_config=config) as llm:
        assert [bits(llm.generate([prompt], **options)[0]) for prompt in prompts] == expected
        assert list(map(bits, llm.generate(prompts[:2], **options))) == expected[:2]
        _, drafted, accepted = llm.get_draft_stats()
        assert inspect(llm, is_empty)
    assert accepted > 10
    assert accepted > 0.9 * drafted if drafter == "model" else accepted < drafted


@pytest.mark.parametrize(
    ("layers", "windows", "size"),
    [
        ([KVLayer(8, 128)] * 32, [0], 32 * 1024),
        ([KVLayer(8, 128, 1 << 20)] * 3, [0], 3 * 1024),
        ([KVLayer(4, 256, 4096), KVLayer(4, 256)] * 13, [4096, 0], 13 * 1024),
        ([*[KVLayer(1, 256, 512)] * 4, KVLayer(1, 512)] * 3, [512, 0, 512], 1536),
        (([KVLayer(1, 256, 512)] * 5 + [KVLayer(1, 256)]) * 4, [512, 512, 0, 512, 512, 512], 1024),
    ],
)
def test_layers_form_few_groups_that_waste_little(layers, windows, size):
    groups = group_layers(ModelDims(10, tuple(layers), 1 << 17))
    assert (groups.windows, groups.size) == (windows, size)
