"""An option that changes the model or its answer reaches both sides of a comparison, or is named."""

import json
import sys

import pytest

from samewise.compare.baseline import Baseline
from tests.support.adapters import save_adapter
from tests.support.models import Model, edit_json, edit_tensors
from tests.support.pieces import save_old_files, without_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore")

FISH = ["--prompt", "the red fish", "--prompt", "one two", "--json"]
SHORT = ["--max-tokens", "8"]


@pytest.fixture
def compared(run):
    """The cells of a comparison that passes."""

    def compare(*arguments):
        status, out, err = run("compare", *arguments, *FISH)
        assert status == 0, out + err
        return json.loads(out)["cells"]

    return compare


def references(cells):
    return [case["reference"] for case in cells[0]["cases"]]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("t5", {"init_lora_weights": False, "lora_alpha": 30}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head"], "grow": 2, "use_dora": True}),
    ],
    ids=str,
)
def test_the_reference_has_the_adapter(compared, tiny, tmp_path, family, config):
    base = tiny(family)
    model = save_adapter(base, tmp_path, **config)
    cells = compared(tmp_path, "--trace", "--backend", "cpu,transformers", *SHORT)
    assert references(cells) == references(compared(base.name, "--adapter", tmp_path, *SHORT))
    assert references(cells) != references(compared(base.name, *SHORT))
    [expected] = model.reference("the red fish", max_new_tokens=8).outputs
    assert references(cells)[0] == [base.tokenizer.decode(expected.token_ids, skip_special_tokens=True)]
    assert [cell["traces"][0]["fault"] for cell in cells] == [None, None]
    assert "PEFT" in cells[0]["notes"][0]


def test_a_wrong_merge_is_found(run, tiny, tmp_path, monkeypatch):
    save_adapter(tiny("llama"), tmp_path, target_modules=["down_proj"], init_lora_weights=False)
    monkeypatch.setattr("samewise.checkpoint.patch._add_low_rank", lambda *_: None)
    status, out, _ = run("compare", tmp_path, "--prompt", "one two", "--trace", *SHORT)
    assert status == 1
    assert "The output of layers.0.mlp.down_proj is the first that departs" in out


def test_a_resized_t5_keeps_the_head_that_its_adapter_saved(compared, tiny, tmp_path):
    """As transformers 4 left Flan-T5, where version 5 ties the head."""
    base = tiny("t5").copy(tmp_path)
    edit_json(base.name / "config.json", tie_word_embeddings=False, scale_decoder_outputs=None)
    edit_tensors(base.name, lambda tensors: tensors.update({"lm_head.weight": tensors["shared.weight"].flip(0)}))
    trained = Model(base.name)
    for layer in (trained.theirs.shared, trained.theirs.lm_head):
        layer.weight.data = layer.weight.data[:-2]
    trained.theirs.config.vocab_size -= 2
    save_adapter(trained, tmp_path / "adapter")
    compared(tmp_path / "adapter", *SHORT)


def test_an_adapter_needs_peft(run, tiny, tmp_path, monkeypatch):
    save_adapter(tiny("llama"), tmp_path)
    monkeypatch.setitem(sys.modules, "peft", None)
    status, _, err = run("compare", tmp_path)
    assert status == 1
    assert err.strip().endswith("pip install peft")


@pytest.fixture(scope="module")
def opinionated(tiny, tmp_path_factory):
    model = tiny("t5").copy(tmp_path_factory.mktemp("opinionated"), no_repeat_ngram_size=2, max_new_tokens=9)
    edit_json(model.name / "config.json", task_specific_params={"fish": {"prefix": "one ", "max_length": 5}})
    return model.name


@pytest.mark.parametrize(
    "options",
    [
        ["--generation-config", "none"],
        ["--generation-config", "none", "--defaults", "vllm"],
        ["--override-generation-config", '{"max_tokens": 3}'],
        ["--task", "fish"],
        ["--max-model-len", "6"],
        ["--rollout", "--rollout-max-tokens", "5"],
    ],
    ids=" ".join,
)
def test_the_reference_follows_an_option(compared, opinionated, options):
    assert references(compared(opinionated, *options)) != references(compared(opinionated))


def test_the_reference_drops_the_whole_generation_file(compared, tiny, tmp_path):
    model = tiny("gpt2").copy(tmp_path, guidance_scale=3.0, exponential_decay_length_penalty=[1, 9.0])
    assert references(compared(model.name, "--generation-config", "none", *SHORT)) == references(
        compared(tiny("gpt2").name, *SHORT)
    )


def test_the_reference_takes_the_other_tokenizer(compared, tiny):
    model = tiny("llama").name
    assert references(compared(model, "--tokenizer", tiny("gpt2").name, *SHORT)) != references(compared(model, *SHORT))


def test_the_reference_is_told_the_languages(compared, tiny):
    compared(tiny("m2m_100").name, "--src-lang", "de", "--tgt-lang", "fr", *SHORT)


def test_int8_is_named_as_a_cause_of_differences(run, tiny):
    _, out, _ = run("compare", tiny("llama").name, "--quantization", "int8", *FISH, *SHORT)
    assert "samewise runs in int8 and the reference does not" in json.loads(out)["cells"][0]["notes"][0]


def test_an_output_may_go_on_with_the_prompts_last_word(compared, tiny, tmp_path):
    model = without_tokenizer(tiny("gpt2").copy(tmp_path))
    ending = Model(save_old_files(model.name, "BertTokenizer")).tokenizer.convert_tokens_to_ids("##s")
    edit_json(model.name / "generation_config.json", forced_eos_token_id=ending)
    assert references(compared(model.name, "--max-tokens", 1)) == [["##s"]] * 2


def test_the_reference_does_not_choose_among_added_tokens_by_chance(tiny, tmp_path):
    model = without_tokenizer(tiny("t5").copy(tmp_path))
    theirs = Model(save_old_files(model.name, "T5Tokenizer")).tokenizer
    theirs.add_tokens(["\n", "\t", "\r", "\xa0", "\u2003"])
    theirs.save_pretrained(model.name)
    edit_json(model.name / "config.json", vocab_size=len(theirs))
    for _ in range(4):
        baseline = Baseline(str(model.name), ["one two"], {}, {})
        assert baseline._their_ids(question := baseline.questions[0]) == question.token_ids
