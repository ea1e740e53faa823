from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers as hf

from samewise.checkpoint import Checkpoint, ModelFiles, locate
from samewise.checkpoint.adapter_config import CONFIG
from samewise.checkpoint.gguf.files import GgufFiles
from samewise.checkpoint.stores import WEIGHT_FILES, weight_files
from samewise.checkpoint.tensors import open_tensors, quantized_format
from samewise.errors import LoadError, SamewiseError, brief, first_line
from samewise.models.ops import UNFIXED_CONTEXT, KVLayer, ModelDims
from samewise.models.registry import architecture_of, model_type_of
from samewise.models.rope import scaled_context
from samewise.tokenization import builders
from samewise.tokenization.config import ROLES, read_config

_NO_REMOTE_CODE = "samewise never runs a model's own code, even with trust_remote_code"


@contextmanager
def reporting_failure(what: str) -> Iterator[None]:
    """One line for any failure, and no report on success."""
    verbosity = hf.logging.get_verbosity()
    hf.logging.set_verbosity_error()
    try:
        yield
    except SamewiseError:
        raise
    except Exception as error:  # transformers raises every kind.
        if "trust_remote_code" in str(error):
            raise LoadError(f"It takes the model's own code to load {what}, and {_NO_REMOTE_CODE}.") from error
        raise LoadError(f"transformers {hf.__version__} cannot load {what} ({first_line(error)}).") from error
    finally:
        hf.logging.set_verbosity(verbosity)


def _config_class(files: ModelFiles) -> Any:
    content = files.read_json("config.json") or {}
    model_type, architecture = model_type_of(content), architecture_of(content)
    if isinstance(model_type, str) and model_type in hf.CONFIG_MAPPING:
        return hf.AutoConfig if content.get("model_type") else hf.CONFIG_MAPPING[model_type]
    if not model_type and (found := getattr(getattr(hf, architecture, None), "config_class", None)):
        return found
    what = f"model_type {brief(model_type)}" if model_type else f"architecture {brief(architecture)}"
    own_code = f"It comes with code of its own, but {_NO_REMOTE_CODE}. " * bool(content.get("auto_map"))
    raise LoadError(
        f"{files.name} has the {what}, which neither samewise nor transformers {hf.__version__} knows. "
        f"{own_code}A newer transformers may have it."
    )


def auto_class(config: Any) -> Any:
    """Some wrappers of a text model are known only as readers of images."""
    if config.is_encoder_decoder:
        return hf.AutoModelForSpeechSeq2Seq if config.model_type == "whisper" else hf.AutoModelForSeq2SeqLM
    is_causal = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
    return hf.AutoModelForCausalLM if is_causal else hf.AutoModelForImageTextToText


def _load_config(files: ModelFiles) -> Any:
    name = files.name
    with reporting_failure(f"the config of {name}"):
        if isinstance(files, GgufFiles):
            config = hf.AutoConfig.for_model(**files.read_json("config.json") or {})
        else:
            config = _config_class(files).from_pretrained(files.path("config.json"), trust_remote_code=False)
    is_encoder = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if type(config) not in auto_class(config)._model_mapping or (is_encoder and not config.is_encoder_decoder):
        raise LoadError(
            f"{name} is a {config.model_type} model, which does not generate text from text. "
            "Use a causal or encoder-decoder one."
        )
    return config


def dims_of(checkpoint: Checkpoint) -> ModelDims:
    """The cache's sizes are an upper estimate, since only the pool's accounts use them."""
    config = _load_config(checkpoint.files)
    text = config.get_text_config(decoder=True)

    def size(*names: str) -> int | None:
        return next(
            (value for name in names if isinstance(value := getattr(text, name, None), int) and value > 0), None
        )

    context = size("max_position_embeddings", "max_seq_len")
    if context and isinstance(rope := getattr(text, "rope_parameters", None), dict):
        with reporting_failure(f"the rope parameters of {checkpoint.files.name}"):
            context = scaled_context(rope, context)
    if not (vocabulary := checkpoint.adapter_vocab_size or size("vocab_size")):
        raise LoadError(f"The config of this {config.model_type} model gives no vocab_size. Use another model.")
    layers, width = size("num_hidden_layers") or 1, size("hidden_size") or 1024
    return ModelDims(
        vocabulary,
        (KVLayer(1, width),) * min(layers, 1 << 12),
        context or UNFIXED_CONTEXT,
        context is not None,
        bool(config.is_encoder_decoder),
    )


@contextmanager
def _without_adapter(files: ModelFiles) -> Iterator[str]:
    """Where the model is. transformers would apply an adapter that lies beside it, if PEFT happens to be installed."""
    if CONFIG not in files.names:
        yield files.location
        return
    with TemporaryDirectory() as folder:
        indexes = (f"{name}.index.json" for name in WEIGHT_FILES)
        for name in files.names & {"config.json", "generation_config.json", *indexes, *weight_files(files)}:
            Path(folder, name).symlink_to(files.path(name).absolute())
        yield folder


def load_model(name: str, revision: str | None, dtype: str, device: Any) -> Any:
    return load_checkpoint(locate(name, revision), dtype, device)


def load_checkpoint(files: ModelFiles, dtype: str, device: Any) -> Any:
    name, config = files.name, _load_config(files)
    with reporting_failure(name):
        load = _load_dequantized if quantized_format(files) else _load_as_stored
        model, report = load(files, config, dtype=getattr(torch, dtype), output_loading_info=True)
        # transformers would fill them with random values.
        if missing := sorted(report["missing_keys"]):
            raise LoadError(
                f"{name} lacks the tensor {missing[0]}, and {len(missing) - 1} more. Save the whole generating model."
            )
        return model.to(device).eval()


def _load_as_stored(files: ModelFiles, config: Any, **options: Any) -> Any:
    with _without_adapter(files) as location:
        return auto_class(config).from_pretrained(
            location,
            config=config,
            revision=files.revision,
            cache_dir=files.cache_dir,
            adapter_kwargs={"cache_dir": files.cache_dir},
            trust_remote_code=False,
            **options,
        )


def _load_dequantized(files: ModelFiles, config: Any, **options: Any) -> Any:
    """The dense model that a quantized checkpoint means. transformers' own readers may round more than the weights."""
    vars(config).pop("quantization_config", None)
    with closing(open_tensors(files)) as tensors:
        weights = {name: torch.from_numpy(array.astype(np.float32, order="C")) for name, array in tensors.read_floats()}
    kind = auto_class(config)._model_mapping[type(config)]
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    settings = files.read_json("generation_config.json")
    generation = settings and hf.GenerationConfig.from_dict(settings)
    return kind.from_pretrained(
        None, config=config, state_dict=weights, generation_config=generation or None, **options
    )


def load_tokenizer_of(files: ModelFiles) -> Any:
    """For a GGUF file it is ours in transformers' class, so that both sides read the same ids."""
    if not isinstance(files, GgufFiles):
        return load_tokenizer(files.location, files.revision, files.cache_dir)
    given = read_config(files)
    pipeline, config = builders.build(files, given, given["tokenizer_class"])
    return hf.PreTrainedTokenizerFast(tokenizer_object=pipeline, **{role: config.get(role) for role in ROLES})


def load_tokenizer(name: str, revision: str | None, cache_dir: str | None = None) -> Any:
    with reporting_failure(f"the tokenizer of {name}"):
        tokenizer = hf.AutoTokenizer.from_pretrained(
            name, revision=revision, cache_dir=cache_dir, trust_remote_code=False
        )
    # From a folder without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise LoadError(
            f"{name} has no tokenizer. Save one into that folder, or name the base model with the option `tokenizer`."
        )
    return tokenizer
