"""A quantized safetensors checkpoint's tensors, with each layer's codes and scales joined into its `weight`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.quantized_layers import LayerParts, QuantizedLayer, layer_type
from samewise.checkpoint.schemes import Scheme
from samewise.checkpoint.stores import Store, TensorInfo, is_conv1d
from samewise.errors import LoadError, brief

_PARTS_OF_A_LAYER = 4


class QuantizedStore:
    """A layer's parts may lie in different shards."""

    config_source = "config.json"

    def __init__(self, owner: str, shards: Sequence[Store], scheme: Scheme, config: Mapping[str, Any]) -> None:
        self._shards, self._config = {key: shard for shard in shards for key in shard.contents}, config
        # A layer is read in many pieces, which should not each map its parts again.
        self._read_part = lru_cache(_PARTS_OF_A_LAYER)(lambda key: self._shards[key].read(key))
        self._layers: dict[str, QuantizedLayer] = {}
        self.contents = {key: shard.contents[key] for key, shard in self._shards.items()}
        modules: defaultdict[str, dict[str, TensorInfo]] = defaultdict(dict)
        for key, info in self.contents.items():
            module, _, part = key.rpartition(".")
            modules[module][part] = info
        for module, contents in modules.items():
            if kind := layer_type(scheme, contents):
                try:
                    layer = kind(LayerParts(contents, partial(self._read_of, module)), scheme)
                except ValueError as error:
                    raise LoadError(
                        f"samewise cannot read the layer {brief(module)} of {owner} as {scheme.name}: {error}. "
                        "Get the model again, or use another copy of it."
                    ) from error
                self._replace(module, contents, layer)

    def read(self, key: str) -> NDArray[Any]:
        if not (layer := self._layers.get(key)):
            return self._shards[key].read(key)
        with np.errstate(all="ignore"):  # A weight that is not finite shows in the logits, as in any model.
            weights = layer.dequantize()
        return np.ascontiguousarray(weights.T) if is_conv1d(self._config, key) else weights

    def close(self) -> None:
        self._read_part.cache_clear()
        for shard in set(self._shards.values()):
            shard.close()

    def _read_of(self, module: str, part: str) -> NDArray[Any]:
        return self._read_part(f"{module}.{part}")

    def _replace(self, module: str, parts: Mapping[str, TensorInfo], layer: QuantizedLayer) -> None:
        for part in parts.keys() - {"bias"}:
            del self.contents[f"{module}.{part}"]
        key, shape = f"{module}.weight", (layer.outputs, layer.inputs)
        self._layers[key] = layer
        self.contents[key] = TensorInfo(shape[::-1] if is_conv1d(self._config, key) else shape, "float32", layer)
