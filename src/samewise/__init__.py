"""Text generation with transformers' answers, the same on every run and route."""

import importlib
from typing import TYPE_CHECKING, Any

from samewise.errors import GenerationError, InputError, LoadError, SamewiseError
from samewise.inputs import ExplicitEncoderDecoderPrompt, TextPrompt, TokensPrompt
from samewise.lora.request import LoRARequest
from samewise.outputs import (
    BeamSearchOutput,
    BeamSearchSequence,
    CompletionOutput,
    FunctionCall,
    Logprob,
    RequestOutput,
    ToolCall,
    Transcription,
    TranscriptionSegment,
    TranscriptionWord,
)
from samewise.settings import BeamSearchParams, SamplingParams, Setting, StructuredOutputsParams
from samewise.settings.explanation import Explanation

if TYPE_CHECKING:
    from samewise.async_llm import AsyncLLM
    from samewise.llm import LLM
    from samewise.pipelines import pipeline

__all__ = [
    "LLM",
    "AsyncLLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "Explanation",
    "ExplicitEncoderDecoderPrompt",
    "FunctionCall",
    "GenerationError",
    "InputError",
    "LoRARequest",
    "LoadError",
    "Logprob",
    "RequestOutput",
    "SamewiseError",
    "SamplingParams",
    "Setting",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
    "Transcription",
    "TranscriptionSegment",
    "TranscriptionWord",
    "pipeline",
]


def __getattr__(name: str) -> Any:
    # On first use, so that `import samewise` and `samewise --help` load no heavy library.
    if module := {"LLM": "samewise.llm", "AsyncLLM": "samewise.async_llm", "pipeline": "samewise.pipelines"}.get(name):
        return getattr(importlib.import_module(module), name)
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("samewise")
    raise AttributeError(f"module 'samewise' has no attribute {name!r}")
