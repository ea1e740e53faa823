"""Reads a conversation into token ids."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from samewise.errors import InputError, Notice, brief
from samewise.frontend.model_spec import ModelSpec
from samewise.frontend.prompts import TokenizedPrompt, tokenize_single, tokenize_text
from samewise.frontend.tokenizer_choice import named_template
from samewise.tokenization.conversation import as_text, read_messages

# These are variables of the template too, so chat_template_kwargs may hold them.
_ALSO_VARIABLES = ("tools", "documents", "add_generation_prompt")


@dataclass(frozen=True)
class ChatStyle:
    """How a conversation becomes a prompt, and which tools its reply may call. These are keywords of `chat`."""

    chat_template: str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | str = False
    tools: Any = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    plain_without_template: bool = False
    documents: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.chat_template_kwargs, Mapping | None):
            raise InputError(f"chat_template_kwargs is {brief(self.chat_template_kwargs)}, but must be a mapping.")

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> "ChatStyle":
        """Removes its keywords from the settings."""
        return cls(**{each.name: keywords.pop(each.name) for each in fields(cls) if each.name in keywords})

    def arguments(self) -> dict[str, Any]:
        """For `render_chat`."""
        variables, arguments = dict(self.chat_template_kwargs or {}), {}
        for name in _ALSO_VARIABLES:
            keyword, variable = getattr(self, name), variables.pop(name, None)
            if keyword is not None and variable is not None and keyword != variable:
                raise InputError(f"{name} is given twice, once in chat_template_kwargs. Give only one.")
            arguments[name] = variable if keyword is None else keyword
        if arguments["add_generation_prompt"] is None:
            arguments["add_generation_prompt"] = not self.continue_final_message
        return {**arguments, "continue_final_message": self.continue_final_message, "variables": variables}


def template_for(spec: ModelSpec, style: ChatStyle) -> str | None:
    tokenizer = spec.tokenizer
    if style.chat_template is not None:
        return named_template(tokenizer, style.chat_template)
    if spec.options.chat_template is not None:
        return spec.chat_template or ""
    return tokenizer.get_chat_template(tools=style.arguments()["tools"]) if tokenizer.chat_templates else None


def tokenize_chat(spec: ModelSpec, conversation: Any, style: ChatStyle, *, must_fit: bool = False) -> TokenizedPrompt:
    from samewise.tokenization.chat_prompt import render_chat

    if (template := template_for(spec, style)) is None:
        return _tokenize_without_template(spec, conversation, style, must_fit)
    tokenizer, arguments = spec.tokenizer, style.arguments()
    arguments["variables"] = (spec.options.default_chat_template_kwargs or {}) | arguments["variables"]
    text, notices = render_chat(template, conversation, tokenizer.special_tokens_map, **arguments)
    # The template writes the special tokens, so adding them would give two BOS.
    result = tokenize_text(spec, text, special_tokens=False, must_fit=must_fit)
    result.continues_text &= bool(style.continue_final_message)
    result.notices += [*notices, *tokenizer.control_token_notices(conversation, arguments)]
    return result


def _tokenize_without_template(spec: ModelSpec, conversation: Any, style: ChatStyle, must_fit: bool) -> TokenizedPrompt:
    lacking = f"{spec.name} has no chat template"
    if not style.plain_without_template:
        raise InputError(f"{lacking}. Give one as chat_template, or use a plain prompt.")
    first, *others = read_messages(conversation)
    if others or first["role"] != "user":
        raise InputError(f"{lacking}, so it takes only a single user message. Send that, or set chat_template.")
    result = tokenize_single(spec, as_text(first["content"]), prefix=spec.prefix, must_fit=must_fit)
    result.notices.append(Notice("assumed", f"{lacking}, so the message is the prompt."))
    idle = [name for name in ("tools", "documents", "chat_template_kwargs") if getattr(style, name)]
    if idle := idle + [name for name in first if name not in ("role", "content")]:
        result.notices.append(Notice("no_effect", f"{lacking}, so these have no effect: {brief(idle)}."))
    return result
