"""Rotary position frequencies, rounded to float32 at each step as transformers rounds them."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from samewise.models.family import Positive, Size
from samewise.models.ops import Rotary
from samewise.models.portable_math import log, power

Frequencies = NDArray[np.float32]

_MOST_POSITIONS = 1 << 24  # float32 cannot count further.


def gather_rope_parameters(
    config: Mapping[str, Any], default_positions: int, *, is_partial: bool = False, restarts: bool = False
) -> Any:
    """Joins the old spelling (rope_theta and rope_scaling) and the new one (rope_parameters)."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict):
        return given
    positions = config.get("max_position_embeddings", default_positions)
    layers = [
        {"rope_type": given.get("type"), "original_max_position_embeddings": positions},
        {key: config.get(key) for key in ("rope_theta", "partial_rotary_factor")},
        given,
        {
            "max_position_embeddings": positions,
            "original_max_position_embeddings": config.get("original_max_position_embeddings"),
            "is_partial": is_partial,
            "restarts": restarts,
        },
    ]
    return {key: value for layer in layers for key, value in layer.items() if value is not None}


def scaled_context(parameters: Mapping[str, Any], positions: int) -> int:
    """The context that a scaling is made for. `positions` is max_position_embeddings, which only some types raise."""
    kind, factor = parameters.get("rope_type"), parameters.get("factor") or 1
    if kind not in ("linear", "dynamic", "yarn"):
        return positions
    unscaled = (parameters.get("original_max_position_embeddings") if kind == "yarn" else None) or positions
    return max(positions, int(min(unscaled * factor, _MOST_POSITIONS)))


class Rope(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    rope_type: Literal["default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional"] = "default"
    rope_theta: Annotated[float, Field(gt=1, lt=1e15)] = 10000.0
    max_position_embeddings: Size
    original_max_position_embeddings: Annotated[Size, Field(gt=1)]
    partial_rotary_factor: Annotated[float, Field(ge=0, le=1)] = 1.0
    factor: Positive | None = None
    attention_factor: Positive | None = None
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    beta_fast: Positive = 32.0
    beta_slow: Positive = 1.0
    mscale: Annotated[float, Field(ge=0, lt=1e15)] = 0.0
    mscale_all_dim: Annotated[float, Field(ge=0, lt=1e15)] = 0.0
    truncate: bool = True
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    llama_4_scaling_beta: Annotated[float, Field(ge=0, lt=1e15)] = 0.0
    is_partial: bool = False
    """Whether the family turns only the first partial_rotary_factor of each head."""
    restarts: bool = False
    """Whether the family reads a sequence again when longrope switches, so that all its tokens have one kind."""

    @property
    def switch(self) -> int:
        """A longer sequence than this has the long factors. 0 if there is none."""
        return self.original_max_position_embeddings if self.restarts and self.rope_type == "longrope" else 0

    @property
    def reach(self) -> int:
        return scaled_context(vars(self), self.max_position_embeddings)

    @property
    def context(self) -> int:
        """Beyond this, `dynamic` and `longrope` change their frequencies with the length of the sequence."""
        steady = {"dynamic": self.max_position_embeddings, "longrope": self.original_max_position_embeddings}
        return self.reach if self.switch else steady.get(self.rope_type, self.reach)

    def _check(self, head_dim: int) -> None:
        if head_dim % 2 or not 0 < head_dim <= 4096:
            raise ValueError("rope needs an even number of values in each head, up to 4096")
        if self.rope_type == "longrope" and len(self.short_factor) != head_dim // 2:
            raise ValueError(f"short_factor needs {head_dim // 2} values")
        if self.switch and len(self.long_factor) != head_dim // 2:
            raise ValueError(f"long_factor needs {head_dim // 2} values")
        if self.rope_type == "llama3" and self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        if self.partial_rotary_factor != 1 and not (self.is_partial or self.rope_type in ("default", "proportional")):
            raise ValueError(f"partial_rotary_factor does not go with {self.rope_type} rope")

    def rotary(self, head_dim: int) -> Rotary:
        """Raises ValueError if the parameters do not fit the heads."""
        if self.is_partial and self.rope_type != "proportional":
            head_dim = int(head_dim * self.partial_rotary_factor)
        self._check(head_dim)
        exponents = np.arange(0, head_dim, 2, dtype=np.float32) / np.float32(head_dim)
        periods = np.array([power(self.rope_theta, float(exponent)) for exponent in exponents], np.float32)
        frequencies: Frequencies = np.float32(1) / periods
        scale = 1.0
        stretch = self.factor or self.max_position_embeddings / self.original_max_position_embeddings
        match self.rope_type:
            case "linear":
                frequencies = frequencies / stretch
            case "proportional":
                frequencies = frequencies / (self.factor or 1.0)
                frequencies[int(self.partial_rotary_factor * head_dim // 2) :] = 0
            case "llama3":
                frequencies = self._llama3(frequencies, stretch)
            case "yarn":
                kept = 1 - self._yarn_ramp(head_dim)
                frequencies = 1 / (stretch * periods) * (1 - kept) + frequencies * kept
                scale = self.attention_factor or self._yarn_scale(stretch)
            case "longrope":
                frequencies = 1 / (np.array(self.short_factor, np.float32) * periods)
                growth = log(max(stretch, 1)) / log(self.original_max_position_embeddings)
                scale = self.attention_factor or math.sqrt(1 + growth)
        long_frequencies = 1 / (np.array(self.long_factor, np.float32) * periods) if self.switch else frequencies
        return Rotary(tuple(frequencies.tolist()), tuple(long_frequencies.tolist()), (scale,))

    def _llama3(self, frequencies: Frequencies, stretch: float) -> Frequencies:
        turns = self.original_max_position_embeddings / (math.tau / frequencies)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return np.asarray((1 - kept) * frequencies / stretch + kept * frequencies, np.float32)

    def _yarn_ramp(self, head_dim: int) -> Frequencies:
        def index_with(turns: float) -> float:
            return (
                head_dim * log(self.original_max_position_embeddings / (turns * math.tau)) / (2 * log(self.rope_theta))
            )

        low, high = index_with(self.beta_fast), index_with(self.beta_slow)
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, head_dim - 1)
        return np.clip((np.arange(head_dim // 2, dtype=np.float32) - low) / (high - low or 0.001), 0, 1)

    def _yarn_scale(self, stretch: float) -> float:
        growth = 0.1 * log(max(stretch, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth
