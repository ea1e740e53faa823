"""The adapters that requests name: the engine's `lora_modules`, and the last few that came as a LoRARequest."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import count
from typing import Any

from samewise.backends.lora import read_lora
from samewise.checkpoint import ModelFiles
from samewise.checkpoint.adapter import ADAPTER_FILES
from samewise.checkpoint.adapter_config import CONFIG
from samewise.decoding.request import LoadedLora
from samewise.engine.engine import Engine
from samewise.errors import InputError, Notice, brief, some, suggestion
from samewise.frontend.model_spec import ModelSpec
from samewise.lora.request import LoRARequest
from samewise.tokenization.config import read_templates

_KEPT = 16


class LoraCache:
    """An adapter also lives for as long as a request has it, so none is taken from under a running one."""

    def __init__(self, spec: ModelSpec, engine: Engine) -> None:
        self._spec, self._engine, self._serials = spec, engine, count()
        self._recent = lru_cache(_KEPT)(lambda path, stamp: self._load(path))
        self._named = {
            name: replace(self._load(path), request=LoRARequest(name, number, path))
            for number, (name, path) in enumerate((spec.options.lora_modules or {}).items(), 1)
        }

    def for_prompts(self, given: Any, num_prompts: int) -> list[LoadedLora | None]:
        if not isinstance(given, list | tuple):
            return [self.get(given)] * num_prompts
        if len(given) != num_prompts:
            raise InputError(
                f"There are {len(given)} lora_requests for {num_prompts} prompts. Give one for all, or one for each."
            )
        loaded: dict[str, LoadedLora | None] = {}
        for each in given:
            if repr(each) not in loaded:
                loaded[repr(each)] = self.get(each)
        return [loaded[repr(each)] for each in given]

    def get(self, given: Any) -> LoadedLora | None:
        if given is None:
            return None
        if isinstance(given, LoRARequest):
            return replace(self._recent(given.lora_path, tuple(_stamps(given.lora_path))), request=given)
        if isinstance(given, str) and given in self._named:
            return self._named[given]
        named = f", or one of the names in lora_modules: {some(self._named)}" if self._named else ""
        hint = suggestion(given, self._named) if isinstance(given, str) else ""
        raise InputError(f"lora_request is {brief(given)}, but must be a samewise.LoRARequest{named}.{hint}")

    def _load(self, path: str) -> LoadedLora:
        checkpoint, runner = self._spec.checkpoint, self._engine.core.runner
        files = checkpoint.locate_adapter(path)
        packed = runner.pack_lora(read_lora(files, checkpoint.files, runner.lora_targets))
        return LoadedLora(LoRARequest(path, 0, path), next(self._serials), packed, tuple(self._unapplied(files)))

    def _unapplied(self, files: ModelFiles) -> Iterator[Notice]:
        """Trainers save the tokenizer beside the adapter, so only a template that differs is worth a word."""
        own = read_templates(files).get("default")
        if own and own != self._spec.chat_template:
            text = (
                f"The chat template of the adapter {files.name} is not applied. To apply it, give it as chat_template."
            )
            yield Notice("not_applied", text)


def _stamps(path: str) -> Iterator[tuple[int, int, int]]:
    """They change when a folder's adapter is saved again. A hub id has none."""
    for name in (CONFIG, *ADAPTER_FILES):
        with suppress(OSError):
            status = os.stat(os.path.join(os.path.expanduser(path), name))  # noqa: PTH111, PTH116, PTH118
            yield status.st_ino, status.st_mtime_ns, status.st_size
