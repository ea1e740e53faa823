"""Which tensors a model names, found without reading any."""

from collections.abc import Sequence
from typing import Any, cast

from samewise.backends.catalog import some
from samewise.checkpoint.tensors import Tensors
from samewise.errors import LoadError
from samewise.ops import Dense, Model, Ops, RelativeBias

_MOST_NAMED = 40


class _Listing:
    """`samewise.ops.Ops` that computes nothing. Each entry lists the names of which one must be stored."""

    def __init__(self) -> None:
        self.wanted: list[Sequence[str]] = []

    def rms_norm(self, x: None, name: str, *_: Any, **__: Any) -> None:
        self.wanted.append([f"{name}.weight"])

    def layer_norm(self, x: None, name: str, *_: Any) -> None:
        self.wanted += [[f"{name}.weight"], [f"{name}.bias"]]

    def project(self, x: None, *layers: Dense) -> list[None]:
        return list(map(self._note, layers))

    def split(self, x: None, parts: int) -> list[None]:
        return [None] * parts

    def __getattr__(self, _: str) -> Any:
        return self._note

    def _note(self, *arguments: Any, **keywords: Any) -> Any:
        for each in (*arguments, *keywords.values()):
            if isinstance(each, RelativeBias):
                self.wanted.append([f"{each.name}.weight"])
            elif isinstance(each, Dense) and not each.formula:
                self.wanted.append([f"{name}.weight" for name in (each.name, *each.tied)])
                self.wanted += [[f"{each.name}.bias"]] * each.bias


def check_complete(name: str, model: Model, tensors: Tensors) -> None:
    listing = _Listing()
    ops = cast(Ops[None], listing)
    if model.shape.has_encoder:
        model.encode(ops)
    model.logits(ops, model.decode(ops))
    if missing := dict.fromkeys(names[0] for names in listing.wanted if not any(each in tensors for each in names)):
        raise LoadError(
            f"{name} lacks the tensor{'s' * (len(missing) > 1)} {some(missing, _MOST_NAMED)}, which its config.json "
            "calls for. Save the whole generating model, with its own config."
        )
    if tensors.adapter and (strays := sorted(tensors.adapter.patches.keys() - {names[0] for names in listing.wanted})):
        raise LoadError(
            f"The adapter {tensors.adapter.name} changes {some(strays)}, which {name} does not have. "
            "Use the model that it was trained on."
        )
