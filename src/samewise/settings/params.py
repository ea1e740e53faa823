"""The objects in which callers give settings. The names are vLLM's."""

import copy
from dataclasses import dataclass
from typing import Any, Self

from samewise.settings.fields import BY_ANY_NAME, FIELDS, read_values


class SamplingParams:
    """A complete set of settings: what it leaves out is built in, and never comes from the model's file.

    It takes the fields of docs/settings.md, under any of their names, and remembers which were given.
    `max_tokens=None` means the rest of the context.
    """

    # Its __dict__ holds the given fields and nothing else.
    __slots__ = ("__dict__", "_inherited")
    _inherited: dict[str, Any]

    def __init__(self, **settings: Any) -> None:
        values, self._inherited = read_values(settings), {}
        if "max_tokens" in settings:
            values.setdefault("max_tokens", None)
        vars(self).update(values)

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def __getattr__(self, name: str) -> Any:
        if name not in BY_ANY_NAME:
            raise AttributeError(f"SamplingParams has no setting {name!r}")
        field = BY_ANY_NAME[name]
        return {"generation_config": "none", **self._inherited, **vars(self)}.get(field.name, field.default)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_inherited":
            return super().__setattr__(name, value)
        values = vars(SamplingParams(**{name: value}))
        if name in BY_ANY_NAME:
            vars(self).pop(BY_ANY_NAME[name].name, None)
        return vars(self).update(values)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *FIELDS})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SamplingParams) and vars(self) == vars(other)

    def __repr__(self) -> str:
        shown = self._inherited | vars(self)
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


@dataclass
class StructuredOutputsParams:
    """Give exactly one."""

    json: Any = None
    """A JSON schema: a dict, its text, or a pydantic model."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """In Lark or GBNF notation."""
    json_object: bool | None = None

    def __post_init__(self) -> None:
        read_values({"structured_outputs": self})


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0
    """Has no effect: the search ranks by the model's own logprobs."""
    length_penalty: float = 1.0
    include_stop_str_in_output: bool = False
