"""The resolver by itself: layers, names, the sampling table, lengths and notices."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from samewise import InputError, SamplingParams, Setting, StructuredOutputsParams
from samewise.settings import Defaults, Layer
from samewise.settings.fields import BY_ANY_NAME, FIELDS
from samewise.settings.lengths import LengthBudget, fit_lengths
from samewise.settings.notices import describe, inherited_params
from samewise.settings.resolve import resolve


def defaults(model=(), override=(), system="samewise"):
    return Defaults(
        100,
        False,
        [Layer("override", "the override", dict(override)), Layer("model", "the file", dict(model))],
        system=system,
    )


def meaning(request, **layers):
    return resolve(defaults(**layers), None, request)


def notices(request, params=None, **layers):
    resolved = resolve(defaults(**layers), params, request)
    return " | ".join([*resolved.notices, *describe(resolved, defaults(**layers), from_object=params is not None)])


def lengths(request, history=10, context=100, **layers):
    fitted = fit_lengths(meaning(request, **layers), history, LengthBudget(context, "the context", "Fix."))
    return fitted.min_tokens, fitted.max_tokens, " ".join(fitted.notices)


def test_with_no_settings_it_is_greedy_for_30_tokens_and_says_nothing():
    plain = meaning({})
    assert plain.settings.keys() == FIELDS.keys()
    assert plain.settings["max_tokens"] == Setting(30, "default")
    assert (plain.do_sample, plain.num_beams, plain.n, plain.top_k) == (False, 1, 1, 0)
    assert notices({}) == ""


def test_the_first_layer_that_sets_a_field_wins_even_with_the_built_in_value():
    layers = {"model": {"temperature": 0.01, "top_p": 0.5, "top_k": 3}, "override": {"top_p": 0.8, "temperature": 2.0}}
    found = meaning({"temperature": 1.0, "top_k": None}, **layers).settings
    assert [found[name] for name in ("temperature", "top_p", "top_k", "min_p")] == [
        Setting(1.0, "request"),
        Setting(0.8, "override"),
        Setting(3, "model"),
        Setting(0.0, "default"),
    ]


SAMPLES = {"do_sample": True, "temperature": 0.7}


@pytest.mark.parametrize(
    ("request_", "layers", "samples", "source", "beams"),
    [
        ({"do_sample": False, "temperature": 1.4}, {"model": SAMPLES}, False, "request", 1),
        ({"temperature": 0, "do_sample": True}, {}, False, "request", 1),
        ({"do_sample": True}, {"override": {"temperature": 0}}, True, "request", 1),
        ({"temperature": 1.0}, {"override": {"do_sample": False}}, True, "request", 1),
        ({"min_p": 0.1}, {}, True, "request", 1),
        ({"top_k": -1, "top_p": 1.0, "seed": 3}, {}, False, "default", 1),
        ({"top_k": 101}, {}, False, "default", 1),
        ({"temperature": 0.7, "num_beams": 4}, {}, False, "default", 4),
        ({"do_sample": True, "num_beams": 4}, {}, True, "request", 4),
        ({"temperature": 0.7}, {"model": {"num_beams": 4}}, True, "request", 1),
        ({"num_beams": 3}, {"override": {"top_k": 5}}, True, "override", 3),
        ({"n": 2}, {}, True, "request", 1),
        ({"best_of": 2}, {"model": {"do_sample": False}}, True, "request", 1),
        ({"n": 2}, {"model": {"num_beams": 4}}, False, "default", 4),
        ({}, {"model": SAMPLES}, True, "model", 1),
        ({"num_beams": 2}, {"model": SAMPLES}, True, "model", 2),
        ({}, {"model": {"temperature": 0.7, "top_p": 0.9}}, False, "default", 1),
        ({}, {"model": {"do_sample": True, "temperature": 0}}, False, "model", 1),
        ({}, {"system": "vllm"}, True, "default", 1),
        ({"num_beams": 2}, {"system": "vllm"}, False, "default", 2),
        ({}, {"system": "tgi"}, False, "default", 1),
        ({"use_beam_search": True, "n": 3, "temperature": 1.0}, {"model": SAMPLES}, False, "request", 3),
        ({"use_beam_search": True, "n": 2, "best_of": 5}, {}, False, "request", 5),
        ({"generation_config": "none"}, {"model": SAMPLES, "override": {"num_beams": 2}}, False, "default", 1),
    ],
    ids=str,
)
def test_the_sampling_table(request_, layers, samples, source, beams):
    found = meaning(request_, **layers)
    assert (found.settings["do_sample"], found.num_beams) == (Setting(samples, source), beams)
    assert not samples or found.temperature > 0


@pytest.mark.parametrize(
    ("system", "text", "chat", "top_k"),
    [("samewise", 30, 90, 0), ("vllm", 16, 90, 0), ("tgi", 90, 90, 0), ("transformers", 20, 20, 50)],
)
def test_each_systems_defaults(system, text, chat, top_k):
    for use, expected in (("text", text), ("chat", chat)):
        found = resolve(defaults(system=system), None, {}, use)
        assert fit_lengths(found, 10, LengthBudget(100, "", "")).settings["max_tokens"] == Setting(expected, "default")
        assert found.top_k == top_k


@pytest.mark.parametrize(
    ("request_", "layers", "message"),
    [
        ({"n": 5}, {"model": {"num_beams": 4}}, r"n=5 \(request\) is above num_beams=4 \(model\)"),
        ({"n": 2}, {"override": {"temperature": 0}}, r"n=2 \(request\).*temperature=0 \(override\)"),
        ({"n": 3, "best_of": 2}, {}, "best_of=2 .* is below n=3"),
        ({"max_tokens": 3, "max_new_tokens": 4}, {}, "two names for one setting"),
        ({"use_beam_search": True, "do_sample": True}, {}, "contradict"),
        ({"temprature": 1}, {}, "no setting 'temprature'. Did you mean temperature"),
        ({"top_p": 1.5}, {}, "top_p is 1.5, but must be a number above 0, up to 1"),
        ({"temperature": float("nan")}, {}, "temperature is nan"),
        ({"max_tokens": True}, {}, "max_tokens is True"),
        ({"max_tokens": 10**5000}, {}, "a huge integer"),
        ({"stop": ""}, {}, "stop is ''"),
        ({"stop": "x", "detokenize": False}, {}, "needs text"),
        ({"logit_bias": {100: 1}}, {}, "logit_bias has the id 100, but .* 0 to 99"),
        ({"bad_words_ids": [[1], [2, 70000]]}, {}, "bad_words_ids has the id 70000"),
        ({"bad_words_ids": [1, 2]}, {}, "a list of lists"),
        ({"allowed_token_ids": []}, {}, "at least one"),
        ({"logprobs": 101}, {}, "from -1 to 100"),
        ({"num_beam_groups": 2, "num_beams": 3}, {}, "cannot apply: it does not divide"),
        ({"penalty_alpha": 0.6}, {}, "does not support penalty_alpha"),
        ({"structured_outputs": {"json": "{bad"}}, {}, "not valid JSON"),
        ({"truncate": 0}, {}, "at least 1"),
        (
            {"logits_processors": [print]},
            {},
            "does not support logits_processors. Give LLM.generate a logits_processor",
        ),
        ({"structured_outputs": {"regex": "a", "choice": ["b"]}}, {}, "exactly one of"),
        ({"structured_outputs": {"json": '{"a":' * 70 + "1" + "}" * 70}}, {}, "64 levels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_by_name(request_, layers, message):
    with pytest.raises(ValueError, match=message):
        meaning(request_, **layers)


def test_every_alias_means_its_field():
    given = {
        "max_completion_tokens": 5,
        "max_new_tokens": 5,
        "min_new_tokens": np.int64(2),
        "num_return_sequences": 2,
        "beam_width": 3,
        "stop_strings": "a",
        "stop_sequences": ["a"],
        "ignore_eos_token": True,
        "truncate": 9,
    }
    assert SamplingParams(**given) == SamplingParams(
        max_tokens=5, min_tokens=2, n=2, num_beams=3, stop=["a"], ignore_eos=True, truncate_prompt_tokens=9
    )


@pytest.mark.parametrize(
    ("request_", "model", "expected"),
    [
        ({"max_length": 25}, {"max_tokens": 3}, (0, 15, "")),
        ({"max_length": 25, "max_tokens": 4}, {}, (0, 4, "")),
        ({"max_tokens": 80}, {"max_length": 20}, (0, 80, "")),
        ({}, {"max_length": 20, "min_length": 14}, (4, 10, "")),
        ({"min_tokens": 0}, {"min_length": 14}, (0, 30, "")),
        ({"max_tokens": 2}, {"min_length": 56}, (2, 2, "shrank to the maximum")),
        ({}, {"max_tokens": 500}, (0, 90, "shrank to 90")),
        ({}, {"max_length": 10}, (0, 30, "does not apply")),
        ({"min_tokens": 40}, {}, (40, 40, "grew to 40")),
        ({"max_tokens": 0}, {}, (0, 0, "")),
        ({"structured_outputs": {"regex": "a"}}, {"min_tokens": 9}, (0, 30, "structured_outputs decides")),
    ],
    ids=str,
)
def test_lengths(request_, model, expected):
    least, most, remarks = lengths(request_, model=model)
    assert (least, most) == expected[:2]
    assert expected[2] in remarks if expected[2] else not remarks


@pytest.mark.parametrize(
    ("request_", "history", "message"),
    [
        ({"max_tokens": 91}, 10, "10 tokens and 91 more .* context of 100"),
        ({"min_tokens": 91}, 10, "91 more for min_tokens"),
        ({}, 100, "100 tokens and 1 more"),
        ({"max_tokens": 0}, 101, "101 tokens"),
        ({"max_length": 10}, 10, "leaves no room"),
        ({"min_tokens": 5, "max_length": 14}, 10, "min_tokens=5 .* more than max_length=14"),
    ],
)
def test_lengths_that_cannot_be_met(request_, history, message):
    with pytest.raises(InputError, match=message):
        lengths(request_, history)


def test_an_object_is_complete_and_keywords_are_partial():
    layers = defaults(model={**SAMPLES, "eos_token_id": [7]}, override={"top_k": 5})
    complete = resolve(layers, SamplingParams(max_tokens=None), {"min_tokens": 2})
    assert [getattr(complete, name) for name in ("do_sample", "top_k", "eos_token_id", "min_tokens")] == [
        False,
        0,
        [7],
        2,
    ]
    assert complete.settings["max_tokens"] == Setting(None, "request")
    assert resolve(layers, None, {"max_tokens": None}).max_tokens == 30
    assert resolve(layers, SamplingParams(generation_config="auto"), {}).top_k == 5


def test_an_object_can_be_read_changed_and_copied():
    params = SamplingParams(stop="a", structured_outputs=StructuredOutputsParams(choice=["x"]))
    assert (params.temperature, params.max_new_tokens, params.generation_config) == (1.0, 30, "none")
    params.max_new_tokens, params.stop = 5, None
    assert vars(params) == {"structured_outputs": {"choice": ["x"]}, "max_tokens": 5}
    assert params == params.clone() == copy.copy(params) == pickle.loads(pickle.dumps(params))
    with pytest.raises(InputError, match="Did you mean top_k"):
        params.topk = 3


@pytest.mark.parametrize(
    ("request_", "arguments", "expected"),
    [
        ({"temperature": 1.4, "do_sample": False}, {}, "temperature=1.4 (request) has no effect"),
        ({"min_tokens": 4, "ignore_eos": True}, {}, "no EOS or stop token to mask"),
        ({"use_beam_search": True}, {}, "only one beam"),
        ({"temperature": 0.5, "max_tokens": 0}, {}, "nothing is generated"),
        ({"bad_words_ids": [[1]], "eos_token_id": 1}, {}, "just an EOS is not banned"),
        ({"seed": 4}, {}, "seed=4 (request) has no effect"),
        ({"length_penalty": 2}, {}, "there is only one beam"),
        ({"top_k": 500, "do_sample": True}, {}, "only 100 tokens"),
        ({"max_length": 50, "max_tokens": 3}, {}, "max_length=50 (request) has no effect"),
        ({"best_of": 3, "num_beams": 2}, {}, "best_of=3 (request) has no effect"),
        ({"temperature": 0.7}, {"model": {"num_beams": 4}}, "num_beams=4 (model) does not apply"),
        ({"top_p": 0.5}, {"model": {**SAMPLES, "top_p": 0.9}}, "From the file: temperature=0.7."),
        ({}, {"model": SAMPLES, "params": SamplingParams(temperature=1)}, "temperature=0.7 in the file"),
        ({}, {"params": SamplingParams(max_tokens=3)}, "vLLM would sample"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_notices(request_, arguments, expected):
    assert expected in notices(request_, **arguments)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 120) | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2) | st.integers(0, 5), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=600)
@given(st.dictionaries(st.sampled_from(sorted(BY_ANY_NAME)), VALUES, max_size=2))
def test_any_value_is_resolved_or_refused_in_one_line(request_):
    try:
        outcome = meaning(request_).settings.keys() == FIELDS.keys()
        lengths(request_)
    except InputError as error:
        outcome = "\n" not in str(error)
    assert outcome


LAYERS = st.fixed_dictionaries(
    {},
    optional={
        "do_sample": st.booleans(),
        "temperature": st.sampled_from([0.0, 0.5, 1.0]),
        "top_k": st.sampled_from([0, 5]),
        "num_beams": st.sampled_from([1, 3]),
        "max_tokens": st.just(7),
        "max_length": st.just(25),
        "min_length": st.just(12),
        "repetition_penalty": st.just(1.2),
    },
)


def effect(resolution):
    settled = fit_lengths(resolution, 10, LengthBudget(100, "", "")).settings
    skipped = ("generation_config", "max_length", "min_length", *(() if resolution.do_sample else ("temperature",)))
    return {
        name: setting.value
        for name, setting in settled.items()
        if name not in skipped and not resolution.why_unused(name)
    }


@settings(max_examples=500)
@given(LAYERS, LAYERS, st.sampled_from(["samewise", "vllm", "transformers"]))
def test_the_default_object_means_what_a_bare_request_means(model, override, system):
    layers = defaults(model, override, system)
    assert effect(resolve(layers, inherited_params(layers), {})) == effect(resolve(layers, None, {}))
