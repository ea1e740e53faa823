"""Turns the content of a generation_config.json, or of its stand-ins, into a layer."""

from collections.abc import Mapping
from typing import Any

from samewise.errors import InputError, Notice, brief, suggestion
from samewise.settings.fields import ALL_BY_ANY_NAME, BY_ANY_NAME, TOKEN_FIELDS, read_values, token_ids_in
from samewise.settings.foreign import UNIMPLEMENTED
from samewise.settings.layers import Layer

# In config.json these mean something else.
_NOT_IN_CONFIG = ("n", "seed", "stop", "truncate", "logprobs", "generation_config")


def generation_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    known = (BY_ANY_NAME.keys() | UNIMPLEMENTED.keys()) - set(_NOT_IN_CONFIG)
    return {key: value for key, value in config.items() if key in known}


def read_layer(
    origin: str, content: Mapping[str, Any], vocab_size: int, *, in_use: bool = True, for_speech: bool = False
) -> tuple[Layer, list[Notice]]:
    """The layer, and warnings about what it leaves out. A layer that is not in use gets few."""
    values: dict[str, Any] = {}
    warnings, faults, known = [], [], ALL_BY_ANY_NAME if for_speech else BY_ANY_NAME
    for key, raw in content.items():
        if raw is None or key == "generation_config":
            continue
        if key in known:
            is_token = known[key].name in TOKEN_FIELDS
            try:
                entry = _read_entry(key, raw, vocab_size, for_speech)
                if clash := [name for name in entry if values.get(name, entry[name]) != entry[name]]:
                    raise InputError(f"{clash[0]} has two values, under two of its names.")
                values |= entry
            except InputError as error:
                if is_token and key != "pad_token_id":
                    warnings.append(f"In {origin}, {error} It is ignored.")
                elif in_use and not is_token:
                    faults.append((known[key].name, str(error)))
                    warnings.append(f"In {origin}, {error} A request that would use it is refused.")
        elif in_use and key in UNIMPLEMENTED and raw not in UNIMPLEMENTED[key]:
            warnings.append(f"{key}={brief(raw)} in {origin} is ignored: samewise does not implement it.")
        elif in_use and key not in UNIMPLEMENTED and (close := suggestion(key, known, cutoff=0.85)):
            warnings.append(f"{brief(key)} in {origin} is not a setting, and is ignored.{close}")
    unimplemented = tuple(key for key in content if key in UNIMPLEMENTED)
    layer = Layer("model", origin, values, unimplemented=unimplemented, faults=tuple(faults))
    return layer, [Notice("ignored", warning) for warning in warnings]


def _read_entry(key: str, raw: Any, vocab_size: int, for_speech: bool) -> dict[str, Any]:
    # Old files write a flag as 0 or 1.
    is_flag = isinstance(ALL_BY_ANY_NAME[key].default, bool) and raw in (0, 1)
    if key == "eos_token_id" and isinstance(raw, list):
        # An EOS that the model cannot produce does not spoil the others.
        raw = [token for token in raw if not isinstance(token, int) or token < vocab_size] or raw
    values = read_values({key: bool(raw) if is_flag else raw}, for_speech=for_speech)
    check_token_ids(values, vocab_size)
    return values


def check_token_ids(values: Mapping[str, Any], vocab_size: int) -> None:
    for name, value in values.items():
        for token in token_ids_in(name, value):
            if token >= vocab_size:
                raise InputError(f"{name} has the id {token}, but this model's ids run from 0 to {vocab_size - 1}.")
