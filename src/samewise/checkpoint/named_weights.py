"""Weights that a caller hands over: pairs from PyTorch or NumPy, or a folder."""

import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.stores import weight_files
from samewise.checkpoint.tensors import open_tensors
from samewise.errors import InputError, brief, first_line

NamedWeights = Mapping[str, Any] | Iterable[tuple[str, Any]] | str | os.PathLike[str]

_FORMS = "(name, tensor) pairs, a state dict, or a safetensors file or folder"


def read_weights(weights: NamedWeights) -> dict[str, NDArray[Any]]:
    if isinstance(weights, str | os.PathLike):
        return _read_stored(os.path.expanduser(weights))  # noqa: PTH111 (pathlib raises on long names)
    if not isinstance(weights, Iterable):
        raise InputError(f"The weights are {brief(weights)}, but must be {_FORMS}.")
    # A generator may hand out one buffer again and again.
    copies = not isinstance(weights, Collection)
    arrays = {}
    for pair in weights.items() if isinstance(weights, Mapping) else weights:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise InputError(f"The weights hold {brief(pair)}, but must be {_FORMS}.")
        if pair[0] in arrays:
            raise InputError(f"The weights hold {brief(pair[0])} twice. Give it once.")
        array = _as_array(*pair)
        arrays[pair[0]] = array.copy() if copies else array
    return arrays


def _read_stored(name: str) -> dict[str, NDArray[Any]]:
    if name.endswith(".safetensors") and os.path.isfile(name):  # noqa: PTH113
        tensors = open_tensors(ModelFiles(name, Path(name).parent), only=Path(name).name)
    elif os.path.isdir(name) and (files := ModelFiles(name, Path(name))).names.issuperset(weight_files(files)):  # noqa: PTH112
        tensors = open_tensors(files)
    else:
        raise InputError(f"There are no weights at {brief(name)}. Give {_FORMS}.")
    with closing(tensors):
        return tensors.read_all()


def _as_array(name: str, tensor: Any) -> NDArray[Any]:
    if hasattr(tensor, "detach"):
        try:
            tensor = tensor.detach().cpu()
            tensor = (tensor.float() if tensor.is_floating_point() else tensor).numpy()
        except (RuntimeError, TypeError) as error:
            raise InputError(f"Cannot read {brief(name)} ({first_line(error)}). Give whole, dense tensors.") from error
    if not isinstance(tensor, np.ndarray):
        raise InputError(f"{brief(name)} is {brief(tensor)}, but must be a PyTorch tensor or a NumPy array.")
    array: NDArray[Any] = np.require(tensor, np.float32 if tensor.dtype.kind == "f" else None, ["C", "A"])
    return array
