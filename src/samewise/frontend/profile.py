import logging
import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from samewise import models
from samewise.backends.choice import choose_backend
from samewise.checkpoint import Files, locate, read_config
from samewise.checkpoint.adapter import CONFIG, base_of, vocabulary_of
from samewise.checkpoint.files import read_json, read_text
from samewise.checkpoint.locate import absent_parts, has_tokenizer
from samewise.checkpoint.stores import WEIGHT_FILES
from samewise.errors import InputError, LoadError, brief, suggestion
from samewise.settings import Defaults, Layer
from samewise.settings.fields import FIELDS, in_words, read_values
from samewise.settings.generation_file import check_token_ids, generation_keys, read_layer
from samewise.settings.layers import Rollout
from samewise.settings.notices import changes
from samewise.settings.resolve import resolve
from samewise.text import Tokenizer, load_tokenizer_files

_log = logging.getLogger("samewise")

_FILE = "generation_config.json"
_MODES = ("auto", "none", "vllm")
_FRAMING = ("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id")


class Profile:
    """A model as an engine's options set it up, without its weights."""

    def __init__(self, model: str | os.PathLike[str], options: Mapping[str, Any]) -> None:
        self._options = options
        override = read_values(options["override_generation_config"] or {})
        self.files, self.adapter_files = _locate_with_adapter(model, options)
        self.config = read_config(self.files)
        if self.adapter_files and (vocabulary := vocabulary_of(self.adapter_files)):
            self.config["vocab_size"] = vocabulary
        model_type = self.config.get("model_type")
        self.backend = choose_backend(options["backend"], options["device"], models.obstacle(self.config))
        if self.adapter_files and self.backend.name == "transformers":
            raise InputError("The transformers backend takes no adapter. Call merge_and_unload(), and save the model.")
        if options["quantization"] and self.backend.name != "cpu":
            raise InputError(
                f"Only the cpu backend has int8, and this model runs on {self.backend.name}, {self.backend.reason}. "
                "Leave out `quantization`."
            )
        self.family: models.Family | None = None
        if self.backend.name == "transformers":
            from samewise.backends.transformers import loading

            self.shape = loading.shape_of(loading.load_config(self.files.location, self.files.revision, model_type))
        else:
            self.family = models.describe(self.files.name, self.config)
            self.shape = self.family.shape
        self.context = self._context()
        tasks = self.config.get("task_specific_params")
        self.tasks = (
            {name: task for name, task in tasks.items() if isinstance(task, dict)} if isinstance(tasks, dict) else {}
        )
        self.prefix = str(self._task().get("prefix") or "")
        self.defaults = self._defaults(override)
        # Refuses at load what would refuse every bare request.
        resolve(self.defaults, None, {})

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """A folder or hub id, and a revision."""
        return self._tokenizer_files.location, self._tokenizer_files.revision

    @cached_property
    def _tokenizer_files(self) -> Files:
        name, revision = self._options["tokenizer"], self._options["tokenizer_revision"]
        if name or revision:
            return locate(name or self.files.name, revision)
        # An adapter may come with tokens or a template of its own.
        return self.adapter_files if self.adapter_files and has_tokenizer(self.adapter_files) else self.files

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.family:
            files = self._tokenizer_files
            # One error for all that is missing. What lacks only one part gets that part's own advice.
            if not has_tokenizer(files) and len(absent := absent_parts(self.files, files)) > 1:
                raise self.files.missing(", and no ".join(absent))
            # As in transformers, the config.json beside the tokenizer decides its class.
            config = self.config if files is self.files else files.read_json("config.json") or {}
            own = models.family_of(config)
            default, insists = (own or self.family).default_tokenizer, bool(own and own.insists_on_tokenizer)
            return load_tokenizer_files(files, default, config.get("tokenizer_class"), insists=insists)
        from samewise.backends.transformers.loading import load_tokenizer
        from samewise.backends.transformers.tokenizer import TransformersTokenizer

        return TransformersTokenizer(load_tokenizer(*self.tokenizer_source))

    @cached_property
    def chat_template(self) -> str | None:
        given = self._options["chat_template"]
        return self.tokenizer.chat_template if given is None else read_template(given)

    def fingerprint(self) -> str:
        """The revisions of all that it loads from."""
        return "+".join(
            files.fingerprint()
            for files in dict.fromkeys([self.files, self._tokenizer_files, self.adapter_files])
            if files
        )

    def given_texts(self) -> dict[str, str]:
        """What the options that may name a file stand for."""
        texts = {"chat_template": self._options["chat_template"] and self.chat_template}
        if (name := self._options["generation_config"]) not in _MODES:
            texts["generation_config"] = read_text(_given_file(name))
        return {name: text for name, text in texts.items() if text}

    def log_defaults(self) -> None:
        for layer in self.defaults.inherited:
            if layer.source == "model" and layer.origin != self._task_origin and (values := changes(layer)):
                _log.warning(
                    '%s: %s sets %s. To turn that off, set generation_config to "none".',
                    self.files.name,
                    layer.origin,
                    in_words(values),
                )
        for notice in self.defaults.notices:
            _log.warning("%s", notice)

    def _context(self) -> int:
        asked: int | None = self._options["max_model_len"]
        if asked and asked > self.shape.context and self.shape.context_is_fixed:
            raise InputError(
                f"max_model_len is {asked}, but {self.files.name} has only {self.shape.context} positions. Lower it."
            )
        return asked or self.shape.context

    @property
    def _task_origin(self) -> str:
        return f"the task {brief(self._options['task'])}"

    def _task(self) -> dict[str, Any]:
        name = self._options["task"]
        if name is not None and name not in self.tasks:
            offered = (
                f"Its tasks: {', '.join(map(brief, self.tasks))}." if self.tasks else "It has none: leave out `task`."
            )
            raise InputError(f"{self.files.name} has no task {brief(name)}.{suggestion(name, self.tasks)} {offered}")
        return self.tasks.get(name, {})

    def _defaults(self, override: dict[str, Any]) -> Defaults:
        vocabulary, mode = self.shape.vocabulary, self._options["generation_config"]
        check_token_ids(override, vocabulary)
        if "generation_config" in override:
            raise InputError(
                "override_generation_config cannot hold generation_config. Give that as an option of its own."
            )
        notices: list[str] = []

        def layer(origin: str, content: Mapping[str, Any], *, in_use: bool = True) -> Layer:
            result, warnings = read_layer(origin, content, vocabulary, in_use=in_use and not self._options["rollout"])
            notices.extend(warnings)
            return result

        inherited = [Layer("override", "override_generation_config", override), layer(self._task_origin, self._task())]
        if mode not in _MODES:
            inherited.append(layer(mode, read_json(_given_file(mode))))
        content = self.files.read_json(_FILE)
        name, content = ("config.json", generation_keys(self.config)) if content is None else (_FILE, content)
        own = layer(f"the model's {name}", content, in_use=mode == "auto")._replace(is_own=True)
        switched_off = [] if mode == "auto" else [own]
        inherited += [own] if mode == "auto" else []

        if not any("eos_token_id" in each.values for each in (*inherited[1:], own)):
            origin, eos = "config.json", self.config.get("eos_token_id") if name == _FILE else None
            if eos is None:
                origin, eos = "the tokenizer", self.tokenizer.eos_token_id
            inherited.append(fallback := layer(origin, {"eos_token_id": eos})._replace(is_own=True))
            if fallback.values:
                notices.append(f"The model's {name} names no EOS, so {in_words(fallback.values)} comes from {origin}.")
        if self._options["rollout"]:
            return self._for_rollouts([*inherited, *switched_off], notices)
        return Defaults(
            vocabulary,
            self.shape.has_encoder,
            inherited,
            switched_off,
            self._options["defaults"],
            self._options["logprobs_mode"],
            notices,
        )

    def _for_rollouts(self, layers: list[Layer], notices: list[str]) -> Defaults:
        """Only the ids that start and end a sequence remain. A forced token would not be the policy's."""
        options, kept = self._options, []
        for layer in layers:
            ids = {name: value for name, value in layer.values.items() if name in _FRAMING and layer.source == "model"}
            kept.append(layer._replace(values=ids, unimplemented=(), is_own=True))
            if dropped := {
                name: value for name, value in layer.values.items() if name not in ids and FIELDS[name].is_on(value)
            }:
                notices.append(f"Not applied in rollout mode: {in_words(dropped)} in {layer.origin}.")
        if options["defaults"] != "samewise":
            notices.append(f"Not applied in rollout mode: the defaults of {options['defaults']}.")
        length = options["rollout_max_tokens"]
        return Defaults(
            self.shape.vocabulary,
            self.shape.has_encoder,
            kept,
            logprobs_mode=options["logprobs_mode"],
            notices=notices,
            rollout=Rollout(bool(length or options["max_model_len"]), length),
        )


def _locate_with_adapter(model: str | os.PathLike[str], options: Mapping[str, Any]) -> tuple[Files, Files | None]:
    files = locate(model, options["revision"])
    has_weights = any(name.startswith(WEIGHT_FILES) for name in files.names)
    if CONFIG not in files.names or ("config.json" in files.names and has_weights):
        if CONFIG in files.names and not options["adapter"]:
            _log.warning(
                "%s holds a whole model, so its adapter is not applied. To apply it, name it as `adapter`.", files.name
            )
        return files, options["adapter"] and locate(options["adapter"])
    if options["adapter"]:
        raise InputError(f"{files.name} is an adapter already. Give a whole model, or leave out `adapter`.")
    base, revision = base_of(files)
    try:
        return locate(base, revision), files
    except LoadError as error:
        raise LoadError(
            f"The adapter {files.name} is for {brief(base)}. "
            f"{error} Or give the base as the model, and this as `adapter`."
        ) from error


def read_template(given: object) -> str:
    """A Jinja template, or its file."""
    if isinstance(given, str) and "{" in given:
        return given
    if not isinstance(given, str | os.PathLike) or not os.path.isfile(given):  # noqa: PTH113 (pathlib raises on long names)
        raise InputError(f"chat_template is {brief(given)}, which is neither a file nor a Jinja template.")
    return read_text(Path(given))


def _given_file(name: str) -> Path:
    path = os.path.expanduser(name)  # noqa: PTH111 (os.path, since pathlib raises on names that are too long)
    path = os.path.join(path, _FILE) if os.path.isdir(path) else path  # noqa: PTH112, PTH118
    if not os.path.isfile(path):  # noqa: PTH113
        raise LoadError(
            f"generation_config is {brief(name)}, but must be auto, none, vllm, a JSON file, or a folder with "
            f"a {_FILE}."
        )
    return Path(path)
