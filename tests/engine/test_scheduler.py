"""The scheduler against runners of a few lines, whose logits are a hash of all that a sequence can see in its cache."""

import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise import GenerationError, _native
from samewise._native import PAGE_TOKENS
from samewise.engine.core import EngineCore
from samewise.engine.policy import FcfsPolicy
from samewise.engine.sequence_group import SequenceGroup
from samewise.frontend.input_processor import InputProcessor
from samewise.settings.options import EngineConfig
from tests.support.plans import sample

DEVICE = _native.Device("portable", 1)


def choose(contexts, requests):
    rows = [np.random.default_rng(zlib.crc32(repr(context).encode())).normal(0, 3, 32) for context in contexts]
    return sample(DEVICE, np.array(rows, np.float32).reshape(-1, 32), requests)


class PagedRunner:
    paged = True
    memory_bound_tokens = 8

    def __init__(self, pages, max_idle_pages=5):
        self.num_pages, self.max_idle_pages = pages, max_idle_pages
        self.slots, self.steps = np.full((pages, PAGE_TOKENS), -1), []

    def read(self, pages, length):
        return self.slots[pages].ravel()[:length].tolist()

    def execute(self, plan):
        decoder, contexts = plan.decoder, []
        self.steps.append(len(decoder.tokens.values))
        for source, target in zip(plan.copy_from, plan.copy_to, strict=True):
            self.slots[target] = self.slots[source]
        for spans in (plan.encoder, decoder):
            for i, start in enumerate(spans.starts):
                for position, token in enumerate(spans.tokens[i], start):
                    self.slots[spans.pages[i][position // PAGE_TOKENS], position % PAGE_TOKENS] = token
        for i, start in enumerate(decoder.starts):
            source = self.read(decoder.source_pages[i], decoder.source_lengths[i]) if decoder.source_ids else None
            contexts += [(source, self.read(decoder.pages[i], start + n + 1)) for n in range(len(decoder.tokens[i]))]
        return choose(contexts, plan.samples)


class UnpagedRunner:
    paged = False
    memory_bound_tokens = max_idle_pages = 0

    def __init__(self, pages):
        self.num_pages, self.held = pages, {}

    def execute(self, plan):
        for parent, child in plan.forks:
            self.held[child] = self.held[parent].copy()
        for released in plan.released:
            del self.held[released]
        self.held |= {source_id: plan.encoder.tokens[i] for i, source_id in enumerate(plan.encoder.sequence_ids)}
        decoder, contexts = plan.decoder, []
        for i, sequence_id in enumerate(decoder.sequence_ids):
            seen = self.held.setdefault(sequence_id, [])
            assert decoder.starts[i] == len(seen)
            for token in decoder.tokens[i]:
                seen.append(token)
                contexts.append((self.held[decoder.source_ids[i]] if decoder.source_ids else None, seen.copy()))
        return choose(contexts, plan.samples)


class ShortestFirst(FcfsPolicy):
    """Another order, which also changes as the groups grow."""

    def rank(self, running):
        return sorted(running, key=lambda group: group.request.max_tokens - len(group.search.sequences[0].token_ids))


def limits(sequences, tokens, caches_prefixes=True, speculates=True):
    return EngineConfig(
        max_num_seqs=sequences,
        max_num_batched_tokens=tokens,
        enable_prefix_caching=caches_prefixes,
        enable_speculation=speculates,
    )


def make_groups(model, calls):
    processor, heard = InputProcessor(model.llm._spec), [[] for _ in calls]
    requests = [processor.process([prompt], None, {"eos_token_id": 3, **given})[0] for prompt, given in calls]
    return [SequenceGroup(request, inbox.append) for request, inbox in zip(requests, heard, strict=True)], heard


def finish(core):
    for _ in range(20_000):
        if not core.has_work:
            return
        core.step()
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
    policy=st.sampled_from([FcfsPolicy, ShortestFirst]),
    config=st.builds(limits, st.integers(1, 30), st.sampled_from([1, 5, 16, 100]), st.booleans(), st.booleans()),
)
def test_any_schedule_gives_each_request_its_answer_alone(tiny, family, arrivals, paged, pages, policy, config):
    requests = [request for request, _, _ in arrivals]
    alone, expected = make_groups(tiny(family), requests)
    for group in alone:
        core = EngineCore(UnpagedRunner(1000), limits(100, 1000))
        core.add([group])
        finish(core)

    runner = PagedRunner(pages) if paged else UnpagedRunner(pages)
    core, (groups, heard) = EngineCore(runner, config), make_groups(tiny(family), requests)
    core.scheduler.policy = policy()
    for index, (_, steps, event) in enumerate(arrivals):
        core.add([groups[index]])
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
    assert core.kv_cache.pool.available == pages
    assert paged or runner.held == {}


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


def test_accepted_drafts_save_steps_and_their_pages_are_found_again(tiny):
    runner, forced = PagedRunner(100), {"allowed_token_ids": [5], "max_tokens": 70}
    core = EngineCore(runner, limits(8, 512))
    groups, heard = make_groups(tiny("gpt2"), [([5] * 3, forced), ([5] * 70, forced)])
    groups[0].streams = True
    core.add(groups[:1])
    finish(core)
    assert [delta.token_ids for output in heard[0] for delta in output.deltas] == [[5]] * 70
    assert len(runner.steps) < 15
    assert max(runner.steps) == runner.memory_bound_tokens
    core.add(groups[1:])
    finish(core)
    assert groups[1].num_cached_tokens == 64


def test_text_that_does_not_repeat_soon_stops_drafting(tiny):
    runner = PagedRunner(100)
    core = EngineCore(runner, limits(8, 512))
    settings = {"temperature": 100.0, "seed": 0, "max_tokens": 250, "ignore_eos": True}
    core.add(make_groups(tiny("gpt2"), [([5], settings)])[0])
    finish(core)
    assert sum(runner.steps) - 250 <= 16 + 0.1 * 250 + 12 * core.scheduler.num_accepted_drafts < 250


def test_a_fault_before_any_group_runs_fails_the_waiting_ones(tiny):
    core = EngineCore(PagedRunner(100), limits(8, 512))
    groups, heard = make_groups(tiny("gpt2"), [([5], {})])
    core.add(groups)
    core.scheduler._draft_budget = lambda *_: 1 / 0
    finish(core)
    assert "ZeroDivisionError" in str(heard[0][0].error)
