"""Builds the tokenizer that transformers runs, which is often not the one in tokenizer.json.

transformers' tokenizer classes keep that file's vocabulary and put steps of their own around it.
"""

import base64
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from samewise.checkpoint import Files
from samewise.errors import LoadError

Config = Mapping[str, Any]

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def _state(step: Any) -> dict[str, Any]:
    return {} if step is None else dict(json.loads(step.__getstate__()))


def _plain_bpe(stored: Tokenizer, *, byte_fallback: bool) -> Tokenizer:
    model = stored.model
    model.dropout = model.unk_token = None
    model.fuse_unk = model.byte_fallback = byte_fallback
    model.ignore_merges = False
    tokenizer = Tokenizer(model)
    if stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    return tokenizer


def _gpt2(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _plain_bpe(stored, byte_fallback=False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _roberta(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _gpt2(stored, config)
    ends: list[Any] = [
        (text := token_text(config[role]), stored.token_to_id(text)) for role in ("sep_token", "cls_token")
    ]
    tokenizer.post_processor = processors.RobertaProcessing(*ends)
    return tokenizer


def _llama(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = _plain_bpe(stored, byte_fallback=True)
    adds_space = config.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if config.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return tokenizer


def _t5(stored: Tokenizer, config: Config) -> Tokenizer:
    tokenizer = Tokenizer(stored.model)
    normalizer = _state(stored.normalizer)
    for step in normalizer.get("normalizers", [normalizer]):
        if step.get("type") == "Precompiled":
            tokenizer.normalizer = normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"]))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    eos = stored.token_to_id(token_text(config["eos_token"]))
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", eos)])
    return tokenizer


class _Class(NamedTuple):
    build: Callable[[Tokenizer, Config], Tokenizer]
    defaults: Config


_ROBERTA = _Class(_roberta, dict(zip(ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True)))
_CLASSES = {
    "BartTokenizer": _ROBERTA,
    "RobertaTokenizer": _ROBERTA,
    "GPT2Tokenizer": _Class(_gpt2, dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")),
    "LlamaTokenizer": _Class(_llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}),
    "T5Tokenizer": _Class(_t5, {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>", "extra_ids": 100}),
}
_AS_STORED = _Class(lambda stored, config: stored, {})
_GENERIC_NAMES = (None, "PreTrainedTokenizer", "TokenizersBackend")


def build(files: Files, default_class: str | None) -> tuple[Tokenizer, Config]:
    """The pipeline, and the tokenizer's settings with its class's defaults filled in."""
    config = files.read_json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in config:
        config |= files.read_json("special_tokens_map.json") or {}
    stored = _read(files)
    if stored.truncation:
        config.setdefault("truncation_side", stored.truncation["direction"])
    # The Trainer saves whatever its last call had switched on.
    stored.no_truncation()
    stored.no_padding()

    name = config.get("tokenizer_class") or default_class
    name = name and str(name).removesuffix("Fast")
    if name == "LlamaTokenizer" and "ByteLevel" in json.dumps([_state(stored.pre_tokenizer), _state(stored.decoder)]):
        name = None  # transformers too takes this for a mislabelled file.
    if name not in _CLASSES and name not in _GENERIC_NAMES:
        config["unknown_class"] = name
    kind = _CLASSES.get(name or "", _AS_STORED)
    config = {**kind.defaults, **config}
    try:
        added = list(_added_tokens(stored, config))
        tokenizer = kind.build(stored, config)
        tokenizer.add_tokens(added)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise files.damaged("tokenizer_config.json", error) from error
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    return tokenizer, config


def _read(files: Files) -> Tokenizer:
    if "tokenizer.json" in files.names:
        names = ["tokenizer.json"]
    elif {"vocab.json", "merges.txt"} <= files.names:
        names = ["vocab.json", "merges.txt"]
    else:
        found = (
            "only a SentencePiece file, without tokenizer.json"
            if {"spiece.model", "tokenizer.model"} & files.names
            else "no tokenizer"
        )
        raise LoadError(
            f"{files.name} has {found}. Call the tokenizer's save_pretrained() on that folder, "
            "or name the base model with the option `tokenizer`."
        )
    paths = [str(files.path(name)) for name in names]
    try:
        return Tokenizer.from_file(*paths) if len(paths) == 1 else _gpt2(Tokenizer(models.BPE.from_file(*paths)), {})
    except Exception as error:  # The library raises nothing narrower.
        raise files.damaged(names[0], error) from error


def token_text(token: str | Config) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(token: str | Config, **overrides: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token_text(token), **{**flags, **overrides})


def _added_tokens(stored: Tokenizer, config: Config) -> Iterator[AddedToken]:
    """In the order of their ids, then the special tokens that only the settings name."""
    if "added_tokens_decoder" in config:
        listed = {int(number): _added_token(token) for number, token in config["added_tokens_decoder"].items()}
    else:
        listed = stored.get_added_tokens_decoder()
    named = [config[role] for role in ROLES if config.get(role)]
    named += [value for key, value in config.items() if key.endswith("_token") and isinstance(value, str)]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = [*named, *extra.values()], []
    extra = [*extra, *(f"<extra_id_{i}>" for i in range(min(config.get("extra_ids", 0), 10_000)))]

    always_special = set(map(token_text, named))
    seen = set()
    for token in [
        *(listed[number] for number in sorted(listed)),
        *(_added_token(token, special=True) for token in named + extra),
    ]:
        if token.content not in seen:
            seen.add(token.content)
            token.special |= token.content in always_special
            yield token
