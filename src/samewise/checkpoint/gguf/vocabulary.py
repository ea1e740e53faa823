"""What a GGUF file says of its tokens, as transformers' tokenizer_config.json and generation_config.json would."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from samewise.checkpoint.gguf.header import Texts

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
# A file has room for one EOS, where a model may have had several. These are the usual others.
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>")
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_TEMPLATE = "tokenizer.chat_template"
_SENTINELS = 100


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    """Making one raises ValueError if the file's entries do not fit each other."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._metadata = metadata
        self.model, self.pre = (str(self.get(key, default)) for key, default in (("model", "none"), ("pre", "default")))
        self.tokens, self.merges = self._texts("tokens"), self._texts("merges")
        self.types, self.scores = self._numbers("token_type", TokenType.NORMAL), self._numbers("scores", 0)
        is_added = np.isin(self.types, (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN))
        self._ids = {role: self._id(key) for role, key in _ROLES.items()}
        ends = self._ids["bos"], self._ids["eos"]  # Any other role may be an ordinary token's, as a pad id of 0 is.
        self.named = {i: text for i, text in enumerate(self.tokens) if is_added[i] or i in ends}
        """The tokens that are not parts of ordinary text."""
        used = np.flatnonzero(self.types != TokenType.UNUSED)
        self.size = int(used[-1]) + 1 if len(used) else 0
        """Without the padding up to the size of the embedding."""

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    @property
    def lost_sentinels(self) -> int:
        """The converter pads over T5's <extra_id_N>, which are not in its SentencePiece file."""
        return _SENTINELS if self.model == "t5" and len(self.tokens) - self.size >= _SENTINELS else 0

    def tokenizer_config(self) -> dict[str, Any]:
        is_pieces, is_gemma = self.model == "llama", self._metadata["general.architecture"] == "gemma3"
        classes = {"llama": "GemmaTokenizer" if is_gemma else "LlamaTokenizer", "t5": "T5Tokenizer"}
        has_sentinels = self.lost_sentinels or f"<extra_id_{_SENTINELS - 1}>" in self.named.values()
        config: dict[str, Any] = {
            "tokenizer_class": classes.get(self.model, "TokenizersBackend"),
            "extra_ids": _SENTINELS if self.model == "t5" and has_sentinels else 0,
            "add_bos_token": self._flag("add_bos_token", is_pieces or self.pre in ("llama-bpe", "llama3", "tekken")),
            "add_eos_token": self._flag("add_eos_token", False),
            "add_prefix_space": self._flag("add_space_prefix", is_pieces),
            "chat_template": self._templates(),
            **dict.fromkeys(("pad_token", "mask_token")),  # Or a class would add its own to the vocabulary.
        }
        config |= {f"{role}_token": self.named[i] for role, i in self._ids.items() if i is not None and i in self.named}
        for role in ("bos", "eos"):
            config[f"add_{role}_token"] &= f"{role}_token" in config
        return config

    def generation_config(self) -> dict[str, Any]:
        templates = "".join(self._templates().values())
        turn_ends = _TURN_ENDS if any(end in templates for end in _TURN_ENDS) else ()
        others = [i for i, text in self.named.items() if text in _TEXT_ENDS or text in turn_ends]
        ends = [
            i for i in dict.fromkeys([self._ids["eos"], self._id("eot"), self._id("eom"), *others]) if i is not None
        ]
        values: dict[str, Any] = {theirs: self._sampling(own) for own, theirs in _SAMPLING.items()}
        # The converter leaves do_sample out, and a model states these for sampling.
        is_sampled = values["temperature"] != 0 and any(value not in (None, 0, 1) for value in values.values())
        values |= {
            "do_sample": is_sampled or None,
            "repetition_penalty": self._sampling("penalty_repeat"),
            "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
            "bos_token_id": self._ids["bos"],
            "pad_token_id": self._ids["pad"],
        }
        return {key: value for key, value in values.items() if value is not None}

    def _templates(self) -> dict[str, str]:
        return {
            key.removeprefix(_TEMPLATE).removeprefix(".") or "default": value
            for key, value in self._metadata.items()
            if key.startswith(_TEMPLATE) and isinstance(value, str)
        }

    def _sampling(self, key: str) -> float | None:
        value = self._metadata.get(f"general.sampling.{key}")
        return value if isinstance(value, int | float) else None

    def _flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.get(key, default), int):
            raise ValueError(f"its tokenizer.ggml.{key} is not a flag")
        return bool(value)

    def _id(self, role: str) -> int | None:
        value = self.get(f"{role}_token_id")
        return value if isinstance(value, int) and 0 <= value < len(self.tokens) else None

    def _texts(self, key: str) -> Texts:
        if not isinstance(value := self.get(key, Texts(0, b"")), Texts):
            raise ValueError(f"its tokenizer.ggml.{key} is not a list of texts")
        return value

    def _numbers(self, key: str, default: int) -> NDArray[Any]:
        value = self.get(key, np.full(len(self.tokens), default))
        if not isinstance(value, np.ndarray) or len(value) != len(self.tokens):
            raise ValueError(f"its tokenizer.ggml.{key} does not have a number for each token")
        return value
