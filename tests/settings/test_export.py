import pytest

from samewise import InputError

SAMPLING = {"temperature": 0.7, "top_p": 0.9, "typical_p": 0.8, "stop": "x", "max_tokens": 9}


def test_a_bare_request_overrides_each_systems_own_defaults(tiny):
    explanation = tiny("gpt2").llm.explain()
    transformers, vllm, lmi, tgi, openai = (
        explanation.request_for(name) for name in ("transformers", "vllm", "lmi", "tgi", "openai")
    )
    assert transformers.request.items() >= {"do_sample": False, "max_new_tokens": 30, "num_beams": 1}.items()
    assert vllm.request.items() >= {"temperature": 0.0, "max_tokens": 30, "repetition_penalty": 1.0}.items()
    assert lmi.request["parameters"].items() >= {"do_sample": False, "temperature": 0.0, "max_new_tokens": 30}.items()
    assert tgi.request == {"parameters": {"do_sample": False, "max_new_tokens": 30}}
    assert openai.request.items() >= {"temperature": 0.0, "max_tokens": 30}.items()
    assert not any(export.inexpressible for export in (transformers, vllm, lmi, tgi, openai))


def test_sampling_in_transformers_turns_its_hidden_top_k_off(tiny):
    assert tiny("gpt2").llm.explain(do_sample=True).request_for("transformers").request["top_k"] == 0


@pytest.mark.parametrize(
    ("system", "settings", "lost"),
    [
        ("transformers", {"presence_penalty": 0.5}, "presence_penalty=0.5"),
        ("vllm", SAMPLING, "typical_p=0.8"),
        ("vllm", {"num_beams": 2}, "The search"),
        ("vllm", {"max_length": 20}, "max_length=20"),
        ("lmi", {"num_beams": 2}, "num_beams=2"),
        ("tgi", SAMPLING, "keeps the stop string"),
        ("vllm", {"eos_token_id": 13}, "eos_token_id=[13]"),
        ("openai", {"top_k": 4}, "top_k=4"),
    ],
)
def test_what_a_system_cannot_express_is_named(tiny, system, settings, lost):
    assert lost in " ".join(tiny("gpt2").llm.explain(**settings).request_for(system).inexpressible)


def test_a_prompt_turns_max_length_into_new_tokens(tiny):
    export = tiny("gpt2").llm.explain(prompt=[5, 6, 7], max_length=20).request_for("vllm")
    assert (export.request["max_tokens"], export.inexpressible) == (17, [])


def test_an_unknown_system_is_refused(tiny):
    with pytest.raises(InputError, match="one of transformers, vllm"):
        tiny("gpt2").llm.explain().request_for("sglang")
