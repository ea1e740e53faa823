"""transformers 4's pipelines for text, and transformers 5's for speech, on samewise's engine."""

from samewise.pipelines.factory import pipeline

__all__ = ["pipeline"]
