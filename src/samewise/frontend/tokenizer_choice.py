"""Whether a checkpoint's tokenizer is ours or transformers'."""

from samewise.checkpoint import Checkpoint
from samewise.models import registry
from samewise.models.family import Family
from samewise.tokenization import Tokenizer, load_tokenizer_files


def load_tokenizer(checkpoint: Checkpoint, family: Family | None) -> Tokenizer:
    files = checkpoint.tokenizer_files
    if not family:
        from samewise.backends.transformers import loading
        from samewise.backends.transformers.tokenizer import TransformersTokenizer

        return TransformersTokenizer(loading.load_tokenizer(files.location, files.revision))
    # As in transformers, the config.json beside the tokenizer decides its class.
    config = checkpoint.tokenizer_model_config()
    own = registry.family_of(config)
    default, insists = (own or family).default_tokenizer, bool(own and own.insists_on_tokenizer)
    return load_tokenizer_files(files, default, config.get("tokenizer_class"), insists=insists)
