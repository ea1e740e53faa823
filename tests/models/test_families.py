"""Each switch of each family's config, against transformers' logits."""

import random

import pytest
import torch

from samewise import LLM, LoadError
from samewise.compare.judge import scores_agree
from tests.support.models import FAMILIES, Model, edit_json, edit_tensors
from tests.support.requests import random_ids


def rope(kind, **parameters):
    return "llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


VARIANTS = [
    *((family, {}) for family in FAMILIES),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}),
    (
        "t5",
        {"feed_forward_proj": "gated-silu", "relative_attention_num_buckets": 8, "relative_attention_max_distance": 20},
    ),
    ("t5", {"feed_forward_proj": "gelu", "d_kv": 33, "d_model": 64}),
    ("bart", {"scale_embedding": True, "activation_function": "relu", "encoder_layers": 1}),
    ("bart", {"tie_word_embeddings": False}),
    ("gpt2", {"scale_attn_weights": False, "n_inner": 37, "activation_function": "gelu"}),
    ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 34}),
    ("llama", {"num_key_value_heads": 1, "num_attention_heads": 10, "head_dim": 8}),
    rope("linear", factor=2.0),
    rope("dynamic", factor=2.0),
    rope("yarn", factor=4.0, original_max_position_embeddings=64),
    rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    rope(
        "longrope", short_factor=[1.0, 1.1, 1.5, 2.0, 3.0], long_factor=[4.0] * 5, original_max_position_embeddings=200
    ),
    rope("proportional", partial_rotary_factor=0.5),
]


def assert_logprobs_match(model, llm=None):
    config, rng = model.theirs.config, random.Random(0)
    history = random_ids(rng, config.vocab_size, 150)
    source = random_ids(rng, config.vocab_size, 141) if config.is_encoder_decoder else None
    prompt = {"encoder_prompt": source, "decoder_prompt": history} if source else history
    [result] = (llm or model.llm).generate([prompt], max_tokens=0, prompt_logprobs=3)
    expected = model.logprobs(result.decoder_prompt_token_ids or history, source)
    assert result.prompt_logprobs[0] is None
    assert len(result.prompt_logprobs) == len(expected)
    for entries, row in zip(result.prompt_logprobs[1:], expected, strict=False):
        assert all(scores_agree(entry.logprob, float(row[token])) for token, entry in entries.items())


@pytest.mark.parametrize(("family", "config"), VARIANTS, ids=str)
def test_a_variant_gives_the_reference(tiny, family, config):
    model = tiny(family, **config)
    assert_logprobs_match(model)
    model.check("the red fish is one", max_new_tokens=20)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_dtype_rounds_the_weights_and_nothing_else(tiny, tmp_path, family, dtype):
    original, rounded = tiny(family), tiny(family).copy(tmp_path)
    edit_tensors(
        rounded.name, lambda tensors: tensors.update({k: v.to(getattr(torch, dtype)) for k, v in tensors.items()})
    )
    assert_logprobs_match(rounded)
    assert_logprobs_match(rounded, LLM(original.name, dtype=dtype))
    assert_logprobs_match(rounded, LLM(rounded.name, dtype="float32"))


def test_an_old_t5_config_with_a_head_of_its_own(tiny, tmp_path):
    model = tiny("t5", feed_forward_proj="gated-gelu").copy(tmp_path)
    edit_json(
        model.name / "config.json",
        tie_word_embeddings=False,
        scale_decoder_outputs=None,
        dense_act_fn=None,
        is_gated_act=None,
    )
    edit_tensors(
        model.name, lambda tensors: tensors.update({"lm_head.weight": torch.randn_like(tensors["shared.weight"]) / 4})
    )
    assert_logprobs_match(model)


def test_the_old_spelling_of_rope(tiny, tmp_path):
    model = tiny("llama").copy(tmp_path)
    edit_json(
        model.name / "config.json",
        rope_parameters=None,
        rope_theta=300.0,
        rope_scaling={"type": "linear", "factor": 3.0},
    )
    assert_logprobs_match(model)


def test_bart_without_a_logits_bias(tiny, tmp_path):
    model = tiny("bart").copy(tmp_path)
    edit_tensors(model.name, lambda tensors: tensors.pop("final_logits_bias"))
    assert_logprobs_match(model)


def test_a_sharded_checkpoint(tiny, tmp_path):
    model = tiny("llama")
    model.theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    model.tokenizer.save_pretrained(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert_logprobs_match(Model(tmp_path))
    min(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(LoadError, match="has no model-00001"):
        LLM(tmp_path)
