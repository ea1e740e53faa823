"""Random combinations of settings, against transformers."""

import random
from collections import Counter

import pytest

from samewise.compare.judge import judge
from tests.support.effort import repetitions
from tests.support.models import FAMILIES
from tests.support.requests import random_ids, random_rules, random_search

COMBINATIONS = 500


def random_lengths(rng, history):
    most = rng.randint(2, 12)
    lengths = {"max_new_tokens": most} if rng.random() < 0.6 else {"max_length": history + most}
    least = rng.randint(0, most)
    return lengths | rng.choice([{}, {}, {"min_new_tokens": least}, {"min_length": history + least}])


def random_case(rng, model):
    config = model.theirs.config
    ids = random_ids(rng, config.vocab_size, rng.choice([1, 1, 2, 5, 17, 40]))
    decoder_ids = (
        random_ids(rng, config.vocab_size, rng.randint(1, 3))
        if config.is_encoder_decoder and rng.random() < 0.2
        else None
    )
    prompt = {"encoder_prompt": ids, "decoder_prompt": decoder_ids} if decoder_ids else ids
    [plain] = model.llm.generate([prompt], num_beams=4, n=4, max_tokens=6, ignore_eos=True)
    likely = [token for output in plain.outputs for token in output.token_ids]
    history = len(plain.decoder_prompt_token_ids or ids)
    settings = random_rules(rng, config.vocab_size, likely) | random_search(rng) | random_lengths(rng, history)
    ours, theirs = dict(settings), dict(settings)
    if rng.random() < 0.25:
        ours["logit_bias"] = {rng.choice(likely): rng.uniform(-3, 3), rng.randrange(1, config.vocab_size): 2.5}
        theirs["sequence_bias"] = biases = {tuple(ids): bias for ids, bias in ours.get("sequence_bias", ())}
        biases |= {(token,): biases.get((token,), 0.0) + bias for token, bias in ours["logit_bias"].items()}
    return prompt, ids, decoder_ids, ours, theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_random_settings_give_the_reference(tiny, family):
    model, rng = tiny(family), random.Random(family)
    # BART needs more to meet each kind of ending.
    count = repetitions(250 if family == "bart" else 120, COMBINATIONS)
    cases = [random_case(rng, model) for _ in range(count)]
    verdicts, endings = Counter(), Counter()
    for prompt, ids, decoder_ids, ours, theirs in cases:
        [result] = model.llm.generate([prompt], **ours)
        verdict = judge(model.reference(ids, decoder_ids, **theirs), result.outputs)
        assert verdict.passes, (verdict, prompt, ours)
        verdicts[verdict.kind] += 1
        endings[result.outputs[0].finish_reason, type(result.outputs[0].stop_reason), "num_beams" in ours] += 1
    assert verdicts["near-tie"] <= count // 100
    # The cases reach every way to end: length, EOS and stop string, with and without beams.
    assert len(endings) == 6, endings


@pytest.mark.parametrize("family", FAMILIES)
def test_the_exported_request_reproduces_our_ids_in_transformers(tiny, tmp_path, family):
    """The model's file holds other values, which the exported request must override."""
    model = tiny(family).copy(
        tmp_path,
        do_sample=True,
        top_k=3,
        repetition_penalty=1.4,
        num_beams=2,
        max_length=9,
        min_new_tokens=3,
        begin_suppress_tokens=[7],
        no_repeat_ngram_size=1,
    )
    rng = random.Random(1)
    for _ in range(40):
        prompt, ids, decoder_ids, ours, _ = random_case(rng, tiny(family))
        ours |= {
            "do_sample": False,
            "generation_config": rng.choice(["auto", "none"]),
            "bad_words": ["red", "the fish"],
        }
        explanation = model.llm.explain(prompt=prompt if rng.random() < 0.5 else None, **ours)
        request, inexpressible = explanation.request_for("transformers")
        assert inexpressible == []
        [result] = model.llm.generate([prompt], **ours)
        assert judge(model.reference(ids, decoder_ids, **request), result.outputs).passes, (ours, request)
