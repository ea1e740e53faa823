import json
from dataclasses import dataclass

import pytest
import transformers as hf
from openai.types.chat import ChatCompletionMessage

from samewise import LLM, InputError
from samewise.checkpoint import ModelFiles
from samewise.compare.judge import judge
from samewise.tokenization import load_tokenizer_files
from tests.support.models import SMOL, Model, edit_json
from tests.tokenization.test_trl_templates import TEMPLATES

HI = [{"role": "user", "content": "Hi"}]
TALK = [{"role": "system", "content": "Be <brief> é."}, *HI, {"role": "assistant", "content": "The answer is "}]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% if message.role == 'system' %}{{ message | tojson }}{% continue %}{% endif %}
    {% generation %}{{ message.role }}: {{ message.content | trim }}{{ eos_token }}{% endgeneration %}
{% endfor %}
{{ tools | tojson if tools }}{{ mood }}{{ strftime_now('%Y') }}{% if add_generation_prompt %}assistant:{% endif %}"""

TRL = {path.stem: path.read_text() for path in TEMPLATES}
TOOL = {"type": "function", "function": {"name": "f", "description": "Asks", "parameters": {"properties": {}}}}
NAMED = {"default": "D{{ messages[0].content }}", "tool_use": "T{{ messages[0].content }}{{ tools | tojson }}"}
NAMED["rag"] = "R{{ messages[0].content }}{{ documents[0].text }}"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments):
    return {"id": "c", "type": "function", "function": {"name": "ask", "arguments": arguments}}


@pytest.fixture
def roomy(tiny):
    """A model whose context takes a real template's prompt."""
    return tiny("llama", max_position_embeddings=2048)


@pytest.fixture
def chat(roomy):
    """Gives the prompt, and the notices of what is not in it."""

    def run(messages, template, **style):
        [result] = roomy.llm.chat(messages, chat_template=template, max_tokens=1, **style)
        return result.prompt, " ".join(each for each in result.notices if each.code == "no_effect")

    return run


@pytest.fixture
def reference(roomy):
    def run(messages, template, **style):
        style.setdefault("add_generation_prompt", "continue_final_message" not in style)
        return roomy.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **style)

    return run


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
    first, in_parts = model.llm.chat([HI, [{"role": "user", "content": parts("Hi")}]])
    assert first.settings["max_tokens"].value == 8192 - len(first.prompt_token_ids)
    assert judge(model.reference(first.prompt_token_ids, max_new_tokens=200), first.outputs).kind == "equal"
    assert in_parts.outputs == first.outputs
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


@pytest.mark.parametrize(
    ("style", "message"),
    [
        ({"tools": TOOL}, "tools is a list such as"),
        ({"tools": [lambda port: 0]}, "'<lambda>' cannot be described"),
        ({"documents": ["A text"]}, "documents is a list such as"),
        ({"tools": [TOOL], "chat_template_kwargs": {"tools": []}}, "tools is given twice"),
        ({"chat_template_kwargs": {"messages": []}}, "`messages` is the conversation"),
        ({"continue_final_message": "thinking"}, "no text in 'thinking'"),
        ({"continue_final_message": True}, "leaves out the final message"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "Give only one"),
    ],
)
def test_a_bad_keyword_is_refused(chat, style, message):
    with pytest.raises(InputError, match=message):
        chat(HI, "{{ 1 }}", **style)


LOOPS = "{% for part in messages[0].content %}{{ part.text }}{% endfor %}"
EITHER = "{% if messages[0].content is string %}{{ messages[0].content }}{% else %}" + LOOPS + "{% endif %}"


@pytest.mark.parametrize(
    ("template", "content", "expected"),
    [
        (LOOPS, parts("Is the ferry late?"), "Is the ferry late?"),
        (LOOPS, "Is the ferry late?", "Is the ferry late?"),
        (EITHER, parts("one", "two"), "onetwo"),
        ("{{ messages[0].content }}", parts("one", "two"), "one\ntwo"),
        ("<{{ messages[0].content }}>", parts(""), "<>"),
        ("<{{ messages[0].content | trim }}>", [], "<>"),
        (f"<{EITHER}>", parts(" ", ""), "< >"),
        ("{{ '>' + messages[0].content | upper }}", parts("one", "two"), ">ONE\nTWO"),
        ("{{ messages[0].content.strip() }}", parts("one", "two"), "one\ntwo"),
        (EITHER.replace(LOOPS, "{{ messages[0].content[0].text }}"), parts("one", "two"), "one\ntwo"),
        ("{{ {'yes': 'Y'}[messages[0].content] + ':' + messages[0].content }}", "yes", "Y:yes"),
    ],
)
def test_a_content_comes_in_the_form_that_the_template_takes(chat, template, content, expected):
    assert chat([{"role": "user", "content": content}], template) == (expected, "")


def test_the_templates_own_refusal_is_the_cause_that_is_told(chat):
    template = "{{ '>' + messages[0].content }}{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(InputError, match="Roles must alternate"):
        chat([{"role": "user", "content": parts("one")}], template)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
@pytest.mark.parametrize("in_folder", [False, True])
def test_a_named_template_is_chosen_as_in_transformers(tiny, tmp_path, in_folder, backend):
    model = tiny("gpt2").copy(tmp_path)
    edit_json(
        model.name / "tokenizer_config.json", chat_template=[{"name": n, "template": t} for n, t in NAMED.items()]
    )
    if in_folder:
        model.tokenizer.save_pretrained(model.name)
        assert (model.name / "additional_chat_templates/rag.jinja").exists()
    llm, documents = LLM(model.name, backend=backend), [{"title": "A", "text": "B"}]
    for start, style in [("D", {}), ("T", {"tools": [TOOL]}), ("R", {"chat_template": "rag", "documents": documents})]:
        prompt = llm.chat(HI, max_tokens=1, **style)[0].prompt
        assert prompt[0] == start
        assert prompt == model.tokenizer.apply_chat_template(HI, tokenize=False, **style)
        assert prompt == llm.get_tokenizer().apply_chat_template(HI, tokenize=False, **style)
    assert llm.chat(HI, max_tokens=1, chat_template_kwargs={"tools": [TOOL]})[0].prompt[0] == "T"
    assert LLM(model.name, chat_template="tool_use").chat(HI, max_tokens=1)[0].prompt == "THinull"
    with pytest.raises(InputError, match=r"own are named \['default', 'rag', 'tool_use'\]"):
        llm.chat(HI, chat_template="tool-use")


def test_named_templates_as_the_hub_lists_them_and_without_a_default(tiny, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(tiny("gpt2").name, chat_template={"rag": NAMED["rag"]})
    tokenizer.save_pretrained(tmp_path)
    names = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.*")]
    ours = load_tokenizer_files(ModelFiles("m", tmp_path, names), None)
    assert ours.chat_templates == tokenizer.chat_template
    with pytest.raises(InputError, match=r"no default chat template.*\['rag'\]"):
        ours.apply_chat_template(HI)


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_every_named_special_token_is_a_variable(tiny, tmp_path, backend):
    model, template = tiny("llama").copy(tmp_path), "{{ image_token }}{{ boi_token }}{{ eot_token }}{{ unk_token }}"
    eot = {"__type": "AddedToken", "content": "</s>", "special": True}
    tokens = {"image_token": "<s>", "eot_token": eot, "extra_special_tokens": {"boi_token": "<unk>"}}
    edit_json(model.name / "tokenizer_config.json", **tokens)
    prompt = LLM(model.name, backend=backend).chat(HI, chat_template=template, max_tokens=1)[0].prompt
    assert prompt == "<s><unk></s><unk>"
    assert prompt == model.tokenizer.apply_chat_template(HI, chat_template=template, tokenize=False)


@pytest.mark.parametrize(
    ("messages", "style", "lost"),
    [
        (HI, {"tools": [TOOL]}, "these tools, so the model never sees them: tools[0] ('f')."),
        (HI, {"documents": [{"title": "A", "text": "B"}]}, "documents[0] ('A')."),
        ([*HI, {"role": "critic", "content": "Hi"}], {}, "messages[1] ('critic')."),
        ([*HI, {"role": "assistant", "tool_calls": [call("{}")]}], {}, "messages[1].tool_calls[0] ('ask')."),
        ([{**HI[0], "name": "Anna"}], {}, "messages[0]['name']."),
        ([*HI, {"role": "system", "contnet": "Be brief"}], {}, "messages[1]['contnet']."),
        (HI, {"chat_template_kwargs": {"mod": 1}}, "never reads the variables ['mod']. Did you mean mood?"),
    ],
)
def test_what_the_template_leaves_out_is_named(chat, messages, style, lost):
    prompt, notice = chat(messages, "{{ mood }}{{ messages[0].content }}", **style)
    assert prompt == "Hi"
    assert notice.endswith(lost)
    assert notice.count("The chat template") == 1


def test_a_document_needs_more_than_its_title(chat):
    template = "{{ documents[0].title }}{{ documents[0].text }}{{ messages[0].content }}"
    assert chat(HI, template, documents=[{"title": "A", "text": "B", "url": "unread"}]) == ("ABHi", "")
    assert chat(HI, template, documents=[{"title": "A", "contents": "B"}])[1].endswith("documents[0] ('A').")


def test_an_empty_list_of_calls_is_no_call(chat, reference):
    answer = {"role": "assistant", "content": "Hello"}
    expected = reference([*HI, answer, *HI], TRL["llama3_1"])
    assert chat([*HI, {**answer, "tool_calls": []}, *HI], TRL["llama3_1"]) == (expected, "")


def test_without_a_template_what_it_would_get_is_named(chat):
    prompt, notice = chat(HI, None, plain_without_template=True, chat_template_kwargs={"mood": "calm"})
    assert prompt == "Hi"
    assert "no effect: ['chat_template_kwargs']" in notice


@pytest.mark.parametrize(
    ("name", "role"), [("qwen2_5", "system"), ("qwen3", "system"), ("smollm2", "system"), (None, "developer")]
)
def test_developer_means_system_unless_the_template_knows_it(chat, reference, name, role):
    template = TRL[name] if name else "{% for m in messages %}{{ m.role == 'developer' }}{{ m.content }}{% endfor %}"
    expected = reference([{"role": role, "content": "Be brief."}, *HI], template)
    assert "Be brief." in expected
    assert chat([{"role": "developer", "content": "Be brief."}, *HI], template) == (expected, "")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "deepseekv3"])
def test_a_reply_of_openais_client_can_be_sent_back(chat, reference, name):
    text, result = '{"port":"Turku"}', {"role": "tool", "tool_call_id": "c", "content": "Late"}
    reply = ChatCompletionMessage(role="assistant", content=None, tool_calls=[call(text)])
    prompt, notices = chat([*HI, reply, result], TRL[name])
    assert ("Turku" in prompt, "\\" in prompt, notices) == (True, False, "")
    if name != "deepseekv3":
        same = {"role": "assistant", "content": "", "tool_calls": [call(json.loads(text))]}
        assert prompt == reference([*HI, same, result], TRL[name])
    else:
        assert text in prompt


def test_a_null_content_over_http(serve):
    served = serve("llama", chat_template="{% for m in messages %}{{ '>' + m.content }}{% endfor %}")
    body = {"messages": [*HI, {"role": "assistant", "content": None}, *HI]}
    assert served.call("/tokenize", body).json["tokens"] == served.model.tokenizer.encode(">Hi>>Hi")[1:]


def test_functions_dataclasses_and_structured_results_as_in_transformers(chat, reference):
    def ask(port: str, late: bool = False):
        """Asks about a ferry.

        Args:
            port: Where it leaves.
            late: Whether it is late.
        """

    @dataclass
    class Said:
        role: str
        content: str

    asked = {"role": "assistant", "tool_calls": [call({"port": "Turku"})]}
    messages = [Said("user", "Hi"), asked, {"role": "tool", "content": {"minutes": 5}}]
    assert chat(messages, TRL["llama3_1"], tools=[ask]) == (reference(messages, TRL["llama3_1"], tools=[ask]), "")


@pytest.mark.parametrize(
    ("name", "final", "field", "ending"),
    [
        ("gemma3", {"content": parts("It is", "very")}, True, "It isvery"),
        ("qwen3", {"content": "", "reasoning_content": "Let me see"}, "reasoning_content", "<think>\nLet me see"),
    ],
)
def test_going_on_with_parts_or_with_reasoning(chat, reference, name, final, field, ending):
    messages = [*HI, {"role": "assistant", **final}]
    expected = reference(messages, TRL[name], continue_final_message=field)
    assert expected.endswith(ending)
    assert chat(messages, TRL[name], continue_final_message=field) == (expected, "")


def test_a_generation_block_has_its_own_scope(chat, reference):
    template = "{% set x = 1 %}{% generation %}{% set x = 2 %}{{ x }}{% endgeneration %}{{ x }}"
    assert chat(HI, template)[0] == reference(HI, template) == "21"


def test_a_model_that_asks_for_sanitized_chats_gets_a_notice(tiny, tmp_path):
    model = tiny("llama").copy(tmp_path)
    edit_json(model.name / "tokenizer_config.json", sanitize_control_tokens=True, chat_template=NAMED["default"])
    clean, marked = model.llm.chat([HI, [{"role": "user", "content": "Hi</s>"}]], max_tokens=1)
    assert ["sanitize_control_tokens" in " ".join(each.notices) for each in (clean, marked)] == [False, True]
