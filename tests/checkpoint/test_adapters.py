"""Against PEFT's own model, loaded from the same files and unmerged."""

import copy
import dataclasses
import os
import random
import shutil

import peft
import pytest
import torch
import transformers as hf
from peft.tuners.lora.config import MontecloraConfig, VeloraConfig

from samewise import LLM, LoadError
from samewise.checkpoint.adapter_config import IDLE_KEYS, REFUSED_KEYS, AdapterConfig
from tests.models.test_families import assert_logprobs_match
from tests.support.adapters import load_adapter, save_adapter
from tests.support.models import Model, edit_json, edit_tensors
from tests.support.weights import behaviour

pytestmark = pytest.mark.filterwarnings("ignore")

DRAWS = int(os.environ.get("SAMEWISE_ADAPTER_DRAWS", "8"))
BASES = ("t5", "flan", "bart", "llama", "tied llama")


@pytest.fixture(scope="module")
def bases(tiny, tmp_path_factory):
    def add_copies(tensors):
        """As in the files of Flan-T5: a head of its own, and the embedding under each of its names."""
        tensors["lm_head.weight"] = tensors["shared.weight"].flip(0)
        for stack in ("encoder", "decoder"):
            tensors[f"{stack}.embed_tokens.weight"] = tensors["shared.weight"].clone()

    flan = tiny("t5").copy(tmp_path_factory.mktemp("flan"))
    edit_json(flan.name / "config.json", tie_word_embeddings=False, scale_decoder_outputs=None)
    edit_tensors(flan.name, add_copies)
    special = {"flan": flan, "tied llama": tiny("llama", tie_word_embeddings=True)}
    return lambda name: special.get(name) or tiny(name)


def draw(rng, name, size):
    """Keywords for `save_adapter`. PEFT refuses some of the mixtures."""
    is_t5, is_llama = name in ("t5", "flan"), "llama" in name
    value, output = ("v", "wo") if is_t5 else ("v_proj", "down_proj" if is_llama else "fc2")
    norm = "final_layer_norm" if is_t5 else "norm" if is_llama else "layernorm_embedding"
    by_token = ["embed_tokens", "lm_head", *["shared"] * (not is_llama)]
    others = [output, *["relative_attention_bias"] * is_t5]
    grow = rng.choice([0, 0, 3, -2])
    tokens = rng.sample(range(size + grow), 9)

    def some(names):
        return [each for each in names if rng.random() < 0.4]

    choices = {
        "target_modules": ["all-linear", rf".*\.1\..*\.{value}", [value, *some(by_token)], [value, *some(others)]],
        "modules_to_save": [some(by_token), [norm, *some(by_token)], ["0.layer.0" if is_t5 else "layers.1"]],
        "trainable_token_indices": [
            tokens,
            dict.fromkeys(some(by_token), tokens) or None,
            {each: rng.sample(tokens, 5) for each in some(by_token)} or None,
        ],
        "ensure_weight_tying": [True],
        "save_embedding_layers": [True],
    }
    rarer = {
        "bias": ["all", "lora_only"],
        "lora_bias": [True],
        "use_rslora": [True],
        "use_dora": [True],
        "lora_alpha": [1, 5.5],
        "rank_pattern": [{value: 5}, {rf"1\..*{value}": 1, "lm_head": 2}],
        "alpha_pattern": [{value: 20, "embed_tokens": 3}, {f"{output}.weight": 1}],
        "layers_to_transform": [0, [1]],
        "exclude_modules": [[output], r".*\.0\..*"],
        "target_parameters": [[f"{output}.weight"], ["lm_head.weight"]],
        "init_lora_weights": [False, "gaussian"],
        "lora_dropout": [0.5],
        "task_type": ["CAUSAL_LM" if is_llama else "SEQ_2_SEQ_LM"],
        "adapter_name": ["ferry"],
        "safe_serialization": [False],
    }
    chances = [(choices, 0.5), (rarer, 0.2)]
    drawn = {key: rng.choice(each) for group, chance in chances for key, each in group.items() if rng.random() < chance}
    return {"target_modules": [value, *some(by_token)], "grow": grow, **drawn}


@pytest.mark.parametrize("seed", range(DRAWS))
@pytest.mark.parametrize("name", BASES)
def test_whatever_peft_saves_and_loads_gives_its_logprobs(bases, tmp_path, name, seed):
    base, rng = bases(name), random.Random(f"{name} {seed}")
    for attempt in range(20):
        config = draw(rng, name, base.theirs.config.vocab_size)
        try:
            model = save_adapter(base, tmp_path / str(attempt), **config)
            last = [3, model.theirs.config.vocab_size - 1]
            sample = last, last if base.theirs.config.is_encoder_decoder else None
            expected = model.logprobs(*sample)
            break
        except (ValueError, TypeError, AttributeError, KeyError, RuntimeError):
            continue
    else:
        pytest.fail("PEFT refused every draw")
    print(config)
    backend = ("cpu", "cpu", "torch", "transformers")[seed % 4]
    if any("token_adapter.base_layer.modules_to_save" in module for module in model.trained_modules):
        refusal = "both modules_to_save and trainable_token_indices"
    elif config["grow"] > 0 and not expected.equal(load_adapter(base, model.name, config["grow"]).logprobs(*sample)):
        refusal = "lacks the other rows"  # PEFT leaves them random.
    else:
        assert_logprobs_match(model, LLM(model.name, backend=backend))
        return
    with pytest.raises(LoadError, match=refusal):
        LLM(model.name, backend=backend)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("t5", {"target_modules": ["wi", "lm_head"], "use_rslora": True, "safe_serialization": False}),
        ("t5", {"trainable_token_indices": [3, 9]}),
        ("t5", {"target_modules": ["relative_attention_bias"]}),
        ("bart", {"bias": "all", "modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj", "wte", "wpe"], "modules_to_save": ["ln_f"]}),
        ("gpt2", {"use_dora": True}),
        ("gpt2", {"target_modules": [], "target_parameters": ["c_fc.weight", "wte.weight"]}),
        ("tied llama", {"trainable_token_indices": [3, 9]}),
        ("tied llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("tied llama", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama", {"init_lora_weights": "mica"}),
        ("llama", {"init_lora_weights": "nora"}),
        ("llama", {"init_lora_weights": "orthogonal", "r": 4}),
        ("llama", {"velora_config": VeloraConfig(num_groups=4)}),
        ("llama", {"monteclora_config": MontecloraConfig()}),
        ("qwen2", {"target_modules": ["v_proj", "embed_tokens"], "bias": "lora_only"}),
        ("gemma3_text", {"target_modules": ["embed_tokens"], "use_dora": True, "modules_to_save": ["q_norm"]}),
        ("marian", {"target_modules": ["fc1"], "trainable_token_indices": [3, 9]}),
    ],
    ids=str,
)
def test_an_adapter_loads_in_both_ways_and_an_update_replaces_it(bases, tmp_path, name, config):
    base = bases(name)
    model = save_adapter(base, tmp_path, **config)
    assert behaviour(model.llm) == behaviour(LLM(base.name, adapter=tmp_path)) != behaviour(base.llm)
    assert_logprobs_match(model)
    model.llm.update_weights(base.theirs.state_dict())
    assert behaviour(model.llm) == behaviour(base.llm)


def test_an_adapter_for_a_family_that_only_transformers_has(tiny, tmp_path):
    base = tiny("stablelm", like="llama", partial_rotary_factor=0.4)
    config = {"target_modules": "all-linear", "trainable_token_indices": [3, 9], "grow": 2}
    assert_logprobs_match(save_adapter(base, tmp_path, **config))


@pytest.mark.parametrize("name", ["t5", "tied llama"])
def test_trainable_tokens_alone(bases, tmp_path, name):
    config = peft.TrainableTokensConfig(token_indices=[3, 9], init_weights=False)
    peft.get_peft_model(copy.deepcopy(bases(name).theirs), config).save_pretrained(tmp_path)
    assert_logprobs_match(load_adapter(bases(name), tmp_path))


def test_added_tokens_need_all_their_rows(bases, tmp_path, caplog):
    size = bases("llama").theirs.config.vocab_size
    config = {"grow": 2, "trainable_token_indices": [size, size + 1], "save_embedding_layers": False}
    assert_logprobs_match(save_adapter(bases("tied llama"), tmp_path / "tied", **config))
    assert "but has no tokenizer" in caplog.text
    with pytest.raises(LoadError, match=r"lm_head\.weight .* the adapter lacks the other rows"):
        LLM(save_adapter(bases("llama"), tmp_path / "untied", **config).name)


def test_every_key_of_pefts_config_has_its_place():
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert fields <= {*AdapterConfig.model_fields, *IDLE_KEYS, *REFUSED_KEYS}


@pytest.fixture(scope="module")
def plain(tiny, tmp_path_factory):
    return save_adapter(tiny("llama"), tmp_path_factory.mktemp("adapter")).name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        *(
            ({"init_lora_weights": start}, f"init_lora_weights='{start}'.*merge_and_unload")
            for start in ("pissa", "pissa_niter_4", "olora", "corda", "astra", "loftq", "lora_ga")
        ),
        *(({key: [1]}, rf"has {key}=\[1\]") for key in (*REFUSED_KEYS, "use_something_new")),
        ({"lora_alpha": "x"}, "cannot be used .lora_alpha = 'x'"),
        ({"alpha_pattern": {"(": 1}}, "cannot be used"),
        ({"r": 4}, "gives r=4 for .* have r=3"),
        ({"use_dora": True}, "use_dora=True"),
        ({"trainable_token_indices": [3]}, "no such rows"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "is for '/no/such/folder'.* `adapter`"),
    ],
    ids=str,
)
def test_an_adapter_that_cannot_be_merged(plain, tmp_path, changes, message):
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **changes)
    with pytest.raises(LoadError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"target_modules": ["q_proj"]}, "does not target model.layers.0.self_attn.v_proj"),
        ({"layers_to_transform": 0, "layers_pattern": "layers"}, "does not target model.layers.1"),
        ({"exclude_modules": r".*\.1\..*"}, "does not target model.layers.1"),
        ({"lorap_emb_lr": 1e-6}, "lorap_emb_lr"),
    ],
    ids=str,
)
def test_an_edited_config_means_what_it_does_in_peft(tiny, plain, tmp_path, caplog, changes, warning):
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", **changes)
    assert_logprobs_match(load_adapter(tiny("llama"), tmp_path))
    assert warning in caplog.text


def test_pissa_loads_once_peft_has_converted_it(tiny, tmp_path):
    base = tiny("llama")
    network = peft.get_peft_model(copy.deepcopy(base.theirs), peft.LoraConfig(r=3, init_lora_weights="pissa"))
    network.peft_config["default"].init_lora_weights = True
    network.save_pretrained(tmp_path / "start")
    network.peft_config["default"].init_lora_weights = "pissa"
    with torch.no_grad():
        for parameter in network.parameters():
            parameter *= 1 + parameter.requires_grad / 5
    network.save_pretrained(tmp_path / "end", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    model = Model(tmp_path / "end")
    model.theirs = network.eval()
    assert_logprobs_match(model)


def test_modules_that_cannot_take_an_adapter_are_named(tiny, tmp_path, caplog):
    assert_logprobs_match(save_adapter(tiny("t5"), tmp_path / "t5", target_modules=["shared", "v"]))
    assert "shared.weight, which has no effect here or in PEFT" in caplog.text
    with pytest.raises(LoadError, match=r"targets model\.\w+\.embed_positions"):
        LLM(save_adapter(tiny("bart"), tmp_path / "bart", target_modules=["embed_positions"]).name)


def test_an_adapter_for_another_model(tiny, plain):
    for model, message in ((tiny("gpt2"), "does not have"), (tiny("qwen3"), "does not fit")):
        for backend in ("cpu", "transformers"):
            with pytest.raises(LoadError, match=message):
                LLM(model.name, adapter=plain, backend=backend)


def test_the_folder_above_a_named_adapter_points_to_it(tiny, tmp_path):
    save_adapter(tiny("llama"), tmp_path, adapter_name="ferry")
    for model, options in ((tmp_path, {}), (tiny("llama").name, {"adapter": tmp_path})):
        with pytest.raises(LoadError, match=f"Give one, such as {tmp_path}/ferry"):
            LLM(model, **options)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_an_adapter_beside_a_whole_model_applies_only_when_named(tiny, plain, tmp_path, caplog, backend):
    folder = shutil.copytree(plain, tiny("llama").copy(tmp_path).name, dirs_exist_ok=True)
    assert_logprobs_match(tiny("llama"), llm := LLM(folder, backend=backend))
    assert "its adapter is not applied" in caplog.text
    assert "its adapter is not applied" in notices_of(llm)
    assert_logprobs_match(load_adapter(tiny("llama"), plain), llm := LLM(folder, adapter=folder, backend=backend))
    assert not notices_of(llm)


def notices_of(llm):
    return " ".join(llm.generate("fish", max_tokens=1)[0].notices)


def test_the_files_of_an_adapter_that_are_passed_over_are_named(tiny, plain, tmp_path):
    folder = shutil.copytree(plain, tmp_path / "adapter")
    shutil.copy(tiny("llama").name / "generation_config.json", folder)
    assert not notices_of(LLM(folder))
    edit_json(folder / "generation_config.json", repetition_penalty=1.5)
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    notices = notices_of(LLM(folder))
    assert "its chat_template.jinja is not applied" in notices
    assert "name that file as `generation_config`" in notices


def test_an_adapters_tokenizer_needs_no_vocabulary_file(tiny, tmp_path):
    save_adapter(tiny("t5", vocab_size=384), tmp_path)
    (theirs := hf.ByT5Tokenizer()).save_pretrained(tmp_path)
    assert LLM(tmp_path).get_tokenizer().encode("é fish") == theirs.encode("é fish")
