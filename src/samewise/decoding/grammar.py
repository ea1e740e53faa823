"""llguidance says which tokens keep the text within a grammar."""

import copy
import json
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, Self

import llguidance

from samewise.decoding import json_schema
from samewise.decoding.constraint import Constraint
from samewise.decoding.lark import LarkWriter
from samewise.decoding.reply_grammar import invalid_tool, write_call, write_reply
from samewise.errors import InputError, brief, first_line
from samewise.tokenization import Tokenizer
from samewise.tokenization.replies.plan import ReplyPlan

Structure = tuple[str, Any]
"""The form and the body of structured_outputs."""

# Forcing would allow only one of the ways to spell a fixed text, and T5 spells a word differently at its start.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# llguidance's own allow about 500 optional keys or 2,000 alternatives. These hold any that fit the limit on a grammar's
# length, and still bound the work of one step.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=1 << 17, step_max_items=1 << 19, step_lexer_fuel=1 << 20, verbose_errors=False
)
_NO_SUCH_TOKEN = "which this model's vocabulary cannot spell. Use another grammar or model."
_NAMES = {"json": "JSON schema", "json_object": "JSON schema", "regex": "regex", "grammar": "grammar"}


class _Start:
    """A grammar's matcher before any token. Its copies share its lexer, which grows with all that any of them sees."""

    def __init__(self, new_matcher: Callable[[], llguidance.LLMatcher]) -> None:
        self._new_matcher = new_matcher
        self.renew()

    def renew(self) -> None:
        self.matcher = self._new_matcher()


class Grammar(Constraint):
    def __init__(self, start: _Start, compiler: "GrammarCompiler") -> None:
        self._start, self._compiler = start, compiler
        self._matcher: llguidance.LLMatcher | None = None
        """None at the start, so that a grammar that is kept for later requests follows a renewal."""
        self._tokens: list[int] = []
        self._mask: bytes | None = None

    def fork(self) -> Self:
        child = copy.copy(self)
        child._matcher, child._tokens = self._matcher and self._matcher.deep_copy(), self._tokens.copy()
        return child

    def mask(self) -> bytes:
        if self._mask is None:
            mask = self._current().compute_bitmask()
            if self._current().is_error():
                mask = self._replay().compute_bitmask()
            # A matcher in error would allow EOS, and pass a broken text off as complete.
            self._mask = bytes(len(mask)) if self._current().is_error() else mask
        return self._mask

    def consume(self, token: int) -> None:
        self._current().consume_token(token)
        self._tokens.append(token)
        self._mask = None

    def _current(self) -> llguidance.LLMatcher:
        self._matcher = self._matcher or self._start.matcher.deep_copy()
        return self._matcher

    def _replay(self) -> llguidance.LLMatcher:
        """On a new lexer. The old one may have reached its limit through other sequences' tokens, or a draft's."""
        self._start.renew()
        self._matcher = None
        self._current().consume_tokens(self._tokens)
        return self._current()

    def dead_end(self) -> str | None:
        allowed = int.from_bytes(self.mask(), "little")
        if self._current().is_error():
            return "structured_outputs has too many ways to go on. Give it fewer alternatives, or make it unambiguous."
        size, missing = self._compiler.size, self._compiler.missing_bytes
        if allowed & ((1 << size) - 1):
            return None
        needed = self._current().compute_ff_bytes() or bytes(
            byte for i, byte in enumerate(missing) if allowed >> (size + i) & 1
        )
        return self._compiler.lack_of(needed.decode(errors="ignore")[:1] or needed)


class _Spellings:
    """The tokenizer as llguidance's wrapper takes it, since llguidance refuses T5's own file."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special: Collection[int], eos: int) -> None:
        self.tokens, self.special_token_ids, self.eos_token_id = tokens, list(special), eos

    def __call__(self, text: bytes) -> list[int]:
        return []  # Only forcing asks for the tokens of a text.


class GrammarCompiler:
    """Holds a model's tokens as bytes, for one set of EOS ids."""

    def __init__(self, tokenizer: Tokenizer, size: int, eos: tuple[int, ...]) -> None:
        self.size = size
        special = {token for token in (*tokenizer.special_ids, *eos) if token < size}
        tokens = [tokenizer.token_bytes(token) for token in range(size)]
        self._special_tokens = {piece: token for token in special.difference(eos) if (piece := tokenizer.piece(token))}
        self._endings = {tokens[token].decode(errors="ignore") for token in eos}
        ordinary = {spelling for token, spelling in enumerate(tokens) if token not in special}
        # Imaginary tokens past the end stand for the missing bytes, so that a dead end can be named.
        self.missing_bytes = [
            byte for byte in range(0xF5) if bytes([byte]) not in ordinary and byte not in (0xC0, 0xC1)
        ]
        self._letters = set(b"\xff".join(ordinary).decode(errors="ignore"))
        tokens += [bytes([byte]) for byte in self.missing_bytes]
        wrapper = llguidance.TokenizerWrapper(_Spellings(tokens, special, eos[0]))
        self._tokenizer = llguidance.LLTokenizer(wrapper, eos_token=list(eos))

    def compile(self, plan: ReplyPlan, structure: Structure | None, *, leading_space: bool) -> Grammar:
        """`leading_space` allows one more space at the start, for a decoder that strips it."""
        writer = LarkWriter(self._special_tokens)
        inner = self._checked(writer, *structure) if structure else None
        grammars = _grammars(writer, '" "? ' * leading_space + write_reply(writer, plan, inner))
        start = _Start(partial(self._matcher, grammars))
        if fault := _fault_of(start.matcher):
            self._refuse_faulty_tool(plan)
            raise InputError(f"The request's grammar cannot be compiled ({fault}). Make it smaller.")
        grammar = Grammar(start, self)
        grammar.subject = "strict or tool_choice" if plan.tool_use else grammar.subject
        grammar.notices = json_schema.describe_unenforced(grammar.subject, writer.unenforced)
        return grammar

    def lack_of(self, letter: str | bytes) -> str:
        is_eos = letter in self._endings
        reason = "whose token is an EOS here. Take it out of eos_token_id." if is_eos else _NO_SUCH_TOKEN
        return f"structured_outputs needs {brief(letter)}, {reason}"

    def _checked(self, writer: LarkWriter, form: str, body: Any) -> str:
        """Adds structured_outputs to the writer's grammars."""
        if form == "choice":
            return writer.rule(*map(writer.plain, body))
        invalid = f"structured_outputs is not a valid {_NAMES[form]}"
        try:
            inner, unenforced = _translate(form, body)
        except InputError:
            raise
        except ValueError as error:
            raise InputError(f"{invalid} ({first_line(error)}). Mend it.") from error
        if fault := _fault_of(bare := self._matcher([inner])):
            raise InputError(f"{invalid} ({fault}). Mend it.")
        self._check_spelling(form, body, inner, bare.compute_ff_bytes().decode(errors="ignore"))
        writer.unenforced += unenforced
        return writer.other(inner)

    def _refuse_faulty_tool(self, plan: ReplyPlan) -> None:
        if plan.tool_use and plan.tool_format:
            for tool in plan.tool_use.tools:
                writer = LarkWriter(self._special_tokens)
                if fault := _fault_of(self._matcher(_grammars(writer, write_call(writer, plan.tool_format, tool)))):
                    raise invalid_tool(tool, fault)

    def _matcher(self, grammars: list[dict[str, Any]]) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._tokenizer, json.dumps({"grammars": grammars}), log_level=0, limits=_LIMITS)

    def _check_spelling(self, form: str, body: Any, inner: dict[str, Any], forced: str) -> None:
        """Finds what can be found before generating. A later dead end fails the request with the same words."""
        needed = forced + ("{}" if form == "json" and _has_object(body) else "")
        for letter in needed:
            if letter not in self._letters and any(byte in self.missing_bytes for byte in letter.encode()):
                raise InputError(self.lack_of(letter))
        if form == "regex" and 0x80 in self.missing_bytes:
            alphabet = "".join(f"\\x{{{ord(letter):x}}}" for letter in sorted(self._letters))
            pattern = inner["lark_grammar"].removeprefix("start: ")
            spellable = self._matcher([{"lark_grammar": f"{_OPTIONS}start: BOTH\nBOTH: {pattern} & /[{alphabet}]*/"}])
            spellable.compute_bitmask()
            if spellable.get_error().startswith("NoExtension"):
                raise InputError(f"Every match of the regex {brief(body)} has a character {_NO_SUCH_TOKEN}")


def _translate(form: str, body: Any) -> tuple[dict[str, Any], list[str]]:
    if form == "grammar":
        return {"lark_grammar": llguidance.grammar_from("grammar", body)}, []
    if form == "regex":
        return json.loads(llguidance.grammar_from("regex", body))["grammars"][0], []
    return json_schema.to_grammar(body if form == "json" else {"type": "object"})


def _grammars(writer: LarkWriter, start: str) -> list[dict[str, Any]]:
    text, others = writer.finish(start)
    return [{"lark_grammar": _OPTIONS + text}, *others]


def _fault_of(matcher: llguidance.LLMatcher) -> str | None:
    return " ".join(matcher.get_error().split())[:200] if matcher.is_error() else None


def _has_object(schema: Any) -> bool:
    return any(part.get("type") == "object" or "properties" in part for part in json_schema.subschemas(schema))
