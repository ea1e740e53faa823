import random

import pytest

from samewise.checkpoint import locate
from samewise.models import describe
from samewise.text import NativeTokenizer
from tests.support.models import BART, FAMILIES, FLAN, GPT2, SMOL, T5

FRAGMENTS = [
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", "\x85", "\xa0", "\u200b", "\u3000", "\x00", "▁", "\ufeff"),
    *("Who", "are you", " ?", " .", " n't", " ' ", "1", "2024", "x", "{", "ñ", "ﬁ", "Ⅷ", "e\u0301"),
    *("Привет", "你好", "مرحبا", "नमस्ते", "🦉", "👩‍👩‍👧"),
    *("<extra_id_0>", "<extra_id_1>", "</s>", "<s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>", "<|im_end|>"),
]


@pytest.mark.parametrize("name", [T5, FLAN, GPT2, SMOL, BART, *FAMILIES])
def test_ids_and_text_equal_transformers(tiny, real, name):
    model, rng = tiny(name) if name in FAMILIES else real(name), random.Random(0)
    files = locate(model.name)
    ours, theirs = (
        NativeTokenizer(files, describe(name, files.read_json("config.json")).default_tokenizer),
        model.tokenizer,
    )
    for text in [
        "",
        "".join(FRAGMENTS) * 60,
        *FRAGMENTS,
        *("".join(rng.choices(FRAGMENTS, k=rng.randint(2, 9))) for _ in range(1500)),
    ]:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids, text
        ids = ids if rng.random() < 0.7 else rng.choices(range(len(theirs)), k=6)
        for skip in (True, False):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip), ids
    assert (ours.eos_token_id, ours.pad_token_id) == (theirs.eos_token_id, theirs.pad_token_id)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_truncation_keeps_the_special_tokens(tiny, monkeypatch, family, side):
    model, text = tiny(family), "one fish two fish red fish and the fish"
    monkeypatch.setattr(model.tokenizer, "truncation_side", side)
    [result] = model.llm.generate(text, truncate_prompt_tokens=5, truncation_side=side, max_tokens=1)
    assert result.prompt_token_ids == model.tokenizer(text, truncation=True, max_length=5).input_ids
    assert f"cut on the {side}" in result.notices[0]
