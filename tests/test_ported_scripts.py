"""Calls written for transformers' `generate` get its answer, or a message."""

import copy
import inspect

import pytest
import torch
import transformers as hf

from samewise import LLM, InputError, SamplingParams
from samewise.compare.judge import scores_agree
from tests.support.models import FAMILIES, T5

TEXTS = ["one fish", "the red fish is two and one", "no"]


def ids(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def codes(results):
    return [[notice.code for notice in result.notices] for result in results]


def padded(model, texts=TEXTS, side="right", **keywords):
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer(texts, padding=True, padding_side=side, return_tensors="pt", **keywords)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_gets_each_prompts_own_answer(tiny, family, side):
    model = tiny(family)
    batch, llm = padded(model, side=side), model.llm
    expected = ids(model.check(text, max_new_tokens=5) for text in TEXTS)
    rows = [{name: column[index] for name, column in batch.items()} for index in range(len(TEXTS))]
    for results in (
        llm.generate(**batch, max_new_tokens=5),
        llm.generate(batch, max_new_tokens=5),
        llm.generate(batch.input_ids, attention_mask=batch.attention_mask.bool(), max_new_tokens=5),
        llm.generate(inputs=batch.input_ids.numpy(), attention_mask=batch.attention_mask.tolist(), max_new_tokens=5),
        llm.generate(rows, max_new_tokens=5),
    ):
        assert (ids(results), codes(results)) == (expected, [[]] * 3)
    streamed = llm.stream(rows[0], max_new_tokens=5)
    assert [token for delta in streamed for token in delta.outputs[0].token_ids] == expected[0][0]


def test_without_a_mask_padding_is_found_as_transformers_finds_it(real):
    model = real(T5)
    texts = [
        f"translate English to German: {text}" for text in ("Hello.", "The ferry leaves at noon today.", "No way.")
    ]
    batch = padded(model, texts).input_ids
    results = model.llm.generate(batch, max_new_tokens=20)
    expected = model.tokenizer.batch_decode(model.theirs.generate(batch, max_new_tokens=20), skip_special_tokens=True)
    assert [result.outputs[0].text for result in results] == expected
    assert codes(results) == [["assumed"], [], ["assumed"]]
    assert "'<pad>' at their ends is taken off" in results[0].notices[0]


def test_what_may_not_be_padding_stays_with_a_notice(tiny):
    gpt2, t5 = tiny("gpt2"), tiny("t5")
    for llm, prompt in [
        (gpt2.llm, padded(gpt2, side="left").input_ids[0].tolist()),  # It is the EOS too.
        (t5.llm, [5, 0, 6, 1]),
        (LLM(t5.name, rollout=True), [5, 6, 1, 0]),
    ]:
        [result] = llm.generate(prompt, max_tokens=1)
        assert (result.prompt_token_ids, "reads every" in result.notices[-1]) == (prompt, True)
        [masked] = llm.generate(prompt, attention_mask=[1] * len(prompt), max_tokens=1)
        assert (masked.prompt_token_ids, masked.notices) == (prompt, result.notices[:-1])


def test_padding_within_and_at_the_ends_gets_a_notice_each(tiny):
    [result] = tiny("t5").llm.generate([5, 0, 6, 1, 0], max_tokens=1)
    taken, kept = result.notices
    assert (result.prompt_token_ids, "taken off" in taken, "reads every" in kept) == ([5, 0, 6, 1], True, True)
    assert "reads every" in tiny("t5").llm.generate([0, 0], max_tokens=1)[0].notices[0]


@pytest.mark.parametrize(
    ("family", "given", "kept"),
    [("t5", [0, 0, 5], [0, 5]), ("t5", [0, 0, 0], [0]), ("bart", [1, 2, 9], [2, 9]), ("bart", [1, 1, 2, 1], [2])],
    ids=str,
)
def test_a_padded_decoder_prefix_keeps_just_its_start_token(tiny, family, given, kept):
    [result] = tiny(family).llm.generate("one", decoder_input_ids=given, max_tokens=1)
    assert (result.decoder_prompt_token_ids, codes([result])) == (kept, [["assumed"]])


@pytest.mark.parametrize("family", ["t5", "bart"])
def test_padded_labels_score_as_the_references_loss(tiny, family):
    model = tiny(family)
    batch, targets = padded(model), padded(model, TEXTS[::-1])
    labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
    with torch.no_grad():
        losses = torch.nn.functional.cross_entropy(
            model.theirs(**batch, labels=labels).logits.mT, labels, reduction="none"
        )
    for results in (
        model.llm.score(batch, labels),
        model.llm.score({**batch, "labels": labels}, targets),
        model.llm.score(batch.input_ids, targets.input_ids),
        model.llm.score(
            batch.input_ids,
            targets.input_ids,
            attention_mask=batch.attention_mask,
            decoder_attention_mask=targets.attention_mask,
        ),
    ):
        for result, loss in zip(results, losses.sum(1).tolist(), strict=True):
            assert scores_agree(result.outputs[0].cumulative_logprob, -loss)


def test_a_decoder_prefix_goes_on_with_its_joining_space(real):
    model, source = real(T5), "translate English to German: This house is wonderful."
    prefix = model.tokenizer("<pad> Dieses Haus", add_special_tokens=False, return_tensors="pt").input_ids
    batch = model.tokenizer(source, return_tensors="pt")
    [expected] = model.theirs.generate(**batch, decoder_input_ids=prefix, max_new_tokens=20)
    for [result] in (
        model.llm.generate(**batch, decoder_input_ids=prefix),
        model.llm.generate(source, decoder_input_ids=prefix[0, 1:]),
        model.llm.generate({"encoder_prompt": source, "decoder_prompt": "Dieses Haus"}),
    ):
        assert (result.decoder_prompt_token_ids + result.outputs[0].token_ids, result.notices) == (
            expected.tolist(),
            [],
        )
        assert "Dieses Haus" + result.outputs[0].text == model.tokenizer.decode(expected, skip_special_tokens=True)
    assert model.llm.generate(source, decoder_input_ids=[0])[0].outputs[0].text == "Das Haus ist wunderbar."
    [held] = model.llm.generate(source, decoder_input_ids=prefix, structured_outputs={"regex": "ist|war"})
    assert held.outputs[0].text == "ist"


def test_truncation_cuts_where_the_tokenizer_does(real):
    model, text = real(T5), "The ferry leaves at noon. " * 90
    [result] = model.llm.generate(text, truncation=True, truncate_prompt_tokens=None, max_tokens=0)
    assert result.prompt_token_ids == model.tokenizer(text, truncation=True).input_ids
    assert len(result.prompt_token_ids) == 512
    with pytest.raises(InputError, match="model_max_length, to which transformers cuts: 512"):
        SamplingParams(truncation=True)


def test_output_scores_gives_the_transition_scores(tiny):
    model = tiny("t5")
    batch = model.tokenizer(TEXTS[1], return_tensors="pt")
    asked = {"output_scores": True, "return_dict_in_generate": True, "repetition_penalty": 2.0, "max_new_tokens": 6}
    theirs = model.theirs.generate(**batch, **asked)
    [expected] = model.theirs.compute_transition_scores(theirs.sequences, theirs.scores, normalize_logits=True).tolist()
    [output] = model.llm.generate(**batch, **asked)[0].outputs
    found = [entry[token].logprob for token, entry in zip(output.token_ids, output.logprobs, strict=True)]
    assert found == pytest.approx(expected, abs=1e-4)


def test_a_generation_config_object_lies_beneath_the_keywords(tiny):
    model, config = tiny("bart"), hf.GenerationConfig(num_beams=3, max_new_tokens=9, num_return_sequences=2)
    expected = ids([model.check(TEXTS[0], num_beams=3, max_new_tokens=4, num_return_sequences=2)])
    assert ids(model.llm.generate(TEXTS[0], generation_config=config, max_tokens=4)) == expected
    assert ids(model.llm.generate(TEXTS[0], config, max_new_tokens=4)) == expected
    assert ids(model.llm.generate(TEXTS[0], **config.to_dict() | {"max_new_tokens": 4})) == expected


def test_where_a_decoder_prefix_has_no_place_the_error_says_where_it_has():
    with pytest.raises(InputError, match=r"only LLM\.generate, stream and score take it"):
        SamplingParams(decoder_input_ids=[0, 5])


def test_every_argument_of_transformers_is_known_by_name(tiny):
    names = {*vars(hf.GenerationConfig()), *inspect.signature(hf.GenerationMixin.generate).parameters}
    for name in names - {"self", "kwargs"}:
        assert len(tiny("gpt2").llm.generate("one", max_tokens=0, **{name: None})) == 1


@pytest.mark.parametrize("generation", [{}, {"max_length": 9}])
def test_a_length_that_was_not_asked_for_says_when_it_cuts(tiny, tmp_path, generation):
    llm = tiny("gpt2").copy(tmp_path, **generation).llm
    [cut], [asked] = llm.generate("one", ignore_eos=True), llm.generate("one", ignore_eos=True, max_tokens=30)
    limit = "max_length=9 from the model's" if generation else "max_tokens=30 from samewise's defaults"
    assert (cut.notices[-1].code, f"cut off by {limit}" in cut.notices[-1], asked.notices) == ("incomplete", True, [])
    assert "incomplete" not in codes(llm.generate("one", allowed_token_ids=[0]))[0]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        ({"input_ids": [[5, 6]], "attention_mask": [[1]]}, "a 0 or a 1 for each of the 2 ids"),
        ({"input_ids": [[5, 6, 7]], "attention_mask": [[1, 0, 1]]}, "may hide only the ends"),
        ({"input_ids": [[5], [6], [7]], "attention_mask": [[1], [1]]}, "2 rows, for 3 prompts"),
        ({"prompts": "one", "attention_mask": [1]}, "goes with rows of token ids"),
        ({"prompts": "one", "input_ids": [5]}, "two sets of prompts"),
        ({"input_ids": [5], "token_type_ids": [0]}, "'token_type_ids', which samewise does not take"),
        ({"input_ids": [5], "labels": [6], "decoder_input_ids": [0]}, "which a collator makes from them"),
        ({"input_ids": [5, -100]}, "may only pad the end of a target"),
        ({"input_ids": [5], "output_attentions": True}, "does not support output_attentions"),
        ({"input_ids": [5], "position_ids": torch.zeros(1, 2)}, "does not support position_ids"),
        ({"inputs_embeds": torch.zeros(1, 2)}, "does not support inputs_embeds"),
        ({"prompts": "one", "truncation": "false"}, "truncation is 'false', but must be"),
        ({"prompts": "one", "forced_decoder_ids": [[1, 5]]}, "Give LLM.generate decoder_input_ids"),
    ],
    ids=range(13),
)
def test_what_it_cannot_take_is_refused_by_name(tiny, call, words):
    with pytest.raises(InputError, match=words):
        tiny("t5").llm.generate(**call)
