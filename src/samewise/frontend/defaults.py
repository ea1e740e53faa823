"""Reads the layers under every request: the override, the task, and the model's generation_config.json."""

import logging
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from samewise.checkpoint import Checkpoint
from samewise.checkpoint.files import read_json
from samewise.errors import InputError, LoadError, Notice, brief, suggestion
from samewise.models.ops import ModelDims
from samewise.settings import Defaults, Layer
from samewise.settings.fields import FIELDS, in_words, read_values
from samewise.settings.generation_file import check_token_ids, generation_keys, read_layer
from samewise.settings.layers import RolloutDefaults
from samewise.settings.notices import changes
from samewise.settings.options import ModelOptions
from samewise.settings.resolve import resolve
from samewise.settings.speech import USUAL_FOR_SPEECH

_log = logging.getLogger("samewise")

_FILE = "generation_config.json"
_TASK = "the task "
_FRAMING = ("eos_token_id", "bos_token_id", "pad_token_id", "decoder_start_token_id")


def read_tasks(checkpoint: Checkpoint, chosen: str | None) -> dict[str, dict[str, Any]]:
    """The entries of config.json's task_specific_params, of which `chosen` must be one."""
    found = checkpoint.config.get("task_specific_params")
    tasks = {name: task for name, task in found.items() if isinstance(task, dict)} if isinstance(found, dict) else {}
    if chosen is not None and chosen not in tasks:
        offered = f"Its tasks: {', '.join(map(brief, tasks))}." if tasks else "It has none: leave out `task`."
        if chosen in ("transcribe", "translate") and checkpoint.config.get("model_type") == "whisper":
            offered = "For a Whisper it is a setting: give it to transcribe, or in override_generation_config."
        raise InputError(f"{checkpoint.files.name} has no task {brief(chosen)}.{suggestion(chosen, tasks)} {offered}")
    return tasks


def load_defaults(
    checkpoint: Checkpoint,
    options: ModelOptions,
    dims: ModelDims,
    task: dict[str, Any],
    tokenizer_eos: Callable[[], int | None],
) -> Defaults:
    for_speech = dims.features is not None
    if for_speech and options.rollout:
        raise InputError(f"{checkpoint.files.name} transcribes speech, and has no rollout mode. Leave out `rollout`.")
    override = read_values(options.override_generation_config or {}, for_speech=for_speech)
    check_token_ids(override, dims.vocab_size)
    if "generation_config" in override:
        raise InputError("override_generation_config cannot hold generation_config. Give that as an option of its own.")
    notices: list[Notice] = []

    def layer(origin: str, content: Mapping[str, Any], *, in_use: bool = True) -> Layer:
        in_use = in_use and not options.rollout
        result, warnings = read_layer(origin, content, dims.vocab_size, in_use=in_use, for_speech=for_speech)
        notices.extend(warnings)
        return result

    inherited = [Layer("override", "override_generation_config", override), layer(_TASK + brief(options.task), task)]
    if path := given_generation_file(options):
        inherited.append(layer(options.generation_config, read_json(path)))
    content, uses_own = checkpoint.files.read_json(_FILE), options.generation_config == "auto"
    config = _with_decoders_keys(checkpoint.config)
    name, content = ("config.json", generation_keys(config)) if content is None else (_FILE, content)
    is_config, name = name != _FILE, checkpoint.files.source_of(name)
    own = layer(f"the model's {name}", content, in_use=uses_own)._replace(is_own=True)
    own = own._replace(gguf_file=name) if checkpoint.quantized_format == "GGUF" else own
    inherited, switched_off = ([*inherited, own], []) if uses_own else (inherited, [own])

    if not any("eos_token_id" in each.values for each in (*inherited[1:], own)):
        origin, eos = "config.json", None if is_config else config.get("eos_token_id")
        if eos is None:
            origin, eos = "the tokenizer", tokenizer_eos()
        inherited.append(fallback := layer(origin, {"eos_token_id": eos})._replace(is_own=True))
        if fallback.values:
            text = f"The model's {name} names no EOS, so {in_words(fallback.values)} comes from {origin}."
            notices.append(Notice("assumed", text))

    rollout = None
    if options.rollout:
        rollout = RolloutDefaults(bool(options.rollout_max_tokens or options.max_model_len), options.rollout_max_tokens)
        inherited, switched_off = [_for_rollouts(each, notices) for each in (*inherited, *switched_off)], []
        if options.defaults != "samewise":
            notices.append(Notice("not_applied", f"Not applied in rollout mode: the defaults of {options.defaults}."))
    system, mode = options.defaults, options.logprobs_mode
    defaults = Defaults(
        dims.vocab_size, dims.has_encoder, inherited, switched_off, system, mode, notices, rollout, for_speech
    )
    # The override is the user's own, so its mistakes show at load. The model's fail only the requests that meet them.
    sound = defaults.without_faults()
    if _takes_bare_requests(replace(sound, inherited=sound.inherited[1:])):
        resolve(sound, None, {})
    return defaults


def _with_decoders_keys(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model of several parts may name its special tokens only in the config of the one that writes."""
    inner = config.get("text_config") or config.get("decoder")
    if not isinstance(inner, dict):
        return config
    return {**inner, **{key: value for key, value in config.items() if value is not None}}


def _takes_bare_requests(defaults: Defaults) -> bool:
    try:
        resolve(defaults, None, {})
    except InputError:
        return False
    return True


def _for_rollouts(layer: Layer, notices: list[Notice]) -> Layer:
    """Only the ids that start and end a sequence remain. A forced token would not be the policy's."""
    ids = {name: value for name, value in layer.values.items() if name in _FRAMING and layer.source == "model"}
    dropped = {name: value for name, value in layer.values.items() if name not in ids and FIELDS[name].is_on(value)}
    if dropped:
        notices.append(Notice("not_applied", f"Not applied in rollout mode: {in_words(dropped)} in {layer.origin}."))
    return layer._replace(values=ids, unimplemented=(), is_own=True)


def given_generation_file(options: ModelOptions) -> Path | None:
    """The file that the option generation_config names, if it names one."""
    if (name := options.generation_config) in ("auto", "none", "vllm"):
        return None
    path = os.path.expanduser(name)  # noqa: PTH111 (os.path, since pathlib raises on names that are too long)
    path = os.path.join(path, _FILE) if os.path.isdir(path) else path  # noqa: PTH112, PTH118
    if not os.path.isfile(path):  # noqa: PTH113
        forms = f"auto, none, vllm, a JSON file, or a folder with a {_FILE}"
        raise LoadError(f"generation_config is {brief(name)}, but must be {forms}.")
    return Path(path)


def log_defaults(model_name: str, defaults: Defaults) -> None:
    """Says at load what applies unasked. A task's settings are left out, since the user chose the task.

    Every Whisper's file has bans that it needs, so those are no news.
    """
    for layer in defaults.inherited:
        if layer.source == "model" and not layer.origin.startswith(_TASK) and (values := changes(layer)):
            if defaults.for_speech and values.keys() <= USUAL_FOR_SPEECH:
                continue
            advice = 'To turn that off, set generation_config to "none".'
            _log.warning("%s: %s sets %s. %s", model_name, layer.origin, in_words(values), advice)
    for notice in defaults.notices:
        _log.warning("%s", notice)
