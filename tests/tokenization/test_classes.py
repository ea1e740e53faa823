"""Each tokenizer class beside each family, and what happens where samewise cannot build one."""

import base64
import random

import pytest
import transformers as hf

from samewise import LLM, LoadError
from samewise.compare.judge import judge
from samewise.frontend import tokenizer_choice
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.options import read_options
from samewise.tokenization import Detokenizer, builders
from tests.support.models import edit_json
from tests.support.pieces import CLASSES, OTHER_CLASSES, save_old_files, without_tokenizer
from tests.tokenization.test_tokenizer import assert_same

# Those that take the class that the files name. Mistral, umT5 and Qwen2 have their own in any case.
FAMILIES = ["t5", "mt5", "bart", "mbart", "marian", "pegasus", "m2m_100", "gpt2", "llama", "qwen3", "gemma3_text"]
FAMILIES += ["gpt_neox", "opt", "gemma2", "gemma3", "qwen3_5_text", "qwen3_moe", "t5gemma"]


def load(folder, **options):
    return ModelSpec(folder, read_options(options)).tokenizer


def beside(folder, family, **config):
    hf.AutoConfig.for_model(family, **config).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return folder


@pytest.fixture
def no_transformers(monkeypatch):
    monkeypatch.setattr(tokenizer_choice, "find_spec", lambda name: None)


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("kind", [*CLASSES, *OTHER_CLASSES])
def test_each_class_from_old_files_and_new(tmp_path, kind):
    rng, old, new = random.Random(kind), tmp_path / "old", tmp_path / "new"
    old.mkdir()

    def check(folder, family, **config):
        theirs = hf.AutoTokenizer.from_pretrained(beside(folder, family, **config))
        assert_same(load(folder), theirs, texts=20)
        return theirs

    check(save_old_files(old, kind), rng.choice(FAMILIES)).save_pretrained(new)
    edit_json(old / "tokenizer_config.json", tokenizer_class=None)
    check(old, rng.choice(FAMILIES), tokenizer_class=kind)
    check(new, rng.choice(FAMILIES))
    if (new / "tokenizer.json").exists():
        check(new, rng.choice(["mistral", "umt5", "qwen2"]))
        check(new, rng.choice(["phi3", "granite", "olmo2", "mistral3", "ministral3", "qwen3_5"]))


@pytest.mark.parametrize(
    ("family", "kind", "text"),
    [("gpt2", "BertTokenizer", "The red fish, 你"), ("bart", "BertTokenizer", "Yes!"), ("t5", "ByT5Tokenizer", "é 你")],
)
def test_a_rare_class_runs_on_our_kernels(tiny, tmp_path, family, kind, text):
    model = without_tokenizer(tiny(family, vocab_size=384).copy(tmp_path))
    save_old_files(model.name, kind)
    [result] = (llm := LLM(model.name)).generate(text, max_tokens=12)
    assert (llm.model_info.backend, result.prompt_token_ids) == ("cpu", model.tokenizer(text).input_ids)
    assert judge(model.reference(text, max_new_tokens=12), result.outputs).passes
    assert llm.get_tokenizer()(text) == dict(model.tokenizer(text))
    # A character of several bytes, or a word of several pieces, streams whole.
    ids = model.tokenizer(f"{text} unfish {text}", add_special_tokens=False).input_ids
    stream = Detokenizer(llm.get_tokenizer(), skip_special_tokens=True, continues_text=False)
    assert "".join(stream.push([token]) for token in ids) + stream.rest() == model.tokenizer.decode(ids)
    assert b"".join(map(llm.get_tokenizer().token_bytes, ids)).decode().strip() == model.tokenizer.decode(ids)


def test_without_transformers_the_advice_is_to_install_it(tmp_path, no_transformers):
    with pytest.raises(LoadError, match=r"class 'BertTokenizer', which samewise lacks.*samewise\[torch\]"):
        load(beside(save_old_files(tmp_path, "BertTokenizer"), "gpt2"))


def test_qwen3_5_keeps_a_combining_mark_in_its_word(tiny):
    ours, theirs = load(tiny("qwen3_5_text").name)._pipeline, tiny("qwen3_5_text").tokenizer.backend_tokenizer
    text = "नमस्ते, q\u0301!\u0301 it's 12"
    assert ours.pre_tokenizer.pre_tokenize_str(text) == theirs.pre_tokenizer.pre_tokenize_str(text)


def test_byt5_needs_no_transformers(tmp_path, no_transformers):
    hf.ByT5Tokenizer().save_pretrained(tmp_path)
    assert load(beside(tmp_path, "t5")).encode("é") == [198, 172, 1]


def test_without_transformers_a_stored_pipeline_runs_with_a_warning(tmp_path, no_transformers, caplog):
    theirs = hf.AutoTokenizer.from_pretrained(beside(save_old_files(tmp_path, "BertTokenizer"), "gpt2"))
    theirs.save_pretrained(tmp_path)
    assert load(tmp_path).encode("The fish") == theirs("The fish").input_ids
    assert "runs as stored" in caplog.text


def test_a_tokenizer_that_its_family_overrules(tiny, tmp_path, caplog, request):
    folder = beside(tmp_path / "model", "qwen2")
    for place in (folder, tmp_path / "own"):
        tiny("t5").tokenizer.save_pretrained(place)
    assert load(folder).encode("one fish") == hf.AutoTokenizer.from_pretrained(folder)("one fish").input_ids
    assert "texts are split badly" in caplog.text
    request.getfixturevalue("no_transformers")
    with pytest.raises(LoadError, match=r"needs a BPE vocabulary, but its tokenizer's is Unigram.*folder of its own"):
        load(folder)
    assert (
        load(folder, tokenizer=str(tmp_path / "own")).encode("one fish") == tiny("t5").tokenizer("one fish").input_ids
    )


def test_a_bare_sentencepiece_file_whose_class_is_overruled(tmp_path, caplog, request):
    folder, text = beside(save_old_files(tmp_path, "GemmaTokenizer"), "mistral"), "The red  fish"
    assert load(folder).encode(text) == hf.AutoTokenizer.from_pretrained(folder).encode(text)
    request.getfixturevalue("no_transformers")
    assert load(folder).encode(text) == hf.GemmaTokenizer.from_pretrained(folder).encode(text)
    assert "the ids may differ" in caplog.text


def test_a_sound_file_is_never_called_damaged(tiny, tmp_path, monkeypatch, no_transformers):
    lines = (b"%s %d\n" % (base64.b64encode(bytes([byte])), byte) for byte in range(256))
    (beside(tmp_path, "llama", tokenizer_class="LlamaTokenizer") / "tokenizer.model").write_bytes(b"".join(lines))
    with pytest.raises(LoadError, match="is in tiktoken's format"):
        load(tmp_path)
    monkeypatch.setattr(builders, "_put_frame", lambda *_, **__: None.absent)
    with pytest.raises(LoadError, match=r"^samewise cannot make a GPT2Tokenizer.*AttributeError"):
        load(tiny("gpt2").name)


def test_added_tokens_that_normalize_alike_encode_the_same_at_every_load(tmp_path, caplog):
    """transformers takes the one or the other, so 8 loads would agree by chance once in 256 times."""
    theirs = hf.AutoTokenizer.from_pretrained(beside(save_old_files(tmp_path, "T5Tokenizer"), "t5"))
    theirs.add_tokens(["\n", "\t"])
    theirs.save_pretrained(tmp_path)
    line_break, tab = len(theirs) - 2, len(theirs) - 1
    expected = [line_break if token == tab else token for token in theirs("The ferry").input_ids]
    assert line_break in expected
    for backend in ["cpu", "transformers"] * 8:
        ours = load(tmp_path, backend=backend)
        assert ours.encode("The ferry") == ours.encode_batch(["The ferry"])[0] == expected
    assert r"added tokens ['\n', '\t'] as ' '" in caplog.text


def test_the_dropout_of_merges_is_off(tiny, tmp_path, caplog):
    model, text = tiny("gpt2").copy(tmp_path), "the red fish " * 20
    pipeline = model.tokenizer.backend_tokenizer
    expected = pipeline.encode(text).ids
    pipeline.model.dropout = 0.5
    pipeline.save(str(model.name / "tokenizer.json"))
    edit_json(model.name / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    assert load(model.name).encode(text) == expected != pipeline.encode(text).ids
    assert "drops merges at random" in caplog.text


@pytest.mark.parametrize("family", ["m2m_100", "marian"])
@pytest.mark.parametrize("role", ["eos_token", "unk_token"])
def test_a_table_without_a_token_that_it_needs_is_refused(tiny, tmp_path, family, role):
    folder = tiny(family).copy(tmp_path).name
    edit_json(folder / "tokenizer_config.json", **{role: ""})
    with pytest.raises(LoadError, match=rf"tokenizer_config\.json.*no {role}"):
        LLM(folder)
