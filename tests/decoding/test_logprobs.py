import math

import pytest
import torch

from samewise import LLM, BeamSearchParams, InputError
from samewise.compare.judge import judge, scores_agree
from tests.support.models import FAMILIES

PROMPT = "the red fish is one"


def reference_rows(model, result, output, temperature=1.0):
    history = result.decoder_prompt_token_ids or result.prompt_token_ids
    return model.logprobs(history + output.token_ids, result.encoder_prompt_token_ids, temperature)[
        len(history) - 1 : -1
    ]


@pytest.mark.parametrize("family", ["t5", "llama"])
@pytest.mark.parametrize("search", [{"n": 2}, {"num_beams": 3, "n": 2, "do_sample": True}], ids=str)
@pytest.mark.parametrize(("mode", "divisor"), [("raw_logprobs", 1.0), ("temperature_logprobs", 0.7)])
def test_logprobs_ignore_the_rules_and_filters(tiny, family, search, mode, divisor):
    model = tiny(family)
    [result] = model.llm.generate(
        PROMPT,
        temperature=0.7,
        top_p=0.9,
        repetition_penalty=1.5,
        logprobs=3,
        logprobs_mode=mode,
        seed=1,
        max_tokens=8,
        **search,
    )
    for output in result.outputs:
        rows = reference_rows(model, result, output, divisor)
        for token, entries, row in zip(output.token_ids, output.logprobs, rows, strict=True):
            assert list(entries) == list(dict.fromkeys([token, *row.topk(3).indices.tolist()]))
            assert all(scores_agree(entry.logprob, float(row[t])) for t, entry in entries.items())
            assert entries[token].rank == int((row > row[token]).sum()) + 1
        assert output.cumulative_logprob == sum(
            e[t].logprob for t, e in zip(output.token_ids, output.logprobs, strict=True)
        )


def test_processed_logprobs_are_those_of_the_draw(tiny):
    model = tiny("gpt2")
    [result] = model.llm.generate(
        [5, 6], top_k=2, temperature=0.5, logprobs=5, logprobs_mode="processed_logprobs", max_tokens=1
    )
    values = sorted((entry.logprob for entry in result.outputs[0].logprobs[0].values()), reverse=True)
    expected = (model.logprobs([5, 6])[-1].topk(2).values / 0.5).log_softmax(0).tolist()
    assert values == pytest.approx([*expected, -math.inf, -math.inf, -math.inf], abs=1e-4)


def test_logprobs_come_only_when_asked_for(tiny):
    llm = tiny("gpt2").llm
    [output] = llm.generate(PROMPT)[0].outputs
    assert (output.logprobs, output.cumulative_logprob, output.score) == (None, None, None)
    [output] = llm.generate(PROMPT, logprobs=-1, max_tokens=1, detokenize=False)[0].outputs
    assert sum(math.exp(entry.logprob) for entry in output.logprobs[0].values()) == pytest.approx(1, abs=1e-5)
    assert (output.text, output.logprobs[0][5].decoded_token) == ("", None)


def test_a_cache_hit_skips_no_prompt_logprob(tiny):
    llm, prompt = tiny("llama").llm, list(range(10, 110))
    first, second = (llm.generate(prompt, prompt_logprobs=1)[0].prompt_logprobs for _ in range(2))
    assert llm.generate(prompt)[0].num_cached_tokens == 96
    assert first == second
    assert [next(iter(entries)) for entries in first[1:]] == prompt[1:]
    for token, entries, row in zip(prompt[1:], second[1:], tiny("llama").logprobs(prompt), strict=False):
        assert scores_agree(entries[token].logprob, float(row[token]))


@pytest.mark.parametrize("family", FAMILIES)
def test_score_gives_minus_the_training_loss(tiny, family):
    model, targets = tiny(family), ["one fish", " two and the red fish"]
    for target, result in zip(targets, model.llm.score(PROMPT, targets, logprobs=1), strict=True):
        prompt, has_encoder = model.tokenizer(PROMPT).input_ids, model.theirs.config.is_encoder_decoder
        labels = model.tokenizer(target, add_special_tokens=has_encoder).input_ids
        inputs = (prompt, labels) if has_encoder else (prompt + labels, [-100] * len(prompt) + labels)
        loss = model.theirs(input_ids=torch.tensor([inputs[0]]), labels=torch.tensor([inputs[1]])).loss.item()
        [output] = result.outputs
        assert (result.prompt_token_ids, output.token_ids, len(output.logprobs)) == (prompt, labels, len(labels))
        assert scores_agree(output.cumulative_logprob, -loss * len(labels))


def test_one_target_serves_many_sources_and_one_source_is_encoded_once_for_many_targets(tiny):
    llm, sources, targets = LLM(tiny("t5").name), ["one fish", "two fish", "the red fish"], ["yes", "no", "and"]
    results = llm.score(PROMPT, targets)
    assert [result.num_cached_tokens for result in results] == [0, *[len(results[0].prompt_token_ids)] * 2]
    alone = [llm.score(source, "yes")[0].outputs for source in sources]
    for target in ("yes", ["yes"], alone[0][0].token_ids):
        assert [result.outputs for result in llm.score(sources, target)] == alone
    with pytest.raises(InputError, match="2 targets for 3 prompts"):
        llm.score(sources, targets[:2])


@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_scoring_a_sample_gives_its_very_logprobs(tiny, family):
    llm, settings = tiny(family).llm, {"temperature": 0.7, "logprobs_mode": "temperature_logprobs", "logprobs": 2}
    [sample] = llm.generate(PROMPT, seed=1, **settings)[0].outputs
    assert llm.score(PROMPT, [sample.token_ids], **settings)[0].outputs[0].logprobs == sample.logprobs
    with pytest.raises(InputError, match="score does not take top_k"):
        llm.score(PROMPT, "x", top_k=3)


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_beam_search_in_vllms_form(tiny, family):
    model = tiny(family)
    [result] = model.llm.beam_search(
        [{"prompt": PROMPT}], BeamSearchParams(beam_width=3, max_tokens=6, length_penalty=0.5)
    )
    [same] = model.llm.generate(PROMPT, num_beams=3, n=3, max_tokens=6, length_penalty=0.5)
    assert judge(
        model.reference(PROMPT, num_beams=3, num_return_sequences=3, max_new_tokens=6, length_penalty=0.5), same.outputs
    ).passes
    ids, text = (same.prompt_token_ids, PROMPT) if family == "gpt2" else ([], "")
    assert [(s.tokens, s.text, s.cum_logprob, len(s.logprobs)) for s in result.sequences] == [
        (ids + o.token_ids, text + o.text, o.cumulative_logprob, len(o.token_ids)) for o in same.outputs
    ]
