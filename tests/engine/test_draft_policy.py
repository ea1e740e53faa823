"""Drafts are made where they pay, on a clock that the runner moves."""

import random
from types import SimpleNamespace

import pytest

from samewise.engine import core as core_module
from samewise.engine.core import EngineCore
from samewise.engine.speculation import speculator
from tests.support.runners import PagedRunner, finish, limits, make_groups

TOKENS = 1000
NEVER_REPEATS = {"temperature": 100.0, "seed": 0, "ignore_eos": True, "no_repeat_ngram_size": 3}


class TimedRunner(PagedRunner):
    """A step takes 1 until its rows' arithmetic takes longer. Its self-draft, if it has one, is right so often."""

    def __init__(self, row_cost=0.1, pass_cost=None, acceptance=0.0):
        super().__init__(2000)
        self.now, self.row_cost, self.pass_cost, self.acceptance = 0.0, row_cost, pass_cost, acceptance
        self.self_draft = pass_cost and SimpleNamespace(prepare=lambda: True, execute=self.draft)
        self.rng = random.Random(0)

    def execute(self, plan):
        self.now += max(1, self.row_cost * len(plan.decoder.tokens.values)) * self.rng.uniform(0.97, 1.03)
        return super().execute(plan)

    def draft(self, plan):
        self.now += self.pass_cost
        results = super().execute(plan)
        self.steps.pop()
        picks = self.rng.choices([0, 1], [self.acceptance, 1 - self.acceptance], k=len(results))
        return [SimpleNamespace(candidates=[each.candidates[i]]) for each, i in zip(results, picks, strict=True)]


@pytest.fixture
def start(monkeypatch):
    def engine_on(runner):
        for module in (core_module, speculator):
            monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: runner.now))
        core = EngineCore(runner, limits(32, 512))
        core.scheduler.speculator.is_first_answer = False
        return core

    return engine_on


def speed_up(tiny, core, sequences=1):
    runner = core.runner
    before, steps = runner.now, TOKENS // 5
    for call in range(5):
        settings = [NEVER_REPEATS | {"max_tokens": steps, "seed": 100 * call + i} for i in range(sequences)]
        core.add(make_groups(tiny("gpt2"), [([5], each) for each in settings])[0])
        finish(core)
    return TOKENS * max(1, runner.row_cost * sequences) / (runner.now - before)


def best_speed_up(row_cost, pass_cost, acceptance):
    return max(
        sum(acceptance**i for i in range(length + 1)) / (max(1, row_cost * (length + 1)) + length * pass_cost)
        for length in range(16)
    )


@pytest.mark.parametrize(
    "machine",
    [
        (0.1, 0.05, 0.9),
        (0.1, 0.3, 0.9),
        (0.3, 0.1, 0.7),
        (0.1, 0.05, 0.5),
        (0.1, None, 0),
        (0.1, 0.2, 0),
        (0.1, 1.1, 0.9),
        (1.0, 0.1, 0.9),
    ],
    ids=str,
)
def test_it_comes_near_the_best_length_of_draft_which_may_be_none(tiny, start, machine):
    row_cost, pass_cost, acceptance = machine
    best = best_speed_up(row_cost, pass_cost or 0, acceptance)
    assert speed_up(tiny, start(TimedRunner(*machine))) > (0.88 * best if best > 1 else 0.97)


def test_a_batch_that_is_bound_by_arithmetic_gets_no_drafts(tiny, start):
    core = start(TimedRunner(0.1, 0.05, 0.9))
    core.add(make_groups(tiny("gpt2"), [([5], NEVER_REPEATS | {"max_tokens": 30, "seed": i}) for i in range(16)])[0])
    finish(core)
    assert core.scheduler.speculator.stats.draft_tokens == 0


def test_a_proposer_that_was_given_up_is_tried_again(tiny, start):
    core = start(runner := TimedRunner(0.1, 0.2, 0))
    speed_up(tiny, core)
    runner.acceptance = 0.9
    assert speed_up(tiny, core) > 1.5


def test_accepted_drafts_save_steps_and_their_pages_are_found_again(tiny, start):
    core, forced = start(runner := TimedRunner()), {"allowed_token_ids": [5], "max_tokens": 70}
    groups, heard = make_groups(tiny("gpt2"), [([5] * 3, forced), ([5] * 70, forced)])
    groups[0].streams = True
    core.add(groups[:1])
    finish(core)
    assert [delta.token_ids for output in heard[0] for delta in output.deltas] == [[5]] * 70
    assert len(runner.steps) < 15
    core.add(groups[1:])
    finish(core)
    assert groups[1].num_cached_tokens == 64
