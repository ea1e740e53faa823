"""Tiny models with real chat templates, and a way to put words in their mouths."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import trl
from tokenizers import AddedToken

from samewise.decoding.sequence import Sequence
from tests.support.models import Model, tiny_tokenizer

TEMPLATES = Path(trl.__file__).parent / "chat_templates"


class Style(NamedTuple):
    """A template, the token that ends its turns, and its other tokens: special ones, and those that decoding keeps."""

    template: str
    eos: str
    special: tuple = ()
    ordinary: tuple = ()
    has_parallel_calls: bool = True
    reasons: bool = False


_QWEN = ("<|im_end|>", ("<|im_start|>",), ("<tool_call>", "</tool_call>", "<think>", "</think>"))
# TRL has no template of Mistral's older form, so this one writes calls as those of Nemo and 7B 0.3 do.
_LISTING = """{{ tools | tojson }}{% for m in messages %}
{%- if m.tool_calls %}[TOOL_CALLS][{% for call in m.tool_calls %}
{{- (call.function | tojson)[:-1] }}, "id": "{{ call.id }}"}{{ ", " if not loop.last }}{% endfor %}]</s>
{%- else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"""
_GEMMA = ("<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>")
STYLES = {
    "hermes": Style("qwen2_5", "<|im_end|>"),  # Without tokens of their own, the marks are spelt out.
    "qwen3": Style("qwen3", *_QWEN, reasons=True),
    "qwen3.5": Style("qwen3_5_think", *_QWEN, reasons=True),
    "llama3": Style("llama3_1", "<|eot_id|>", ("<|python_tag|>",), has_parallel_calls=False),
    "mistral": Style("mistral_medium_3_5", "</s>", ("[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]")),
    "mistral list": Style(_LISTING, "</s>", ("[TOOL_CALLS]",)),
    "gemma4": Style("gemma4", "<|tool_response>", _GEMMA, reasons=True),
}


def function(name, /, **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    tool = {"name": name, "description": f"Does {name}.", "parameters": parameters}
    return {"type": "function", "function": tool}


WEATHER = function(
    "weather", city={"type": "string", "description": "Where"}, days={"type": "integer", "description": "n"}
)
QUESTION = [{"role": "user", "content": "Will it rain?"}]


def chat_model(tiny, folder, name, family="gpt2", **tokenizer_config):
    style, tokenizer = STYLES[name], tiny_tokenizer(family)
    tokenizer.add_special_tokens({"eos_token": style.eos, "extra_special_tokens": list(style.special)})
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in style.ordinary])
    tokenizer.chat_template = (
        style.template if "{" in style.template else (TEMPLATES / f"{style.template}.jinja").read_text()
    )
    vars(tokenizer).update(tokenizer_config)
    positions = {"n_positions" if family == "gpt2" else "max_position_embeddings": 8192}
    shutil.copytree(tiny(family, vocab_size=400, **positions).name, folder, dirs_exist_ok=True)
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tokenizer.eos_token_id}))
    return Model(folder)


def as_written(model, tools, calls, content="", reasoning=None, with_ids=False, **variables):
    """What a model says, by transformers' rendering of its template, to make these (name, arguments) calls."""
    tool_calls = [
        {"id": f"call{i:05}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for i, (name, arguments) in enumerate(calls)
    ]
    reply = {"role": "assistant", "content": content, "tool_calls": tool_calls}
    reply |= {"reasoning_content": reasoning} if reasoning else {}
    render, options = model.tokenizer.apply_chat_template, {"tools": tools, "tokenize": False, **variables}
    prompt, whole = render(QUESTION, add_generation_prompt=True, **options), render([*QUESTION, reply], **options)
    assert whole.startswith(prompt), (prompt[-80:], whole[-300:])
    text = whole.removeprefix(prompt).rpartition(model.tokenizer.eos_token)[0]
    return text if with_ids else re.sub(r', "id": "call\d+"', "", text)


class Script:
    """Each request says the next line, and ends. Drafts know nothing of it, so turn speculation off."""

    def __init__(self, monkeypatch):
        self.lines, given, own_mask = [], {}, Sequence.token_mask

        def token_mask(sequence):
            request = sequence._request
            if (key := (request.tokenizer, request.id)) not in given:
                given[key] = self.lines.pop(0) if self.lines else None
            if given[key] is None:
                return own_mask(sequence)
            token = [*request.tokenizer.encode(given[key], False), *request.params.eos_tokens][len(sequence.token_ids)]
            allowed = int.from_bytes(own_mask(sequence), "little") if sequence.constraint else -1
            return (allowed & 1 << token).to_bytes(request.vocab_size // 8 + 1, "little")

        monkeypatch.setattr(Sequence, "token_mask", token_mask)

    def says(self, *lines):
        """A line that the request's grammar forbids fails the request."""
        self.lines[:] = lines
