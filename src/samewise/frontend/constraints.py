"""Compiles structured_outputs and tools for one model, and keeps the last few, since callers send them again."""

import json
from functools import lru_cache
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from samewise.decoding.choice import compile_choice
from samewise.decoding.constraint import Constraint
from samewise.errors import InputError
from samewise.frontend.model_spec import ModelSpec
from samewise.settings.resolve import ResolvedParams
from samewise.tokenization.replies.plan import ReplyPlan

if TYPE_CHECKING:
    from samewise.decoding.grammar import GrammarCompiler

_KEPT = 4
_PLAIN = ReplyPlan()


class ConstraintCache:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        # Finding a million labels by their content is too slow to do for each prompt of a call.
        self._by_params: WeakKeyDictionary[ResolvedParams, Constraint] = WeakKeyDictionary()
        self._choice = lru_cache(_KEPT)(self._new_choice)
        self._grammar = lru_cache(_KEPT)(self._new_grammar)
        self._compiler = lru_cache(_KEPT)(self._new_compiler)

    def get(self, params: ResolvedParams, plan: ReplyPlan | None = None) -> Constraint | None:
        use = plan and plan.tool_use
        if plan and ((use and use.needs_grammar) or (params.structured_outputs and (use or plan.reasoning))):
            return self._compile(params, plan)
        if params.structured_outputs and params not in self._by_params:
            self._by_params[params] = self._compile(params, _PLAIN)
        return self._by_params.get(params)

    def starts_text(self, params: ResolvedParams) -> bool:
        """Whether a constrained output is read as a text of its own, which drops a first space that a word brings."""
        return bool(params.structured_outputs) and (self._spec.dims.has_encoder or params.use == "chat")

    def _compile(self, params: ResolvedParams, plan: ReplyPlan) -> Constraint:
        structure = next(iter((params.structured_outputs or {}).items()), None)
        if not (eos := tuple(params.eos_tokens)):
            subject = "structured_outputs" if structure else "A required or strict tool call"
            raise InputError(f"{subject} needs an EOS to end on. Leave out ignore_eos, or give eos_token_id.")
        if structure and structure[0] == "choice" and plan is _PLAIN:
            return self._choice(tuple(structure[1]), eos)
        starts_text = self.starts_text(params) or plan is not _PLAIN
        return self._grammar(plan, json.dumps(structure), eos, starts_text and self._spec.tokenizer.strips_first_space)

    def _new_choice(self, labels: tuple[str, ...], eos: tuple[int, ...]) -> Constraint:
        spec = self._spec
        return compile_choice(labels, spec.tokenizer, spec.dims.vocab_size, eos, spec.max_model_len)

    def _new_grammar(self, plan: ReplyPlan, structure: str, eos: tuple[int, ...], leading_space: bool) -> Constraint:
        return self._compiler(eos).compile(plan, json.loads(structure), leading_space=leading_space)

    def _new_compiler(self, eos: tuple[int, ...]) -> "GrammarCompiler":
        from samewise.decoding.grammar import GrammarCompiler

        return GrammarCompiler(self._spec.tokenizer, self._spec.dims.vocab_size, eos)
