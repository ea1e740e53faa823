"""`text_offset` cuts a reply's text into what each token adds to it."""

import random
from itertools import pairwise

import openai
import pytest

from samewise.protocols.offsets import offsets_in, spell_prompt
from tests.support.models import T5

PROMPTS = ["港の船 is late", " the  red\nfish ", "one 🚢é two", "yes<|endoftext|>no</s> is"]


def cut(text, offsets):
    assert offsets[0] == 0
    assert [*offsets, len(text)] == sorted([*offsets, len(text)])
    return [text[start:end] for start, end in pairwise([*offsets, len(text)])]


def complete(served, prompt, **settings):
    """The text, the ids and the offsets, which a stream must give too."""
    client = openai.OpenAI(base_url=f"{served.url}/v1", api_key="unused", max_retries=0)
    request = {"model": "m", "prompt": prompt, "logprobs": 0, "extra_body": {**settings, "return_token_ids": True}}
    answers = [
        (
            "".join(choice.text for choice in choices),
            [token for choice in choices for token in choice.token_ids],
            [offset for choice in choices for offset in choice.logprobs.text_offset],
        )
        for choices in (
            client.completions.create(**request).choices,
            [chunk.choices[0] for chunk in client.completions.create(**request, stream=True)],
        )
    ]
    assert answers[0] == answers[1]
    return answers[0]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("prompt", PROMPTS)
def test_an_echoed_prompt_is_cut_where_transformers_cuts_it(serve, family, prompt):
    served = serve(family)
    spans = served.model.tokenizer(prompt, return_offsets_mapping=True).offset_mapping
    text, ids, offsets = complete(served, prompt, echo=True, max_tokens=2, return_tokens_as_token_ids=True)
    assert (text.startswith(prompt), len(offsets)) == (True, len(spans) + len(ids))
    assert offsets[: len(spans) + 1] == [*(start for start, _ in spans), len(prompt)]


def test_tokens_that_share_a_character_share_its_offset(serve):
    text, _, offsets = complete(serve("gpt2"), "港の船 is late", echo=True, max_tokens=0)
    assert offsets[:10] == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3]
    assert cut(text, offsets)[8:10] == ["船", " is"]


def test_a_prompt_that_the_tokenizer_normalises(real):
    tokenizer, pieces = real(T5).llm.get_tokenizer(), ["The", " ", "港の船", " is", "\n\nﬁne", "  now", ""]
    prompt = "".join(pieces)
    assert cut(prompt, offsets_in(prompt, spell_prompt(tokenizer, tokenizer.encode(prompt), prompt))) == pieces


@pytest.mark.parametrize("family", ["t5", "gpt2", "llama"])
@pytest.mark.parametrize("seed", range(4))
def test_a_sampled_text_is_cut_into_its_tokens(serve, family, seed):
    """Few tokens are allowed, so that halves of characters, special tokens and spaces to clean up meet often."""
    served, rng = serve(family), random.Random(seed)
    tokenizer = served.model.tokenizer
    allowed = [*tokenizer("é the . ' n's  red", add_special_tokens=False).input_ids, tokenizer.eos_token_id]
    settings = {"allowed_token_ids": allowed, "temperature": 50, "seed": seed, "max_tokens": 24, "ignore_eos": True}
    settings |= {"skip_special_tokens": seed % 2 == 0}
    text, ids, offsets = complete(served, "one", **settings)
    for count, (token, piece) in enumerate(zip(ids, cut(text, offsets), strict=True)):
        spelling = tokenizer.decode([token], skip_special_tokens=settings["skip_special_tokens"])
        if spelling.isascii():
            assert piece.strip() == spelling.strip(), (count, text, offsets)

    stop = text[(start := rng.randrange(len(text) // 2)) : start + 6]
    stopped, ids, cut_offsets = complete(served, "one", **settings, stop=stop)
    assert stopped == text[: text.index(stop)]
    assert cut_offsets == [min(offset, len(stopped)) for offset in offsets[: len(ids)]]
