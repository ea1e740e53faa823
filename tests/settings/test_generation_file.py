"""A model's own settings, through `LLM`."""

import pytest

from samewise import LLM, InputError, SamplingParams, Setting, pipeline
from tests.support.models import edit_json

TUNED = {"do_sample": True, "temperature": 0.6, "top_p": 0.8, "repetition_penalty": 1.5}
PROMPT = "the red fish"


def ids(results):
    return results[0].outputs[0].token_ids


def test_the_file_applies_to_keywords_and_not_to_an_object_and_each_output_says_which(tiny, tmp_path, caplog):
    plain, tuned = tiny("gpt2").llm, tiny("gpt2").copy(tmp_path, **TUNED)
    [bare] = tuned.llm.generate(PROMPT)
    [line] = caplog.messages
    assert "temperature=0.6" in line
    assert 'generation_config to "none"' in line
    assert all(bare.settings[name] == Setting(value, "model") for name, value in TUNED.items())
    assert "From the model's generation_config.json: do_sample=True" in bare.notices[0]
    assert ids([bare]) == ids(plain.generate(PROMPT, seed=bare.settings["seed"].value, **TUNED))
    assert ids(tuned.llm.generate(PROMPT, top_k=5, seed=1)) == ids(plain.generate(PROMPT, top_k=5, seed=1, **TUNED))
    assert ids(tuned.llm.generate(PROMPT, tuned.llm.get_default_sampling_params(), seed=1)) == ids(
        tuned.llm.generate(PROMPT, seed=1)
    )

    for results in (
        tuned.llm.generate(PROMPT, SamplingParams()),
        tuned.llm.generate(PROMPT, generation_config="none"),
        LLM(tuned.name, generation_config="vllm").generate(PROMPT),
    ):
        assert ids(results) == ids(plain.generate(PROMPT))
        assert results[0].settings["repetition_penalty"] == Setting(1.0, "default")
        assert results[0].settings["eos_token_id"] == Setting([0], "model")
        assert "Not applied" in results[0].notices[0]


def test_an_explicit_value_that_equals_the_default_is_not_taken_for_unset(tiny, tmp_path):
    [result] = tiny("gpt2").copy(tmp_path, do_sample=True, temperature=0.01).llm.generate(PROMPT, temperature=1.0, n=8)
    assert len({tuple(output.token_ids) for output in result.outputs}) == 8
    assert result.settings["temperature"] == Setting(1.0, "request")


def test_a_file_by_path_replaces_the_layer_but_only_the_token_ids_that_it_names(tiny, tmp_path):
    model = tiny("bart").copy(tmp_path, num_beams=3, forced_bos_token_id=9)
    edit_json(tmp_path / "generation_config.json", max_new_tokens=4, eos_token_id=8)
    for path in (tmp_path, tmp_path / "generation_config.json"):
        found = LLM(model.name, generation_config=path).explain().settings
        assert [found[name].value for name in ("num_beams", "max_tokens", "eos_token_id", "forced_bos_token_id")] == [
            1,
            4,
            [8],
            9,
        ]


def test_config_json_is_used_only_when_the_file_is_missing(tiny, tmp_path):
    model = tiny("gpt2").copy(tmp_path)
    edit_json(model.name / "config.json", num_beams=2, max_length=12)
    assert LLM(model.name).explain().settings["num_beams"].value == 1
    (model.name / "generation_config.json").unlink()
    assert model.check(PROMPT).settings["num_beams"] == Setting(2, "model")


def test_an_eos_from_elsewhere_gets_a_notice(tiny, tmp_path):
    model = tiny("gpt2").copy(tmp_path, eos_token_id=None)
    assert "eos_token_id=[0] comes from config.json" in LLM(model.name).generate(PROMPT)[0].notices[0]
    edit_json(model.name / "config.json", eos_token_id=None)
    assert "comes from the tokenizer" in LLM(model.name).generate(PROMPT)[0].notices[0]


def test_a_task_goes_on_top_of_the_file_with_its_prefix(tiny, tmp_path):
    model = tiny("t5").copy(tmp_path, max_new_tokens=20, repetition_penalty=1.3)
    edit_json(
        model.name / "config.json",
        task_specific_params={"summarization": {"prefix": "one: ", "num_beams": 2, "max_length": 6}},
    )
    llm = LLM(model.name, task="summarization")
    assert ids(llm.generate(PROMPT)) == ids(model.llm.generate("one: " + PROMPT, num_beams=2, max_tokens=5))
    assert "put 'one: ' before each prompt" in llm.explain().request_for("transformers").inexpressible[0]
    assert "Tasks: 'summarization'" in str(model.llm.explain())
    with pytest.raises(InputError, match="Did you mean summarization"):
        LLM(model.name, task="summarisation")


def test_explain_shows_what_was_overridden(tiny, tmp_path):
    llm = LLM(tiny("gpt2").copy(tmp_path, **TUNED).name, override_generation_config={"temperature": 0.9})
    explanation = llm.explain(temperature=1.2)
    assert explanation.overridden == {"temperature": [Setting(0.9, "override"), Setting(0.6, "model")]}
    assert "overrides 0.9 (override); overrides 0.6 (model)" in str(explanation)


def test_keys_that_are_not_implemented_warn_unless_neutral(tiny, tmp_path, caplog):
    model = tiny("gpt2").copy(
        tmp_path, penalty_alpha=0.6, num_beam_groups=1, temprature=2, pad_token_id=-1, use_cache=True
    )
    [result] = model.llm.generate(PROMPT, max_tokens=3)
    assert result.notices == caplog.messages
    assert [
        "penalty_alpha=0.6" in result.notices[0],
        "Did you mean temperature" in result.notices[1],
        len(result.notices),
    ] == [True, True, 2]


@pytest.mark.parametrize(
    ("file", "failing", "working"),
    [
        ({"top_p": 0.0}, {"temperature": 0.7}, {}),
        ({"top_p": 7, "do_sample": True}, {}, {"temperature": 0}),
        ({"temperature": -1, "do_sample": True}, {}, {"do_sample": False}),
        ({"do_sample": "yes"}, {}, {"temperature": 0}),
        ({"length_penalty": "long"}, {"num_beams": 2}, {}),
        ({"repetition_penalty": 0}, {}, {"repetition_penalty": 1}),
        ({"suppress_tokens": [99999]}, {}, {"suppress_tokens": []}),
        ({"max_length": -1}, {}, {"max_tokens": 30}),
    ],
    ids=str,
)
def test_a_bad_value_fails_only_the_requests_that_use_it(tiny, tmp_path, caplog, file, failing, working):
    llm, name = tiny("gpt2").copy(tmp_path, **file).llm, next(iter(file))
    assert any(f"generation_config.json, {name} " in message for message in caplog.messages)
    with pytest.raises(InputError, match=rf"generation_config.json, {name} .*Give {name} yourself"):
        llm.generate(PROMPT, **failing)
    expected = ids(tiny("gpt2").llm.generate(PROMPT))
    assert ids(llm.generate(PROMPT, **working)) == ids(llm.generate(PROMPT, generation_config="none")) == expected


def test_a_bad_value_fails_no_override_pipeline_or_look_at_the_defaults(tiny, tmp_path):
    name, expected = tiny("gpt2").copy(tmp_path, top_p=0.0).name, ids(tiny("gpt2").llm.generate(PROMPT, max_tokens=3))
    llm = LLM(name, override_generation_config={"temperature": 0.7})
    assert ids(llm.generate(PROMPT, llm.get_default_sampling_params(), do_sample=False, max_tokens=3)) == expected
    with pytest.raises(InputError, match="Give top_p yourself"):
        llm.generate(PROMPT, llm.get_default_sampling_params())
    [found] = pipeline("text-generation", name)(PROMPT, do_sample=False, max_new_tokens=3, return_tensors=True)
    assert found["generated_token_ids"][-3:] == expected


def test_values_that_contradict_each_other_do_not_stop_the_load(tiny, tmp_path):
    llm = tiny("gpt2").copy(tmp_path, num_beams=2, num_return_sequences=3).llm
    with pytest.raises(InputError, match=r"n=3 \(model\) is above num_beams=2"):
        llm.generate(PROMPT)
    assert len(llm.generate(PROMPT, num_beams=3, max_tokens=2)[0].outputs) == 3


def test_a_change_to_one_output_reaches_no_other(tiny):
    llm = tiny("gpt2").llm
    llm.generate(PROMPT)[0].settings["eos_token_id"].value.append(5)
    assert llm.generate(PROMPT)[0].settings["eos_token_id"].value == [0]


def test_the_default_objects_lengths_still_give_way(tiny, tmp_path):
    llm = tiny("gpt2").copy(tmp_path, max_length=2048, min_length=30, top_p=0.5).llm
    params = llm.get_default_sampling_params()
    assert (params.max_length, params.max_tokens, params.clone().top_p, params.do_sample) == (2048, None, 0.5, False)
    assert ids(llm.generate(PROMPT, params)) == ids(llm.generate(PROMPT))
    params.max_tokens = 3
    assert len(ids(llm.generate(PROMPT, params))) == 3


def test_an_overrides_eos_is_not_silent(tiny):
    llm = LLM(tiny("gpt2").name, override_generation_config={"eos_token_id": 13})
    assert "From override_generation_config: eos_token_id=[13]" in llm.generate(PROMPT)[0].notices[0]
    assert "Not applied" in llm.generate(PROMPT, SamplingParams(temperature=0))[0].notices[0]


def test_two_names_with_two_values_in_a_file_are_refused(tiny, tmp_path):
    with pytest.raises(InputError, match="max_tokens has two values"):
        tiny("gpt2").copy(tmp_path, max_tokens=3, max_new_tokens=6).llm.generate(PROMPT)
