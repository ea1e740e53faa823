"""Reads a conversation into token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from samewise.checkpoint.files import read_template
from samewise.errors import InputError, Notice, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.prompts import TokenizedPrompt, tokenize_single, tokenize_text


@dataclass(frozen=True)
class ChatStyle:
    """How a conversation becomes a prompt. These are keywords of `chat`."""

    chat_template: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    tools: Any = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    plain_without_template: bool = False

    def __post_init__(self) -> None:
        if self.add_generation_prompt and self.continue_final_message:
            raise InputError(
                "add_generation_prompt starts a message, and continue_final_message goes on with one. Give only one."
            )
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise InputError(f"chat_template_kwargs is {brief(self.chat_template_kwargs)}, but must be a mapping.")

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> "ChatStyle":
        """Removes its keywords from the settings."""
        return cls(**{each.name: keywords.pop(each.name) for each in fields(cls) if each.name in keywords})


def tokenize_chat(spec: ModelSpec, conversation: Any, style: ChatStyle) -> TokenizedPrompt:
    from samewise.tokenization.chat_template import read_messages, render

    template = spec.chat_template if style.chat_template is None else read_template(style.chat_template)
    if template is None:
        lacking = f"{spec.name} has no chat template"
        if not style.plain_without_template:
            raise InputError(f"{lacking}. Give one as chat_template, or use a plain prompt.")
        first, *others = read_messages(conversation)
        if others or first["role"] != "user":
            raise InputError(f"{lacking}, so it takes only a single user message. Send that, or set chat_template.")
        result = tokenize_single(spec, first["content"], prefix=spec.prefix)
        result.notices.append(Notice("assumed", f"{lacking}, so the message is the prompt."))
        return result
    continues = style.continue_final_message
    variables = {
        **spec.tokenizer.special_tokens_map,
        "add_generation_prompt": not continues if style.add_generation_prompt is None else style.add_generation_prompt,
        "tools": style.tools,
        **(style.chat_template_kwargs or {}),
    }
    text = render(template, conversation, variables, continue_final_message=continues)
    # The template writes the special tokens, so adding them would give two BOS.
    result = tokenize_text(spec, text, special_tokens=False)
    result.continues_text &= continues
    return result
