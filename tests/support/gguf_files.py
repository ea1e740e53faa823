"""GGUF files that the gguf package writes from a transformers model, arranged as llama.cpp's converter does it."""

import base64
import json
import shutil
import zlib
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind

from tests.support.models import Model

PACKED_KINDS = ("Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS")
# Rows in whole blocks of 32, but not of the kernels' 64.
SIZES = {
    "llama": {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 4, "head_dim": 24},
    "gpt2": {"n_embd": 96},
    "t5": {"d_model": 96, "d_kv": 32, "d_ff": 160},
}
# Rows in whole blocks of 256, which the K types need.
WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}

_ARCHITECTURES = {"gemma3_text": "gemma3", "mistral": "llama", "mt5": "t5", "umt5": "t5"}
# The package cannot quantize to these. Where a block has its float16 scales, and a size that gives weights near 0.1.
_RANDOM = {
    "Q2_K": ((80, 82), 6e-3),
    "Q4_K": ((0, 2), 3e-4),
    "Q5_K": ((0, 2), 2e-4),
    "Q6_K": ((208,), 8e-5),
    "IQ4_NL": ((0,), 2e-3),
    "IQ4_XS": ((0,), 8e-5),
}


def quantize(array, kind, seed=0):
    if kind not in _RANDOM:
        return gguf.quantize(array, Kind[kind])
    rng, (weights, size) = np.random.default_rng(seed), gguf.GGML_QUANT_SIZES[Kind[kind]]
    blocks, (places, scale) = rng.integers(0, 256, (array.size // weights, size), np.uint8), _RANDOM[kind]
    signs = rng.choice([-1, 1], (len(blocks), 1))
    for place, factor in zip(places, (1, 8), strict=False):
        scales = signs * rng.uniform(0.5, 1.5, signs.shape) * scale * factor
        blocks[:, place : place + 2] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(len(array), -1)


def _write_sizes(writer, config):
    heads = config.num_attention_heads
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(getattr(config, "max_position_embeddings", 512))
    writer.add_embedding_length(config.hidden_size)
    writer.add_head_count(heads)
    if config.model_type == "gpt2":
        writer.add_feed_forward_length(4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
        return
    head_size = getattr(config, "d_kv", None) or getattr(config, "head_dim", None) or config.hidden_size // heads
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    if config.is_encoder_decoder:
        writer.add_feed_forward_length(config.d_ff)
        writer.add_uint32("t5.decoder_block_count", config.num_decoder_layers)
        writer.add_layer_norm_rms_eps(config.layer_norm_epsilon)
        writer.add_relative_attn_buckets_count(config.relative_attention_num_buckets)
        writer.add_decoder_start_token_id(config.decoder_start_token_id)
        return
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if config.model_type == "gemma3_text":
        writer.add_sliding_window(config.sliding_window)


def write_vocabulary(writer, tokenizer, size, pre="gpt-2"):
    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    model, added = stored["model"], tokenizer.added_tokens_decoder
    kind = "t5" if model["type"] == "Unigram" else "llama" if model["byte_fallback"] else "gpt2"
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))

    def type_of(number, text):
        if number in added:
            return 2 if kind != "gpt2" and number == tokenizer.unk_token_id else 3 if added[number].special else 4
        return 6 if kind == "llama" and text.startswith("<0x") else 1

    if kind == "t5" and "<extra_id_99>" in tokens:
        tokens = tokens[:-100]  # The converter reads the SentencePiece file, which lacks them.
    padding = range(len(tokens), size)
    writer.add_tokenizer_model(kind)
    writer.add_token_list([*tokens, *(f"[PAD{number}]" for number in padding)])
    writer.add_token_types([type_of(*each) for each in enumerate(tokens)] + [5] * len(padding))
    if kind == "gpt2":
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    else:
        scores = [score for _, score in model["vocab"]] if kind == "t5" else [-float(i) for i in range(len(tokens))]
        writer.add_token_scores(scores[: len(tokens)] + [-1e4] * len(padding))
        writer.add_add_space_prefix(type(tokenizer).__name__ != "GemmaTokenizer")
    if charsmap := (stored["normalizer"] or {}).get("precompiled_charsmap"):
        writer.add_precompiled_charsmap(base64.b64decode(charsmap))
    for role in ("bos", "eos", "unk", "pad"):
        if (number := getattr(tokenizer, f"{role}_token_id")) is not None:
            getattr(writer, f"add_{role}_token_id")(number)
    writer.add_add_bos_token(tokenizer("a").input_ids[0] == tokenizer.bos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _pair_halves(array, heads, undo=False):
    shape = (heads, -1, 2) if undo else (heads, 2, -1)
    return array.reshape(*shape, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)


def save_gguf(model, folder, kinds="Q8_0", edit=None, name="model.gguf", pre="gpt-2", **writer_options):
    """Returns the file's model, whose reference and `dense` folder have the weights that the gguf package dequantizes.

    `kinds` is a type, or a function of a matrix's name in the file. `edit` gets the writer before the tensors do.
    """
    network = model.theirs
    config, path = network.config, Path(folder) / name
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    _write_sizes(writer, config)
    write_vocabulary(writer, model.tokenizer, config.vocab_size, pre)
    if edit:
        edit(writer)
    [number] = (key for key, text in gguf.MODEL_ARCH_NAMES.items() if text == architecture)
    names, dequantized = gguf.get_tensor_name_map(number, 16), {}
    for key, tensor in network.named_parameters():
        own, array = names.get_name(key, try_suffixes=[".weight", ".bias"]), tensor.detach().numpy()
        heads = architecture == "llama" and {"q": config.num_attention_heads, "k": config.num_key_value_heads}
        heads = heads and heads.get(key.split(".")[-2].removesuffix("_proj"))
        is_conv = architecture == "gpt2" and ".c_" in key
        shift = architecture == "gemma3" and key.endswith("norm.weight")
        array = np.ascontiguousarray(_pair_halves(array, heads) if heads else array.T if is_conv else array + shift)
        is_matrix = array.ndim == 2 and "rel_b" not in own
        kind = "F32" if not is_matrix else kinds(own) if callable(kinds) else kinds
        stored = quantize(array, kind, zlib.crc32(own.encode()))
        writer.add_tensor(own, stored, raw_dtype=Kind[kind])
        array = gguf.dequantize(stored, Kind[kind])
        array = _pair_halves(array, heads, undo=True) if heads else array.T if is_conv else array - shift
        dequantized[key] = torch.tensor(np.ascontiguousarray(array))
    finish(writer)
    result = Model(writer.format_shard_names(path)[0])
    result.dense = with_weights(model, Path(folder) / f"dense-{path.stem}", dequantized)
    result.theirs, result.tokenizer = result.dense.theirs, model.tokenizer
    return result


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def with_weights(model, folder, weights):
    dense = Model(Path(shutil.copytree(model.name, folder)))
    with torch.no_grad():
        for key, tensor in dense.theirs.named_parameters():
            tensor.copy_(weights.get(key, tensor))
    (folder / "model.safetensors").unlink()
    dense.theirs.save_pretrained(folder)
    return dense


PROMPTS = ["one", "the red fish and one two is", "the fish is red, yes? " * 14]


def bits_of(llm, together=True):
    """Steps of one row, a few and over a hundred, with the whole distribution at each token."""
    settings = {"max_tokens": 4, "ignore_eos": True, "logprobs": 40, "generation_config": "none"}
    if not llm.model_info.is_encoder_decoder:
        settings["prompt_logprobs"] = 2
    calls = [PROMPTS] if together else [[prompt] for prompt in PROMPTS]
    return [(result.prompt_logprobs, result.outputs) for call in calls for result in llm.generate(call, **settings)]
