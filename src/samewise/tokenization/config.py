"""What tokenizer_config.json says, whatever the kind of tokenizer."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken

from samewise.checkpoint import ModelFiles
from samewise.checkpoint.files import read_text
from samewise.errors import LoadError

TokenizerConfig = Mapping[str, Any]

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
CLEANS_UP_BPE = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_TEMPLATE_FOLDER = "additional_chat_templates"
_NO_LENGTH = 10**20  # transformers writes a larger one for a tokenizer that has none.


class NeedsTransformersError(LoadError):
    """The files may be sound, but samewise cannot make their tokenizer. The message says why, and gives no advice."""


@dataclass(frozen=True)
class TokenizerSettings:
    special_tokens: Mapping[str, str]
    """By their names, which a chat template gets as variables."""
    extra_special_tokens: list[str]
    chat_templates: Mapping[str, str]
    truncation_side: str
    padding_side: str
    model_max_length: int | None
    input_names: list[str]
    may_clean_up: bool
    sanitizes_chat: bool
    response_template: Any


def read_config(files: ModelFiles) -> dict[str, Any]:
    config = files.read_json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in config:
        config.setdefault("extra_special_tokens", config.get("additional_special_tokens"))
        config |= files.read_json("special_tokens_map.json") or {}
        config["added_tokens"] = files.read_json("added_tokens.json") or {}
    return config


def read_settings(config: TokenizerConfig, templates: Mapping[str, str], *, is_bpe: bool) -> TokenizerSettings:
    longest = config.get("model_max_length", config.get("max_len"))
    return TokenizerSettings(
        special_tokens={name: token_text(token) for name, token in _named_tokens(config).items()},
        extra_special_tokens=list(map(token_text, _extra_tokens(config))),
        chat_templates=templates or _configured_templates(config.get("chat_template")),
        truncation_side="left" if config.get("truncation_side") == "left" else "right",
        padding_side="left" if config.get("padding_side") == "left" else "right",
        model_max_length=longest if isinstance(longest, int) and 0 < longest <= _NO_LENGTH else None,
        input_names=list(config.get("model_input_names") or ["input_ids", "attention_mask"]),
        may_clean_up=not is_bpe or bool(config.get(CLEANS_UP_BPE)),
        sanitizes_chat=bool(config.get("sanitize_control_tokens")),
        response_template=config.get("response_template"),
    )


def read_templates(files: ModelFiles) -> dict[str, str]:
    """Those with files of their own, by name. If there is any, the templates in the config do not count."""
    paths = {"default": files.path("chat_template.jinja")} if "chat_template.jinja" in files.names else {}
    if _TEMPLATE_FOLDER in files.names:
        named = list(files.path(_TEMPLATE_FOLDER).glob("*.jinja"))
    else:  # The hub lists files, and no folders.
        named = [files.path(name) for name in files.names if re.fullmatch(rf"{_TEMPLATE_FOLDER}/[^/]+\.jinja", name)]
    paths |= {path.stem: path for path in sorted(named)}
    return {name: read_text(path) for name, path in paths.items()}


def _configured_templates(configured: object) -> dict[str, str]:
    if isinstance(configured, list):
        configured = {str(each.get("name")): each.get("template") for each in configured if isinstance(each, dict)}
    named = configured if isinstance(configured, dict) else {"default": configured}
    return {name: template for name, template in named.items() if isinstance(template, str)}


def _named_tokens(config: TokenizerConfig) -> dict[str, Any]:
    """The seven that all tokenizers know, then the model's own, such as `image_token`."""
    named = {role: config[role] for role in ROLES if config.get(role)}
    for name, value in config.items():
        is_token = isinstance(value, str) or (isinstance(value, dict) and "content" in value)
        if name.endswith("_token") and is_token and value:
            named[name] = value
    for group in (config.get("model_specific_special_tokens"), config.get("extra_special_tokens")):
        named |= group if isinstance(group, dict) else {}
    return named


def _extra_tokens(config: TokenizerConfig) -> list[Any]:
    """The special tokens without a name."""
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    sentinels = (f"<extra_id_{i}>" for i in range(min(config.get("extra_ids", 0), 10_000)))
    return [*(() if isinstance(extra, dict) else extra), *sentinels, *config.get("class_tokens", [])]


def token_text(token: str | TokenizerConfig) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(token: str | TokenizerConfig, **overrides: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token_text(token), **{**flags, **overrides})


def listed_tokens(config: TokenizerConfig) -> dict[int, AddedToken]:
    return {int(number): _added_token(token) for number, token in config.get("added_tokens_decoder", {}).items()}


def added_tokens(stored: Mapping[int, AddedToken], config: TokenizerConfig) -> Iterator[AddedToken]:
    """In the order of their ids, then the special tokens that only the settings name."""
    named, extra = list(_named_tokens(config).values()), _extra_tokens(config)
    listed = listed_tokens(config)
    if "added_tokens_decoder" not in config:
        # transformers overlooks the additional_special_tokens of special_tokens_map.json here.
        special = set(map(token_text, named + (extra if config.get("extra_special_tokens") else [])))
        for text, number in config.get("added_tokens", {}).items():
            listed[number] = AddedToken(text, special=text in special, normalized=text not in special)
        listed |= stored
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
