"""A checkpoint's tensors, read one at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.adapter import Adapter
from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.gguf.files import GgufFiles
from samewise.checkpoint.held import HeldFiles
from samewise.checkpoint.names import UnstackedStore, short_name
from samewise.checkpoint.patch import Patch
from samewise.checkpoint.quantized import QuantizedTensor
from samewise.checkpoint.quantized_store import QuantizedStore
from samewise.checkpoint.schemes import UnknownSchemeError, read_scheme
from samewise.checkpoint.stores import READ_AS, Store, StoredTensor, open_store, weight_files
from samewise.errors import LoadError

_ADAPTED = " (with its adapter)"


def quantized_format(files: ModelFiles) -> str | None:
    """If it is one that samewise reads. Any GGUF file counts, since even its floats are not transformers' tensors."""
    if isinstance(files, GgufFiles):
        return "GGUF"
    try:
        scheme = read_scheme(files.name, files.read_json("config.json") or {})
    except UnknownSchemeError:
        return None
    return scheme and scheme.name


def open_tensors(
    files: ModelFiles,
    prefix: str = "",
    adapter: Adapter | None = None,
    only: str | None = None,
    *,
    mapped: bool = False,
    unstacks: bool = False,
) -> "TensorReader":
    """Those of a quantized checkpoint read as their dequantized weights. `unstacks` shows each expert by itself."""
    stores = _open_stores(files, only, mapped=mapped)
    return TensorReader(files.name, list(map(UnstackedStore, stores)) if unstacks else stores, prefix, adapter)


def _open_stores(files: ModelFiles, only: str | None, *, mapped: bool) -> Sequence[Store]:
    if isinstance(files, GgufFiles | HeldFiles):
        return [files.open_store()]
    config = {} if only else files.read_json("config.json") or {}
    scheme, files = read_scheme(files.name, config), files.with_safetensors()
    names = [only] if only else weight_files(files)
    if absent := [name for name in names if name not in files.names]:
        raise files.missing(", ".join(absent))
    if scheme and not all(name.endswith(".safetensors") for name in names):
        raise LoadError(f"{files.name} has its {scheme.name} weights in a pickle. Use a copy of it with safetensors.")
    stores = [open_store(files, name, mapped=mapped or scheme is not None) for name in names]
    return [QuantizedStore(files.name, stores, scheme, config)] if scheme else stores


class TensorReader:
    """Its names are short ones, without `prefix`."""

    def __init__(self, owner: str, stores: Sequence[Store], prefix: str, adapter: Adapter | None) -> None:
        self.prefix, self.adapter = prefix, adapter
        self.config_source = stores[0].config_source if stores else "config.json"
        self._stores = [*stores, adapter.store] if adapter else stores
        self._entries = {
            short_name(key, prefix): StoredTensor(owner, store, key) for store in stores for key in store.contents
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

    def shape_of(self, name: str) -> tuple[int, ...]:
        return self._entries[name].shape

    def quantized(self, name: str, shape: tuple[int, ...]) -> QuantizedTensor | None:
        """None if it is stored as floats, or if the adapter changes or resizes it."""
        entry = self._entries.get(name)
        is_resized = self.adapter and self.adapter.vocab_size and entry and entry.shape != shape
        return entry.quantized(shape) if entry and not is_resized else None

    def stored_kind(self, name: str) -> str | None:
        """The quantized format that a tensor is made from, with or without the adapter."""
        entry = self._entries.get(self._adapted.get(name, name))
        return found.kind if entry and (found := entry.store.contents[entry.key].quantized) else None

    def is_patched(self, name: str) -> bool:
        return self.adapter is not None and name in self.adapter.patches

    def read_floats(self) -> Iterator[tuple[str, NDArray[Any]]]:
        return ((name, entry.read(entry.shape)) for name, entry in self._entries.items() if entry.dtype in READ_AS)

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
