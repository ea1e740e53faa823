"""Whether a checkpoint's tokenizer is ours or transformers', and which of its chat templates a user means."""

import logging
from contextlib import suppress
from functools import partial
from importlib.util import find_spec

from samewise.checkpoint import Checkpoint, ModelFiles
from samewise.checkpoint.files import read_template
from samewise.checkpoint.gguf.files import GgufFiles
from samewise.checkpoint.held import HeldFiles
from samewise.errors import InputError, LoadError, brief
from samewise.models import registry
from samewise.models.family import Family
from samewise.tokenization import Tokenizer, load_tokenizer_files
from samewise.tokenization.builders import MismatchedTokenizerError
from samewise.tokenization.config import NeedsTransformersError
from samewise.tokenization.loading import EmptyTokenizer

_log = logging.getLogger("samewise")

_OWN_FOLDER = "Save the tokenizer in a folder of its own, and name that with the option `tokenizer`."


def load_tokenizer(checkpoint: Checkpoint, family: Family | None) -> Tokenizer:
    files = checkpoint.tokenizer_files
    if isinstance(files, HeldFiles):
        return EmptyTokenizer()
    if isinstance(files, GgufFiles):
        return _load_from_gguf(files)
    if not family:
        return _load_with_transformers(files)
    # As in transformers, the config.json beside the tokenizer decides its class.
    config = checkpoint.tokenizer_model_config()
    own = registry.family_of(config)
    default, insists = (own or family).default_tokenizer, registry.insists_on_tokenizer(config)
    load_natively = partial(load_tokenizer_files, files, default, config.get("tokenizer_class"), insists=insists)
    try:
        return load_natively()
    except NeedsTransformersError as error:
        obstacle = error
    is_mismatch = isinstance(obstacle, MismatchedTokenizerError)
    advice = 'transformers may read it. Install the torch extra: pip install "samewise[torch]"'
    if all(map(find_spec, ("torch", "transformers"))):
        try:
            tokenizer = _load_with_transformers(files)
        except LoadError as error:
            advice = f"{error} Check tokenizer_config.json, or name another tokenizer with the option `tokenizer`."
        else:
            if is_mismatch:
                _log.warning("%s. As in transformers, texts are split badly. %s", obstacle, _mend_mismatch(insists))
            _log.info("%s, so the tokenizer is transformers'.", obstacle)
            return tokenizer
    with suppress(NeedsTransformersError):
        return load_natively(as_stored=True)
    raise LoadError(f"{obstacle}. {_mend_mismatch(insists) if is_mismatch else advice}") from obstacle


def named_template(tokenizer: Tokenizer, given: object) -> str:
    """One of the model's templates by its name, a Jinja template, or its file."""
    if isinstance(given, str) and given in tokenizer.chat_templates:
        return tokenizer.chat_templates[given]
    try:
        return read_template(given)
    except InputError as error:
        if tokenizer.chat_templates.keys() <= {"default"}:
            raise
        raise InputError(f"{error} The model's own are named {brief(sorted(tokenizer.chat_templates))}.") from error


def _mend_mismatch(insists: bool) -> str:
    """A family that insists overrules the class that the tokenizer names, but only in its own folder."""
    return _OWN_FOLDER if insists else "Set tokenizer_class in tokenizer_config.json to the class that made it."


def _load_from_gguf(files: GgufFiles) -> Tokenizer:
    try:
        return load_tokenizer_files(files, None)
    except NeedsTransformersError as error:
        raise LoadError(f"{error}. Name the model that it was made from with the option `tokenizer`.") from error


def _load_with_transformers(files: ModelFiles) -> Tokenizer:
    from samewise.backends.transformers import loading
    from samewise.backends.transformers.tokenizer import TransformersTokenizer

    return TransformersTokenizer(loading.load_tokenizer_of(files))
