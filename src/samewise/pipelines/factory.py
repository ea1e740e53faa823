"""From the arguments of transformers' `pipeline` to an engine that is set up as that one was."""

import logging
import os
import re
from contextlib import ExitStack
from tempfile import TemporaryDirectory
from typing import Any

from samewise.errors import InputError, brief, suggestion
from samewise.frontend.model_spec import ModelSpec
from samewise.llm import LLM
from samewise.pipelines import speech
from samewise.pipelines.tasks import Pipeline, TextGeneration, TextToText, read_keywords
from samewise.settings.fields import read_values
from samewise.settings.options import is_option, read_options

_log = logging.getLogger("samewise")

# Each task's key in the results, and transformers' model for it.
_TASKS = {
    "summarization": ("summary", "sshleifer/distilbart-cnn-12-6"),
    "translation": ("translation", "google-t5/t5-base"),
    "text2text-generation": ("generated", "google-t5/t5-base"),
    "text-generation": ("generated", "openai-community/gpt2"),
}
_PAIR = re.compile(r"translation_(.+)_to_(.+)")
_IDLE = ("framework", "use_fast", "num_workers", "low_cpu_mem_usage", "attn_implementation")
# transformers 4 cannot tell its own defaults from unset values, and its trainers write them into a model's files.
_AS_IF_UNSET = (("max_length", 20), ("num_beams", 1), ("do_sample", False), ("temperature", 1.0))
_LACKING = {
    "config": "Edit a copy of the model's config.json.",
    "token": "Set HF_TOKEN, or run `hf auth login`.",
    "cache_dir": "Set HF_HOME.",
    "assistant_model": 'Name it in speculative_config={"model": ...}.',
    "quantization_config": 'Use quantization="int8".',
}


def pipeline(task: str | None = None, model: Any = None, *, tokenizer: Any = None, **keywords: Any) -> Pipeline:
    """`task` is summarization, translation, translation_XX_to_YY, text2text-generation, text-generation or
    automatic-speech-recognition.

    `model` is a hub id, a folder or a loaded model. `keywords` are options of `LLM` and defaults for calls.
    """
    pair = _PAIR.fullmatch(task) if isinstance(task, str) else None
    kind = "translation" if pair else task
    known = (*_TASKS, speech.TASK)
    if kind not in (*known, *([None] if model else [])):
        raise InputError(
            f"The task is {brief(task)}, but must be one of {', '.join(known)}.{suggestion(str(task), known)}"
        )
    if model is None and kind == speech.TASK:
        raise InputError(f"transformers' own model for {kind} is no Whisper. Name one, such as openai/whisper-small.")
    if model is None and kind:
        model = _TASKS[kind][1]
        _log.warning("No model was given, so this is transformers' choice for the task: %s.", model)
    options, defaults = _split(keywords)
    options.setdefault("defaults", "transformers")
    if kind:
        _check_defaults(kind, defaults)
    with ExitStack() as stack:
        model = _on_disk(stack, model)
        options["tokenizer"] = _on_disk(stack, tokenizer)
        if options["tokenizer"] == model:
            del options["tokenizer"]
        spec = ModelSpec(model, read_options(options))
        has_encoder = spec.dims.has_encoder
        fitting = speech.TASK if spec.dims.features else "text2text-generation" if has_encoder else "text-generation"
        if not kind:
            _check_defaults(kind := fitting, defaults)
        if fitting != ("text2text-generation" if kind in ("summarization", "translation") else kind):
            raise InputError(f"{spec.name} is no model for {kind}. Use the task {fitting}.")
        if kind == speech.TASK:
            return speech.SpeechRecognition(_load(model, options, speech.defaults_of(spec)), defaults)
        options["task"] = _own_task(spec, task or kind)
        if (
            spec.checkpoint.quantized_format == "GGUF"
            and kind in ("summarization", "translation")
            and "prefix" not in defaults
        ):
            _log.warning(
                "A GGUF file has no task_specific_params, so nothing tells %s its task or language. "
                'Give the words as `prefix`, such as "translate English to French: ".',
                spec.name,
            )
        own_task = spec.tasks.get(options["task"], {})
        if "prefix" not in own_task and isinstance(prefix := spec.checkpoint.config.get("prefix"), str):
            defaults = {"prefix": prefix, **defaults}  # bart-large-cnn's is a space, which changes its summaries.
        llm = _load(model, options, _defaults_of(spec, own_task))
    if pair and llm.get_tokenizer().languages.has_source:
        defaults = {"src_lang": pair[1], "tgt_lang": pair[2], **defaults}
    if has_encoder:
        return TextToText(task or kind, llm, defaults, _TASKS[kind][0])
    return TextGeneration(kind, llm, defaults)


def _check_defaults(kind: str, defaults: dict[str, Any]) -> None:
    """A mistake should show before the model loads."""
    (speech.read_keywords if kind == speech.TASK else read_keywords)(defaults)


def _load(model: Any, options: dict[str, Any], usual: dict[str, Any]) -> LLM:
    override = read_values(options.get("override_generation_config") or {}, for_speech=True)
    return LLM(model, **options | {"override_generation_config": usual | override})


def _split(keywords: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    given = {
        name: value
        for name, value in ((keywords.pop("model_kwargs", None) or {}) | keywords).items()
        if value is not None
    }
    for name in given.keys() & _LACKING:
        raise InputError(f"samewise's pipeline does not take {name}. {_LACKING[name]}")
    if "torch_dtype" in given:
        given["dtype"] = given.pop("torch_dtype")
    if (device := given.pop("device", given.pop("device_map", None))) is not None:
        given["device"] = device if not isinstance(device, int) else "cpu" if device < 0 else f"cuda:{device}"
    options = {name: value for name, value in given.items() if is_option(name)}
    return options, {name: value for name, value in given.items() if name not in options and name not in _IDLE}


def _on_disk(stack: ExitStack, given: Any) -> Any:
    """An object may have changed since it was loaded, so its name would not do."""
    if not hasattr(given, "save_pretrained"):
        return os.fspath(given) if isinstance(given, os.PathLike) else given
    folder = stack.enter_context(TemporaryDirectory(prefix="samewise-"))
    given.save_pretrained(folder)
    return folder


def _own_task(spec: ModelSpec, task: str) -> str | None:
    """The entry of the model's task_specific_params."""
    pairs: list[str] = [name for name in spec.tasks if _PAIR.fullmatch(name)]
    if task == "translation" and pairs:
        _log.warning("The task translation is %s for this model. Name the pair for another.", pairs[0])
        return pairs[0]
    if pairs and _PAIR.fullmatch(task) and task not in pairs:
        raise InputError(
            f"{spec.name} has no {task}. Use {', '.join(pairs)}, or text2text-generation with your own prefix."
        )
    return task if task in spec.tasks else None


def _defaults_of(spec: ModelSpec, task: dict[str, Any]) -> dict[str, Any]:
    """transformers 4.57's, where the model is silent. As there, a task's max_length does not count."""
    layers = (layer.values for layer in spec.defaults.inherited if layer.source == "model")
    own = {name for values in layers for name, value in values.items() if (name, value) not in _AS_IF_UNSET}
    own |= {"max_tokens"} if "max_length" in own else set()
    usual = {"num_beams": 4} if spec.dims.has_encoder else {"do_sample": True, "temperature": 0.7}
    return {name: value for name, value in {**usual, "max_tokens": 256}.items() if name not in own and name not in task}
