"""The several names under which transformers saves and holds one tensor."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from samewise.checkpoint.stores import Store, TensorInfo

# A wrapper's text model, as its published files have it and as transformers holds it.
_TEXT_MODEL = re.compile(r"(model\.)?language_model\.(model\.)?")
# A wrapper's parts for images and sound, whose names differ between its files and a loaded model.
OTHER_SENSES = ("vision_tower.", "visual.", "multi_modal_projector.", "audio_tower.", "embed_vision.", "embed_audio.")
_STACKED = re.compile(r"(.+\.experts)\.(gate_up|down)_proj")


def short_name(name: str, prefix: str) -> str:
    """Without `prefix`, which a name has or lacks depending on the class that saved it. An empty one keeps the name."""
    if not prefix:
        return name
    if match := _TEXT_MODEL.match(name):
        return name[match.end() :]
    if prefix == "gpt_neox." and name.startswith("embed_out"):
        return name.replace("embed_out", "lm_head", 1)
    return name.removeprefix(prefix)


def expert_parts(name: str, shape: Sequence[int]) -> Iterator[tuple[str, tuple[int, slice]]]:
    """Files have a tensor for each layer of each expert, and a loaded model stacks them. Yields each name and place."""
    if (match := _STACKED.fullmatch(name)) and len(shape) == 3 and all(shape):
        layers = match[2].split("_")
        rows = shape[1] // len(layers)
        for expert in range(shape[0]):
            for index, layer in enumerate(layers):
                yield f"{match[1]}.{expert}.{layer}_proj.weight", (expert, slice(index * rows, (index + 1) * rows))


class UnstackedStore:
    """Also shows a store's stacked experts one by one."""

    def __init__(self, store: Store) -> None:
        self._store, self.config_source, self.contents = store, store.config_source, dict(store.contents)
        self._places: dict[str, tuple[str, tuple[int, slice]]] = {}
        self._last: dict[str, NDArray[Any]] = {}
        """A layer's two stacks, which its experts read in turns."""
        for key, info in store.contents.items():
            for name, (expert, rows) in expert_parts(key, info.shape):
                self._places[name] = key, (expert, rows)
                self.contents[name] = TensorInfo((rows.stop - rows.start, info.shape[2]), info.dtype)

    def read(self, key: str) -> NDArray[Any]:
        if key not in self._places:
            return self._store.read(key)
        stack, place = self._places[key]
        if stack not in self._last:
            self._last = {**dict(list(self._last.items())[-1:]), stack: self._store.read(stack)}
        return self._last[stack][place]

    def close(self) -> None:
        self._last = {}
        self._store.close()
