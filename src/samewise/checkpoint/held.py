"""A model that is in this process's memory, seen as a folder."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.stores import HeldTensors


class HeldFiles(ModelFiles):
    """It has no tokenizer and no generation settings. Its tensors are PyTorch's, and can be read once."""

    def __init__(self, name: str, config: dict[str, Any], tensors: Mapping[str, Any]) -> None:
        self._settings = {"config.json": config, "generation_config.json": {"eos_token_id": []}}
        super().__init__(name, Path(), self._settings)
        self._store = HeldTensors(tensors)

    def read_json(self, file: str) -> dict[str, Any] | None:
        return copy.deepcopy(self._settings.get(file))

    def open_store(self) -> HeldTensors:
        return self._store
