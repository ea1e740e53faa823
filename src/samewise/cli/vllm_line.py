"""Rewrites a line that was written for `vllm serve` into our own flags."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from samewise.cli.terminal import read_file, say
from samewise.errors import InputError, brief, first_line
from samewise.server.config import SERVER_OPTIONS
from samewise.settings import vllm_options
from samewise.settings.kinds import FLAG, MAPPING
from samewise.settings.options import OPTIONS
from samewise.settings.speculative import SPECULATIVE

_OWN = OPTIONS | {option.name: option for option in SERVER_OPTIONS}
_SHORT = {
    "-tp": "tensor_parallel_size", "-pp": "pipeline_parallel_size", "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel", "-q": "quantization", "-cc": "compilation_config", "-O": "optimization_level",
}  # fmt: skip
_HARMLESS = (
    *vllm_options.HARMLESS,
    *("uvicorn_log_level", "disable_uvicorn_access_log", "disable_log_requests", "enable_log_requests", "max_log_len"),
    *("enable_log_outputs", "disable_fastapi_docs", "disable_frontend_multiprocessing", "api_server_count"),
    *("enable_prompt_tokens_details", "enable_tokenizer_info_endpoint", "enable_request_id_headers"),
    *("stream_interval", "allowed_methods", "allowed_headers", "allow_credentials", "enable_reasoning"),
)
_PLUGIN = "samewise runs no plugins. Describe the format as a response_template in tokenizer_config.json."
_PROXY = "samewise serves plain HTTP on a port, at the root. Put a proxy in front."
_LACKING: vllm_options.Lacking = {
    **vllm_options.LACKING,
    **dict.fromkeys(("tool_parser_plugin", "reasoning_parser_plugin"), ((), _PLUGIN)),
    **dict.fromkeys(("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "root_path", "uds", "middleware"), ((), _PROXY)),
    "chat_template_content_format": (("auto",), "samewise finds the form that the template takes. Leave it out."),
    "return_tokens_as_token_ids": ((False,), "Send return_tokens_as_token_ids with each request."),
    "enable_force_include_usage": ((False,), "Send stream_options.include_usage with each request."),
    "response_role": (("assistant",), "A reply's role is always assistant. Leave it out."),
    "logits_processors": ((), "Use logit_bias, bad_words, allowed_token_ids or structured_outputs in a request."),
}
# Values that in vLLM ask for nothing, under names that we have too.
_NEUTRAL = {"task": vllm_options.IDLE_TASKS, "quantization": ("None", "none")}
_VALUED = ("model", "config")
_SWITCH = re.compile(
    r"(enable|disable|enforce|skip|use|async|return)_.*|language_model_only|allow_credentials|sagemaker"
)
_FLAG = re.compile(r"(--[a-zA-Z][\w-]*|-O|-[a-z]+)(?:\.([\w.-]+))?(?:=(.*)|(\d))?", re.DOTALL)


@dataclass
class _Flag:
    name: str
    value: str | bool
    key: str | None = None
    """In `--name.key value`, which sets one entry of a mapping."""

    @property
    def dashed(self) -> str:
        return f"--{self.name.replace('_', '-')}"


def with_own_flags(arguments: list[str]) -> list[str]:
    """Refuses what would change an answer, and names what has no effect. What it does not know, it passes on."""
    if arguments[:1] != ["serve"]:
        return arguments
    flags, words = _parse(arguments[1:])
    for path in [str(flag.value) for flag in flags if flag.name == "config"]:
        given = {flag.name for flag in flags} | ({"model"} if words else set())
        flags = [flag for flag in _read_config(path) if flag.name not in given] + flags
    line, idle, entries = [], [], dict[str, dict[str, Any]]()
    for flag in flags:
        if flag.name == "model":
            words += [str(flag.value)] * (flag.value not in words)
        elif flag.value in _NEUTRAL.get(flag.name, ()) or _is_foreign(flag.name):
            vllm_options.refuse_lacking(flag.name, _decoded(flag.value), _LACKING, flag.dashed)
            idle.append(flag.dashed)
        elif flag.key and flag.name in _OWN and _OWN[flag.name].kind.prepare in (MAPPING.prepare, SPECULATIVE.prepare):
            entries.setdefault(flag.dashed, {})[flag.key.replace("-", "_")] = _decoded(flag.value)
        elif flag.name != "config":
            line.append(_written(flag))
    if idle:
        say("note", f"These flags of vLLM have no effect in samewise: {', '.join(dict.fromkeys(idle))}.")
    return ["serve", *line, *(f"{name}={json.dumps(mapping)}" for name, mapping in entries.items()), *words]


def _parse(arguments: Sequence[str]) -> tuple[list[_Flag], list[str]]:
    """The flags, and the other words."""
    flags, words, rest = list[_Flag](), list[str](), list(arguments)
    last_extra: _Flag | None = None
    while rest:
        word = rest.pop(0)
        match = _FLAG.fullmatch(word)
        if not match or not (match[1].startswith("--") or match[1] in _SHORT):
            words.append(word)
            continue
        name, key, value = _SHORT.get(match[1], match[1][2:].replace("-", "_")), match[2], match[3] or match[4]
        if match[3] == "" or value:
            flags.append(_Flag(name, value or "", key))
        elif _is_switch(name.removeprefix("no_")):
            flags.append(_Flag(name.removeprefix("no_"), not name.startswith("no_")))
            if rest and rest[0].lower() in ("true", "false"):
                raise InputError(f"{word} takes no value. Write it alone, or leave it out.")
        elif name in _OWN or name in _VALUED or _is_foreign(name):
            values = _values_in(rest, takes_many=name in _OWN and _OWN[name].kind.form == "texts")
            if not values and name != "hf_token":
                raise InputError(f"{word} needs a value. See --help.")
            flags += [_Flag(name, each, key) for each in values] or [_Flag(name, True)]
            last_extra = flags[-1] if len(values) > 1 else last_extra
            del rest[: len(values)]
        else:
            words.append(word)
    # In `--served-model-name NAME MODEL`, the last word is no name.
    if last_extra and not words and not any(flag.name in _VALUED for flag in flags):
        return [flag for flag in flags if flag is not last_extra], [str(last_extra.value)]
    return flags, words


def _values_in(rest: list[str], *, takes_many: bool) -> list[str]:
    """The first may be a negative number."""
    if not rest or rest[0].startswith("--") or rest[0] in _SHORT:
        return []
    return [rest[0], *takewhile(lambda word: takes_many and not word.startswith("-"), rest[1:])]


def _read_config(path: str) -> Iterator[_Flag]:
    import yaml  # type: ignore[import-untyped]

    try:
        entries = yaml.safe_load(read_file(path)) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not YAML ({first_line(error)}). Mend it.") from error
    if not isinstance(entries, dict):
        raise InputError(f"{path} holds {brief(entries)}, but must have lines such as `port: 8000`.")
    for name, value in entries.items():
        name = str(name).replace("-", "_")
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, bool):
                yield _Flag(name.removeprefix("no_"), each != name.startswith("no_"))
            elif each is not None:
                yield _Flag(name, json.dumps(each, default=str) if isinstance(each, dict) else str(each))


def _is_foreign(name: str) -> bool:
    return name not in _OWN and (name in _HARMLESS or name in _LACKING)


def _is_switch(name: str) -> bool:
    return _OWN[name].kind is FLAG if name in _OWN else bool(_SWITCH.fullmatch(name))


def _decoded(value: str | bool) -> Any:
    return MAPPING.from_text(value) if isinstance(value, str) else value


def _written(flag: _Flag) -> str:
    if isinstance(flag.value, bool):
        return flag.dashed if flag.value else f"--no-{flag.dashed[2:]}"
    return f"{flag.dashed}{f'.{flag.key}' if flag.key else ''}={flag.value}"
