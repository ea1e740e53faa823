"""A checkpoint's tensors, read one at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.adapter import Adapter
from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.patch import Patch
from samewise.checkpoint.stores import READ_AS, Store, StoredTensor, open_store, weight_files

_ADAPTED = " (with its adapter)"


def open_tensors(
    files: ModelFiles,
    prefix: str = "",
    adapter: Adapter | None = None,
    only: str | None = None,
    *,
    mapped: bool = False,
) -> "TensorReader":
    files = files.with_safetensors()
    names = [only] if only else weight_files(files)
    if absent := [name for name in names if name not in files.names]:
        raise files.missing(", ".join(absent))
    return TensorReader(files.name, [open_store(files, name, mapped=mapped) for name in names], prefix, adapter)


class TensorReader:
    """Names lose `prefix`, which a checkpoint has or lacks depending on the class that saved it."""

    def __init__(self, owner: str, stores: Sequence[Store], prefix: str, adapter: Adapter | None) -> None:
        self.prefix, self.adapter = prefix, adapter
        self._stores = [*stores, adapter.store] if adapter else stores
        self._entries = {
            key.removeprefix(prefix): StoredTensor(owner, store, key) for store in stores for key in store.contents
        }
        self._same: dict[frozenset[StoredTensor], bool] = {}
        self._adapted: dict[str, str] = {}  # What each patched layer starts from.
        if adapter:
            self._entries |= self._replaced_through_ties(adapter) | adapter.replacements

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
        if adapted and self.is_patched(names[0]):
            self._adapted[names[0] + _ADAPTED] = found
            return names[0] + _ADAPTED
        return found

    def read(self, name: str, shape: tuple[int, ...], *, transposed: bool = False) -> NDArray[Any]:
        """`transposed` says that it is stored as [inputs, outputs], which an adapter must know."""
        if not self.adapter:
            return self._entries[name].read(shape)
        patch = self.adapter.patches[name.removesuffix(_ADAPTED)] if name in self._adapted else Patch()
        return self.adapter.merged(
            self._entries.get(self._adapted.get(name, name)), patch, shape, transposed=transposed
        )

    def is_patched(self, name: str) -> bool:
        return self.adapter is not None and name in self.adapter.patches

    def read_all(self) -> dict[str, NDArray[Any]]:
        """A tensor that does not hold floats gets only its shape."""
        return {
            name: entry.read(entry.shape) if entry.dtype in READ_AS else np.broadcast_to(np.int8(0), entry.shape)
            for name, entry in self._entries.items()
        }

    def close(self) -> None:
        for store in self._stores:
            store.close()

    def _replaced_through_ties(self, adapter: Adapter) -> dict[str, StoredTensor]:
        """PEFT writes into the base's own tensor, which all the layers that share it then see."""
        ties = adapter.ties
        stored_as = {name: self.find([name, *ties], adapted=False) for name in ties}
        replaced = {stored_as[name]: adapter.replacements[name] for name in ties if name in adapter.replacements}
        embedding = self._entries.get(stored_as[ties[0]])
        if embedding and adapter.vocab_size and embedding.shape[:1] != (adapter.vocab_size,):
            # Resizing ties all that is declared tied, even a T5 head that had weights of its own.
            return dict.fromkeys(ties, next(iter(replaced.values()), embedding))
        return {name: replaced[stored_as[name]] for name in ties if stored_as[name] in replaced}

    def _are_same(self, first: str, second: str) -> bool:
        a, b = self._entries[first], self._entries[second]
        if (pair := frozenset((a, b))) not in self._same:
            self._same[pair] = a == b or (
                (a.shape, a.dtype) == (b.shape, b.dtype) and np.array_equal(a.read(a.shape), b.read(b.shape))
            )
        return self._same[pair]
