"""Quantized safetensors checkpoints, each with the dense model that it means."""

import copy
import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.gguf_files import with_weights
from tests.support.models import Model, edit_json


def _linear_layers(network):
    modules = network.named_modules()
    return {name: each for name, each in modules if type(each).__name__ in ("Linear", "Conv1D") and name != "lm_head"}


def _save(model, folder, tensors, weights, config):
    """`tensors` take the place of the `weights`, in two shards that part each layer."""
    folder = Path(shutil.copytree(model.name, folder / "quantized"))
    kept = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items() if name not in weights}
    (folder / "model.safetensors").unlink()
    tensors = kept | {name: each.contiguous() for name, each in tensors.items()}
    shards = {name: f"model-{1 + ('scale' in name)}.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in tensors if shards[name] == shard}, folder / shard)
    edit_json(folder / "model.safetensors.index.json", weight_map=shards)
    edit_json(folder / "config.json", quantization_config=config)
    result = Model(folder)
    result.dense = with_weights(model, folder.with_name("dense"), weights)
    result.theirs, result.tokenizer = result.dense.theirs, model.tokenizer
    return result


def _words(values, bits, order=None):
    """Along the last axis."""
    fields = values.reshape(len(values), -1, 32 // bits)[..., order or slice(None)]
    return (fields.astype(np.int64) << np.arange(0, 32, bits)).sum(-1).astype(np.uint32)


def save_grouped(model, folder, method, bits=4, group_size=32, scattered=False, dtype=torch.float16, **config):
    """GPTQ or AWQ, with random codes."""
    rng, tensors, weights = np.random.default_rng(0), {}, {}
    for name, module in _linear_layers(model.theirs).items():
        is_conv = type(module).__name__ == "Conv1D"
        inputs, outputs = module.weight.shape if is_conv else module.weight.T.shape
        groups = np.arange(inputs) // (inputs if group_size == -1 else group_size)
        groups = rng.permutation(groups) if scattered else groups
        codes, zeros = (rng.integers(0, 1 << bits, (rows, outputs)) for rows in (inputs, groups.max() + 1))
        scales = torch.tensor(rng.uniform(0.1, 0.4, zeros.shape) / (1 << bits)).to(dtype)
        weight = torch.tensor(codes - zeros[groups]).float() * scales.float()[groups]
        weights[f"{name}.weight"] = weight if is_conv else weight.T
        if method == "awq":
            parts = {
                key: _words(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for key, each in (("qweight", codes), ("qzeros", zeros))
            }
        else:
            ones = _words(np.ones_like(zeros), bits) * (config.get("checkpoint_format") != "gptq_v2")
            parts = {"qweight": _words(codes.T, bits).T, "qzeros": _words(zeros, bits) - ones}
            parts["g_idx"] = groups.astype(np.int32)
        tensors |= {f"{name}.{key}": torch.tensor(each.view(np.int32)) for key, each in parts.items()}
        tensors[f"{name}.scales"] = scales
    config |= {"quant_method": method, "bits": bits, "group_size": group_size}
    return _save(model, folder, tensors, weights, config)


def save_fp8(model, folder, block):
    """`block` is the outputs and inputs that share a scale, or None for the whole tensor."""
    torch.manual_seed(0)
    tensors, weights = {}, {}
    for name, module in _linear_layers(model.theirs).items():
        shape = module.weight.shape
        finite = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8)
        codes = finite[torch.randint(len(finite), shape)].view(torch.float8_e4m3fn)
        rows, columns = (torch.arange(length) // size for length, size in zip(shape, block or shape, strict=True))
        scales = (torch.rand(rows[-1] + 1, columns[-1] + 1) + 1) / 1000
        weights[f"{name}.weight"] = codes.float() * scales[rows][:, columns]
        tensors[f"{name}.weight"] = codes
        tensors[f"{name}.weight_scale_inv" if block else f"{name}.weight_scale"] = scales if block else scales[0, 0]
    return _save(model, folder, tensors, weights, {"quant_method": "fp8", "weight_block_size": block})


def save_compressed(model, folder, preset, dtype=torch.bfloat16, **changes):
    """Quantized, written and dequantized by compressed-tensors. `changes` are to the preset's weights."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize

    network, scheme = copy.deepcopy(model.theirs).to(dtype), quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = quantization.QuantizationArgs(**scheme.weights.model_dump() | changes)
    config = quantization.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(network, config)
    torch.manual_seed(0)
    weights, layers = {}, _linear_layers(network)
    for name, module in layers.items():
        steps = 448 if scheme.weights.type == "float" else 1 << scheme.weights.num_bits - 1
        scales = module.weight_scale.data.uniform_(0.5 / steps, 1 / steps)
        if (zeros := getattr(module, "weight_zero_point", None)) is not None and not scheme.weights.symmetric:
            zeros.data.random_(-3, 4)
        codes = quantize(module.weight, scales, zeros, scheme.weights, scheme.weights.pytorch_dtype())
        weights[f"{name}.weight"] = dequantize(codes, scales.float(), zeros, scheme.weights, torch.float32)
    compressor = ModelCompressor.from_pretrained_model(network)
    compressor.compress_model(network)
    network.config.save_pretrained(folder)
    compressor.update_config(folder)
    tensors = {name: each for name, each in network.state_dict().items() if name.rpartition(".")[0] in layers}
    return _save(
        model, folder, tensors, weights, json.loads((folder / "config.json").read_text())["quantization_config"]
    )
