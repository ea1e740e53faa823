"""How a call names its adapter."""

import os
from dataclasses import dataclass

from samewise.errors import InputError, brief

__all__ = ["LoRARequest"]


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT LoRA adapter for one request, with vLLM's fields.

    It is `lora_path`, a folder or a hub id, that tells adapters apart, and a folder is read again once its files have
    changed. So the name and the id are only labels, and `load_inplace` is never needed.
    """

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False

    def __post_init__(self) -> None:
        path = os.fspath(self.lora_path) if isinstance(self.lora_path, os.PathLike) else self.lora_path
        if not isinstance(path, str) or not path.strip() or not path.isprintable():
            raise InputError(f"lora_path is {brief(self.lora_path)}, but must be an adapter's folder or hub id.")
        object.__setattr__(self, "lora_path", path)

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path
