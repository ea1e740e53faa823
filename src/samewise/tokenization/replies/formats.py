"""The ways in which models write reasoning and tool calls. Each is data: how to read it, and how to write it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import regex

from samewise.tokenization.replies.template import Region


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning comes first in a reply, or not at all."""

    open: str
    close: str
    vllm_names: tuple[str, ...] = field(compare=False)
    line_breaks: int = 0
    """Between it and a structure. Their number is fixed, so that the structure's own white space is known."""

    @cached_property
    def region(self) -> Region:
        return Region.of("reasoning", {"open_pattern": rf"\A\s*{regex.escape(self.open)}", "close": self.close})

    @cached_property
    def region_before_structure(self) -> Region:
        close = rf"{regex.escape(self.close)}\n{{0,{self.line_breaks}}}"
        return Region.of("reasoning", {"open_pattern": rf"\A{regex.escape(self.open)}", "close_pattern": close})


_THINKERS = ("qwen3", "deepseek_r1", "deepseek_v3", "glm45", "kimi_k2", "minimax_m2", "nemotron_v3", "olmo3", "step3")
REASONING_FORMATS = (
    ReasoningFormat("<think>", "</think>", _THINKERS, line_breaks=2),
    ReasoningFormat("[THINK]", "[/THINK]", ("mistral",)),
    ReasoningFormat("<|channel>thought", "<channel|>", ("gemma4",)),
)


@dataclass(frozen=True)
class ArgumentSyntax:
    """Arguments that are not written as JSON."""

    before_key: str
    after_key: str
    after_value: str = ""
    separator: str = ""
    quote: str = ""
    """Around a string, within which nothing is escaped. Without it, a string runs up to `after_value`."""
    nests: bool = False
    """Whether it has JSON's brackets, and objects within are written in the same way. Otherwise they are JSON."""
    sorts_keys: bool = False


@dataclass(frozen=True, eq=False)
class ToolFormat:
    """One call is `head`, its arguments and `tail`. Before it comes `opener`, and a space or line break at will."""

    vllm_names: tuple[str, ...]
    reading: Mapping[str, Any]
    """As the field tool_calls of a response template, with two keys of our own: key_tag and only_known_names."""
    opener: str
    head: str
    """It has NAME in place of the tool's name."""
    tail: str = ""
    syntax: ArgumentSyntax | None = None
    separator: str | None = None
    """Between two calls. None if the format has one call in a reply."""
    is_list: bool = False
    """Whether one opener is followed by all the calls, in square brackets."""
    opener_pattern: str = ""
    """All the spellings of the opener that `reading` takes, if there are several."""
    instruction: str | None = None
    """A pattern that is found in a prompt that asks for this format."""
    id_prefix: str = "call_"
    id_length: int = 24

    @cached_property
    def region(self) -> Region:
        return Region.of("tool_calls", self.reading)

    def is_opened_in(self, text: str) -> bool:
        """An opener that is no mark counts only at the start."""
        return bool(regex.match(rf"\s*{self.opener_pattern}", text)) if self.opener_pattern else self.opener in text


_NAMED = {"name": "{name}", "arguments": "{content}"}
_BARE_LEAD = r"<\|python_tag\|>\s*|(?<=\});\s*"
_BARE_OPENER = r'\{\s*(?:"type":\s*"function",\s*)?"name"\s*:'
_MISTRAL_IDS: dict[str, Any] = {"id_prefix": "", "id_length": 9}  # Its templates refuse any other.

# A template is taken for the first of these that reads its calls.
TOOL_FORMATS = (
    ToolFormat(  # Qwen 2.5 and 3, Hermes, Granite 4, SmolLM.
        ("hermes", "qwen25", "granite4"),
        {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        opener="<tool_call>",
        head='{"name": "NAME", "arguments": ',
        tail="}\n</tool_call>",
        separator="\n",
        instruction=r"""<tool_call>(?:\s|\\n|\[)*\{\s*["']name["']""",
    ),
    ToolFormat(  # Qwen 3.5 and Qwen3-Coder, Nemotron 3.
        ("qwen3_coder", "qwen3_xml"),
        {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\s]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "content": "xml-inline",
            "content_args": {
                # Only one line break on each side is the format's, since a value may be indented code.
                "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))",
                "tags_only": True,
            },
            "key_tag": "<parameter=KEY>",
            "transform": _NAMED,
        },
        opener="<tool_call>",
        head="<function=NAME>\n",
        tail="</function>\n</tool_call>",
        syntax=ArgumentSyntax("<parameter=", ">\n", after_value="\n</parameter>\n"),
        separator="\n",
    ),
    ToolFormat(  # Gemma 4.
        ("gemma4",),
        {
            "open_pattern": r"<\|tool_call>\s*call:(?P<name>[^{\s]+)(?=\s*\{)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
        opener="<|tool_call>",
        head="call:NAME",
        tail="<tool_call|>",
        syntax=ArgumentSyntax("", ":", separator=",", quote='<|"|>', nests=True, sorts_keys=True),
        separator="",
    ),
    ToolFormat(  # Mistral from Small 3.2 on.
        ("mistral",),
        {
            "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\[{\s]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\s*\{)",
            "close_pattern": r"(?<=\})",
            "content": "json",
            "transform": _NAMED,
        },
        opener="[TOOL_CALLS]",
        head="NAME[ARGS]",
        separator="",
        **_MISTRAL_IDS,
    ),
    ToolFormat(  # Mistral 7B 0.3 and Nemo.
        ("mistral",),
        {"open": "[TOOL_CALLS]", "close_pattern": r"(?<=\])", "content": "json"},
        opener="[TOOL_CALLS]",
        head='{"name": "NAME", "arguments": ',
        tail="}",
        separator=", ",
        is_list=True,
        **_MISTRAL_IDS,
    ),
    ToolFormat(  # Llama 3.1 to 3.3.
        ("llama3_json", "llama4_json"),
        {
            "open_pattern": rf'(?:{_BARE_LEAD})?{_BARE_OPENER}\s*"(?P<name>[^"]+)"\s*,\s*"parameters"\s*:',
            "close": "}",
            "only_known_names": True,  # It has no mark, so any other such object is just JSON.
            "content": "json",
            "transform": _NAMED,
        },
        opener='{"name":',
        head='"NAME", "parameters": ',
        tail="}",
        opener_pattern=_BARE_OPENER,
    ),
)
