"""Generated conversations through every chat template that TRL ships, against `apply_chat_template`.

Each text is a word of its own, so the prompt shows what reached it. Set SAMEWISE_ALL_CHATS=1 for 20 times as many
chats, with transformers compiling every template itself.
"""

import json
import os
import random
import re
from contextlib import suppress
from importlib.util import find_spec
from itertools import count, product
from pathlib import Path

import jinja2
import pytest
import transformers as hf
from transformers.utils import chat_template_utils

from samewise import InputError
from samewise.frontend.chat import ChatStyle, tokenize_chat
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.options import read_options
from samewise.tokenization.chat_template import compile_template
from tests.support.models import edit_json

TEMPLATES = sorted(Path(find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
THOROUGH = bool(os.environ.get("SAMEWISE_ALL_CHATS"))
VARIABLES = {"enable_thinking": False, "reasoning_effort": "low", "date_string": "1 May 2020", "mood": "calm"}


class Chat:
    """`words` has, for each word, the place that a notice must name if the word is lost."""

    def __init__(self, rng):
        self.rng, self.words, self.messages, self._numbers = rng, {}, [], count(100)
        tools = [self._tool(place) for place in range(rng.choice([0, 0, 1, 2]))]
        if role := rng.choice([None, "system", "system", "developer"]):
            self._say(role)
        for _ in range(rng.randint(0, 2)):
            self._say("user")
            if rng.random() < (0.7 if tools else 0.1):
                self._call_and_result()
            self._say("assistant")
            if rng.random() < 0.2:
                field = rng.choice(["reasoning_content", "thinking"])
                self.messages[-1][field] = self._word(f"messages[{len(self.messages) - 1}]['reasoning_content']")
        if rng.random() < 0.1:
            self._say(rng.choice(["system", "critic"]))
        self._say("user")
        if continues := rng.random() < 0.2:
            self._say("assistant")
        documents = [{"title": "A", "text": self._word("documents[0]")}] if rng.random() < 0.15 else None
        self.style = {"tools": tools or None, "documents": documents, "continue_final_message": continues}
        self.style["add_generation_prompt"] = not continues and rng.random() < 0.8
        self.variables = dict(rng.sample(sorted(VARIABLES.items()), rng.choice([0, 0, 0, 2])))

    def _word(self, place):
        self.words[word := f"wörd{next(self._numbers)}"] = place
        return word

    def _tool(self, place):
        parameters = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
        function = {"name": self._word(f"tools[{place}]"), "description": "Asks", "parameters": parameters}
        return {"type": "function", "function": function}

    def _say(self, role, **fields):
        place, parts = f"messages[{len(self.messages)}] (", self.rng.choice([0, 0, 0, 0, 1, 2])
        texts = [self._word(place) + self.rng.choice(["", " ", "?\n"]) for _ in range(parts or 1)]
        content = [{"type": "text", "text": text} for text in texts] if parts else texts[0]
        self.messages.append({"role": role, "content": content, **fields})

    def _call_and_result(self):
        place = f"messages[{len(self.messages)}].tool_calls[0]"
        name, arguments = self._word(place), {"port": self._word(place)}
        given = self.rng.choice([arguments, json.dumps(arguments, ensure_ascii=False)])
        call = {"id": "call12345", "type": "function", "function": {"name": name, "arguments": given}}
        self.messages.append({"role": "assistant", "content": self.rng.choice([None, ""]), "tool_calls": [call]})
        self._say("tool", tool_call_id="call12345")

    def lost(self, prompt):
        """A part that is printed as a Python object has not arrived."""
        prompt = re.sub(r"\{'type': 'text', 'text': '.*?('\}|$)", "", prompt)
        return {place for word, place in self.words.items() if word not in prompt}

    def lost_turns(self, prompt):
        return {place for place in self.lost(prompt) if place.endswith("(") or "tool_calls" in place}

    def forms(self, source):
        """The same conversation for transformers, in every form that its messages can share. The first is as given."""
        for content, empty, encodes in product(["given", "text", "parts"], [None, ""], [False, True]):
            yield [_in_form(message, source, content, empty, encodes) for message in self.messages]


def _in_form(message, source, form, empty, encodes):
    message = json.loads(json.dumps(message))
    if message["role"] == "developer" and not re.search("""["']developer["']""", source):
        message["role"] = "system"
    content = empty if message["content"] is None else message["content"]
    if form == "text" and isinstance(content, list):
        content = "\n".join(part["text"] for part in content)
    if form == "parts" and isinstance(content, str):
        content = [{"type": "text", "text": content}]
    for function in (call["function"] for call in message.get("tool_calls", [])):
        arguments = json.loads(given) if isinstance(given := function["arguments"], str) else given
        function["arguments"] = json.dumps(arguments, ensure_ascii=False) if encodes else arguments
    return {**message, "content": content}


@pytest.fixture(scope="module")
def both(tiny, tmp_path_factory):
    folder = tiny("llama").copy(tmp_path_factory.mktemp("chat")).name
    edit_json(folder / "tokenizer_config.json", image_token="<image>", extra_special_tokens={"boi_token": "<unk>"})
    spec = ModelSpec(folder, read_options({}))
    return spec, hf.AutoTokenizer.from_pretrained(folder)


def compile_once(monkeypatch, source):
    """Compiling is most of this test's time, so transformers' environment runs the code that ours compiled."""
    environment, codes = chat_template_utils._compile_jinja_template("").environment, []
    compile_code = jinja2.Environment.compile
    monkeypatch.setattr(jinja2.Environment, "compile", lambda *given: codes.append(compile_code(*given)) or codes[-1])
    compile_template.cache_clear()
    compile_template(source)
    template = jinja2.Template.from_code(environment, codes[0], environment.globals)
    monkeypatch.setattr(chat_template_utils, "_compile_jinja_template", lambda _: template)


def references(theirs, chat, source):
    """None for a form that transformers refuses."""
    seen = []
    for messages in chat.forms(source):
        if messages not in seen:
            seen.append(messages)
            prompt = None
            with suppress(jinja2.TemplateError, TypeError, ValueError):
                prompt = theirs.apply_chat_template(
                    messages, chat_template=source, tokenize=False, **chat.style, **chat.variables
                )
            yield prompt


def check(spec, theirs, chat, source):
    """Returns whether the chat was accepted."""
    others = references(theirs, chat, source)
    as_given = next(others)
    try:
        style = ChatStyle(chat_template=source, chat_template_kwargs=chat.variables, **chat.style)
        ours = tokenize_chat(spec, chat.messages, style)
    except InputError:
        assert as_given is None
        assert not [other for other in others if other is not None and not chat.lost_turns(other)]
        return False
    if as_given is not None and not chat.lost_turns(as_given):
        # Arguments that came as JSON stay JSON where transformers would print a dict.
        assert ours.text in (as_given, re.sub(r"\{'port': '(\w+)'\}", r'{"port": "\1"}', as_given))
    elif lost := chat.lost_turns(ours.text):
        assert not [other for other in (as_given, *others) if other and len(chat.lost_turns(other)) < len(lost)]
    assert ours.token_ids == theirs.encode(ours.text, add_special_tokens=False)
    assert '\\"port\\"' not in ours.text
    notices = " ".join(ours.notices)
    if " more." not in notices:
        assert {place for place in chat.words.values() if place in notices} == chat.lost(ours.text)
    for name in chat.variables:
        assert name in source or repr(name) in notices
        if repr(name) in notices:
            unset = {key: value for key, value in chat.variables.items() if key != name}
            assert (
                ours.text
                == tokenize_chat(spec, chat.messages, ChatStyle(source, chat_template_kwargs=unset, **chat.style)).text
            )
    return True


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_the_prompt_is_that_of_transformers_and_every_loss_is_named(both, monkeypatch, path):
    source, rng = path.read_text(), random.Random(path.stem)
    if not THOROUGH and rng.random() > 0.05:
        compile_once(monkeypatch, source)
    for _ in range(60 if THOROUGH else 3):
        # A strict template refuses most chats, and each refusal is checked too.
        assert any(check(*both, Chat(rng), source) for _ in range(200))
