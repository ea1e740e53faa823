from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from samewise.backends.weight_loader import WeightLoader
from samewise.models.ops import ExpertsSpec, LinearSpec, RelativeBias, TensorSpec


class TorchWeights:
    """The tensors that a model names, on the device. Each is read on first use: in the runner's trial step."""

    def __init__(
        self,
        loader: WeightLoader,
        dtype: torch.dtype,
        device: torch.device,
        stored: Callable[[torch.Tensor], torch.Tensor],
    ) -> None:
        self.loader, self._dtype, self._device, self._stored = loader, dtype, device, stored
        self.matrices: dict[tuple[str, ...], torch.Tensor] = {}
        self._small: dict[Hashable, Any] = {}

    def matrix(self, parts: Sequence[LinearSpec]) -> torch.Tensor:
        """[outputs, inputs]. A tied head gets the embedding's tensor."""
        if (names := self.loader.names(parts)) not in self.matrices:
            arrays = zip(self.loader.matrices(parts), parts, strict=True)
            tensors = [self._tensor(array.T if part.transposed else array).to(self._dtype) for array, part in arrays]
            self.matrices[names] = self._stored(torch.cat(tensors))
        return self.matrices[names]

    def bias(self, parts: tuple[LinearSpec, ...]) -> torch.Tensor | None:
        return self._once(parts, lambda: self.loader.bias(parts))

    def vector(self, name: str, width: int) -> torch.Tensor:
        return self._once(name, lambda: self.loader.floats(name, width))

    def by_distance(self, relative: RelativeBias) -> torch.Tensor:
        return self._once(relative, lambda: self.loader.by_distance(relative))

    def tensor(self, spec: TensorSpec) -> torch.Tensor:
        return self._once(spec, lambda: self.loader.tensor(spec))

    def constant(self, values: tuple[float, ...]) -> torch.Tensor:
        return self._once(values, lambda: np.array(values))

    def experts(self, experts: ExpertsSpec) -> tuple[torch.Tensor, torch.Tensor]:
        """[experts, outputs, inputs]: the gate and up matrices as one, and the down matrices."""
        if experts not in self._small:
            layers = list(map(experts.layers, range(experts.count)))
            stacks = [part for gate, up, _ in layers for part in (gate, up)], [down for *_, down in layers]
            for parts in stacks:
                self.matrix(parts)
            self._small[experts] = list(map(self.loader.names, stacks))
        widening, down = (self.matrices[names].unflatten(0, (experts.count, -1)) for names in self._small[experts])
        return widening, down

    def without(self, changed: Collection[str]) -> "TorchWeights":
        """A set that shares the matrices which hold none of these tensors."""
        rest = TorchWeights(self.loader, self._dtype, self._device, self._stored)
        rest.matrices = {names: matrix for names, matrix in self.matrices.items() if set(names).isdisjoint(changed)}
        return rest

    def unpack(self, parts: Sequence[LinearSpec], index: int) -> NDArray[np.float32]:
        tensor = self.matrices[self.loader.names(parts)].split([part.outputs for part in parts])[index]
        array: NDArray[np.float32] = tensor.float().cpu().numpy()
        return array.T if parts[index].transposed else array

    def move(self, device: torch.device | str) -> None:
        self.matrices = {names: matrix.to(device) for names, matrix in self.matrices.items()}

    def _once(self, key: Hashable, read: Callable[[], NDArray[Any] | None]) -> Any:
        if key not in self._small:
            self._small[key] = None if (array := read()) is None else self._tensor(array)
        return self._small[key]

    def _tensor(self, array: NDArray[Any]) -> torch.Tensor:
        return torch.tensor(array.astype(np.float32, copy=False), device=self._device)
