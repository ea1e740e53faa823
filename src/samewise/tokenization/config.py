"""What tokenizer_config.json says, whatever the kind of tokenizer."""

from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken

from samewise.checkpoint import ModelFiles
from samewise.checkpoint.files import read_text

TokenizerConfig = Mapping[str, Any]

ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_config(files: ModelFiles) -> dict[str, Any]:
    config = files.read_json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in config:
        config.setdefault("extra_special_tokens", config.get("additional_special_tokens"))
        config |= files.read_json("special_tokens_map.json") or {}
        config["added_tokens"] = files.read_json("added_tokens.json") or {}
    return config


def common_arguments(files: ModelFiles, config: TokenizerConfig) -> dict[str, Any]:
    """Of `Tokenizer`."""
    longest = config.get("model_max_length")
    return {
        "special_tokens": {role: token_text(config[role]) for role in ROLES if config.get(role)},
        "truncation_side": "left" if config.get("truncation_side") == "left" else "right",
        "chat_template": _chat_template(files, config.get("chat_template")),
        "model_max_length": longest if isinstance(longest, int) and longest > 0 else None,
    }


def _chat_template(files: ModelFiles, configured: object) -> str | None:
    if "chat_template.jinja" in files.names:
        return read_text(files.path("chat_template.jinja"))
    if isinstance(configured, list):
        named = (entry for entry in configured if isinstance(entry, dict) and entry.get("name") == "default")
        configured = next(named, {}).get("template")
    return configured if isinstance(configured, str) else None


def token_text(token: str | TokenizerConfig) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _added_token(token: str | TokenizerConfig, **overrides: bool) -> AddedToken:
    flags = {} if isinstance(token, str) else {flag: token[flag] for flag in _FLAGS if flag in token}
    return AddedToken(token_text(token), **{**flags, **overrides})


def listed_tokens(config: TokenizerConfig) -> dict[int, AddedToken]:
    return {int(number): _added_token(token) for number, token in config.get("added_tokens_decoder", {}).items()}


def added_tokens(stored: Mapping[int, AddedToken], config: TokenizerConfig) -> Iterator[AddedToken]:
    """In the order of their ids, then the special tokens that only the settings name."""
    named = [config[role] for role in ROLES if config.get(role)]
    named += [value for key, value in config.items() if key.endswith("_token") and isinstance(value, str)]
    extra = config.get("extra_special_tokens") or config.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = [*named, *extra.values()], []
    extra = [*extra, *(f"<extra_id_{i}>" for i in range(min(config.get("extra_ids", 0), 10_000)))]
    extra += config.get("class_tokens", [])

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
