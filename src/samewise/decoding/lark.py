"""Writes a grammar in llguidance's form of Lark, in which a special token is an id and cannot be spelt."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import regex_to_lark

from samewise.decoding import json_schema

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \n]{1,2}/?"


def pattern(regex: str) -> str:
    return f"/{regex_to_lark(regex, '')}/"


class LarkWriter:
    """Each method adds rules, and returns the expression that stands for them."""

    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self._special = special_tokens
        longest_first = sorted(special_tokens, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._lines: list[str] = []
        self._names: dict[tuple[str, str], str] = {}
        self._others: list[dict[str, Any]] = []
        self.unenforced: list[str] = []
        """The demands of schemas that the grammar does not hold the text to."""

    def finish(self, start: str) -> tuple[str, list[dict[str, Any]]]:
        """Its text, and the grammars that it names."""
        return "\n".join([f"start: {start}", *self._lines]), self._others

    def declare(self) -> str:
        """A name for `define`, which a recursive rule needs first."""
        name = self._names["declared", str(len(self._names))] = f"rule_{len(self._names)}"
        return name

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, *alternatives: str) -> str:
        return self._named("rule", " | ".join(each.strip() or '""' for each in alternatives))

    def plain(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""

    def marks(self, text: str) -> str:
        """A text of the format's own, whose special tokens are those tokens."""
        parts = self._splitter.split(text)
        return " ".join(f"<[{self._special[part]}]>" if i % 2 else self.plain(part) for i, part in enumerate(parts))

    def text_without(self, regex: str, within: str = ANY_TEXT) -> str:
        return self._named("TEXT", f"{within} & ~{pattern(f'(?s:.*)(?:{regex})(?s:.*)')}")

    def text_until(self, mark: str, regex: str = "", within: str = ANY_TEXT) -> str:
        """Text of the form `within`, and then the first such mark. `regex` is for a mark with several spellings."""
        text = self.text_without(regex or re.escape(mark.strip()), within)
        if self._splitter.match(mark):
            return f"{text} {self.marks(mark)}"
        # One lexeme, since the lexer never goes back to end the text where the mark began.
        return self._named("rule", f"{text} {pattern(regex) if regex else self.plain(mark)}", "[lazy]")

    def json(self, schema: json_schema.Schema) -> str:
        grammar, unenforced = json_schema.to_grammar(schema)
        self.unenforced += unenforced
        return self.other(grammar)

    def other(self, grammar: Mapping[str, Any]) -> str:
        key = "other", json.dumps(grammar)
        if key not in self._names:
            self._names[key] = f"other_{len(self._names)}"
            self._others.append({**grammar, "name": self._names[key]})
        return f"@{self._names[key]}"

    def _named(self, kind: str, body: str, attributes: str = "") -> str:
        if (key := (kind + attributes, body)) not in self._names:
            self._names[key] = f"{kind}_{len(self._names)}"
            self.define(self._names[key] + attributes, body)
        return self._names[key]
