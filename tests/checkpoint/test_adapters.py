"""Against PEFT's own model, unmerged."""

import copy

import peft
import pytest
import torch

from samewise import LLM, InputError, LoadError
from tests.models.test_families import assert_logprobs_match
from tests.support.models import Model, edit_json
from tests.support.weights import behaviour

pytestmark = pytest.mark.filterwarnings("ignore")


def adapted(base, folder, safe=True, **config):
    torch.manual_seed(0)
    network = peft.get_peft_model(copy.deepcopy(base.theirs), peft.LoraConfig(r=3, **config)).eval()
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += torch.randn_like(parameter) / 10 * parameter.requires_grad
    network.save_pretrained(folder, safe_serialization=safe)
    model = Model(folder)
    model.theirs = network
    return model


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("t5", {}),
        ("t5", {"target_modules": ["wi", "lm_head"], "use_rslora": True, "safe": False}),
        ("bart", {"bias": "all", "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte"], "modules_to_save": ["ln_f"]}),
        ("gpt2", {"use_dora": True}),
        (
            "llama",
            {
                "target_modules": "all-linear",
                "use_dora": True,
                "rank_pattern": {"k_proj": 5},
                "alpha_pattern": {"1.mlp.up_proj": 30},
            },
        ),
        ("qwen2", {"target_modules": ["v_proj", "embed_tokens"], "bias": "lora_only"}),
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logprobs(tiny, tmp_path, family, config):
    model = adapted(tiny(family), tmp_path, **config)
    assert behaviour(model.llm) == behaviour(LLM(tiny(family).name, adapter=tmp_path)) != behaviour(tiny(family).llm)
    assert_logprobs_match(model)
    assert_logprobs_match(model, LLM(tmp_path, backend="torch"))
    model.llm.update_weights(tiny(family).theirs.state_dict())
    assert behaviour(model.llm) == behaviour(tiny(family).llm)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "merge_and_unload"),
        ({"lora_alpha": "x"}, "cannot be used"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "is for '/no/such/folder'.* `adapter`"),
    ],
)
def test_an_adapter_that_cannot_be_merged(tiny, tmp_path, changes, message):
    adapted(tiny("llama"), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(LoadError, match=message):
        LLM(tmp_path)


def test_an_adapter_for_another_model(tiny, tmp_path):
    adapted(tiny("llama"), tmp_path)
    for model, message in ((tiny("gpt2"), "does not have"), (tiny("qwen3"), "does not fit")):
        with pytest.raises(LoadError, match=message):
            LLM(model.name, adapter=tmp_path)
    with pytest.raises(InputError, match="takes no adapter"):
        LLM(tmp_path, backend="transformers")


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_an_adapter_may_have_added_tokens(tiny, tmp_path, family):
    base = Model(tiny(family).name)
    base.theirs.resize_token_embeddings(size := base.theirs.config.vocab_size + 6, mean_resizing=False)
    model = adapted(base, tmp_path, modules_to_save=["embed_tokens", "wte", "lm_head"])
    ids = [size - 1, 5, size - 2]
    [result] = LLM(tiny(family).name, adapter=str(tmp_path)).generate([ids], max_tokens=1, logprobs=0)
    assert result.outputs[0].cumulative_logprob == pytest.approx(float(model.logprobs(ids)[-1].max()), abs=1e-4)
