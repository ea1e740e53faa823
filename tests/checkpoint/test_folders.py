"""Folders as people have them, good and bad."""

import json

import pytest
import torch
import transformers as hf

from samewise import LLM, LoadError
from tests.support.models import Model, edit_json, edit_tensors

PROMPT = "one fish two fish red fish"


def test_a_trainers_folder_loads_without_its_truncation_and_padding(tiny, tmp_path):
    original = Model(tiny("t5").name)
    rows = original.tokenizer(
        [PROMPT, "no"], text_target=["yes", "yes"], truncation=True, max_length=4, padding="max_length"
    )
    data = [{key: values[i] for key, values in rows.items()} for i in range(2)]
    arguments = hf.TrainingArguments(tmp_path, max_steps=2, save_steps=1, report_to=[], use_cpu=True, disable_tqdm=True)
    hf.Trainer(original.theirs, arguments, train_dataset=data, processing_class=original.tokenizer).train()
    with pytest.raises(LoadError, match=r"only training checkpoints.*checkpoint-2"):
        LLM(tmp_path)

    trained = Model(tmp_path / "checkpoint-2")
    assert json.loads((trained.name / "tokenizer.json").read_text())["truncation"]
    assert trained.check(PROMPT, max_new_tokens=8).prompt_token_ids == tiny("t5").tokenizer(PROMPT).input_ids
    assert trained.llm.generate("no")[0].prompt_token_ids == tiny("t5").tokenizer("no").input_ids


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def write(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def rename_weights(name):
    return lambda folder: (folder / "model.safetensors").rename(folder / name)


def configure(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (remove("config.json"), "has no config.json"),
        (remove("model.safetensors"), "has no model.safetensors"),
        (remove("model.safetensors", "tokenizer.json"), "has no model.safetensors, and no tokenizer.json"),
        (
            remove("config.json", "model.safetensors", "tokenizer.json"),
            "no config.json, and no model.*, and no tokenizer",
        ),
        (remove("tokenizer.json"), "has no tokenizer.*option `tokenizer`"),
        (cut("model.safetensors"), "model.safetensors .* is cut off"),
        (cut("tokenizer.json"), "tokenizer.json .* is cut off"),
        (cut("config.json"), "not valid JSON"),
        (cut("generation_config.json"), "not valid JSON"),
        (write("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n"), "cut off or damaged"),
        (write("config.json", b"[" * 100_000), "not valid JSON"),
        (write("config.json", b"[]"), "must hold a JSON object"),
        (rename_weights("model.bin"), "CTranslate2"),
        (rename_weights("model.Q8_0.gguf"), "GGUF"),
        (rename_weights("pytorch_model.bin"), "pickled"),
        (configure(hidden_size=48), r"has shape \[\d+, 40\], but its config.json calls for \[\d+, 48\]"),
        (
            configure(num_hidden_layers=3),
            "lacks the tensors layers.2.input_layernorm.weight, .*layers.2.mlp.down_proj.weight",
        ),
        (configure(num_hidden_layers=-1), "num_hidden_layers = -1"),
        (configure(vocab_size=1 << 24), "has shape"),
        (
            configure(model_type="no-such-family"),
            "model_type 'no-such-family', which neither samewise nor transformers",
        ),
        (configure(quantization_config={"quant_method": "hqq"}), "quantized with 'hqq'"),
        (lambda folder: edit_tensors(folder, lambda t: t.pop("lm_head.weight")), "lacks the tensor lm_head.weight"),
        (
            lambda folder: edit_tensors(folder, lambda t: t.update({"model.norm.weight": torch.ones(40).char()})),
            "type I8",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_gets_one_line(tiny, tmp_path, damage, message):
    folder = tiny("llama").copy(tmp_path).name
    damage(folder)
    with pytest.raises(LoadError, match=message) as caught:
        LLM(folder)
    assert "\n" not in str(caught.value)


def test_what_is_not_a_folder(tiny, tmp_path):
    for model, message in [
        (tmp_path / "absent", "no folder"),
        (tiny("t5").name / "config.json", "is a file"),
        ("x/y.gguf", "There is no file .* `gguf_file`"),
    ]:
        with pytest.raises(LoadError, match=message):
            LLM(model)


def test_the_tokenizer_may_come_from_elsewhere(tiny, tmp_path):
    folder = tiny("llama").copy(tmp_path).name
    remove("tokenizer.json", "tokenizer_config.json")(folder)
    tiny("llama").check(PROMPT, LLM(folder, tokenizer=tiny("llama").name), max_new_tokens=5)


def test_weights_too_large_for_float16_are_refused(tiny, tmp_path):
    folder = tiny("llama").copy(tmp_path).name
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].mul_(1e6))
    with pytest.raises(LoadError, match="too large for float16"):
        LLM(folder, dtype="float16")


@pytest.mark.parametrize("form", ["zip", "legacy", "shards"])
def test_pickled_weights(tiny, tmp_path, form):
    model = tiny("bart")
    folder, weights = model.copy(tmp_path).name, model.theirs.state_dict()
    remove("model.safetensors")(folder)
    files = {name: f"pytorch_model{f'-{i % 2}' * (form == 'shards')}.bin" for i, name in enumerate(weights)}
    for file in set(files.values()):
        part = {name: tensor for name, tensor in weights.items() if files[name] == file}
        torch.save(part, folder / file, _use_new_zipfile_serialization=form != "legacy")
    edit_json(folder / "pytorch_model.bin.index.json", weight_map=files)
    assert LLM(folder).generate(PROMPT, logprobs=1)[0].outputs == model.llm.generate(PROMPT, logprobs=1)[0].outputs


def test_a_pickle_runs_no_code(tiny, tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "touched").touch, ()

    folder = tiny("bart").copy(tmp_path).name
    remove("model.safetensors")(folder)
    torch.save({"x": Touch()}, folder / "pytorch_model.bin")
    with pytest.raises(LoadError, match="not tensors"):
        LLM(folder)
    assert not (tmp_path / "touched").exists()
