"""AWQ, GPTQ, FP8 and compressed-tensors mean the dense model with its weights dequantized in float32."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from samewise import LLM, GenerationError, InputError, LoadError, LoRARequest, _native
from tests.backends.test_cpu import runner_of
from tests.support.adapters import save_adapter
from tests.support.gguf_files import PROMPTS, SIZES, bits_of
from tests.support.models import edit_json
from tests.support.quantized_folders import save_compressed, save_fp8, save_grouped

gptq, awq = (partial(save_grouped, method=method) for method in ("gptq", "awq"))
# Each with the format that its layers keep in the exact mode, and in int8.
SCHEMES = {
    "awq": (awq, "4-bit AWQ", "4-bit AWQ"),
    "gptq": (gptq, "4-bit GPTQ", "4-bit GPTQ"),
    "gptq, short last group": (partial(gptq, group_size=64), "4-bit GPTQ", "4-bit GPTQ"),
    "gptq, g_idx": (partial(gptq, scattered=True, group_size=16), "4-bit GPTQ", "4-bit GPTQ"),
    "gptq, groups of 8": (partial(gptq, group_size=8), "4-bit GPTQ", "int8"),
    "gptq v2, 8 bits": (partial(gptq, bits=8, group_size=-1, checkpoint_format="gptq_v2"), "8-bit GPTQ", "8-bit GPTQ"),
    "gptq, 2 bits": (partial(gptq, bits=2), "2-bit GPTQ", "2-bit GPTQ"),
    "gptq, float32 scales": (partial(gptq, dtype=torch.float32), "float32", "int8"),
    "fp8 by tensor": (partial(save_fp8, block=None), "FP8", "int8"),
    "fp8 by block": (partial(save_fp8, block=[64, 64]), "FP8", "int8"),
    "W4A16": (partial(save_compressed, preset="W4A16", group_size=32), *["4-bit compressed-tensors"] * 2),
    "W4A16_ASYM": (partial(save_compressed, preset="W4A16_ASYM", group_size=32), *["4-bit compressed-tensors"] * 2),
    "W8A16": (
        partial(save_compressed, preset="W8A16", dtype=torch.float32, group_size=32, strategy="group"),
        *["8-bit compressed-tensors"] * 2,
    ),
    "W8A8": (partial(save_compressed, preset="W8A8"), *["8-bit compressed-tensors"] * 2),
    "FP8": (partial(save_compressed, preset="FP8"), "FP8", "int8"),
    "FP8_DYNAMIC": (partial(save_compressed, preset="FP8_DYNAMIC"), "FP8", "int8"),
    "FP8_BLOCK": (partial(save_compressed, preset="FP8_BLOCK", block_structure=[16, 32]), "FP8", "int8"),
}


def logprobs(llm, lora=None):
    [output] = llm.score(PROMPTS[0], PROMPTS[2], lora_request=lora)[0].outputs
    return np.array([each[token].logprob for each, token in zip(output.logprobs, output.token_ids, strict=True)])


@pytest.fixture
def llama(tiny):
    return tiny("llama", **SIZES["llama"])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_gives_the_dense_bits_on_each_instruction_set(llama, tmp_path, monkeypatch, scheme):
    save, kept, kept_in_int8 = SCHEMES[scheme]
    model = save(llama, tmp_path)
    integers = LLM(model.name, quantization="int8")
    assert set(runner_of(model.llm).storage) == {kept, "float32"}
    assert set(runner_of(integers).storage) == {kept_in_int8, "int8"}
    exact = logprobs(model.llm)
    assert 0 < np.abs(logprobs(integers) - exact).mean() < 0.15 * exact.std()
    expected, rounded = bits_of(model.dense.llm), bits_of(integers)
    for index, name in enumerate(_native.instruction_sets()):
        monkeypatch.setenv("SAMEWISE_ISA", name)
        assert bits_of(LLM(model.name), together=index % 2) == expected
        assert bits_of(LLM(model.name, quantization="int8"), together=not index % 2) == rounded
    for backend in ("cpu", "torch", "transformers"):
        model.check(PROMPTS[1], LLM(model.name, backend=backend), max_new_tokens=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_requests_adapter_leaves_the_layers_packed(llama, tmp_path, scheme):
    model = SCHEMES[scheme][0](llama, tmp_path)
    adapted = save_adapter(model.dense, tmp_path / "lora", target_modules="all-linear")
    request, integers = LoRARequest("a", 1, adapted.name), LLM(model.name, quantization="int8")
    exact = logprobs(model.llm, request)
    assert exact.tolist() == logprobs(model.dense.llm, request).tolist()
    assert np.abs(logprobs(integers, request) - exact).mean() < 0.2 * np.abs(logprobs(model.llm) - exact).mean()


@pytest.mark.parametrize(
    ("family", "sizes", "save"),
    [
        ("gpt2", SIZES["gpt2"], gptq),
        ("gpt2", SIZES["gpt2"], partial(gptq, dtype=torch.float32)),
        ("t5", SIZES["t5"], awq),
        ("qwen2", SIZES["llama"], awq),
        ("bart", {}, partial(save_fp8, block=[16, 16])),
    ],
)
def test_other_families(tiny, tmp_path, family, sizes, save):
    model = save(tiny(family, **sizes), tmp_path)
    assert bits_of(model.llm) == bits_of(model.dense.llm)


def test_a_family_without_kernels_runs_dequantized(tiny, tmp_path):
    model = awq(tiny("olmo", like="llama", **SIZES["llama"]), tmp_path)
    assert model.llm.model_info.backend == "transformers"
    model.check(PROMPTS[1], max_new_tokens=4)


def test_vllms_name_for_the_scheme_is_taken_and_updates_are_refused(llama, tmp_path, caplog):
    model = awq(llama, tmp_path)
    llm = LLM(model.name, quantization="AWQ")
    assert bits_of(llm) == bits_of(model.llm)
    assert "no effect" not in caplog.text
    with pytest.raises(InputError, match="stored as AWQ, and takes no updates"):
        llm.update_weights(model.theirs.state_dict())
    LLM(llama.name, quantization="gptq")
    assert "quantization=gptq has no effect" in caplog.text


def test_older_places_for_the_scheme(llama, tmp_path):
    model = save_compressed(llama, tmp_path, "W8A8")
    scheme = json.loads((model.name / "config.json").read_text())["quantization_config"]
    edit_json(model.name / "config.json", quantization_config=None, compression_config=scheme)
    assert bits_of(model.llm) == bits_of(model.dense.llm)
    edit_json((folder := gptq(llama, tmp_path / "gptq").name) / "config.json", quantization_config=None)
    with pytest.raises(LoadError, match=r"has quantized layers, but its config.json has no quantization_config"):
        LLM(folder)


def group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ({"load_in_8bit": True}, "'bitsandbytes'"),
        ({"group_size": 64, "bits": 4}, "a method that it does not name"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ and bits=3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "GPTQ and checkpoint_format='marlin'"),
        ({"quant_method": "awq", "version": "GEMV"}, "AWQ and version='gemv'"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "FP8 and weight_scale_semantics='inverse'"),
        (group(type="float", num_bits=4), "compressed-tensors and num_bits=4"),
        (group() | {"format": "nvfp4-pack-quantized"}, "compressed-tensors and format='nvfp4-pack-quantized'"),
        (group() | {"transform_config": {"config_groups": {}}}, "compressed-tensors and a transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "compressed-tensors, a sparsity_config"),
    ],
)
def test_a_scheme_that_is_lacking_is_refused_before_the_weights_are_needed(llama, tmp_path, config, named):
    folder = llama.copy(tmp_path).name
    (folder / "model.safetensors").unlink()
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(LoadError, match=f"is quantized with {named}.*, which samewise does not read"):
        LLM(folder)


def edit_part(model, part, edit):
    path, name = model.name / "model-1.safetensors", f"model.layers.1.mlp.up_proj.{part}"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    if (changed := edit(tensors.pop(name))) is not None:
        tensors[name] = changed.contiguous()
    path.unlink()
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("part", "edit", "message"),
    [
        ("g_idx", lambda groups: groups + 1, "its g_idx names a group that has no scale"),
        ("g_idx", lambda groups: groups[1:], r"its g_idx has the shape \[95\]"),
        ("qzeros", lambda zeros: zeros[:, :15], "it does not have 2, 4 or 8 bits"),
        ("qzeros", lambda zeros: None, "it has no qzeros"),
        ("qweight", lambda codes: codes.float(), "its qweight has the type float32"),
    ],
)
def test_parts_that_do_not_fit_are_named(llama, tmp_path, part, edit, message):
    edit_part(model := gptq(llama, tmp_path), part, edit)
    with pytest.raises(LoadError, match=f"the layer 'model.layers.1.mlp.up_proj' of .* as GPTQ: {message}"):
        LLM(model.name)


def test_a_nan_among_fp8_codes_is_not_read_as_a_number(llama, tmp_path):
    def edit(codes):
        codes.view(torch.uint8)[3, 5] = 0xFF
        return codes

    edit_part(model := save_fp8(llama, tmp_path, None), "weight", edit)
    with pytest.raises(GenerationError, match="finite"):
        model.llm.generate("one")
