from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers as hf

from samewise.errors import LoadError, SamewiseError, brief, first_line
from samewise.models.ops import UNFIXED_CONTEXT, ModelDims


@contextmanager
def _loading(what: str) -> Iterator[None]:
    """One line for any failure, and no report on success."""
    verbosity = hf.logging.get_verbosity()
    hf.logging.set_verbosity_error()
    try:
        yield
    except SamewiseError:
        raise
    except Exception as error:  # transformers raises every kind.
        raise LoadError(f"transformers {hf.__version__} cannot load {what} ({first_line(error)}).") from error
    finally:
        hf.logging.set_verbosity(verbosity)


def load_config(name: str, revision: str | None, model_type: object) -> Any:
    if not isinstance(model_type, str) or model_type not in hf.CONFIG_MAPPING:
        raise LoadError(
            f"{name} has the model_type {brief(model_type)}, which neither samewise nor transformers {hf.__version__} "
            "knows. samewise never runs a model's own code; a newer transformers may have it."
        )
    with _loading(f"the config of {name}"):
        config = hf.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    if config.is_encoder_decoder:
        generates = type(config) in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    else:
        is_encoder = type(config) in hf.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        generates = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING and not is_encoder
    if not generates:
        raise LoadError(
            f"{name} is a {model_type} model, which does not generate text from text. "
            "Use a causal or encoder-decoder one."
        )
    return config


def dims_of(config: Any) -> ModelDims:
    """The cache's sizes are an upper estimate, since only the pool's accounts use them."""
    text = config.get_text_config(decoder=True)

    def size(*names: str) -> int | None:
        return next(
            (value for name in names if isinstance(value := getattr(text, name, None), int) and value > 0), None
        )

    context = size("max_position_embeddings", "max_seq_len")
    if not (vocabulary := size("vocab_size")):
        raise LoadError(f"The config of this {config.model_type} model gives no vocab_size. Use another model.")
    layers, width = size("num_hidden_layers") or 1, size("hidden_size") or 1024
    return ModelDims(
        vocabulary, layers, 1, width, context or UNFIXED_CONTEXT, context is not None, bool(config.is_encoder_decoder)
    )


def load_model(name: str, revision: str | None, dtype: str, device: Any) -> Any:
    with _loading(name):
        config = hf.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        loader = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
        model, report = loader.from_pretrained(
            name, revision=revision, dtype=getattr(torch, dtype), trust_remote_code=False, output_loading_info=True
        )
        # transformers would fill them with random values.
        if missing := sorted(report["missing_keys"]):
            raise LoadError(
                f"{name} lacks the tensor {missing[0]}, and {len(missing) - 1} more. Save the whole generating model."
            )
        return model.to(device).eval()


def load_tokenizer(name: str, revision: str | None) -> Any:
    with _loading(f"the tokenizer of {name}"):
        tokenizer = hf.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    # From a folder without its files, transformers builds a tokenizer that knows only the special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise LoadError(
            f"{name} has no tokenizer. Save one into that folder, or name the base model with the option `tokenizer`."
        )
    return tokenizer
