"""All that is known of a model before its weights load."""

import os
from dataclasses import replace
from functools import cached_property

from samewise.backends.registry import choose_backend
from samewise.checkpoint import Checkpoint
from samewise.checkpoint.held import HeldFiles
from samewise.errors import InputError
from samewise.frontend.defaults import load_defaults, read_tasks
from samewise.frontend.tokenizer_choice import load_tokenizer, named_template
from samewise.models import registry
from samewise.models.family import Family
from samewise.settings.fields import read_values
from samewise.settings.options import EngineConfig
from samewise.tokenization import Tokenizer


class ModelSpec:
    def __init__(self, model: str | os.PathLike[str] | HeldFiles, options: EngineConfig) -> None:
        read_values(options.override_generation_config or {}, for_speech=True)  # A mistake shows before any download.
        self.options, self.checkpoint = options, Checkpoint(model, options)
        files, config = self.checkpoint.files, self.checkpoint.config
        self.name, self.backend = files.name, choose_backend(options, self.checkpoint)
        self.family: Family | None = None
        """Our code for the model. None on the transformers backend."""
        if self.backend.name == "transformers":
            from samewise.backends.transformers.loading import dims_of

            self.dims = dims_of(self.checkpoint)
        else:
            _ = self.checkpoint.scheme  # One that samewise lacks should show before the weights download.
            self.family = registry.describe(self.name, config, options.max_model_len, files.source_of("config.json"))
            self.dims = self.family.dims
        self.max_model_len = options.max_model_len or self.dims.max_positions
        if self.max_model_len > self.dims.max_positions and self.dims.has_fixed_positions:
            raise InputError(
                f"max_model_len is {self.max_model_len}, but {self.name} has only {self.dims.max_positions} positions. "
                "Lower it."
            )
        self.tasks = read_tasks(self.checkpoint, options.task)
        task = self.tasks[options.task] if options.task else {}
        self.prefix = str(task.get("prefix") or "")
        """What the task puts before each prompt."""
        defaults = load_defaults(self.checkpoint, options, self.dims, task, lambda: self.tokenizer.eos_token_id)
        self.defaults = replace(defaults, notices=[*self.checkpoint.unapplied(), *defaults.notices])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self.checkpoint, self.family)

    @cached_property
    def chat_template(self) -> str | None:
        given = self.options.chat_template
        return self.tokenizer.chat_template if given is None else named_template(self.tokenizer, given)
