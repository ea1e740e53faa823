import codecs
import threading
from collections.abc import Sequence
from typing import Any

from samewise.tokenization import Tokenizer
from samewise.tokenization.ambiguity import replace_ids, settle
from samewise.tokenization.config import CLEANS_UP_BPE, read_settings

_SETTINGS = (
    "response_template",
    "chat_template",
    "truncation_side",
    "padding_side",
    "model_max_length",
    "model_input_names",
    "sanitize_control_tokens",
    CLEANS_UP_BPE,
)


class TransformersTokenizer(Tokenizer):
    """Wraps one of transformers' own, whichever library is behind it."""

    strips_text = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._encoding = threading.Lock()  # A call may change the library's settings.
        self._ids: dict[str, int] = tokenizer.get_vocab()
        targets = tokenizer.get_tgt_vocab() if getattr(tokenizer, "separate_vocabs", False) else {}  # Marian's.
        self._pieces = {number: piece for ids in (targets, self._ids) for piece, number in ids.items()}
        pipeline = getattr(tokenizer, "backend_tokenizer", None)
        self._replaced = settle(pipeline, tokenizer.name_or_path) if pipeline else {}
        self._spells_bytes = tokenizer.tokenize("é") == ["Ã", "©"] and not pipeline  # As ByT5 does.
        self._joins_words = type(getattr(pipeline, "decoder", None)).__name__ == "WordPiece"
        added = (number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
        config = {name: getattr(tokenizer, name, None) for name in _SETTINGS}
        config["model_specific_special_tokens"] = tokenizer.special_tokens_map
        config["extra_special_tokens"] = tokenizer.all_special_tokens
        settings = read_settings(config, {}, is_bpe=type(getattr(pipeline, "model", None)).__name__ == "BPE")
        super().__init__(
            settings,
            special_ids={*tokenizer.all_special_ids, *added},
            vocab_size=tokenizer.vocab_size,
            cleans_up=bool(tokenizer.clean_up_tokenization_spaces and settings.may_clean_up),
        )

    def __len__(self) -> int:
        return len(self._tokenizer)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def encode_target(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if hasattr(self._tokenizer, "tgt_lang"):  # The caller puts the target's code in the place of the source's.
            return self._encode(text, add_special_tokens)
        return self._call(text_target=text, add_special_tokens=add_special_tokens)

    def unknown_in(self, text: str) -> list[str]:
        return [
            letter
            for letter in dict.fromkeys(text)
            if self.unk_token_id in self.encode(letter, add_special_tokens=False)
        ]

    def join(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        known = [token for token in token_ids if token in self._pieces]
        return str(
            self._tokenizer.decode(known, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False)
        )

    def hides_an_ending(self, token_ids: Sequence[int]) -> bool:
        if not self._spells_bytes:
            return super().hides_an_ending(token_ids)
        # Its decoding drops the start of a character, where others show a replacement.
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        decoder.decode(b"".join(map(self.token_bytes, token_ids[-3:])))
        return bool(decoder.getstate()[0])

    def token_bytes(self, token_id: int) -> bytes:
        piece = self.piece(token_id) or ""
        if self._spells_bytes and len(piece) == 1 and ord(piece) < 256:
            return bytes([ord(piece)])
        return self.token_text(token_id).encode() if self._joins_words else super().token_bytes(token_id)

    def piece(self, token_id: int) -> str | None:
        return self._pieces.get(token_id)

    def id_of(self, piece: str) -> int | None:
        return self._ids.get(piece)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self._call(text=text, add_special_tokens=add_special_tokens)

    def _tokenize(self, text: str) -> list[str]:
        with self._encoding:
            return list(self._tokenizer.tokenize(text))

    def _join_pieces(self, pieces: list[str]) -> str:
        return str(self._tokenizer.convert_tokens_to_string(pieces))

    def _call(self, **arguments: Any) -> list[int]:
        with self._encoding:
            return replace_ids(list(self._tokenizer(**arguments, verbose=False).input_ids), self._replaced)
