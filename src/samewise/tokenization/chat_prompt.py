"""From a conversation to the text of its prompt, with a notice for whatever did not get there.

The template first gets the messages as transformers would hand them over. Templates differ in the forms that they take,
so the messages on which it fails, or which it loses, are offered again in the other forms that mean the same.
"""

from collections.abc import Callable, Iterator, Mapping, Set
from copy import copy
from dataclasses import dataclass, field
from itertools import product
from typing import Any

from samewise.errors import InputError, Notice, brief, first_line, suggestion
from samewise.tokenization.chat_losses import Loss, MarkedChat, describe
from samewise.tokenization.chat_template import ChatTemplate, TemplateRefusalError, compile_template
from samewise.tokenization.conversation import (
    REASONING_FIELDS,
    Message,
    ParsedArguments,
    Parts,
    as_text,
    function_of,
    plain,
    read_dicts,
    read_messages,
    read_tools,
    with_function,
)

_END_MARK = "SAMEWISE_END_OF_MESSAGE"

_Rewrite = Callable[[Message], Message]


def _empty_as_text(message: Message) -> Message:
    return message if message.get("content") is not None else {**message, "content": ""}


def _empty_as_none(message: Message) -> Message:
    is_empty = message.get("content") in (None, "", [])
    return {**message, "content": None} if is_empty and message.get("tool_calls") else message


def _content_as_text(message: Message) -> Message:
    return message if message.get("content") is None else {**message, "content": as_text(message["content"])}


def _content_as_parts(message: Message) -> Message:
    content = message.get("content")
    return {**message, "content": Parts([{"type": "text", "text": content}])} if isinstance(content, str) else message


def _arguments_as_text(message: Message) -> Message:
    def rewritten(call: dict[str, Any]) -> dict[str, Any]:
        if (arguments := function_of(call).get("arguments")) is None:
            return call
        text = repr(arguments) if isinstance(arguments, ParsedArguments) else as_text(arguments)
        return with_function(call, {"arguments": text})

    calls = message.get("tool_calls")
    return {**message, "tool_calls": list(map(rewritten, calls))} if calls else message


def _without_empty_calls(message: Message) -> Message:
    """Servers reply with `tool_calls: []`, and a template may ask only whether the field is there."""
    return {key: value for key, value in message.items() if key != "tool_calls" or value}


_CHOICES = (
    (_without_empty_calls,),
    (_empty_as_text, _empty_as_none),
    (_content_as_text, _content_as_parts),
    (_arguments_as_text,),
)
# Every way to take at most one from each group, with the smallest changes first.
_REWRITES: list[list[_Rewrite]] = sorted(
    (list(filter(None, steps)) for steps in product(*((None, *group) for group in _CHOICES))), key=len
)[1:]


@dataclass
class _Attempt:
    messages: list[Message]
    prompt: str = ""
    losses: list[Loss] = field(default_factory=list)
    error: Exception | None = None

    @property
    def suspects(self) -> Set[int]:
        """The messages that another form might help."""
        return set(range(len(self.messages))) if self.error else {e.place for e in self.losses if e.is_in_message}

    @property
    def faults(self) -> tuple[bool, int]:
        return self.error is not None, sum(loss.is_in_message for loss in self.losses)


@dataclass
class _Renderer:
    template: ChatTemplate
    variables: Mapping[str, Any]
    continued: str | None
    """The field of the final message at whose end the prompt stops."""

    def best(self, messages: list[Message]) -> _Attempt:
        best = self._attempt(messages)
        while best.suspects and (better := self._improved(best)) is not best:
            best = better
        return best

    def _improved(self, current: _Attempt) -> _Attempt:
        best = current
        for steps, messages in _other_forms(current.messages, current.suspects):
            attempt = self._attempt(messages)
            # Parts can slip past a template's check of a text, which would hide the error and lose the message.
            if current.error and _content_as_parts in steps and (attempt.error or attempt.suspects):
                continue
            # Of two errors, the template's own tells the cause.
            tells_more = isinstance(attempt.error, TemplateRefusalError) > isinstance(best.error, TemplateRefusalError)
            if attempt.faults < best.faults or (best.error and tells_more):
                best = attempt
            if not best.suspects:
                break
        return best

    def _attempt(self, messages: list[Message]) -> _Attempt:
        variables = {**self.variables, "messages": messages}
        try:
            prompt = self._render(variables)
        except Exception as error:
            return _Attempt(messages, error=error)
        marked = MarkedChat(variables, self.template.words)
        try:
            return _Attempt(messages, prompt, marked.lost_marks(self._render(marked.variables)))
        except InputError as error:  # The part to go on with was printed as an object.
            return _Attempt(messages, error=error)
        except Exception:  # A template may insist on certain words.
            return _Attempt(messages, prompt, marked.lost_texts(prompt))

    def _render(self, variables: Mapping[str, Any]) -> str:
        if not self.continued:
            return self.template.render(variables)
        *earlier, final = variables["messages"]
        text = self.template.render({**variables, "messages": [*earlier, _with_end_mark(final, self.continued)]})
        before, mark, after = text.rpartition(_END_MARK)
        if not mark:
            raise InputError(
                f"The chat template leaves out the final message's {self.continued}. Leave out continue_final_message."
            )
        return before if after.startswith(" ") else before.rstrip()


def render_chat(
    source: str,
    conversation: Any,
    special_tokens: Mapping[str, str],
    *,
    tools: Any,
    documents: Any,
    add_generation_prompt: bool,
    continue_final_message: bool | str,
    variables: Mapping[str, Any],
) -> tuple[str, list[Notice]]:
    if add_generation_prompt and continue_final_message:
        raise InputError(
            "add_generation_prompt starts a message, and continue_final_message goes on with one. Give only one."
        )
    if "messages" in variables:
        raise InputError("The template's variable `messages` is the conversation. Give the messages there alone.")
    template, messages = compile_template(source), read_messages(conversation)
    if any(message["role"] == "developer" for message in messages) and not template.knows_developer:
        messages = [{**each, "role": "system"} if each["role"] == "developer" else each for each in messages]
    given = {
        **special_tokens,
        **plain(variables),
        "tools": None if tools is None else read_tools(tools),
        "documents": None if documents is None else read_dicts("documents", documents, '{"title": "A", "text": "B"}'),
        "add_generation_prompt": add_generation_prompt,
    }
    best = _Renderer(template, given, _continued_field(messages[-1], continue_final_message)).best(messages)
    if isinstance(best.error, InputError):
        raise best.error
    if best.error:
        raise InputError(
            f"The chat template failed ({first_line(best.error)}). Change the messages or the template."
        ) from best.error
    return best.prompt, [*describe(best.losses), *_unread(variables, template)]


def _other_forms(messages: list[Message], suspects: Set[int]) -> Iterator[tuple[list[_Rewrite], list[Message]]]:
    seen = [messages]
    for steps in _REWRITES:
        rewritten = messages
        for step in steps:
            rewritten = [step(each) if place in suspects else each for place, each in enumerate(rewritten)]
        if rewritten not in seen:
            seen.append(rewritten)
            yield steps, rewritten


def _continued_field(final: Message, asked: bool | str) -> str | None:
    if not asked:
        return None
    name = asked if isinstance(asked, str) else "content"
    if not isinstance(final.get(name, "" if name == "content" else None), str | Parts):
        raise InputError(
            f"The final message has no text in {brief(name)} to go on with. Change continue_final_message."
        )
    return name


def _with_end_mark(message: Message, name: str) -> Message:
    end, value = f"{_END_MARK} ", message.get(name) or ""  # The space shows whether the template trims a message.
    if isinstance(value, Parts):
        last = copy(value[-1])
        last["text"] += end
        return {**message, name: Parts([*value[:-1], last])}
    names = [each for each in REASONING_FIELDS if message.get(each) == value] if name in REASONING_FIELDS else [name]
    return {**message, **dict.fromkeys(names, value + end)}


def _unread(variables: Mapping[str, Any], template: ChatTemplate) -> Iterator[Notice]:
    if unread := [name for name in variables if name not in template.variables]:
        hint = suggestion(str(unread[0]), sorted(template.variables))
        yield Notice("no_effect", f"The chat template never reads the variables {brief(unread)}.{hint}")
