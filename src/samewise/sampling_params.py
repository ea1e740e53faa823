"""The classes that programs for vLLM import from a module of this name."""

from samewise.settings import BeamSearchParams, SamplingParams, StructuredOutputsParams

__all__ = ["BeamSearchParams", "SamplingParams", "StructuredOutputsParams"]

_LACKING = {"GuidedDecodingParams": "Use StructuredOutputsParams.", "RequestOutputKind": "Use LLM.stream for pieces."}


def __getattr__(name: str) -> object:
    # An import statement would replace an AttributeError's message with its own.
    if name in _LACKING:
        raise ImportError(f"samewise has no {name}. {_LACKING[name]}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
