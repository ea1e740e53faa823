"""Streamed pieces join to transformers' text, whatever the tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise.tokenization import Detokenizer, StopChecker
from tests.support.models import FAMILIES

FRAGMENTS = st.lists(
    st.sampled_from([" ", ".", " .", "'", " ' ", "n't", " n", "'s", "ve", " the", "é", "🦉", "日", "\n", ","]),
    max_size=8,
)


def token_lists(model):
    """Whole characters, with stray bytes and special tokens among them."""
    spelt = FRAGMENTS.map(lambda parts: model.tokenizer("".join(parts), add_special_tokens=False).input_ids)
    stray = st.lists(st.integers(0, model.theirs.config.vocab_size - 1), max_size=2)
    return st.lists(spelt | stray, max_size=5).map(lambda runs: [token for run in runs for token in run])


def checker(model, stops=(), prompt=(), skip=True, keeps_stop=False):
    tokenizer = model.llm.get_tokenizer()
    stream = Detokenizer(tokenizer, skip_special_tokens=skip, continues_text=False)
    return StopChecker(stream, stops, prompt, keeps_stop=keeps_stop)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=400)
@given(data=st.data(), skip=st.booleans())
def test_pieces_join_to_the_decoded_text(tiny, family, data, skip):
    model = tiny(family)
    tokens = [token for token in data.draw(token_lists(model)) if token < len(model.tokenizer)]
    text, pieces = checker(model, skip=skip), []
    for token in tokens:
        text.push([token])
        pieces.append(text.take(last=False))
    assert "".join(pieces) + text.take(last=True) == model.tokenizer.decode(tokens, skip_special_tokens=skip)


@pytest.mark.parametrize("family", FAMILIES)
@settings(max_examples=400)
@given(
    data=st.data(),
    stops=st.lists(FRAGMENTS.map(lambda parts: "".join(parts[:2]) or "e"), min_size=1, max_size=2),
    keeps=st.booleans(),
)
def test_pieces_join_to_the_text_cut_at_a_stop_string(tiny, family, data, stops, keeps):
    model = tiny(family)
    text, pieces, used = checker(model, stops, keeps_stop=keeps), [], []
    for token in data.draw(token_lists(model)):
        used.append(token)
        if text.push([token]):
            break
        assert not any(stop in model.tokenizer.decode(used, skip_special_tokens=True) for stop in stops)
        pieces.append(text.take(last=False))
    whole = model.tokenizer.decode(used, skip_special_tokens=True)
    start, stop = min(((whole.find(stop), stop) for stop in stops if stop in whole), default=(len(whole), ""))
    assert "".join(pieces) + text.take(last=True) == whole[:start] + stop * keeps
    at_once = checker(model, stops, keeps_stop=keeps)
    at_once.push_unchecked(used[:-1])
    at_once.push(used[-1:])
    assert at_once.take(last=True) == whole[:start] + stop * keeps


def test_a_stop_string_may_begin_in_the_prompt(tiny):
    model = tiny("gpt2")
    text = checker(model, ["d f"], model.tokenizer("the red").input_ids)
    assert text.push(model.tokenizer(" fish").input_ids) == "d f"
    assert text.take(last=True) == " fish"


def test_a_plain_prompt_keeps_the_space_that_llama_would_strip(tiny):
    model = tiny("llama")
    only = {"allowed_token_ids": [model.tokenizer.convert_tokens_to_ids("▁fish")], "max_tokens": 2}
    assert model.llm.generate("the", **only)[0].outputs[0].text == " fish fish"
    chat = model.llm.chat([{"role": "user", "content": "the"}], chat_template="{{ messages[0].content }}", **only)
    assert chat[0].outputs[0].text == "fish fish"
