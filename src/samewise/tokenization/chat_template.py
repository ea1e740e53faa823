"""Runs a model's Jinja template, in the surroundings that transformers gives it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from samewise.errors import InputError, first_line


class TemplateRefusalError(jinja2.TemplateError):
    """The template's own word on a conversation, where other errors are accidents."""


class _GenerationTag(Extension):
    """Marks the assistant's words for trainers. Here it only renders them, in a scope of their own."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _raise(message: str) -> NoReturn:
    raise TemplateRefusalError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals |= {"raise_exception": _raise, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}


class ChatTemplate:
    def __init__(self, source: str) -> None:
        self._source, self.words = source, frozenset(re.findall(r"\w+", source))
        self._tree = _SANDBOX.parse(source)
        self._compiled = _SANDBOX.from_string(self._tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        """Raises whatever Python can."""
        return self._compiled.render(variables)

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names that it may take from its caller."""
        return frozenset({*meta.find_undeclared_variables(self._tree), *_SANDBOX.globals})

    @cached_property
    def knows_developer(self) -> bool:
        """Whether it tells that role apart. The word in a comment or in prose does not count."""
        if "developer" not in self.words:
            return False
        # The search for variables folds constants in the tree, so this one is new.
        return any(node.value == "developer" for node in _SANDBOX.parse(self._source).find_all(nodes.Const))


@lru_cache(maxsize=16)
def compile_template(source: str) -> ChatTemplate:
    try:
        return ChatTemplate(source)
    except Exception as error:  # Python's own compiler has limits too.
        raise InputError(f"The chat template failed to compile ({first_line(error)}). Mend the template.") from error
