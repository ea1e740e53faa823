"""The quantization_config of a config.json: whether samewise reads its scheme, and what the tensors do not say."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

from samewise.errors import LoadError, brief

_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_STRATEGIES = ("tensor", "channel", "group", "block")


class UnknownSchemeError(LoadError):
    """transformers may read it."""


class Scheme(NamedTuple):
    name: Literal["GPTQ", "AWQ", "FP8", "compressed-tensors"]
    bits: int
    """The fewest of any layer."""
    block_sizes: tuple[int, ...]
    """How many inputs or outputs may share a scale. The last such group of a layer may be smaller."""
    stores_zero_minus_one: bool = False


def read_scheme(name: str, config: Mapping[str, Any]) -> Scheme | None:
    """None if the model is not quantized."""
    given = config.get("quantization_config")
    if isinstance(early := config.get("compression_config"), dict) and early.get("format") in _COMPRESSED_FORMATS:
        given = given or {"quant_method": "compressed-tensors", **early}
    if not isinstance(given, dict):
        return None
    # Early configs of bitsandbytes, and those of MLX, name no method.
    method = given.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in given else None)
    try:
        if not (read := _METHODS.get(str(method).lower())):
            raise ValueError(brief(method) if method else "a method that it does not name")
        return read(given)
    except ValueError as error:
        raise UnknownSchemeError(
            f"{name} is quantized with {error}, which samewise does not read. "
            "Use the original model, or a GGUF, AWQ, GPTQ or FP8 copy of it."
        ) from error


def _one_of(method: str, given: Mapping[str, Any], key: str, allowed: tuple[Any, ...]) -> Any:
    """The first is the default."""
    value = allowed[0] if given.get(key) is None else given[key]
    if (value := value.lower() if isinstance(value, str) else value) not in allowed:
        raise ValueError(f"{method} and {key}={brief(value)}")
    return allowed[allowed.index(value)]


def _sizes(values: Iterable[Any]) -> tuple[int, ...]:
    each = (size for value in values for size in (value if isinstance(value, list) else [value]))
    return tuple(size for size in each if isinstance(size, int) and 0 < size < 1 << 24)


def _gptq(given: Mapping[str, Any]) -> Scheme:
    versions = {_one_of("GPTQ", given, key, ("gptq", "gptq_v2")) for key in ("checkpoint_format", "format")}
    _one_of("GPTQ", given, "is_marlin_format", (False,))
    _one_of("GPTQ", given, "pack_dtype", ("int32",))
    for key in ("rotation", "adapter"):
        _one_of("GPTQ", given, key, (None, {}))
    bits = _one_of("GPTQ", given, "bits", (4, 8, 2))
    return Scheme("GPTQ", bits, _sizes([given.get("group_size")]), stores_zero_minus_one="gptq_v2" not in versions)


def _awq(given: Mapping[str, Any]) -> Scheme:
    for key in ("version", "format", "checkpoint_format"):
        _one_of("AWQ", given, key, ("gemm",))
    _one_of("AWQ", given, "zero_point", (True,))
    if given.get("backend") == "llm-awq":
        raise ValueError("AWQ in the packing of llm-awq")
    return Scheme("AWQ", _one_of("AWQ", given, "bits", (4,)), _sizes([given.get("group_size")]))


def _fp8(given: Mapping[str, Any]) -> Scheme:
    _one_of("FP8", given, "fmt", ("e4m3",))
    _one_of("FP8", given, "weight_scale_semantics", (None,))  # GPTQModel's tensors have the usual names, but divide.
    return Scheme("FP8", 8, _sizes([given.get("weight_block_size")]))


def _compressed(given: Mapping[str, Any]) -> Scheme:
    method, groups, sparsity = "compressed-tensors", given.get("config_groups"), given.get("sparsity_config")
    if given.get("transform_config"):
        raise ValueError(f"{method} and a transform_config")
    if isinstance(sparsity, dict):
        _one_of(f"{method}, a sparsity_config", sparsity, "format", ("dense",))
    _one_of(method, given, "format", _COMPRESSED_FORMATS)
    if not isinstance(groups, dict) or not all(isinstance(group, dict) for group in groups.values()):
        raise ValueError(f"{method} and no config_groups")
    bits, sizes = [8], []
    for group in groups.values():
        if isinstance(weights := group.get("weights"), dict):
            _one_of(method, group, "format", _COMPRESSED_FORMATS)
            _one_of(method, weights, "strategy", _STRATEGIES)
            is_integer = _one_of(method, weights, "type", ("int", "float")) == "int"
            bits.append(_one_of(method, weights, "num_bits", (8, 4) if is_integer else (8,)))
            sizes += [weights.get("group_size"), weights.get("block_structure")]
    return Scheme("compressed-tensors", min(bits), _sizes(sizes))


_METHODS = {"gptq": _gptq, "awq": _awq, "fp8": _fp8, "fbgemm_fp8": _fp8, "compressed-tensors": _compressed}
