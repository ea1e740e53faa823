"""config.json as it is published, and the context that each kind of rope has."""

import json
import random

import pytest
import transformers as hf

from samewise import LLM, InputError, LoadError
from samewise.models.registry import describe, model_type_of
from tests.models.test_families import assert_logprobs_match
from tests.support.models import ALL_FAMILIES, WRAPPERS, Model, edit_json
from tests.support.requests import random_ids

LONGROPE = {"short_factor": [1.0, 1.1, 1.5, 2.0, 3.0], "long_factor": [4.0] * 5}


def configured(model, folder, **changes):
    edited = model.copy(folder)
    edit_json(edited.name / "config.json", **changes)
    return edited


def scaled(model, folder, scaling, **changes):
    """In the old spelling, with 64 positions."""
    changes = {"max_position_embeddings": 64, "rope_parameters": None, "rope_theta": 500.0, **changes}
    return configured(model, folder, rope_scaling=scaling, **changes)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
@pytest.mark.parametrize(
    ("scaling", "positions"),
    [
        ({"type": "linear", "factor": 4.0}, 64),
        ({"type": "yarn", "factor": 4.0}, 64),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 80),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
    ],
    ids=str,
)
def test_scaled_rope_has_the_context_that_it_is_made_for(tiny, tmp_path, scaling, positions, backend):
    model = scaled(tiny("qwen2"), tmp_path, scaling, max_position_embeddings=positions)
    llm = LLM(model.name, backend=backend)
    assert llm.model_info.max_model_len == LLM(model.name, max_model_len=256).model_info.max_model_len == 256
    model.check(random_ids(random.Random(0), 200, 100), llm, max_new_tokens=8)
    with pytest.raises(InputError, match="only 256 positions"):
        LLM(model.name, backend=backend, max_model_len=257)


def test_a_context_that_counts_its_scaling_is_not_scaled_again(tiny):
    llama3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
    for family, scaling in (("llama", llama3), ("gemma3_text", {"rope_type": "linear", "factor": 8.0})):
        config = json.loads((tiny(family).name / "config.json").read_text())
        assert describe(family, config | {"rope_scaling": scaling}).dims.max_positions == 256


@pytest.mark.parametrize(
    ("scaling", "positions"),
    [
        ({"type": "dynamic", "factor": 4.0}, 64),
        ({"rope_type": "longrope", "original_max_position_embeddings": 64, **LONGROPE}, 256),
    ],
    ids=["dynamic", "longrope"],
)
def test_rope_that_changes_with_the_length_runs_beyond_that_on_transformers(tiny, tmp_path, scaling, positions):
    model = scaled(tiny("llama"), tmp_path, scaling, max_position_embeddings=positions)
    assert (model.llm.model_info.backend, model.llm.model_info.max_model_len) == ("cpu", 64)
    with pytest.raises(LoadError, match=r"rope beyond 64 tokens.*Use the transformers backend"):
        LLM(model.name, backend="cpu", max_model_len=256)
    llm = LLM(model.name, max_model_len=256)
    # The long prompt must leave nothing behind for the later ones.
    for length in (240, 70, 60):
        Model(model.name).check(random_ids(random.Random(0), 200, length), llm, max_new_tokens=10)


@pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])
def test_phi3_reads_a_sequence_again_when_it_outgrows_the_short_factors(tiny, backend):
    llm, ids = LLM(tiny("phi3").name, backend=backend), random_ids(random.Random(0), 200, 40)
    assert llm.model_info.max_model_len == 256
    # The short ones find the long one's pages in the prefix cache, and must not take them.
    for length, beams in ((40, 1), (20, 1), (24, 1), (25, 1), (20, 3)):
        tiny("phi3").check(ids[:length], llm, max_new_tokens=9, num_beams=beams)


@pytest.mark.parametrize("family", [*ALL_FAMILIES, *WRAPPERS])
def test_each_family_is_known_by_its_architecture(tiny, family):
    config = json.loads((tiny(family).name / "config.json").read_text())
    assert model_type_of({"architectures": config["architectures"]}) == family


@pytest.mark.parametrize(("family", "config"), [("umt5", {}), ("bloom", {"like": "gpt2", "hidden_size": 40})], ids=str)
def test_a_config_without_a_model_type(run, tiny, tmp_path, family, config):
    original = tiny(family, **config)
    folder = configured(original, tmp_path, model_type=None).name
    llm = LLM(folder)
    assert llm.model_info.backend == original.llm.model_info.backend
    assert_logprobs_match(original, llm)
    assert llm.get_tokenizer().encode(" the  red fish") == hf.AutoTokenizer.from_pretrained(folder).encode(
        " the  red fish"
    )
    assert run("compare", folder, "--prompt", "the red fish", "--max-tokens", "4")[0] == 0
    edit_json(folder / "config.json", architectures=None)
    with pytest.raises(LoadError, match="neither model_type nor architectures"):
        LLM(folder)


@pytest.mark.parametrize(
    ("family", "changes", "backend"),
    [
        ("gpt2", {"n_head": None, "num_attention_heads": 3}, "cpu"),
        ("bart", {"num_attention_heads": 4, "hidden_act": "unused"}, "cpu"),
        ("t5", {"num_layers": None, "num_hidden_layers": 2}, "cpu"),
        ("llama", {"hidden_act": "relu2"}, "transformers"),
        ("gpt2", {"activation_function": "quick_gelu"}, "transformers"),
        ("t5", {"feed_forward_proj": "mish", "dense_act_fn": None}, "transformers"),
        ("llama", {"is_causal": False}, "transformers"),
    ],
    ids=str,
)
def test_a_key_means_what_it_does_in_transformers(tiny, tmp_path, family, changes, backend):
    model = configured(tiny(family), tmp_path, **changes)
    assert model.llm.model_info.backend == backend
    assert_logprobs_match(model)


def test_barts_decoder_saved_alone(tiny, tmp_path):
    hf.BartForCausalLM.from_pretrained(tiny("bart").name).save_pretrained(tmp_path)
    tiny("bart").tokenizer.save_pretrained(tmp_path)
    Model(tmp_path).check("the red fish", max_new_tokens=5)


def test_remote_code_is_refused_only_where_it_is_needed(tiny, tmp_path, caplog):
    tiny("llama").check("the red fish", LLM(tiny("llama").name, trust_remote_code=True), max_new_tokens=5)
    assert not caplog.text

    folder = configured(tiny("llama"), tmp_path, auto_map={"AutoConfig": "own.Config"}).name
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for backend in ("cpu", "transformers"):
        caplog.clear()
        tiny("llama").check("the red fish", LLM(folder, trust_remote_code=True, backend=backend), max_new_tokens=5)
        assert "names code of its own, which samewise does not run" in caplog.text

    edit_json(folder / "config.json", model_type="ferry")
    with pytest.raises(LoadError, match="comes with code of its own, but samewise never runs"):
        LLM(folder, trust_remote_code=True)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("side", ["encoder", "decoder"])
def test_a_part_of_a_config_that_is_no_mapping_is_refused(tiny, tmp_path, side):
    folder = tiny("t5gemma").copy(tmp_path).name
    edit_json(folder / "config.json", **{side: 1.5})
    with pytest.raises(LoadError, match=side):
        LLM(folder)
