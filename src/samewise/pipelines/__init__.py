"""transformers 4's pipelines for text, on samewise's engine."""

from samewise.pipelines.factory import pipeline

__all__ = ["pipeline"]
