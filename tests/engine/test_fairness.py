"""No call holds up another. Time is counted in steps, whose size is pinned."""

import pytest

from samewise.engine.budget import LEAST_WORK, Pacer
from samewise.engine.core import EngineCore
from samewise.engine.policy import AGING_STEPS, SHORT_QUEUE, TIME_SLICE_STEPS
from tests.support.runners import SHORTEST, PagedRunner, finish, limits, make_groups

ENDLESS = {"max_tokens": 200, "ignore_eos": True}
SHORT = ([6, 7], {"max_tokens": 2, "ignore_eos": True})


def engine(sequences=256, pages=2000, seconds=SHORTEST, tokens=512):
    return EngineCore(PagedRunner(pages, pages), limits(sequences, tokens, speculates=False, seconds=seconds))


def submit(core, model, *requests):
    groups, _ = make_groups(model, requests)
    core.add(groups)
    return groups


def distinct(count, length=1, **settings):
    return [([4 + index % 25, 4 + index // 25] * length, {**ENDLESS, **settings}) for index in range(count)]


def num_tokens(groups):
    return sum(len(group.metrics.token_times) for group in groups)


def steps_until(core, is_done, most=500):
    for count in range(most):
        if is_done():
            return count
        core.step()
    raise AssertionError(f"not within {most} steps")


def run(core, steps):
    for _ in range(steps):
        core.step()


@pytest.mark.parametrize(
    ("family", "calls", "options"),
    [
        pytest.param("gpt2", [distinct(256)], {}, id="many prompts"),
        pytest.param("gpt2", [[([5] * 250, {"max_tokens": 2})]], {}, id="a long prompt"),
        pytest.param("t5", [[([5] * 2000, ENDLESS)]], {}, id="a long source"),
        pytest.param("gpt2", [distinct(40)], {"sequences": 8}, id="one call has every slot"),
        pytest.param("gpt2", [[each] for each in distinct(4)], {"sequences": 4}, id="four calls have every slot"),
        pytest.param("gpt2", [distinct(1, n=16, seed=0)], {"sequences": 16}, id="one group has every slot"),
        pytest.param("gpt2", [distinct(20)] * 8, {"sequences": 8}, id="eight large calls have a slot each"),
        pytest.param("t5", [[([5] * 600, ENDLESS)]] * 20, {"sequences": 8}, id="long sources wait for each other"),
        pytest.param("gpt2", [distinct(9, 10)], {"pages": 14}, id="one call has every page"),
        pytest.param("gpt2", [distinct(40, 20)], {"tokens": 8, "seconds": 3600}, id="few tokens in a step"),
    ],
)
def test_a_new_call_gets_its_first_token_at_once(tiny, family, calls, options):
    core = engine(**options)
    for call in calls:
        submit(core, tiny(family), *call)
    run(core, 5)
    short = submit(core, tiny(family), SHORT)
    assert steps_until(core, lambda: num_tokens(short)) <= 2
    assert steps_until(core, lambda: num_tokens(short) == 2) == 1


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_a_running_call_gets_a_token_in_every_step_and_steps_stay_small(tiny, family):
    core = engine()
    stream = submit(core, tiny(family), *distinct(1))
    core.step()
    for call in (distinct(100), [([5] * 250, {"max_tokens": 1})], [([6] * 200, {"max_tokens": 1})]):
        submit(core, tiny(family), *call)
    for step in range(2, 40):
        core.step()
        assert num_tokens(stream) == step
        assert core.scheduler.budget.work_done < 2 * LEAST_WORK


def test_a_step_holds_fewer_tokens_as_their_context_grows(tiny):
    core = engine()
    core.runner.costs = core.runner.costs._replace(key=1 / 100)
    submit(core, tiny("gpt2"), ([5] * 250, {"max_tokens": 1}))
    finish(core)
    assert (core.runner.steps[0], max(core.runner.steps[-5:])) == (32, 16)


def test_a_lone_call_has_whole_steps_until_another_comes(tiny):
    core = engine(seconds=None)
    core.scheduler.pacer.observe = lambda *_: None
    submit(core, tiny("gpt2"), *distinct(100))
    run(core, 2)
    submit(core, tiny("gpt2"), SHORT)
    run(core, 3)
    assert [tokens > 2 * LEAST_WORK for tokens in core.runner.steps] == [True, True, False, False, True]


@pytest.mark.parametrize("options", [{}, {"sequences": 8}], ids=str)
def test_two_large_calls_advance_alike(tiny, options):
    core = engine(**options)
    first = submit(core, tiny("gpt2"), *distinct(60))
    run(core, 10)
    second, head_start = submit(core, tiny("gpt2"), *distinct(120)[60:]), num_tokens(first)
    run(core, 40)
    assert num_tokens(second) == pytest.approx(num_tokens(first) - head_start, rel=0.25)


def test_two_large_calls_share_scarce_pages(tiny):
    core = engine(pages=60)
    first = submit(core, tiny("gpt2"), *distinct(60))
    run(core, 10)
    second = submit(core, tiny("gpt2"), *distinct(120)[60:])
    run(core, 40)
    held = [sum(len(table.pages) for group in call for table in group.page_tables) for call in (first, second)]
    assert held == pytest.approx([30, 30], abs=6)


def test_calls_with_one_long_prompt_share_its_prefill(tiny):
    core = engine()
    for last in range(4, 12):
        submit(core, tiny("gpt2"), ([5] * 240 + [last], {"max_tokens": 1}))
    finish(core)
    assert sum(core.runner.steps) == 240 + 8


def test_priority_orders_calls_and_a_calls_prompts(tiny):
    core = engine(sequences=1)
    calls = [submit(core, tiny("gpt2"), *distinct(1, priority=priority, max_tokens=2)) for priority in (5, -3)]
    calls.append(submit(core, tiny("gpt2"), *(distinct(1, priority=priority, max_tokens=2)[0] for priority in (2, 1))))
    finish(core)
    groups = sorted((group for call in calls for group in call), key=lambda group: group.metrics.token_times[-1])
    assert [group.request.priority for group in groups] == [-3, 1, 2, 5]


def test_a_better_priority_takes_the_budget_but_starves_no_one(tiny):
    core = engine()
    urgent, idle = (submit(core, tiny("gpt2"), *distinct(100, priority=priority)) for priority in (-1, 0))
    assert steps_until(core, lambda: num_tokens(idle)) <= AGING_STEPS
    run(core, 20)
    assert num_tokens(urgent) > 10 * num_tokens(idle)


@pytest.mark.parametrize("priority", [0, 9])
def test_a_call_that_needs_every_slot_is_not_starved_by_small_ones(tiny, priority):
    core = engine(sequences=4)
    submit(core, tiny("gpt2"), *distinct(1))
    core.step()
    [large] = submit(core, tiny("gpt2"), *distinct(1, n=4, seed=0, max_tokens=3, priority=priority))
    for _ in range(3 * (TIME_SLICE_STEPS + 2 * AGING_STEPS)):
        submit(core, tiny("gpt2"), SHORT)
        core.step()
    assert not large.search.sequences


def test_a_call_that_cannot_run_keeps_no_other_from_aging(tiny):
    """The second source waits for the first, which gets only the turns that its age earns it."""
    core = engine()
    calls = []
    for token in (4, 5):
        calls += submit(core, tiny("t5"), ([token] * 100, {"max_tokens": 1}))
        core.step()
    submit(core, tiny("t5"), *distinct(250, priority=-1))
    steps_until(core, lambda: num_tokens(calls) == 2, most=40 * AGING_STEPS)


def test_the_room_that_is_made_for_a_call_goes_to_it(tiny):
    core = engine()
    for each in distinct(4, n=128, seed=0):
        submit(core, tiny("gpt2"), each)
        run(core, 3)
    short = submit(core, tiny("gpt2"), SHORT)
    assert steps_until(core, lambda: num_tokens(short)) <= 2


def test_a_prompt_that_is_prefilled_again_shields_no_other_of_its_call(tiny):
    core = engine(sequences=4)
    submit(core, tiny("gpt2"), *distinct(3), ([5] * 250, {"max_tokens": 2}))
    for _ in range(3):
        run(core, 2)
        short = submit(core, tiny("gpt2"), SHORT)
        assert steps_until(core, lambda short=short: num_tokens(short)) <= 2


def test_more_calls_than_a_step_has_tokens_all_advance(tiny):
    core = engine(tokens=16)
    calls = [submit(core, tiny("gpt2"), each) for each in distinct(24)]
    run(core, 20)
    assert min(map(num_tokens, calls)) >= 5


def test_a_long_queue_is_served_in_order_without_preemptions(tiny):
    core = engine(sequences=2)
    calls = [submit(core, tiny("gpt2"), each)[0] for each in distinct(4 * SHORT_QUEUE, max_tokens=3)]
    steps_until(core, lambda: core.num_waiting <= SHORT_QUEUE + 2)
    started = [call.metrics.first_scheduled_time for call in calls[: -SHORT_QUEUE - 2]]
    assert (core.scheduler.num_preemptions, started) == (0, sorted(filter(None, started)))


def test_sources_of_one_size_are_encoded_in_turn_and_shorter_ones_pass(tiny):
    core = engine()
    first, second, shorter = (submit(core, tiny("t5"), ([4] * length, ENDLESS))[0] for length in (600, 700, 100))
    steps_until(core, lambda: num_tokens([shorter]))
    assert (bool(first.source_encoding), second.source) == (True, None)
    core.abort([first])
    assert first.source_encoding is None
    steps_until(core, lambda: num_tokens([second]))


def test_the_pacer_follows_the_machine():
    pacer = Pacer()
    for _ in range(20):
        pacer.observe(500, 0.25)
        pacer.observe(1, 0.1)  # It waited for memory, and says nothing of the rate.
    assert (pacer.work_in(0.1), pacer.work_in(0.001)) == (pytest.approx(200), LEAST_WORK)


def fail_on_call(owner, name, number):
    calls, original = iter(range(1 << 30)), getattr(owner, name)
    setattr(owner, name, lambda *given: 1 / 0 if next(calls) == number else original(*given))


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("method", ["tokens", "request_next_token", "advance"])
def test_a_fault_in_one_requests_planning_fails_it_alone(tiny, family, method):
    """The others have the victim's prompt, so they count on the pages that it was to fill."""
    prompt = {"encoder_prompt": [6] * 20, "decoder_prompt": [5] * 40} if family == "t5" else [5] * 40
    settings = {"max_tokens": 9, "ignore_eos": True, "logprobs": 1}
    requests = [([7] * 40, settings), (prompt, {**settings, "num_beams": 2}), (prompt, settings)]

    def answers(number):
        core, (groups, heard) = engine(seconds=3600), make_groups(tiny(family), requests)
        core.scheduler.pacer.observe(1e6, 1)
        fail_on_call(groups[1].search, method, number)
        core.add(groups)
        finish(core)
        again = submit(core, tiny(family), requests[0])
        finish(core)
        assert (core.kv_cache.pool.available, again[0].num_cached_tokens >= 32) == (2000, True)
        return heard

    expected = answers(-1)
    for number in range(7):
        before, [victim], after = answers(number)
        assert "ZeroDivisionError" in str(victim.error)
        assert [before, after] == expected[::2]


def test_a_fault_in_drafting_fails_no_one(tiny):
    core, (groups, heard) = EngineCore(PagedRunner(100), limits(8, 512)), make_groups(tiny("gpt2"), [SHORT])
    core.scheduler.speculator._look_up = lambda *_: 1 / 0
    core.add(groups)
    finish(core)
    assert len(heard[0][0].deltas[0].token_ids) == 2
