"""Between text and token ids."""

from samewise.text.stream import TextStream
from samewise.text.tokenizer import Tokenizer

__all__ = ["TextStream", "Tokenizer"]
