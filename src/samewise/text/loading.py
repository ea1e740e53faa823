"""Which tokenizer a model's files call for."""

from samewise.checkpoint import Files
from samewise.text.config import read_config
from samewise.text.fairseq import M2m100Tokenizer, MarianTokenizer
from samewise.text.native import NativeTokenizer
from samewise.text.tokenizer import Tokenizer


def load_tokenizer_files(
    files: Files, default: str | None, named: object = None, *, insists: bool = False
) -> Tokenizer:
    """`default` is the family's class, and `named` the one in config.json."""
    config = read_config(files)
    name = config.get("tokenizer_class") or named or default
    if insists and "tokenizer.json" in files.names:
        name = default
    elif insists:
        config["as_sentencepiece"] = True  # transformers then converts that file without the class's own steps.
    name = str(name).removesuffix("Fast") if name else None
    if own := {"MarianTokenizer": MarianTokenizer, "M2M100Tokenizer": M2m100Tokenizer}.get(name or ""):
        return own(files, config)
    return NativeTokenizer(files, config, name)
