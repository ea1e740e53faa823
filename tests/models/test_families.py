"""Each switch of each family's config, against transformers' logits."""

import random

import pytest
import torch

from samewise import LLM, LoadError
from samewise.compare.judge import scores_agree
from tests.support.effort import IS_THOROUGH
from tests.support.models import ALL_FAMILIES, FAMILIES, WRAPPERS, Model, edit_json, edit_tensors
from tests.support.requests import random_ids


def rope(kind, **parameters):
    return "llama", {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


VARIANTS = [
    *((family, {}) for family in (*ALL_FAMILIES, *WRAPPERS)),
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
    ("mt5", {"feed_forward_proj": "relu"}),
    ("umt5", {"tie_word_embeddings": False}),
    ("marian", {"share_encoder_decoder_embeddings": False, "activation_function": "swish"}),
    ("marian", {"share_encoder_decoder_embeddings": False, "tie_word_embeddings": False, "scale_embedding": False}),
    ("marian", {"d_model": 33, "encoder_attention_heads": 3}),
    ("mbart", {"scale_embedding": True, "tie_word_embeddings": False}),
    ("m2m_100", {"scale_embedding": False, "d_model": 33, "encoder_attention_heads": 1, "tie_word_embeddings": False}),
    ("pegasus", {"scale_embedding": True, "activation_function": "relu"}),
    ("mistral", {"sliding_window": None, "head_dim": 6, "tie_word_embeddings": True}),
    ("mistral", {"sliding_window": 2}),
    (
        "qwen2",
        {
            "use_sliding_window": False,
            "tie_word_embeddings": True,
            **rope("yarn", factor=4.0, original_max_position_embeddings=64)[1],
        },
    ),
    ("qwen3", {"attention_bias": True, "use_sliding_window": True, "sliding_window": 16, "max_window_layers": 0}),
    (
        "gemma3_text",
        {
            "attention_bias": True,
            "tie_word_embeddings": False,
            "query_pre_attn_scalar": 7,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
    ),
    ("gemma3_text", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    ("phi3", {"rope_scaling": None, "partial_rotary_factor": 1.0, "sliding_window": 9, "tie_word_embeddings": True}),
    ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
    ("gpt_neox", {"rotary_pct": 0.8, "rotary_emb_base": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 24, "activation_function": "gelu"}),
    ("opt", {"_remove_final_layer_norm": True, "enable_bias": False, "tie_word_embeddings": False}),
    ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None, "attention_bias": True}),
    ("smollm3", {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 9, "mlp_bias": True}),
    ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ("olmo2", {"attention_bias": True, "num_key_value_heads": 4}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "attention_bias": True}),
    ("gemma4_text", {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "layer_types": None}),
    ("qwen3_5_text", {"linear_conv_kernel_dim": 2, "linear_num_key_heads": 4, "attention_bias": True}),
    ("qwen3_5_text", {"layer_types": None, "full_attention_interval": 2, "linear_value_head_dim": 70}),
    ("qwen3_moe", {"norm_topk_prob": True, "num_experts": 19, "mlp_only_layers": [1], "head_dim": 14}),
    ("qwen3_moe", {"decoder_sparse_step": 2, "use_sliding_window": True, "sliding_window": 9}),
    ("t5gemma", {"tie_word_embeddings": False, "decoder": {"attention_bias": True, "num_hidden_layers": 3}}),
    ("longt5", {"encoder_attention_type": "local", "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("longt5", {"local_radius": 40, "global_block_size": 32}),
    ("gemma3", {"text_config": {"final_logit_softcapping": 2.0}, "tie_word_embeddings": False}),
    ("gemma4", {"image_token_id": 7, "audio_token_id": 300, "video_token_id": 301}),
    ("mistral3", {"text": "mistral", "tie_word_embeddings": False}),
    ("qwen3_5", {"text_config": {"tie_word_embeddings": True}, "tie_word_embeddings": True}),
]


def assert_logprobs_match(model, llm=None):
    config, rng = model.theirs.config, random.Random(0)
    vocab_size = config.get_text_config(decoder=True).vocab_size
    history = [7, *random_ids(rng, vocab_size, 149)]
    source = random_ids(rng, vocab_size, 141) if config.is_encoder_decoder else None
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
    # tests/backends/test_torch.py also holds every variant's logprobs against the reference.
    for backend in ("cpu", "torch") if IS_THOROUGH or not config else ("cpu",):
        with LLM(model.name, backend=backend) as llm:
            assert_logprobs_match(model, llm)
            model.check("the red fish is one", llm, max_new_tokens=30)
            model.check("the red fish is one", llm, max_new_tokens=20, num_beams=3, num_return_sequences=2)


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


def test_the_old_spelling_of_gemmas_layers(tiny, tmp_path):
    model = tiny("gemma3_text").copy(tmp_path)
    old = {"rope_theta": 300.0, "rope_local_base_freq": 50.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    edit_json(
        model.name / "config.json",
        rope_parameters=None,
        layer_types=None,
        _sliding_window_pattern=None,
        sliding_window_pattern=2,
        **old,
    )
    assert_logprobs_match(model)


@pytest.mark.parametrize("family", ["mt5", "umt5"])
def test_an_old_multilingual_t5_with_a_head_of_its_own(tiny, tmp_path, family):
    model = tiny(family).copy(tmp_path)
    edit_json(model.name / "config.json", tie_word_embeddings=False, scale_decoder_outputs=None)
    edit_tensors(
        model.name, lambda tensors: tensors.update({"lm_head.weight": torch.randn_like(tensors["shared.weight"]) / 4})
    )
    assert_logprobs_match(model)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_m2m100s_padding_token_has_no_position(tiny, backend):
    model = tiny("m2m_100")
    with LLM(model.name, backend=backend) as llm:
        model.check([7, 1, 8, 1, 1, 9, 2], llm, max_new_tokens=9, num_beams=2, forced_bos_token_id=1)
        [_, beside] = llm.generate([[1, 1, 5], [7, 1, 8]], logprobs=0)
        assert beside.outputs[0].token_ids == model.check([7, 1, 8], llm, max_new_tokens=30).outputs[0].token_ids


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("opt", {"layer_norm_elementwise_affine": False}),
        ("longt5", {"global_block_size": 3}),
        ("gemma4_text", {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 8}),
    ],
    ids=str,
)
def test_a_switch_that_the_kernels_lack_goes_to_transformers(tiny, caplog, family, config):
    model, key = tiny(family, **config), next(iter(config))
    llm = LLM(model.name)
    assert (llm.model_info.backend, f"with {key}=" in caplog.text) == ("transformers", True)
    model.check("the red fish is one", llm, max_new_tokens=5)
    with pytest.raises(LoadError, match=key):
        LLM(model.name, backend="cpu")
