"""The text model inside a model that also reads images, and the names under which tensors are published."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from samewise import LLM, InputError, LoadError, LoRARequest
from samewise.compare.judge import judge
from samewise.integrations.transformers import attach
from tests.models.test_families import assert_logprobs_match
from tests.support.adapters import save_adapter
from tests.support.models import WRAPPERS, edit_json, edit_tensors
from tests.support.weights import behaviour, trained

PROMPT = "the red fish is one"


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("gemma3", "language_model.model.layers.0.mlp.up_proj.weight"),
        ("mistral3", "language_model.model.layers.0.mlp.up_proj.weight"),
        ("gemma4", "model.language_model.layers.0.layer_scalar"),
        ("qwen3_5", "model.language_model.layers.0.linear_attn.A_log"),
        ("qwen3_moe", "model.layers.0.mlp.experts.4.up_proj.weight"),
        ("gpt_neox", "embed_out.weight"),
    ],
)
def test_the_published_names_and_a_loaded_models_both_load(tiny, tmp_path, family, name):
    model = tiny(family)
    assert name in load_file(model.name / "model.safetensors")
    folder = model.copy(tmp_path).name

    def as_held(tensors):
        tensors.clear()
        tensors.update({key: tensor.clone() for key, tensor in model.theirs.state_dict().items()})

    edit_tensors(folder, as_held)
    assert_logprobs_match(model, LLM(folder))


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrapper_takes_updates_adapters_and_attach(tiny, tmp_path, caplog, family):
    model, new = tiny(family), trained(tiny(family), tmp_path / "new")
    # PEFT has no LoRA for the layers of Gemma 4's vision model.
    targets = r".*language_model.*\.(q_proj|up_proj)" if family == "gemma4" else "all-linear"
    with LLM(model.name) as llm:
        assert llm.get_tokenizer().encode(PROMPT) == model.tokenizer(PROMPT).input_ids
        adapted = save_adapter(model, tmp_path / "lora", target_modules=targets)
        for engine, lora in ((llm, LoRARequest("a", 1, adapted.name)), (LLM(model.name, adapter=adapted.name), None)):
            [result] = engine.generate(PROMPT, max_new_tokens=6, lora_request=lora)
            assert judge(adapted.reference(PROMPT, max_new_tokens=6), result.outputs).passes
        llm.update_weights(new.theirs.named_parameters())
        llm.update_weights(dict(new.theirs.state_dict()))
        assert behaviour(llm) == behaviour(new.llm)
    call = {"input_ids": torch.tensor([[5, 6, 9]]), "max_new_tokens": 5}
    expected = model.theirs.generate(**call)
    with attach(model.theirs):
        assert model.theirs.generate(**call).equal(expected)
    assert "leaves generate to transformers" not in caplog.text


@pytest.mark.parametrize("family", WRAPPERS)
def test_compare_loads_a_wrapper(run, tiny, family):
    status, out, err = run("compare", tiny(family).name, "--prompt", PROMPT, "--max-tokens", "3", "--trace")
    assert (status, "No layer departs" in out) == (0, True), out + err


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_lora_on_stacked_experts_is_refused(tiny, tmp_path, backend):
    adapted = save_adapter(tiny("qwen3_moe"), tmp_path, target_modules="all-linear")
    with pytest.raises(LoadError, match="LoRA on stacked experts"):
        LLM(tiny("qwen3_moe").name, adapter=adapted.name, backend=backend)


def test_an_image_is_refused_by_name(tiny):
    llm, part = tiny("gemma3").llm, {"type": "image_url", "image_url": {"url": "data:,"}}
    with pytest.raises(InputError, match=r"only text.*image_url"):
        llm.chat([{"role": "user", "content": [part]}], chat_template="{{ messages }}")
    with pytest.raises(InputError, match=r"only text.*multi_modal_data"):
        llm.generate({"prompt": PROMPT, "multi_modal_data": {"image": b""}})


def test_the_end_of_a_text_may_be_named_in_the_text_config_alone(tiny, tmp_path):
    folder = tiny("qwen3_5", text_config={"eos_token_id": 9}).copy(tmp_path).name
    (folder / "generation_config.json").unlink()
    assert LLM(folder).explain().settings["eos_token_id"].value == [9]


def test_gemma4_as_published_names_its_global_heads_without_per_layer_config(tiny, tmp_path):
    original = tiny("gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1, attention_bias=True)
    model = original.copy(tmp_path)
    edit_json(model.name / "config.json", per_layer_config=None, global_head_dim=18, num_global_key_value_heads=1)
    assert_logprobs_match(model)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("gpt_neox", {"rotary_pct": 0.6, "rotary_emb_base": 200}),
        ("phi3", {"rope_scaling": {"type": "su", "short_factor": [1, 2, 3], "long_factor": [2, 4, 6]}}),
        ("smollm3", {}),
        ("ministral3", {}),
        ("gemma4_text", {}),
        ("qwen3_5_text", {}),
    ],
    ids=str,
)
def test_rope_in_its_old_spelling_or_left_to_the_defaults(tiny, tmp_path, family, keys):
    model = tiny(family).copy(tmp_path)
    config = json.loads((model.name / "config.json").read_text())
    dropped = [key for key in config if re.match("rope_|rotary" if family == "phi3" else "rope_|.*rotary", key)]
    edit_json(model.name / "config.json", **dict.fromkeys(dropped) | keys)
    assert_logprobs_match(model)
