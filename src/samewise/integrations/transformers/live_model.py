"""An engine that follows a model in memory."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import torch
import xxhash

from samewise.backends import machine
from samewise.checkpoint.held import HeldFiles
from samewise.errors import InputError, LoadError, NoticeLog
from samewise.integrations.policy import plain_config, plain_weights
from samewise.integrations.transformers import obstacles
from samewise.integrations.transformers.probe import computes_the_same
from samewise.llm import LLM

_ADAPTER_STATE = ("active_adapters", "merged_adapters", "disable_adapters", "scaling")


class LiveModel:
    def __init__(self, model: Any, options: dict[str, Any], notices: NoticeLog) -> None:
        self.model, self._notices = model, notices
        # transformers would hold the whole batch at once, and a call in lockstep must.
        self._options = {"max_num_seqs": 1 << 16, "kv_cache_memory_bytes": machine.usable_memory() // 2, **options}
        self._lock = threading.Lock()
        self._fingerprint: object = None
        self._loaded: LLM | str = ""
        """Or else why it could not be."""

    def check(self) -> None:
        """Raises ObstacleError."""
        config = self.model.config.to_dict()
        obstacles.refuse_first(obstacles.in_model(self.model, config, self._options.get("max_model_len")))

    def engine(self) -> LLM:
        """With the weights as they are now. Raises ObstacleError."""
        with self._lock:
            if (fingerprint := _fingerprint(self.model)) != self._fingerprint:
                self._fingerprint, self._loaded = None, ""  # The old weights go first.
                self._loaded = self._load()
                self._fingerprint = fingerprint
            loaded = self._loaded
        if isinstance(loaded, str):
            raise obstacles.ObstacleError(loaded)
        self._notices.log(_differences(self.model))
        return loaded

    def _load(self) -> LLM | str:
        try:
            weights = plain_weights(self.model)
            config = json.loads(plain_config(self.model, weights).to_json_string(use_diff=False))
            llm = LLM(HeldFiles(type(self.model).__name__, config, weights), **self._options)
        except (InputError, LoadError, RuntimeError) as error:  # The last is PEFT's, if it cannot merge.
            return f"it cannot load the model: {error}"
        is_rounded = self._options.get("quantization") or self._options.get("dtype") not in (None, "auto", "float32")
        if is_rounded or computes_the_same(self.model, llm):
            return llm
        return "the model's forward pass gives other logits than its config and weights call for"


def _fingerprint(model: Any) -> object:
    """Of the weights' very bytes, since a tensor's version counter misses every change made through its `data`."""
    tensors = dict(chain(model.named_parameters(), model.named_buffers()))
    with ThreadPoolExecutor(machine.usable_cores()) as pool:
        hashes = list(pool.map(_hash, tensors.values()))
    layers = (module for module in model.modules() if type(module).__module__.startswith("peft."))
    adapters = repr([[getattr(layer, name, None) for name in _ADAPTER_STATE] for layer in layers])
    code = [(type(module), type(module).forward, _numbers_of(module)) for module in model.modules()]
    return list(tensors), hashes, adapters, code, model.config.to_dict()


def _numbers_of(module: Any) -> list[float]:
    return [value for value in vars(module).values() if type(value) in (int, float)]


def _hash(tensor: torch.Tensor) -> tuple[Any, ...]:
    digest = xxhash.xxh3_64()
    digest.update(tensor.detach().reshape(-1).contiguous().view(torch.uint8).numpy())
    return tensor.dtype, tensor.shape, digest.intdigest()


def _differences(model: Any) -> list[str]:
    notices = []
    if model.dtype in (torch.bfloat16, torch.float16):
        notices.append(
            f"The model is in {model.dtype}, and samewise computes in float32. Its answers are those of model.float(), "
            "which may differ from the model's own."
        )
    if torch.is_autocast_enabled("cpu"):
        notices.append("samewise computes in float32 under autocast too, so its answers may differ from the model's.")
    if model.training:
        notices.append("The model is in training mode, but samewise applies no dropout. Call model.eval() first.")
    return notices
