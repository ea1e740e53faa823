"""`choice`, against transformers' prefix_allowed_tokens_fn over a trie of the same labels."""

import enum
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise import InputError, SamplingParams
from samewise.compare import reference
from samewise.compare.judge import judge
from samewise.decoding.choice import TokenTrie
from tests.support.models import FAMILIES, FLAN, T5

WORDS = ["the", "red", "fish", "one", "two", "no", "x", "fi"]


def check(model, prompt, labels, skipped=0, **search):
    """`skipped` counts the forced tokens before a label."""
    tokenizer, prompt_ids = model.tokenizer, model.tokenizer(prompt).input_ids
    eos = model.theirs.generation_config.eos_token_id
    paths = [[*ids, eos] for ids in tokenizer(labels, add_special_tokens=False).input_ids]
    start = (1 if model.theirs.config.is_encoder_decoder else len(prompt_ids)) + skipped

    def allowed(_, history):
        so_far = history[start:].tolist()
        return [path[len(so_far)] for path in paths if path[:-1][: len(so_far)] == so_far] or [eos]

    search = {"max_new_tokens": 40, **search}
    [result] = model.llm.generate(prompt, structured_outputs={"choice": labels}, **search)
    expected = reference.generate(model.theirs, tokenizer, prompt_ids, {**search, "prefix_allowed_tokens_fn": allowed})
    verdict = judge(expected, result.outputs)
    assert verdict.passes, (verdict, labels, search)
    assert [each.text for each in result.outputs] == [
        labels[paths.index(each.token_ids[skipped:])] for each in result.outputs
    ]
    return result


@pytest.mark.parametrize("family", FAMILIES)
def test_random_labels_give_the_references_answer(tiny, family):
    draw = random.Random(family)
    for _ in range(10):
        labels = list({" ".join(draw.choices(WORDS, k=draw.randint(1, 3))): 0 for _ in range(12)})
        beams = draw.choice([1, 2, 4])
        search = {"num_beams": beams, "num_return_sequences": beams}
        search |= draw.choice([{}, {"repetition_penalty": 1.5}, {"length_penalty": 0.0} if beams > 1 else {}])
        check(tiny(family), " ".join(draw.choices(WORDS, k=4)), labels, **search)


def test_a_forced_first_token_comes_before_the_label(tiny, tmp_path):
    model = tiny("bart").copy(tmp_path, forced_bos_token_id=0)
    check(model, "one fish", ["red", "two fish", "no"], skipped=1, num_beams=2)


def test_beams_give_distinct_titles_and_greedy_the_tries_label(real):
    titles = ["Paris", "Paris Hilton", "France", "London", "Lyon", "Berlin", "New York", "York", "Rome", "Marseille"]
    result = check(real(FLAN), "What is the capital of France?", titles, num_beams=5, num_return_sequences=5)
    assert len({output.text for output in result.outputs}) == 5
    for text in ("The ferry sank in a storm.", "Shares fell by a tenth.", "She scored twice in the final."):
        check(real(FLAN), f"Topic: {text}", ["Sports", "Business", "Weather", "Accidents", "Politics", "Science"])


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize(
    ("labels", "ban"),
    [
        (["yes", "no"], {"min_new_tokens": 20}),
        (["no", "no no", "two"], {"min_new_tokens": 20}),
        (["red red red red"], {"no_repeat_ngram_size": 2}),
    ],
    ids=str,
)
def test_a_ban_that_leaves_no_label_gives_way_with_a_notice(tiny, labels, ban, beams):
    [notice] = check(tiny("t5"), "one fish", labels, num_beams=beams, **ban).notices
    assert notice.code == "not_applied"
    assert f"={next(iter(ban.values()))} (request) gave way" in notice


def test_a_minimum_that_a_label_can_reach_holds(tiny):
    result = check(tiny("t5"), "one fish", ["no", "no no no"], min_new_tokens=2)
    assert (result.outputs[0].text, result.notices) == ("no no no", [])


@settings(max_examples=60)
@given(st.lists(st.lists(st.integers(1, 4), max_size=4), min_size=1, max_size=12))
def test_the_trie_allows_just_its_labels(paths):
    tokens = np.array([token for path in paths for token in path], np.int32)
    trie = TokenTrie(tokens, np.array(list(map(len, paths)), np.int32), vocab_size=9, eos=[0])

    def walk(node, path):
        allowed = int.from_bytes(trie.mask(node), "little")
        if allowed & 1:
            yield path, trie.label_at[node]
        for token in (token for token in range(1, 9) if allowed >> token & 1):
            yield from walk(trie.child(node, token), (*path, token))

    assert dict(walk(0, ())) == {tuple(path): paths.index(path) for path in paths}


def test_more_labels_than_a_grammar_could_hold(tiny):
    labels = [f"fish {number} red" for number in range(40_000)]
    params = SamplingParams(structured_outputs={"choice": labels}, num_beams=3, n=3)
    for result in tiny("t5").llm.generate(["one", "two"], [params, params]):
        assert len({output.text for output in result.outputs} & set(labels)) == 3


def test_the_text_is_the_label_as_it_was_written(real):
    llm, prompt = real(T5).llm, "translate English to German: Yes."
    # The tokenizer folds the spaces and the ligature.
    assert (
        "".join(each.outputs[0].text for each in llm.stream(prompt, structured_outputs={"choice": ["ﬁ  x "]}))
        == "ﬁ  x "
    )
    [result] = llm.generate(prompt, structured_outputs={"choice": ["Ja ja", "Ja ja", "Ja  ja"]}, num_beams=2, n=2)
    assert [output.text for output in result.outputs] == ["Ja ja"]
    assert result.notices[0] == "The choice 'Ja  ja' is never given, since it has the same tokens as 'Ja ja'."
    [cut] = llm.generate(prompt, structured_outputs={"choice": ["Ja und nein"]}, max_tokens=2)
    assert (cut.outputs[0].text, cut.notices[0].code) == ("Ja und", "incomplete")


def test_labels_may_be_any_collection_of_texts(tiny):
    members = list(enum.Enum("Answer", {"A": "yes", "B": "no"}, type=str))
    for labels in (("no", "yes"), {"yes", "no"}, np.array(["no", "yes"]), members):
        [result] = tiny("t5").llm.generate("one", structured_outputs={"choice": labels}, num_beams=2, n=2)
        assert sorted(f"{output.text}" for output in result.outputs) == ["no", "yes"]


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        (["yes", 3], "a list of 1 to 8388608 texts"),
        ("yes", "a list of 1 to 8388608 texts"),
        (["yes", "a€", "€ €", "no", "£"], "The choice 'a€' needs '€', .* cannot spell. .* 2 more"),
        (["yes</s>"], "is an EOS here"),
        (["no " * 5000], "has 500[01] tokens, and the context only 4096"),
    ],
    ids=range(5),
)
def test_a_label_that_cannot_be_given_is_refused(tiny, labels, words):
    with pytest.raises(InputError, match=words):
        tiny("t5").llm.generate("one", structured_outputs={"choice": labels})
