"""The scheduler against runners of a few lines, whose logits are a hash of all that a row can see in its cache."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise import GenerationError, _native
from samewise.decoding import start_search
from samewise.engine import Group, Limits, Scheduler
from samewise.frontend import Planner
from samewise.plan import PAGE_TOKENS

DEVICE = _native.Device("portable", 1)


def choose(contexts, picks):
    rows = [np.random.default_rng(zlib.crc32(repr(context).encode())).normal(0, 3, 32) for context in contexts]
    return _native.select(DEVICE, np.array(rows, np.float32).reshape(-1, 32), picks)


class PagedRunner:
    paged = True
    free_tokens = 8

    def __init__(self, pages, idle_pages=5):
        self.pages, self.idle_pages, self.slots, self.steps = pages, idle_pages, np.full((pages, PAGE_TOKENS), -1), []

    def read(self, pages, length):
        return self.slots[pages].ravel()[:length].tolist()

    def step(self, plan):
        self.steps.append(sum(len(span.tokens) for span in plan.spans))
        for source, target in plan.copies:
            self.slots[target] = self.slots[source]
        for tokens, start, pages in [*((s.tokens, 0, s.pages) for s in plan.sources), *(s[:3] for s in plan.spans)]:
            for position, token in enumerate(tokens, start):
                self.slots[pages[position // PAGE_TOKENS], position % PAGE_TOKENS] = token
        contexts = [
            (
                span.source and self.read(span.source.pages, len(span.source.tokens)),
                self.read(span.pages, span.start + i + 1),
            )
            for span in plan.spans
            for i in range(len(span.tokens))
        ]
        return choose(contexts, plan.picks)


class RowRunner:
    paged = False
    free_tokens = 0

    def __init__(self, pages):
        self.pages, self.idle_pages, self.held = pages, 0, {}

    def step(self, plan):
        for parent, child in plan.forks:
            self.held[child] = self.held[parent].copy()
        for released in plan.released:
            del self.held[released]
        self.held |= {source.id: source.tokens for source in plan.sources}
        contexts = []
        for span in plan.spans:
            row = self.held.setdefault(span.row, [])
            assert span.start == len(row)
            for token in span.tokens:
                row.append(token)
                contexts.append((span.source and self.held[span.source.id], row.copy()))
        return choose(contexts, plan.picks)


def make_groups(model, requests):
    planner, heard = Planner(model.llm._profile), [[] for _ in requests]
    jobs = [planner.completions([prompt], None, {"eos_token_id": 3, **given})[0] for prompt, given in requests]
    return [Group(start_search(job.request), inbox.append) for job, inbox in zip(jobs, heard, strict=True)], heard


def finish(scheduler):
    for _ in range(20_000):
        if not scheduler.has_work:
            return
        scheduler.step()
    raise AssertionError("the scheduler makes no progress")


PROMPTS = st.builds(
    lambda stem, length, last: [stem] * length + [last], st.integers(4, 5), st.integers(0, 47), st.integers(4, 6)
)
SEARCHES = st.sampled_from([{}, {"num_beams": 3, "n": 2}, {"n": 4, "seed": 1}, {"prompt_logprobs": 0}])
REQUESTS = st.tuples(
    PROMPTS, st.builds(lambda search, most: {**search, "max_tokens": most}, SEARCHES, st.integers(0, 32))
)


@settings(max_examples=120)
@given(
    family=st.sampled_from(["gpt2", "t5"]),
    arrivals=st.lists(
        st.tuples(REQUESTS, st.integers(0, 6), st.sampled_from(["", "", "", "abort", "forget"])), min_size=1, max_size=9
    ),
    paged=st.booleans(),
    pages=st.integers(20, 30),
    limits=st.builds(Limits, st.integers(1, 30), st.sampled_from([1, 5, 16, 100]), st.booleans(), st.booleans()),
)
def test_any_schedule_gives_each_request_its_answer_alone(tiny, family, arrivals, paged, pages, limits):
    requests = [request for request, _, _ in arrivals]
    alone, expected = make_groups(tiny(family), requests)
    for group in alone:
        scheduler = Scheduler(RowRunner(1000), Limits(100, 1000))
        scheduler.add([group])
        finish(scheduler)

    runner = PagedRunner(pages) if paged else RowRunner(pages)
    scheduler, (groups, heard) = Scheduler(runner, limits), make_groups(tiny(family), requests)
    for index, (_, steps, event) in enumerate(arrivals):
        scheduler.add([groups[index]])
        for _ in range(steps):
            scheduler.step()
        if event == "abort":
            scheduler.abort([groups[index]])
        if event == "forget":
            scheduler.cache.forget()
    finish(scheduler)

    for index, (_, _, event) in enumerate(arrivals):
        assert expected[index][0].error is None
        if event != "abort" or heard[index]:
            assert heard[index] == expected[index]
            assert groups[index].search.prompt_logprobs == alone[index].search.prompt_logprobs
    assert scheduler.cache.pool.available == pages
    assert paged or runner.held == {}


def test_a_long_prompt_is_chunked_beside_a_running_row(tiny):
    runner = PagedRunner(100)
    scheduler = Scheduler(runner, Limits(8, 20, speculates=False))
    groups, _ = make_groups(tiny("gpt2"), [([4], {"max_tokens": 9, "ignore_eos": True}), ([5] * 100, {})])
    scheduler.add(groups)
    for _ in range(5):
        scheduler.step()
    assert runner.steps == [20] * 5
    assert len(groups[0].search.live[0].tokens) == 5


def test_samples_share_one_prefill_and_equal_prompts_their_pages(tiny):
    runner = PagedRunner(100)
    scheduler = Scheduler(runner, Limits(16, 512))
    groups, _ = make_groups(tiny("gpt2"), [([5] * 50, {"n": 4, "seed": 0, "max_tokens": 2, "ignore_eos": True})] * 2)
    scheduler.add(groups)
    finish(scheduler)
    assert runner.steps == [50 + 2, 8]


def test_idle_pages_are_capped_so_memory_follows_the_work(tiny):
    runner = PagedRunner(1000, idle_pages=5)
    scheduler = Scheduler(runner, Limits(16, 512))
    for token in range(4, 30):
        scheduler.add(make_groups(tiny("gpt2"), [([token] * 60, {"max_tokens": 2})])[0])
        finish(scheduler)
    assert (runner.slots >= 0).any(axis=1).sum() == 5


def test_a_failed_step_fails_its_groups_and_leaves_no_stale_page(tiny, monkeypatch):
    runner = PagedRunner(100)
    scheduler = Scheduler(runner, Limits(1, 512))
    groups, heard = make_groups(tiny("gpt2"), [([5] * 40, {})] * 2)
    scheduler.add(groups)
    with monkeypatch.context() as patch:
        patch.setattr(runner, "step", lambda plan: 1 / 0)
        scheduler.step()
    finish(scheduler)
    with pytest.raises(GenerationError, match="ZeroDivisionError"):
        raise heard[0][0].error
    assert heard[1][0].error is None
    assert groups[1].cached_tokens == 0


def test_right_guesses_save_steps_and_their_pages_are_found_again(tiny):
    runner, forced = PagedRunner(100), {"allowed_token_ids": [5], "max_tokens": 70}
    scheduler = Scheduler(runner, Limits(8, 512))
    groups, heard = make_groups(tiny("gpt2"), [([5] * 3, forced), ([5] * 70, forced)])
    groups[0].streams = True
    scheduler.add(groups[:1])
    finish(scheduler)
    assert [piece.token_ids for progress in heard[0] for piece in progress.pieces] == [[5]] * 70
    assert len(runner.steps) < 15
    assert max(runner.steps) == runner.free_tokens
    scheduler.add(groups[1:])
    finish(scheduler)
    assert groups[1].cached_tokens == 64


def test_text_that_does_not_repeat_soon_stops_guessing(tiny):
    runner = PagedRunner(100)
    scheduler = Scheduler(runner, Limits(8, 512))
    settings = {"temperature": 100.0, "seed": 0, "max_tokens": 250, "ignore_eos": True}
    scheduler.add(make_groups(tiny("gpt2"), [([5], settings)])[0])
    finish(scheduler)
    assert sum(runner.steps) - 250 <= 16 + 0.1 * 250 + 12 * scheduler.right_guesses < 250


def test_a_fault_before_any_group_runs_fails_the_waiting_ones(tiny):
    scheduler = Scheduler(PagedRunner(100), Limits(8, 512))
    groups, heard = make_groups(tiny("gpt2"), [([5], {})])
    scheduler.add(groups)
    scheduler._fits = lambda *_: 1 / 0
    finish(scheduler)
    assert "ZeroDivisionError" in str(heard[0][0].error)
