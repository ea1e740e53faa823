"""A checkpoint's tensors, read one at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.adapter import Adapter
from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.stores import READ_AS, StoredTensor, open_store, weight_files

_ADAPTED = " (with its adapter)"


class TensorReader:
    """Names lose `prefix`, which a checkpoint has or lacks depending on the class that saved it."""

    def __init__(
        self, files: ModelFiles, prefix: str = "", adapter: Adapter | None = None, only: str | None = None
    ) -> None:
        self.prefix, self.adapter, files = prefix, adapter, files.with_safetensors()
        names = [only] if only else weight_files(files)
        if absent := [name for name in names if name not in files.names]:
            raise files.missing(", ".join(absent))
        stores = [open_store(files, name) for name in names]
        self._stores = [*stores, adapter.store] if adapter else stores
        self._entries = {
            key.removeprefix(prefix): StoredTensor(files.name, store, key) for store in stores for key in store.contents
        }
        self._entries |= adapter.replacements if adapter else {}
        self._same: dict[frozenset[str], bool] = {}
        self._adapted: dict[str, str] = {}  # What each patched layer starts from.

    def __contains__(self, name: str) -> bool:
        return name in self._entries or name in self._adapted

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def find(self, names: Sequence[str], *, adapted: bool = True) -> str:
        """The first of these tied names that is stored. Stored copies of one tensor all give the same name.

        An adapter changes the first name's layer alone, which therefore gets a name of its own.
        """
        stored = [name for name in names if name in self._entries]
        found = min((name for name in stored if name == stored[0] or self._are_same(name, stored[0])), default=names[0])
        if adapted and self.adapter and names[0] in self.adapter.patches:
            self._adapted[names[0] + _ADAPTED] = found
            return names[0] + _ADAPTED
        return found

    def read(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> NDArray[Any]:
        """`transposed` says that it is stored as [inputs, outputs], which an adapter must know."""
        if self.adapter and name in self._adapted:
            patch = self.adapter.patches[name.removesuffix(_ADAPTED)]
            return patch.apply(self._entries[self._adapted[name]], shape, transposed=transposed)
        return self._entries[name].read(shape)

    def read_all(self) -> dict[str, NDArray[Any]]:
        """A tensor that does not hold floats gets only its shape."""
        return {
            name: entry.read(entry.shape) if entry.dtype in READ_AS else np.broadcast_to(np.int8(0), entry.shape)
            for name, entry in self._entries.items()
        }

    def close(self) -> None:
        for store in self._stores:
            store.close()

    def _are_same(self, first: str, second: str) -> bool:
        pair, a, b = frozenset((first, second)), self._entries[first], self._entries[second]
        if pair not in self._same:
            self._same[pair] = (a.shape, a.dtype) == (b.shape, b.dtype) and np.array_equal(
                a.read(a.shape), b.read(b.shape)
            )
        return self._same[pair]
