import random
import shutil

import pytest
import tokenizers
import transformers as hf

from samewise import LoadError
from samewise.checkpoint import locate
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.options import read_options
from samewise.tokenization import load_tokenizer_files
from tests.support.effort import repetitions
from tests.support.models import ALL_FAMILIES, BART, FAMILIES, FLAN, GPT2, SMOL, T5, edit_json
from tests.support.pieces import CLASSES, save_pieces

FRAGMENTS = [
    *(" ", "  ", "\n", "\n\n", "\t", "\r\n", "\x85", "\xa0", "\u200b", "\u3000", "\x00", "▁", "\ufeff"),
    *("Who", "are you", " ?", " .", " n't", " ' ", "1", "2024", "x", "{", "ñ", "ﬁ", "Ⅷ", "e\u0301"),
    *("Привет", "你好", "مرحبا", "नमस्ते", "🦉", "👩‍👩‍👧"),
    *("<extra_id_0>", "<extra_id_1>", "</s>", "<s>", "<pad>", "<unk>", "<mask>", "<|endoftext|>", "<|im_end|>"),
    *(">>fra<<", "__de__", "de_DE", "deu_Latn", "<mask_1>", "<unk_2>", "<bos>", "the fish", "'S"),
]


@pytest.mark.parametrize("name", [T5, FLAN, GPT2, SMOL, BART, *ALL_FAMILIES])
def test_ids_and_text_equal_transformers(tiny, real, name):
    model = tiny(name) if name in ALL_FAMILIES else real(name)
    assert_same(ModelSpec(model.name, read_options({})).tokenizer, model.tokenizer, repetitions(500, 1500))


@pytest.mark.parametrize("kind", CLASSES)
def test_a_sentencepiece_file_alone_and_as_saved_again(tmp_path, kind):
    for _ in range(2):
        theirs = getattr(hf, kind).from_pretrained(
            tmp_path if list(tmp_path.iterdir()) else save_pieces(tmp_path, kind)
        )
        ours = load_tokenizer_files(locate(tmp_path), None)
        assert_same(ours, theirs, texts=300)
        if kind == "MarianTokenizer":
            assert ours.encode_target("one fish") == theirs(text_target="one fish").input_ids != ours.encode("one fish")
        theirs.save_pretrained(tmp_path)


@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_a_batch_equals_transformers(tiny, family):
    ours, theirs = tiny(family).llm.get_tokenizer(), tiny(family).tokenizer
    texts = [f"{fragment} {number}" for number in range(85) for fragment in FRAGMENTS]
    assert ours.encode_batch(texts) == theirs(texts).input_ids
    assert ours.encode_target_batch(texts, False) == theirs(text_target=texts, add_special_tokens=False).input_ids


def test_t5s_real_sentencepiece_file(real, tmp_path):
    shutil.copy(locate(T5).path("spiece.model"), tmp_path)
    assert_same(
        load_tokenizer_files(locate(tmp_path), "T5Tokenizer"), hf.T5Tokenizer.from_pretrained(tmp_path), texts=300
    )


def old_t5(folder):
    for name in ("config.json", "spiece.model"):
        shutil.copy(locate(T5).path(name), folder)
    edit_json(folder / "added_tokens.json", **{"<hl>": 32101, "<sep>": 32100})


def old_gpt2(folder):
    shutil.copy(locate(GPT2).path("config.json"), folder)
    tokenizers.Tokenizer.from_file(str(locate(GPT2).path("tokenizer.json"))).model.save(str(folder))
    edit_json(folder / "added_tokens.json", **{"<hl>": 50258, "<sep>": 50257})
    edit_json(folder / "special_tokens_map.json", additional_special_tokens=["<hl>", "<sep>"])


def mbart50_named_by_the_config(folder):
    edit_json(save_pieces(folder, "MBart50Tokenizer") / "tokenizer_config.json", tokenizer_class=None)
    hf.MBartConfig(tokenizer_class="MBart50Tokenizer").save_pretrained(folder)


def mistral_with_only_pieces(folder):
    hf.MistralConfig().save_pretrained(save_pieces(folder, "LlamaTokenizer"))


@pytest.mark.parametrize("save", [old_t5, old_gpt2, mbart50_named_by_the_config, mistral_with_only_pieces])
def test_older_layouts_also_as_another_models_tokenizer(tiny, tmp_path, save):
    save(tmp_path)
    ours = ModelSpec(tiny("llama").name, read_options({"tokenizer": str(tmp_path)})).tokenizer
    theirs = hf.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("a <hl> b<sep> one", " one", "<s>one</s> two"):
        assert ours.encode(text) == (ids := theirs(text).input_ids)
        assert ours.decode(ids, True) == theirs.decode(ids, skip_special_tokens=True)


def test_a_file_that_makes_the_library_panic_is_a_load_error(tiny, tmp_path):
    folder = tiny("t5").copy(tmp_path).name
    edit_json(folder / "tokenizer.json", normalizer={"type": "Precompiled", "precompiled_charsmap": None})
    with pytest.raises(LoadError, match="damaged"):
        load_tokenizer_files(locate(folder), None)


def assert_same(ours, theirs, texts=1500):
    rng = random.Random(0)
    for text in [
        "",
        "".join(FRAGMENTS) * 60,
        *FRAGMENTS,
        *("".join(rng.choices(FRAGMENTS, k=rng.randint(2, 9))) for _ in range(texts)),
    ]:
        ids = theirs(text).input_ids
        assert ours.encode(text) == ids, text
        ids = ids if rng.random() < 0.7 else rng.choices(range(len(theirs)), k=6)
        for skip in (True, False):
            assert ours.decode(ids, skip) == theirs.decode(ids, skip_special_tokens=skip), ids
    assert (ours.eos_token_id, ours.pad_token_id) == (theirs.eos_token_id, theirs.pad_token_id)
    assert (ours.special_tokens_map, ours.padding_side) == (theirs.special_tokens_map, theirs.padding_side)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_truncation_keeps_the_special_tokens(tiny, monkeypatch, family, side):
    model, text = tiny(family), "one fish two fish red fish and the fish"
    monkeypatch.setattr(model.tokenizer, "truncation_side", side)
    [result] = model.llm.generate(text, truncate_prompt_tokens=5, truncation_side=side, max_tokens=1)
    assert result.prompt_token_ids == model.tokenizer(text, truncation=True, max_length=5).input_ids
    assert f"cut on the {side}" in result.notices[0]
