"""The judge must be able to fail."""

import pytest

from samewise.compare.judge import judge
from samewise.compare.reference import Output


def test_another_token_is_different_and_gets_its_margin(tiny):
    run = tiny("gpt2").reference([5, 6, 7], max_new_tokens=4)
    [right] = run.outputs
    best, runner_up = run.scores[2][0].topk(2).values.tolist()
    wrong = [*right.token_ids[:2], int(run.scores[2][0].topk(2).indices[1]), 9]
    assert judge(run, [right]).kind == "equal"
    verdict = judge(run, [Output(wrong, None)])
    assert (verdict.kind, verdict.position) == ("different", 2)
    assert verdict.margin == pytest.approx(best - runner_up)
    assert not judge(run, [Output(right.token_ids[:-1], None)]).passes
    assert not judge(run, [Output([*right.token_ids, 9], None)]).passes
    assert not judge(run, []).passes


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize(("gap", "kind"), [(5e-4, "near-tie"), (5e-3, "different")])
def test_only_a_margin_within_the_noise_is_a_near_tie(tiny, beams, gap, kind):
    model = tiny("gpt2")
    values, tokens = model.logprobs([5, 6, 7])[-1].topk(2)
    bias = {(int(tokens[1]),): float(values[0] - values[1]) - gap}
    run = model.reference([5, 6, 7], max_new_tokens=1, sequence_bias=bias, num_beams=beams)
    assert judge(run, [Output([int(tokens[1])], None)]).kind == kind


def test_a_score_that_is_off_is_different(tiny):
    run = tiny("t5").reference([5, 6, 1], max_new_tokens=5, num_beams=3)
    [(tokens, score)] = run.outputs
    assert judge(run, [Output(tokens, score * (1 + 5e-5))]).kind == "equal"
    assert judge(run, [Output(tokens, score - 1e-3)]).kind == "different"
    assert judge(run, [Output(tokens, float("nan"))]).kind == "different"


def test_a_close_decision_under_beams_excuses_only_a_sequence_that_was_in_the_race(tiny):
    model = tiny("gpt2")
    values, tokens = model.logprobs([5, 6, 7])[-1].topk(40)
    bias = {(int(tokens[2]),): float(values[1] - values[2]) - 5e-4}
    run = model.reference([5, 6, 7], max_new_tokens=6, sequence_bias=bias, num_beams=2)
    assert judge(run, [Output([int(tokens[2]), 9, 9], None)]).kind == "near-tie"
    assert judge(run, [Output([int(tokens[39]), 9, 9], None)]).kind == "different"
    assert judge(run, [Output([], None)]).kind == "different"
