import pytest

from samewise import LLM, InputError
from samewise.compare.judge import judge
from tests.support.models import SMOL, Model

HI = [{"role": "user", "content": "Hi"}]
TALK = [{"role": "system", "content": "Be <brief> é."}, *HI, {"role": "assistant", "content": "The answer is "}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
    {% generation %}{{ message.role }}: {{ message.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{{ tools | tojson if tools }}{{ mood }}{{ strftime_now('%Y') }}{% if add_generation_prompt %}assistant:{% endif %}"""


@pytest.mark.parametrize(
    "arguments",
    [
        {"add_generation_prompt": True},
        {"add_generation_prompt": False},
        {"continue_final_message": True},
        {"add_generation_prompt": True, "tools": [{"name": "f"}]},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", SMOL])
def test_the_ids_are_those_of_apply_chat_template(tiny, real, name, arguments):
    """The tiny tokenizer and its template both add BOS, which must come once."""
    model, template = (real(SMOL), None) if name == SMOL else (tiny(name), TEMPLATE)
    expected = model.tokenizer.apply_chat_template(TALK, chat_template=template, mood="calm", **arguments)["input_ids"]
    [result] = model.llm.chat(
        TALK, chat_template=template, chat_template_kwargs={"mood": "calm"}, max_tokens=1, **arguments
    )
    assert result.prompt_token_ids == expected
    assert name == SMOL or (expected.count(1), model.tokenizer("Hi").input_ids[0]) == (1, 1)


def test_a_chat_runs_to_eos_and_equals_the_reference(real):
    model = real(SMOL)
    first, parts = model.llm.chat([HI, [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]])
    assert first.settings["max_tokens"].value == 8192 - len(first.prompt_token_ids)
    assert judge(model.reference(first.prompt_token_ids, max_new_tokens=200), first.outputs).kind == "equal"
    assert parts.outputs == first.outputs
    assert "".join(piece.outputs[0].text for piece in model.llm.stream(HI)) == first.outputs[0].text


def test_a_template_comes_from_the_models_file_or_the_engines_option(tiny, tmp_path):
    model = tiny("gpt2").copy(tmp_path)
    (model.name / "chat_template.jinja").write_text("<{{ messages[0].content }}>")
    assert Model(model.name).llm.chat(HI, max_tokens=1)[0].prompt == "<Hi>"
    llm = LLM(tiny("gpt2").name, chat_template=model.name / "chat_template.jinja")
    assert llm.chat(HI, max_tokens=1)[0].prompt == "<Hi>"


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        (HI, None, "has no chat template"),
        (HI, "{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        (HI, "{{ messages.append(1) }}", "unsafe"),
        (HI, "{{ ''.__class__.__mro__ }}", "unsafe"),
        (HI, "absent.jinja", "neither a file nor"),
        (HI, "{% for %}", "template failed"),
        ("Hi", "{{ 1 }}", "A conversation is a list"),
        ([{"content": "Hi"}], "{{ 1 }}", "a role and a content"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "{{ 1 }}", "only text parts"),
    ],
)
def test_a_bad_chat_is_refused(tiny, messages, template, message):
    with pytest.raises(InputError, match=message):
        tiny("gpt2").llm.chat(messages, chat_template=template)
