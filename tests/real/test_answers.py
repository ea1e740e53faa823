"""Published models, against transformers."""

import os
import shutil
from itertools import product
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from samewise import LLM, InputError, SamplingParams
from samewise.compare.judge import judge
from tests.support.effort import cases, repetitions, thorough
from tests.support.models import BART, FLAN, GPT2, PYTHIA, SMOL, T5, Model, edit_tensors
from tests.support.requests import bits

QUESTIONS = ["Who are you?", "How do you like your egg made"]
ODD = [
    "  two  spaces \n\n1 and\ta tab ",
    "Привет, 你好, مرحبا!",
    "I like 🦉 and 👩‍👩‍👧",
    "The <extra_id_0> walks in <extra_id_1> park</s>",
    "a",
]
ARTICLE = (
    "The harbour council voted on Monday to replace the island's forty-year-old ferry with two smaller electric boats. "
    "Supporters said that the change would cut fuel costs by a third and allow a crossing every half hour in summer. "
    "Fishermen objected that the new charging pier would take the berths that they have used for generations. "
    "The mayor promised to find them other moorings before building starts next spring. "
)
large = pytest.mark.skipif(not os.environ.get("SAMEWISE_TEST_LARGE"), reason="gigabytes to download: make test-large")


@pytest.mark.parametrize("dtype", ["auto", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("name", "answers"),
    [
        (T5, ["Wer bist du?", "Wie m aime o egg made"]),
        pytest.param("google-t5/t5-large", ["Who are you?", "? How do you like your egg made?"], marks=large),
    ],
)
def test_t5s_known_answers(name, answers, dtype):
    with LLM(name, dtype=dtype, threads=2) as llm:
        assert [result.outputs[0].text for result in llm.generate(QUESTIONS)] == answers


@pytest.mark.parametrize("name", [T5, FLAN, GPT2, SMOL, pytest.param(PYTHIA, marks=large)])
def test_ids_and_text_equal_the_reference(real, name):
    model = real(name)
    long = model.tokenizer(ARTICLE * 14).input_ids
    assert len(long) > 1000
    longest, new_tokens = (1000, 16) if name == T5 else repetitions((260, 8), (1000, 16))
    for prompt in [*ODD, *(long[-length:] for length in (1, 2, 16, 17, 130, longest))]:
        result = model.check(prompt, max_new_tokens=new_tokens)
        [output] = result.outputs
        assert result.prompt_token_ids == (model.tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt)
        assert output.text == model.tokenizer.decode(output.token_ids, skip_special_tokens=True)


@pytest.mark.parametrize("name", cases([T5, GPT2], [T5, FLAN, GPT2, SMOL]))
@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.6},
        {"num_beams": 4, "num_return_sequences": 3, "no_repeat_ngram_size": 2},
        {"num_beams": 3, "encoder_repetition_penalty": 1.3, "min_new_tokens": 9, "renormalize_logits": True},
        {"num_beams": 2, "stop_strings": [", r", "sh"], "encoder_no_repeat_ngram_size": 3},
    ],
    ids=str,
)
def test_a_fixed_set_of_settings(real, name, settings):
    result = real(name).check("red fish, red fish, red", max_new_tokens=14, **settings)
    assert len(result.outputs) == settings.get("num_return_sequences", 1)


@pytest.mark.parametrize(
    ("length_penalty", "early_stopping"),
    cases([(0.6, True), (1.0, False), (2.0, "never")], product([0.6, 1.0, 2.0], [True, False, "never"])),
)
def test_t5s_beams_and_scores(real, length_penalty, early_stopping):
    prompt = "translate English to German: The ferry leaves at noon."
    result = real(T5).check(
        prompt, num_beams=4, max_new_tokens=30, length_penalty=length_penalty, early_stopping=early_stopping
    )
    assert result.outputs[0].score < 0


def test_a_search_ends_on_its_own_and_streams_what_is_agreed(real):
    llm, short = real(T5).llm, "translate English to French: Thank you."
    long = "translate English to German: " + ARTICLE * 3
    together = llm.generate([short, long], num_beams=4)
    assert bits(together[0]) == bits(llm.generate(short, num_beams=4)[0])
    pieces = [piece.outputs[0].text for piece in llm.stream(long, num_beams=4)]
    assert len(pieces) > 2
    assert "".join(pieces) == together[1].outputs[0].text


def test_a_neighbour_uses_up_no_randomness(real):
    llm, prompt, seeded = real(GPT2).llm, "The old lighthouse", SamplingParams(seed=11, temperature=0.9)
    [alone] = llm.generate(prompt, seeded)[0].outputs
    assert llm.generate([prompt] * 3, [SamplingParams(temperature=1), seeded, SamplingParams()])[1].outputs == [alone]
    assert llm.generate(prompt, seeded, n=4)[0].outputs[0] == alone


def test_staggered_copies_among_other_traffic_have_the_same_bits(real):
    llm, settings = real(SMOL).llm, {"max_tokens": repetitions(60, 200), "ignore_eos": True, "logprobs": 0}
    [alone] = llm.generate("Explain tides.", **settings)[0].outputs
    streams = []
    for index in range(8):
        stream = llm.stream("Explain tides.", **settings)
        streams.append((next(stream), stream))
        llm.generate(ARTICLE[: 20 + 30 * index], max_tokens=2)
    for first, rest in streams:
        assert [entry for piece in (first, *rest) for entry in piece.outputs[0].logprobs] == alone.logprobs


def test_a_stream_splits_no_character(real):
    model = real(GPT2)
    for most in range(1, 13):
        pieces = [piece.outputs[0] for piece in model.llm.stream("🦉🦉🦉🦉", max_tokens=most)]
        assert "".join(p.text for p in pieces) == model.tokenizer.decode([t for p in pieces for t in p.token_ids])
        assert not any("\ufffd" in piece.text for piece in pieces[:-1])


def test_no_part_of_a_stop_string_leaks_and_none_is_lost(real):
    def streamed(**settings):
        return "".join(piece.outputs[0].text for piece in real(GPT2).llm.stream("one, two, three,", **settings))

    assert streamed(max_tokens=5) == " four, five, six"
    assert streamed(stop="ive, si") == " four, f"
    assert streamed(stop="ive, zz", max_tokens=5) == " four, five, six"
    assert streamed(stop="ive, zz", max_tokens=4) == " four, five,"


def test_every_eos_counts(real):
    model, both = real(GPT2), {"eos_token_id": [50256, 13], "max_new_tokens": 40}
    [ended] = model.check("The ferry leaves at", **both).outputs
    assert (ended.token_ids[-1], ended.finish_reason, len(ended.token_ids) < 25) == (13, "stop", True)
    assert not {13, 50256} & set(
        model.check("The ferry leaves at", min_new_tokens=25, **both).outputs[0].token_ids[:25]
    )
    [ignoring] = model.llm.generate("The ferry leaves at", ignore_eos=True, **both)[0].outputs
    assert (ignoring.token_ids[: len(ended.token_ids)], len(ignoring.token_ids)) == (ended.token_ids, 40)


def test_a_stop_string_beats_the_minimum_with_a_notice(real):
    result = real(GPT2).check("He walked to", stop_strings=[" the"], min_new_tokens=40, max_new_tokens=50)
    assert result.outputs[0].stop_reason == " the"
    assert "before min_tokens" in result.notices[0]


def test_text_that_t5_cannot_spell_gets_a_notice(real):
    assert real(T5).llm.generate("a {b} ñ <unk>")[0].notices == [
        "The tokenizer cannot spell '{', '}', 'ñ': the model sees its unknown token there."
    ]


def test_flans_embedding_is_found_under_any_tied_name_and_never_in_the_head(real, tmp_path):
    for file in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "model.safetensors",
    ):
        shutil.copy(Path(hf_hub_download(FLAN, file)), tmp_path)

    def keep_one(tensors):
        copies = [tensors.pop(name) for name in list(tensors) if "shared" in name or "embed_tokens" in name]
        tensors["decoder.embed_tokens.weight"] = copies[0]

    edit_tensors(tmp_path, keep_one)
    assert LLM(tmp_path).generate(QUESTIONS)[1].outputs == real(FLAN).llm.generate(QUESTIONS)[1].outputs
    edit_tensors(tmp_path, lambda tensors: tensors.pop("decoder.embed_tokens.weight"))
    with pytest.raises(OSError, match="lacks the tensor"):
        LLM(tmp_path)


@thorough
def test_bart_summarises_under_its_own_file():
    model = Model(BART)
    assert model.check(ARTICLE).settings["num_beams"].value == 4
    for mode in ("auto", "none"):
        [output] = model.llm.generate(ARTICLE, generation_config=mode, max_tokens=8)[0].outputs
        assert (output.token_ids[0], output.token_ids[-1], output.finish_reason) == (0, 2, "length")
    with pytest.raises(InputError, match=r"1100 more .* 1024"):
        model.llm.generate(ARTICLE, max_tokens=1100)
    with pytest.raises(InputError, match="1500 tokens, and the limit is 1024"):
        model.llm.generate([5] * 1500)
    [longest] = model.llm.generate([5] * 1000, max_tokens=100, min_tokens=99, num_beams=1)[0].outputs
    assert len(longest.token_ids) == 100


@large
def test_t5_large_does_not_overflow_in_float16():
    model, llm = Model("google-t5/t5-large"), LLM("google-t5/t5-large", dtype="float16")
    article = "summarize: " + ARTICLE * 6
    assert len(model.tokenizer(article).input_ids) >= 500
    for prompt in ("translate English to German: The ferry leaves at noon.", article):
        [result] = llm.generate(prompt, logprobs=0)
        assert -100 < result.outputs[0].cumulative_logprob < 0
        assert judge(model.reference(prompt, max_new_tokens=30), result.outputs).passes


@pytest.mark.parametrize("name", cases([T5], [T5, GPT2]))
def test_the_transformers_backend_gives_the_same_beams_and_samples(real, name):
    llm = LLM(name, backend="transformers")
    real(name).check(ARTICLE, llm, num_beams=3, max_new_tokens=10)
    ours, theirs = (
        each.generate(ARTICLE, temperature=1.0, seed=3, max_tokens=10)[0].outputs for each in (real(name).llm, llm)
    )
    assert ours == theirs


def test_a_stop_string_that_t5_cannot_write_gets_a_notice(real):
    assert real(T5).llm.generate("Hi", stop=["\n", ". ", "</s>"])[0].notices == [
        "The stop string '\\n' has no effect: this model cannot write it."
    ]
