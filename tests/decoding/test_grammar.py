import json
import re

import jsonschema
import llguidance
import pydantic
import pytest

from samewise import LLM, GenerationError, InputError, SamplingParams, StructuredOutputsParams
from samewise.decoding import grammar
from tests.support.models import FAMILIES, FLAN, SMOL, T5

SEARCHES = [{}, {"n": 4, "seed": 0}, {"num_beams": 3, "n": 3}, {"num_beams": 2, "do_sample": True, "seed": 1}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["é", "no"]}, "b": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["a", "b"],
    "additionalProperties": False,
}


def texts(llm, structure, prompt="the red fish", **settings):
    [result] = llm.generate(prompt, structured_outputs=structure, **{"max_tokens": 80, **settings})
    assert all(output.finish_reason == "stop" for output in result.outputs)
    return [output.text for output in result.outputs]


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"[0-9]{2}-(red|é) fish"}, r"[0-9]{2}-(red|é) fish"),
        ({"choice": ["yes", "no", "one two"]}, "yes|no|one two"),
        ({"grammar": 'start: "a" ("b" | "c") /[x-z]{2}/'}, "a[bc][x-z]{2}"),
        ({"grammar": 'root ::= "x" [0-9] [0-9]'}, r"x\d\d"),
    ],
    ids=["regex", "choice", "lark", "gbnf"],
)
def test_every_text_matches(tiny, family, search, structure, pattern):
    found = texts(tiny(family).llm, structure, **search)
    assert len(found) == search.get("n", 1)
    assert all(re.fullmatch(pattern, text) for text in found), found


@pytest.mark.parametrize("search", SEARCHES, ids=str)
@pytest.mark.parametrize("family", ["bart", "llama"])
def test_json_follows_its_schema(tiny, family, search):
    for text in texts(tiny(family).llm, {"json": SCHEMA}, **search):
        jsonschema.validate(json.loads(text), SCHEMA)


def test_forced_tokens_and_an_inherited_minimum_give_way(tiny, tmp_path):
    llm = tiny("bart").copy(tmp_path, forced_bos_token_id=0, forced_eos_token_id=2, min_length=30, num_beams=2).llm
    assert texts(llm, {"choice": ["yes"]}) == ["yes"]


def test_beams_return_no_more_sequences_than_there_are(tiny):
    [result] = tiny("gpt2").llm.generate("a", structured_outputs={"choice": ["x", "y"]}, num_beams=4, n=4)
    assert sorted(output.text for output in result.outputs) == ["x", "y"]
    assert "only 2 of the n=4" in result.notices[0]


def test_a_text_that_the_limit_cuts_gets_a_notice(tiny):
    [result] = tiny("gpt2").llm.generate("a", structured_outputs={"regex": "[0-9]{50}"}, max_tokens=3)
    assert "may not match" in result.notices[0]


def test_a_choice_leaves_t5_its_own_answer(real):
    llm, prompt = real(FLAN).llm, "Is this review positive or negative? Review: I loved every minute."
    [free], [held] = llm.generate(prompt), llm.generate(prompt, structured_outputs={"choice": ["negative", "positive"]})
    assert held.outputs == free.outputs


def test_a_pydantic_model_in_a_chat(real):
    class Person(pydantic.BaseModel):
        name: str
        age: int

    params = SamplingParams(structured_outputs=StructuredOutputsParams(json=Person), max_tokens=60)
    [result] = real(SMOL).llm.chat([{"role": "user", "content": "Ada is 36. Give her name and age as JSON."}], params)
    assert Person.model_validate_json(result.outputs[0].text).age == 36


@pytest.mark.parametrize(
    "structure",
    [
        {"json": SCHEMA},
        {"json_object": True},
        {"json": {"type": "array", "items": SCHEMA}},
        {"choice": ["si", "año"]},
        {"regex": "a+\n"},
    ],
    ids=str,
)
def test_what_t5_cannot_spell_is_refused(real, structure):
    with pytest.raises(InputError, match="vocabulary cannot spell"):
        real(T5).llm.generate("Hi", structured_outputs=structure)


def test_a_later_dead_end_names_the_character(real):
    with pytest.raises(GenerationError, match=r"needs '\{', which this model's vocabulary cannot spell"):
        real(T5).llm.generate("Hi", structured_outputs={"grammar": 'start: /[ab]/ "{"'})


@pytest.mark.parametrize(
    "structure", [{"regex": "("}, {"json": {"type": "nothing"}}, {"grammar": "start: missing"}], ids=str
)
def test_a_bad_grammar_is_refused(tiny, structure):
    with pytest.raises(InputError, match="not a valid"):
        tiny("gpt2").llm.generate("a", structured_outputs=structure)


def test_the_clean_up_does_not_rewrite_a_choice(real):
    assert texts(real(T5).llm, {"choice": ["Qui êtes-vous ?"]}, "translate English to French: Who are you?") == [
        "Qui êtes-vous ?"
    ]


def test_a_text_that_a_stop_string_cuts_gets_a_notice(tiny):
    assert (
        "may not match" in tiny("gpt2").llm.generate("a", structured_outputs={"regex": "a,b"}, stop=",")[0].notices[0]
    )


def test_control_characters_and_an_eos_that_the_grammar_needs(tiny):
    llm = tiny("gpt2").llm
    assert llm.generate("one", structured_outputs={"choice": ["a\x7f\0"]})[0].outputs[0].text == "a\x7f\0"
    with pytest.raises(InputError, match="is an EOS here"):
        llm.generate("one", structured_outputs={"choice": ["a.b"]}, eos_token_id=llm.get_tokenizer().encode("."))


def test_a_lexer_that_earlier_requests_have_filled_fails_no_later_one(tiny, monkeypatch):
    """Each token that might come next adds states to it. One answer stays below this limit, and ten do not."""
    structure, seeds = {"regex": "[a-z]*[a-m][a-z]{20}#"}, range(10)

    def answers():
        settings = {"structured_outputs": structure, "do_sample": True, "max_tokens": 40}
        with LLM(tiny("gpt2").name) as llm:
            return [llm.generate("one", seed=seed, **settings)[0].outputs[0].text for seed in seeds]

    expected = answers()
    monkeypatch.setattr(grammar, "_LIMITS", llguidance.LLParserLimits(max_lexer_states=150))
    assert answers() == expected
