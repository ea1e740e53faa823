"""Finding a GGUF model, what its header says, and the errors for a file that is wrong."""

import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import transformers as hf

from samewise import LLM, InputError, LoadError, pipeline
from samewise.checkpoint import locate
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.options import read_options
from tests.checkpoint.test_hub import hub  # noqa: F401 (a fixture)
from tests.support.gguf_files import SIZES, bits_of, finish, save_gguf, write_vocabulary
from tests.support.models import SMOL, T5

TEXTS = [
    "Die Fähre fährt um 12.00 Uhr ab – für 1234567 €.",
    "def f(x):\n    if x  >  10:\n\t\treturn  42  # don't\r\n\n\n",
    "👩‍👩‍👧 🦉é é ﬁ Ｈello 渡船 паром",
    "  leading, and trailing  ",
    "<|im_start|>user\nHi<|im_end|> </s><s> <extra_id_0> a<extra_id_99><pad><unk>",
    "",
]


@pytest.fixture(scope="module")
def small(tiny, tmp_path_factory):
    return save_gguf(tiny("llama", **SIZES["llama"]), tmp_path_factory.mktemp("small"))


def copies(model, folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(model.name, folder / name)
    return folder


@pytest.mark.parametrize(
    ("suffix", "options", "chosen"),
    [
        (":Q4_K_M", {}, "m-Q4_K_M.gguf"),
        (":q4_k", {}, "m.q4_k.GGUF"),
        (":F16", {}, "m-f16.gguf"),
        (":Q4_K_XL", {}, "m-UD-Q4_K_XL.gguf"),
        ("", {"gguf_file": "m-BF16.gguf"}, "m-BF16.gguf"),
        ("", {"gguf_file": "inner/n.gguf"}, "n.gguf"),
        ("/sha256-0a", {}, "sha256-0a"),
        (":Q6_K", {}, "m-imatrix-Q6_K.gguf"),
    ],
)
def test_each_way_to_name_a_file(small, tmp_path, suffix, options, chosen):
    names = "m-Q4_K_M.gguf m.q4_k.GGUF m-f16.gguf m-BF16.gguf m-UD-Q4_K_XL.gguf mmproj-F16.gguf inner/n.gguf sha256-0a"
    names += " Q6_K/m-imatrix-Q6_K.gguf ._m-Q4_K_M.gguf"
    files = locate(f"{copies(small, tmp_path, *names.split())}{suffix}", **options)
    assert files.source_of("generation_config.json") == chosen


def test_a_folder_with_one_file_needs_no_choice_unless_it_has_other_weights(small, tmp_path):
    (copies(small, tmp_path / "only", "m.gguf") / "config.json").write_text('{"model_type": "llama"}')
    assert bits_of(LLM(tmp_path / "only", quantization="gguf", load_format="gguf")) == bits_of(small.llm)
    both = copies(small, small.dense.copy(tmp_path).name, "m.gguf")
    assert ModelSpec(both, read_options({})).checkpoint.quantized_format is None


@pytest.mark.parametrize(
    ("suffix", "options", "error", "message"),
    [
        ("", {}, LoadError, r"has 2 GGUF models. Choose one, as in .*:Q4_K_M. It has Q4_K_M, Q8_0\."),
        (":8_0", {}, LoadError, "has no GGUF model in '8_0'"),
        (":Q8_0", {"adapter": "lora.gguf"}, LoadError, "reads no GGUF adapters"),
        (":Q5_0", {}, LoadError, "has no GGUF model in 'Q5_0'. Choose one"),
        ("", {"gguf_file": "x.gguf"}, LoadError, "has no file 'x.gguf'. It has m-Q4_K_M.gguf, m-Q8_0.gguf"),
        (":Q8_0", {"gguf_file": "m-Q8_0.gguf"}, InputError, "names its GGUF file twice"),
        ("/absent.gguf", {}, LoadError, "There is no file"),
        ("/m-Q8_0.gguf", {"revision": "main"}, InputError, "is a file, which has no revisions"),
    ],
)
def test_a_choice_that_is_unclear_lists_the_files(small, tmp_path, suffix, options, error, message):
    with pytest.raises(error, match=message):
        LLM(f"{copies(small, tmp_path, 'm-Q4_K_M.gguf', 'm-Q8_0.gguf')}{suffix}", **options)


def test_split_files(small, tiny, tmp_path):
    split = save_gguf(tiny("llama", **SIZES["llama"]), tmp_path, split_max_tensors=8)
    first, second, third = sorted(tmp_path.glob("*.gguf"))
    for name in (first, third, tmp_path):
        assert bits_of(LLM(name)) == bits_of(small.llm)
    with pytest.raises(LoadError, match="is a part of a model in 3 files"):
        LLM(shutil.copy(first, tmp_path / "renamed.gguf"))
    shutil.copy(third, second)
    with pytest.raises(LoadError, match="its parts are not those of one model"):
        LLM(split.name)
    second.unlink()
    with pytest.raises(LoadError, match=f"has no {second.name}, which is one of the model's 3 parts"):
        LLM(split.name)


def test_from_the_hub_only_the_chosen_file_downloads_and_it_then_works_offline(hub, small, tmp_path):  # noqa: F811
    hub.others["files"] = copies(small, tmp_path / "files", "m-Q4_K_M.gguf", "m-Q8_0.gguf")
    expected = small.llm.generate("one", max_tokens=3)[0].outputs[0].text
    for environment in ({}, {"HF_HUB_OFFLINE": "1"}):
        done = hub.run("generate", "org/files:q8_0", "one", "--max-tokens", "3", **environment)
        assert expected.strip() in done.stdout, done.stderr
    assert "The cache has no GGUF file 'Q4_K_M'" in hub.run("explain", "org/files:Q4_K_M", HF_HUB_OFFLINE="1").stderr
    assert set(hub.fetched) == {"m-Q8_0.gguf"}


def test_the_settings_come_from_the_file_and_name_it(tiny, tmp_path):
    original = tiny("gpt2", **SIZES["gpt2"]).copy(tmp_path)
    original.tokenizer.add_special_tokens({"extra_special_tokens": ["<|eot_id|>", "<|start|>"]})
    original.tokenizer.chat_template = "{% for m in messages %}<|start|>{{ m.content }}<|eot_id|>{% endfor %}"

    def edit(writer):
        writer.add_sampling_temp(0.7)
        writer.add_sampling_top_p(0.9)

    llm = save_gguf(original, tmp_path, edit=edit, name="chatty.gguf").llm
    settings, end, start = llm.explain().settings, *original.tokenizer("<|eot_id|><|start|>").input_ids
    assert [settings[name].value for name in ("do_sample", "temperature", "top_p")] == [True, 0.7, 0.9]
    assert list(settings["eos_token_id"].value) == [0, end]
    assert "chatty.gguf" in str(llm.explain())
    assert llm.tokenize_chat([{"role": "user", "content": "!"}]) == [start, 1, end]


@pytest.mark.parametrize(("name", "pre"), [(SMOL, "smollm"), (T5, None), ("llama", None), ("qwen2", "qwen2")])
def test_the_tokenizer_is_the_originals(tiny, tmp_path, name, pre):
    original = hf.AutoTokenizer.from_pretrained(name if "/" in name else tiny(name).name)
    writer, size = gguf.GGUFWriter(tmp_path / "words.gguf", "llama"), len(original) + 28
    write_vocabulary(writer, original, size, pre)
    for key in ("embedding_length", "feed_forward_length", "block_count", "context_length", "attention.head_count"):
        writer.add_uint32(f"llama.{key}", 2)
    writer.add_tensor("token_embd.weight", np.zeros((size, 2), np.float16))
    finish(writer)
    ours = LLM(tiny("llama").name, tokenizer=str(tmp_path / "words.gguf"))._spec.tokenizer
    assert ours.get_vocab() == original.get_vocab()
    for text in TEXTS:
        assert ours.encode(text) == (ids := original(text).input_ids)
        for skips in (False, True):
            assert ours.decode(ids, skip_special_tokens=skips) == original.decode(ids, skip_special_tokens=skips)


def test_a_pad_id_leaves_an_ordinary_token_ordinary(tiny, tmp_path):
    original = tiny("gpt2", **SIZES["gpt2"])
    [pad] = original.tokenizer("e").input_ids
    tokenizer = save_gguf(original, tmp_path, edit=lambda writer: writer.add_pad_token_id(pad)).llm.get_tokenizer()
    assert tokenizer.encode("e the red") == (ids := original.tokenizer("e the red").input_ids)
    assert tokenizer.decode(ids, skip_special_tokens=True) == "e the red"


def test_a_pipeline_says_that_the_file_has_no_tasks(tiny, tmp_path, caplog):
    name = str(save_gguf(tiny("t5", **SIZES["t5"]), tmp_path).name)
    pipeline("translation_en_to_fr", name, prefix="translate English to French: ")
    assert "task_specific_params" not in caplog.text
    pipeline("translation_en_to_fr", name)
    assert "has no task_specific_params" in caplog.text


def test_explain_names_the_file(small, run):
    assert "model.gguf" in run("explain", small.name.parent)[1]


def test_an_unknown_tokenizer_is_refused_until_the_original_is_named(tiny, tmp_path):
    original = tiny("gpt2", **SIZES["gpt2"])
    model = save_gguf(original, tmp_path, pre="viking")
    with pytest.raises(LoadError, match=r"by the rule 'viking', which samewise lacks. Name .* `tokenizer`"):
        LLM(model.name)
    assert bits_of(LLM(model.name, tokenizer=str(original.name))) == bits_of(model.dense.llm)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda w: w.add_string("general.architecture", "mamba"), "architecture 'mamba', and from GGUF samewise runs"),
        (lambda w: w.add_expert_count(8), "has llama.expert_count=8"),
        (lambda w: w.add_rope_dimension_count(12), "has llama.rope.dimension_count=12"),
        (lambda w: w.add_tensor("blk.0.attn_sinks.weight", np.ones(4, "f")), "the tensor 'blk.0.attn_sinks.weight'"),
        (lambda w: w.add_tensor("blk.1.attn_norm.bias", np.ones(96, "f")), "layers.1.input_layernorm.bias, for which"),
        (lambda w: w.add_block_count(3), "lacks the tensors layers.2.* which its header calls for"),
        (lambda w: w.add_feed_forward_length(1 << 24), r"its header calls for \[16777216, 96\]"),
        (lambda w: w.add_head_count_kv(3), "The header of .* cannot be used"),
        (lambda w: w.add_token_types([1]), "does not have a number for each token"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_by_name(tiny, tmp_path, edit, message):
    with pytest.raises(LoadError, match=message):
        LLM(save_gguf(tiny("llama", **SIZES["llama"]), tmp_path, edit=edit).name)


def put(at, code, value):
    return lambda data: data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


def in_first_tensor(offset, code, value):
    return lambda data: put(data.index(b"token_embd.weight") + 17 + offset, code, value)(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1000], "cut off or damaged .it has .* bytes, but the tensor 'output.weight' ends at"),
        (lambda data: data[:100], "its header goes on past its 100 bytes"),
        (lambda data: b"version https://git-lfs", "it does not start as a GGUF file does"),
        (put(4, "<I", 1), "has version 1 of GGUF"),
        (put(4, ">I", 3), "big-endian"),
        (put(8, "<Q", 1 << 60), "claims 1152921504606846976 tensors, and the limit is 65536"),
        (put(24, "<Q", 1 << 62), "its header goes on past"),
        (in_first_tensor(0, "<I", 99), "claims 99 dimensions"),
        (in_first_tensor(4, "<Q", 95), r"cannot have the shape \[\d+, 95\] in Q8_0"),
        (in_first_tensor(12, "<Q", 1 << 50), "the tensor 'token_embd.weight' ends at"),
        (in_first_tensor(20, "<I", 999), "in type 999, which the gguf package does not know"),
        (in_first_tensor(24, "<Q", 64), "overlaps another"),
    ],
)
def test_a_lying_header_is_refused(small, tmp_path, damage, message):
    (path := tmp_path / "bad.gguf").write_bytes(damage(small.name.read_bytes()))
    with pytest.raises(LoadError, match=message):
        LLM(path)


def test_it_needs_no_pytorch(small):
    script = (
        f"import sys, samewise; samewise.LLM({str(small.name)!r}).generate('one', max_tokens=2); print(*sys.modules)"
    )
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert "gguf" in modules
    assert not {"torch", "transformers"} & set(modules)
