"""The scheduler gives each request its answer alone, whatever the schedule."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise import GenerationError
from samewise.engine.core import EngineCore
from tests.support.runners import SHORTEST, PagedRunner, UnpagedRunner, finish, limits, make_groups

PROMPTS = st.builds(
    lambda stem, length, last: [stem] * length + [last], st.integers(4, 5), st.integers(0, 47), st.integers(4, 6)
)
SEARCHES = st.sampled_from([{}, {"num_beams": 3, "n": 2}, {"n": 4, "seed": 1}, {"prompt_logprobs": 0}])
REQUESTS = st.tuples(
    PROMPTS,
    st.builds(
        lambda search, most, priority: {**search, "max_tokens": most, "priority": priority},
        SEARCHES,
        st.integers(0, 32),
        st.sampled_from([0, 0, -1, 1]),
    ),
)
ARRIVALS = st.lists(
    st.tuples(REQUESTS, st.integers(0, 6), st.sampled_from(["", "", "join", "join", "abort", "forget"])),
    min_size=1,
    max_size=9,
)
LIMITS = st.builds(
    limits,
    st.integers(1, 30),
    st.sampled_from([1, 5, 16, 100]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([SHORTEST, 3600]),
)


@settings(max_examples=120)
@given(
    family=st.sampled_from(["gpt2", "t5"]),
    arrivals=ARRIVALS,
    paged=st.booleans(),
    pages=st.integers(20, 30),
    config=LIMITS,
)
def test_any_schedule_gives_each_request_its_answer_alone(tiny, family, arrivals, paged, pages, config):
    runner = PagedRunner(pages) if paged else UnpagedRunner(pages)
    check_schedule(tiny(family), arrivals, runner, config)
    assert paged or runner.held == {}


def check_schedule(model, arrivals, runner, config):
    requests = [request for request, _, _ in arrivals]
    alone, expected = make_groups(model, requests)
    for group in alone:
        core = EngineCore(UnpagedRunner(1000), limits(100, 1000))
        core.add([group])
        finish(core)

    core, (groups, heard) = EngineCore(runner, config), make_groups(model, requests)
    call = []
    for index, (_, steps, event) in enumerate(arrivals):
        call.append(groups[index])
        if event == "join" and index + 1 < len(arrivals):
            continue
        core.add(call)
        call = []
        for _ in range(steps):
            core.step()
        if event == "abort":
            core.abort([groups[index]])
        if event == "forget":
            core.kv_cache.reset_prefix_cache()
    finish(core)

    for index, (_, _, event) in enumerate(arrivals):
        assert expected[index][0].error is None
        if event != "abort" or heard[index]:
            assert heard[index] == expected[index]
            assert groups[index].search.prompt_logprobs == alone[index].search.prompt_logprobs
    assert core.kv_cache.pool.available == runner.num_pages
    assert not core.scheduler.queues.policy.num_calls


def test_a_long_prompt_is_chunked_beside_a_running_sequence(tiny):
    runner = PagedRunner(100)
    core = EngineCore(runner, limits(8, 20, speculates=False))
    groups, _ = make_groups(tiny("gpt2"), [([4], {"max_tokens": 9, "ignore_eos": True}), ([5] * 100, {})])
    core.add(groups)
    for _ in range(5):
        core.step()
    assert runner.steps == [20] * 5
    assert len(groups[0].search.sequences[0].token_ids) == 5


def test_samples_share_one_prefill_and_equal_prompts_their_pages(tiny):
    runner = PagedRunner(100)
    core = EngineCore(runner, limits(16, 512))
    groups, _ = make_groups(tiny("gpt2"), [([5] * 50, {"n": 4, "seed": 0, "max_tokens": 2, "ignore_eos": True})] * 2)
    core.add(groups)
    finish(core)
    assert runner.steps == [50 + 2, 8]


def test_idle_pages_are_capped_so_memory_follows_the_work(tiny):
    runner = PagedRunner(1000, max_idle_pages=5)
    core = EngineCore(runner, limits(16, 512))
    for token in range(4, 30):
        core.add(make_groups(tiny("gpt2"), [([token] * 60, {"max_tokens": 2})])[0])
        finish(core)
    assert (runner.slots >= 0).any(axis=1).sum() == 5


def test_a_failed_step_fails_its_groups_and_leaves_no_stale_page(tiny, monkeypatch):
    runner = PagedRunner(100)
    core = EngineCore(runner, limits(1, 512))
    groups, heard = make_groups(tiny("gpt2"), [([5] * 40, {})] * 2)
    core.add(groups)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "execute", lambda plan: 1 / 0)
        core.step()
    finish(core)
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        raise heard[0][0].error
    assert heard[1][0].error is None
    assert groups[1].num_cached_tokens == 0


def test_a_fault_before_any_group_runs_fails_the_waiting_ones(tiny):
    core = EngineCore(PagedRunner(100), limits(8, 512))
    groups, heard = make_groups(tiny("gpt2"), [([5], {})])
    core.add(groups)
    core.scheduler._new_budget = lambda *_: 1 / 0
    finish(core)
    assert "ZeroDivisionError" in str(heard[0][0].error)
