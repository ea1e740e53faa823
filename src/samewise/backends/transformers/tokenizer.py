import threading
from collections.abc import Sequence
from typing import Any

from samewise.tokenization import Tokenizer
from samewise.tokenization.config import ROLES


class TransformersTokenizer(Tokenizer):
    """Wraps one of transformers' own, whichever library is behind it."""

    strips_text = True

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._encoding = threading.Lock()  # A call may change the library's settings.
        self._pieces = {number: piece for piece, number in tokenizer.get_vocab().items()}
        added = (number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
        template = tokenizer.chat_template
        sample = tokenizer("a . b", add_special_tokens=False).input_ids
        super().__init__(
            special_ids={*tokenizer.all_special_ids, *added},
            special_tokens={role: str(token) for role in ROLES if (token := tokenizer.special_tokens_map.get(role))},
            truncation_side=tokenizer.truncation_side,
            cleans_up=tokenizer.decode(sample) != self.join(sample),
            chat_template=template.get("default") if isinstance(template, dict) else template,
            model_max_length=tokenizer.model_max_length,
        )

    def __len__(self) -> int:
        return len(self._tokenizer)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        with self._encoding:
            return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False).input_ids)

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

    def piece(self, token_id: int) -> str | None:
        return self._pieces.get(token_id)

    def _id_of(self, piece: str) -> int | None:
        number: int | None = self._tokenizer.convert_tokens_to_ids(piece)
        return number
