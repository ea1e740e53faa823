"""What a request means: the fields, their layers and the one resolver. No arrays and no I/O."""

from samewise.settings.layers import Defaults, Layer, Setting
from samewise.settings.params import BeamSearchParams, SamplingParams, StructuredOutputsParams

__all__ = ["BeamSearchParams", "Defaults", "Layer", "SamplingParams", "Setting", "StructuredOutputsParams"]
