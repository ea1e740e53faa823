"""A PEFT adapter's tensors, sorted by what they do to the model. The result is that of PEFT's model, unmerged."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.adapter_config import CONFIG, MERGE_IT, read_adapter_config, unusable
from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.names import OTHER_SENSES, short_name
from samewise.checkpoint.patch import AddedBias, LowRankChange, Patch, TokenRows
from samewise.checkpoint.stores import StoredTensor, open_store
from samewise.errors import LoadError, brief, first_line

_log = logging.getLogger("samewise")

ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")

# PEFT's wrappers hold the model's own layer under these names.
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")
_LORA_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|B\.bias|magnitude_vector)(?:\.weight)?")
_TOKEN_ROWS = ".trainable_tokens_delta"
# What only the training needs, and a second name for what is stored already.
_IDLE = re.compile(r"\.(lora_velora_|lora_monteclora_|modules_to_save\.|trainable_tokens_original)")
_VOCABULARY = r"(^|\.)(embed_tokens|embed_in|embed_out|word_embeddings|wte|shared|lm_head|proj_out)"
_BY_TOKEN = re.compile(rf"{_VOCABULARY}\.weight$")
_HEAD_LORA = re.compile(rf"{_VOCABULARY}\.lora_B\.weight$")
_EMBEDDING_LORA = re.compile(rf"{_VOCABULARY}\.lora_embedding_A$")
_LOGITS_BIAS = "final_logits_bias"


def vocabulary_of(files: ModelFiles, base_size: object) -> int | None:
    """The number of tokens that the adapter was trained with, where it shows."""
    tokens = read_adapter_config(files).all_tokens()
    with closing(open_store(files, _weights_file(files))) as store:
        for key, tensor in store.contents.items():
            name = _WRAPPER.sub("", key)
            for pattern, axis in ((_BY_TOKEN, 0), (_HEAD_LORA, 0), (_EMBEDDING_LORA, 1)):
                if pattern.search(name) and len(tensor.shape) == 2:
                    return tensor.shape[axis]
    return max(tokens) + 1 if tokens and isinstance(base_size, int) and max(tokens) >= base_size else None


def _weights_file(files: ModelFiles) -> str:
    if not (file := next((name for name in ADAPTER_FILES if name in files.names), None)):
        raise files.missing(ADAPTER_FILES[0])
    return file


class Adapter:
    """`ties` are the model's `embedding_ties`. Names lose `prefix`, as in `TensorReader`."""

    def __init__(self, files: ModelFiles, prefix: str, ties: Sequence[str], vocab_size: int | None) -> None:
        self.name, self._files, self._prefix, self.vocab_size = files.name, files, prefix, vocab_size
        self._config = read_adapter_config(files)
        self.store = open_store(files, _weights_file(files))
        self.ties = [f"{module}.weight" for module in ties]
        self.ensures_tying = self._config.ensure_weight_tying
        self.replacements: dict[str, StoredTensor] = {}
        """These overwrite the base's tensors, and so all that is tied to them."""
        self.patches: defaultdict[str, Patch] = defaultdict(Patch)
        """Each changes one layer, and none that is tied to it."""
        if not self.store.contents:
            raise files.damaged(_weights_file(files), ValueError("it holds no tensors"))
        try:
            self._sort_tensors()
        except re.error as error:
            raise unusable(files, first_line(error)) from error
        if unknown := self._config.unknown_keys:
            _log.warning("These keys in the %s of %s are not PEFT's, and are ignored: %s.", CONFIG, self.name, unknown)

    def merged(
        self, base: StoredTensor | None, patch: Patch, shape: tuple[int, ...], *, transposed: bool
    ) -> NDArray[Any]:
        """Without a base, it is a bias that only the adapter has."""
        start = patch.whole or base
        array = self._resized(start, shape, patch) if start else np.zeros(shape, np.float32)
        return patch.apply(array, transposed=transposed)

    def _resized(self, entry: StoredTensor, shape: tuple[int, ...], patch: Patch) -> NDArray[Any]:
        """As `resize_token_embeddings` left the tensor before the training."""
        if entry.shape == shape or not self.vocab_size:
            return entry.read(shape)
        if entry.key == _LOGITS_BIAS and len(entry.shape) == 2:
            return _with_rows(entry.read(entry.shape).T, self.vocab_size).T
        if not _BY_TOKEN.search(entry.key) or entry.shape[1:] != shape[1:]:
            return entry.read(shape)
        if not set(patch.rows.tokens if patch.rows else ()).issuperset(range(entry.shape[0], shape[0])):
            raise LoadError(
                f"The adapter {self.name} is for {shape[0]} tokens, but {entry.key} of {entry.owner} has "
                f"{entry.shape[0]}, and the adapter lacks the other rows. "
                "Save the resized model, and give it as the base."
            )
        return _with_rows(entry.read(entry.shape), shape[0])

    def _sort_tensors(self) -> None:
        lora_parts: defaultdict[str, dict[str, StoredTensor]] = defaultdict(dict)
        token_rows: dict[str, StoredTensor] = {}
        for key in self.store.contents:
            if _IDLE.search(key):
                continue
            entry, wrapped = StoredTensor(self.name, self.store, key), key.removeprefix("base_model.model.")
            name = _WRAPPER.sub("", wrapped)
            if short_name(name, self._prefix).startswith(OTHER_SENSES):
                continue
            if ".experts.lora_" in name:
                raise LoadError(
                    f"The adapter {self.name} has LoRA on stacked experts, such as {brief(name)}. {MERGE_IT}"
                )
            if match := _LORA_PART.fullmatch(name):
                lora_parts[match[1]][match[2]] = entry
            elif name.endswith(_TOKEN_ROWS):
                token_rows[name.removesuffix(_TOKEN_ROWS)] = entry
            elif ".lora_" in name:
                raise LoadError(f"The adapter {self.name} has {brief(name)}, which samewise cannot merge. {MERGE_IT}")
            elif name == wrapped and self._config.saves_copy_of(name):
                self._patch(name).whole = entry
            elif name == wrapped or short_name(name, self._prefix) not in self.replacements:
                # ensure_weight_tying stores a trained copy under the plain name, beside the original.
                self.replacements[short_name(name, self._prefix)] = entry
        self._take_token_rows(token_rows)
        targeted = [module for module in lora_parts if self._is_targeted(module)]
        for module in targeted:
            self._take_low_rank(module, lora_parts[module])
        if left_out := sorted(lora_parts.keys() - targeted):
            _log.warning(
                "The %s of %s does not target %s (%d such layers), so as in PEFT their trained matrices are not "
                "applied. To apply them, add those layers to its target_modules.",
                *(CONFIG, self.name, left_out[0], len(left_out)),
            )

    def _is_targeted(self, module: str) -> bool:
        config, weight = self._config, f"{module}.weight"
        is_tied = config.ties_targets() and short_name(weight, self._prefix) in self.ties
        return is_tied or config.targets(module) or config.targets_parameter(weight)

    def _take_low_rank(self, module: str, parts: Mapping[str, StoredTensor]) -> None:
        config, weight = self._config, f"{module}.weight"
        if not parts.keys() >= {"A", "B"} or len(parts["A"].shape) not in (2, 3):
            raise self._files.damaged(_weights_file(self._files), ValueError(f"it lacks LoRA matrices of {module}"))
        kind: Literal["linear", "embedding", "parameter"] = (
            "parameter"
            if config.targets_parameter(weight)
            else "embedding"
            if "embedding_A" in parts["A"].key
            else "linear"
        )
        if kind == "embedding" and module.endswith("embed_positions"):
            raise LoadError(
                f"The adapter {self.name} targets {module}, where PEFT adds a row for the token and not for its "
                "position. That cannot be merged. Train that module through modules_to_save."
            )
        target = weight if kind == "parameter" else module
        rank = config.rank(target)
        for key, stated, stored in (
            ("r", rank, parts["A"].shape[0]),
            ("use_dora", config.use_dora, "magnitude_vector" in parts),
            ("lora_bias", config.lora_bias, "B.bias" in parts),
        ):
            if stated != stored:
                raise unusable(self._files, f"it gives {key}={stated} for {module}, whose tensors have {key}={stored}")
        scale = config.alpha(target) / (math.sqrt(rank) if config.use_rslora else rank)
        self._patch(weight).low_rank = LowRankChange(parts["A"], parts["B"], scale, kind, parts.get("magnitude_vector"))
        if config.lora_bias:
            self._patch(f"{module}.bias").bias = AddedBias(parts["B.bias"], scale)

    def _take_token_rows(self, stored: Mapping[str, StoredTensor]) -> None:
        """The input embedding's rows also go into the layers tied to it, unless one of those has other tokens."""
        if self._config.all_tokens() and not stored:
            raise unusable(self._files, "it has trainable_token_indices, but no such rows are stored")
        saves_tied_copies = self.ensures_tying and any(
            self.patches[name].whole for name in self.patches.keys() & self.ties
        )
        for module in stored:
            is_tied = f"{short_name(module, self._prefix)}.weight" in self.ties
            if (saves_tied_copies and is_tied) or self._config.saves_copy_of(f"{module}.weight"):
                raise unusable(self._files, f"both modules_to_save and trainable_token_indices train {module}")
        rows = {
            f"{short_name(module, self._prefix)}.weight": TokenRows(tokens, values)
            for module, values in stored.items()
            if (tokens := self._config.tokens_of(module))
        }
        shared = rows.get(self.ties[0])
        if shared and all(rows[name].tokens == shared.tokens for name in self.ties if name in rows):
            rows = dict.fromkeys(self.ties, shared) | rows
        if stored and not rows:
            raise unusable(self._files, f"its trainable_token_indices name no tokens for {min(stored)}")
        for name, each in rows.items():
            self.patches[name].rows = each

    def _patch(self, name: str) -> Patch:
        return self.patches[short_name(name, self._prefix)]


def _with_rows(array: NDArray[Any], count: int) -> NDArray[Any]:
    """Cut, or filled up with zeros."""
    resized = np.zeros((count, *array.shape[1:]), array.dtype)
    resized[: len(array)] = array[:count]
    return resized
