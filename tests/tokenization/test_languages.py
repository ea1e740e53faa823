import random

import pytest

from samewise import LLM, InputError, pipeline
from samewise.compare.judge import judge
from tests.support.pieces import with_own_tokenizer

TEXT = "the red fish is one"


@pytest.fixture
def multilingual(tiny, tmp_path):
    return lambda family, kind: with_own_tokenizer(tiny(family, vocab_size=240).copy(tmp_path), kind)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
@pytest.mark.parametrize(
    ("family", "kind", "source", "target", "piece", "field"),
    [
        ("m2m_100", "M2M100Tokenizer", "fr", "de", "__de__", "forced_bos_token_id"),
        ("m2m_100", "NllbTokenizer", "fra_Latn", "deu_Latn", "deu_Latn", "forced_bos_token_id"),
        ("mbart", "MBart50Tokenizer", "fr_XX", "pl_PL", "pl_PL", "forced_bos_token_id"),
        ("mbart", "MBartTokenizer", "fr_XX", "ro_RO", "ro_RO", "decoder_start_token_id"),
    ],
)
def test_the_codes_go_where_transformers_puts_them(multilingual, backend, family, kind, source, target, piece, field):
    model = multilingual(family, kind)
    llm, theirs, codes = LLM(model.name, backend=backend), model.tokenizer, {"src_lang": source, "tgt_lang": target}
    theirs.src_lang, theirs.tgt_lang = source, target
    [result] = llm.generate(TEXT, max_tokens=9, num_beams=2, **codes)
    assert result.prompt_token_ids == theirs(TEXT).input_ids
    expected = model.reference(TEXT, max_new_tokens=9, num_beams=2, **{field: theirs.convert_tokens_to_ids(piece)})
    assert judge(expected, result.outputs).passes
    assert piece not in result.outputs[0].text
    cut = llm.generate(TEXT, truncate_prompt_tokens=4, **codes)[0].prompt_token_ids
    assert cut == theirs(TEXT, truncation=True, max_length=4).input_ids
    assert llm.score(TEXT, "two", **codes)[0].outputs[0].token_ids == theirs(text_target="two").input_ids
    assert "Give tgt_lang" in " ".join(llm.generate(TEXT)[0].notices)
    with pytest.raises(InputError, match="contradicts"):
        llm.generate(TEXT, **codes, **{field: 5})


def test_an_unknown_code_gets_the_nearest(multilingual, tiny):
    model = multilingual("m2m_100", "NllbTokenizer")
    for name, code, nearest in [
        ("tgt_lang", "de", "deu_Latn"),
        ("src_lang", "fra-latn", "fra_Latn"),
        ("tgt_lang", "zh_CN", "zho_Hans"),
    ]:
        with pytest.raises(InputError, match=f"{name} is '{code}'.* nearest codes: {nearest}"):
            model.llm.generate(TEXT, **{name: code})
    with pytest.raises(InputError, match="no language codes"):
        tiny("t5").llm.generate(TEXT, tgt_lang="de")
    [result] = model.llm.generate(TEXT, src_lang="fra_Latn", tgt_lang="deu_Latn", num_beams=4, max_tokens=5)
    translate = pipeline("translation_fra_Latn_to_deu_Latn", model.name, max_new_tokens=5)
    assert translate(TEXT) == [{"translation_text": result.outputs[0].text}]


def test_marians_target_goes_before_the_source(tiny):
    model = tiny("marian")
    assert model.llm.generate(TEXT, tgt_lang="deu")[0].prompt_token_ids == model.tokenizer(f">>deu<< {TEXT}").input_ids
    assert len(model.llm.generate("one " * 300, tgt_lang="deu", truncate_prompt_tokens=-1)[0].prompt_token_ids) == 256


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
@pytest.mark.parametrize("family", ["marian", "m2m_100"])
def test_a_tokenizer_that_strips_its_text_streams_that_text(tiny, family, backend):
    model, rng = tiny(family), random.Random(0)
    llm, space = LLM(model.name, backend=backend), model.tokenizer.convert_tokens_to_ids("▁")
    for seed in range(20):
        allowed = [space, *rng.sample(range(5, 80), 3)]
        pieces = [
            each.outputs[0]
            for each in llm.stream(TEXT, temperature=100, seed=seed, allowed_token_ids=allowed, max_tokens=8)
        ]
        tokens = [token for piece in pieces for token in piece.token_ids]
        assert "".join(piece.text for piece in pieces) == model.tokenizer.decode(tokens, skip_special_tokens=True)


def test_marian_gets_its_code_once_and_none_from_a_tasks_name(tiny):
    llm = tiny("marian").llm
    [coded, plain] = llm.generate([">>fra<< one", "one"], tgt_lang="fra")
    assert coded.prompt_token_ids == plain.prompt_token_ids
    with pytest.raises(InputError, match="contradicts the prompt's >>deu<<"):
        llm.generate(">>deu<< one", tgt_lang="fra")
    translate, general = (pipeline(task, tiny("marian").name) for task in ("translation_en_to_fr", "translation"))
    assert translate("one", max_length=5) == general("one", max_length=5)
