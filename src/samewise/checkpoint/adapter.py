"""A PEFT LoRA adapter, merged into each weight as it is read."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.files import ModelFiles
from samewise.checkpoint.stores import StoredTensor, open_store
from samewise.errors import LoadError, brief, first_line

CONFIG = "adapter_config.json"

_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_PART = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|embedding_A|embedding_B|magnitude_vector(?:\.weight)?)")
_EMBEDDING = re.compile(r"\.(embed_tokens|wte|shared)(\.base_layer)?\.weight$")
_UNSUPPORTED = (
    *("layer_replication", "target_parameters", "trainable_token_indices", "alora_invocation_tokens"),
    *("use_qalora", "lora_bias", "arrow_config", "use_bdlora", "megatron_config", "ensure_weight_tying"),
)
_MERGE = "samewise merges only plain LoRA, rsLoRA and DoRA. Call merge_and_unload(), and save the whole model."
_BLOCK_VALUES = 1 << 15


@dataclass
class LoraPatch:
    """What an adapter does to one layer's weight."""

    parts: dict[str, StoredTensor] = field(default_factory=dict)
    alpha: float = 1.0
    is_rank_stabilized: bool = False
    is_embedding: bool = False

    def apply(self, base: StoredTensor, shape: tuple[int, ...], *, transposed: bool) -> NDArray[Any]:
        weight = self.parts.get("whole", base).read(shape)
        if "A" not in self.parts:
            return weight
        merged = weight.astype(np.float32)
        by_output = merged.T if transposed or self.is_embedding else merged
        down, up = self.parts["A"], self.parts["B"]
        rank, (outputs, inputs) = min(down.shape[:1], default=0), by_output.shape
        if not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise LoadError(
                f"{down.key} of {down.owner} does not fit {base.owner}. Use the model that it was trained on."
            )
        a, b = (entry.read(entry.shape).astype(np.float32) for entry in (down, up))
        scale = np.float32(self.alpha / (math.sqrt(rank) if self.is_rank_stabilized else rank))
        # Rank by rank, since the order of a library's sums varies with the processor.
        for start in range(0, outputs, step := max(_BLOCK_VALUES // inputs, 1)):
            rows = slice(start, start + step)
            by_output[rows] += sum(b[rows, r, None] * a[r] for r in range(rank)) * scale
        if magnitude := self.parts.get("magnitude"):
            norms = np.sqrt(np.square(by_output, dtype=np.float64).sum(axis=1))
            by_output *= (magnitude.read((outputs,)).astype(np.float32) / norms.astype(np.float32))[:, None]
        return merged


def base_of(files: ModelFiles) -> tuple[str, str | None]:
    config = _read_config(files)
    if not isinstance(base := config.get("base_model_name_or_path"), str) or not base:
        raise LoadError(f"The adapter {files.name} names no base model. Give that as the model, and this as `adapter`.")
    return base, config["revision"] if isinstance(config.get("revision"), str) else None


def vocabulary_of(files: ModelFiles) -> int | None:
    """An adapter that added tokens holds the whole embedding, with more rows than its base has."""
    _read_config(files)
    with closing(open_store(files, _weights_file(files))) as store:
        shapes = (tensor.shape for key, tensor in store.contents.items() if _EMBEDDING.search(key))
        return next((shape[0] for shape in shapes if len(shape) == 2), None)


def _weights_file(files: ModelFiles) -> str:
    if not (file := next((name for name in _FILES if name in files.names), None)):
        raise files.missing(_FILES[0])
    return file


class Adapter:
    def __init__(self, files: ModelFiles, prefix: str) -> None:
        self.name, config = files.name, _read_config(files)
        self.store = store = open_store(files, file := _weights_file(files))
        self.replacements: dict[str, StoredTensor] = {}
        """Trained biases and norms, and embeddings that were saved with it."""
        self.patches: defaultdict[str, LoraPatch] = defaultdict(LoraPatch)
        try:
            for key in store.contents:
                self._take(key.removeprefix("base_model.model."), StoredTensor(files.name, store, key), config, prefix)
        except (TypeError, ValueError, AttributeError, re.error) as error:
            raise LoadError(f"The {CONFIG} of {files.name} cannot be used ({first_line(error)}). Mend it.") from error
        if not store.contents or any(("A" in patch.parts) != ("B" in patch.parts) for patch in self.patches.values()):
            raise files.damaged(file, ValueError("it lacks LoRA matrices"))

    def _take(self, name: str, entry: StoredTensor, config: Mapping[str, Any], prefix: str) -> None:
        if match := _PART.fullmatch(name):
            module, part = match.groups()
            patch = self.patches[f"{module.removeprefix(prefix)}.weight"]
            patch.parts["magnitude" if "magnitude" in part else "A" if "A" in part else "B"] = entry
            own = (
                alpha
                for key, alpha in (config.get("alpha_pattern") or {}).items()
                if re.fullmatch(rf"(.*\.)?({key})", module)
            )
            patch.alpha = float(next(own, config.get("lora_alpha", 8)))
            patch.is_rank_stabilized = bool(config.get("use_rslora"))
            patch.is_embedding |= "embedding" in part
            return
        if "lora_" in name:
            raise LoadError(f"The adapter {self.name} has the tensor {brief(name)}. {_MERGE}")
        module, plain = name.rpartition(".")[0], name.replace(".base_layer.", ".").removeprefix(prefix)
        if len(entry.shape) == 2 and module.endswith(tuple(config.get("modules_to_save") or ())):
            self.patches[plain].parts["whole"] = entry
        else:
            self.replacements[plain] = entry


def _read_config(files: ModelFiles) -> dict[str, Any]:
    if (config := files.read_json(CONFIG)) is None:
        raise files.missing(CONFIG)
    # These starts change the base model's weights too.
    alters_base = (
        str(config.get("init_lora_weights")).lower().startswith(("pissa", "olora", "corda", "loftq", "lora_ga"))
    )
    keys = ["peft_type"] * (config.get("peft_type") != "LORA") + ["init_lora_weights"] * alters_base
    for key in [*keys, *filter(config.get, _UNSUPPORTED)]:
        raise LoadError(f"The adapter {files.name} has {key}={brief(config.get(key))}. {_MERGE}")
    return config
