"""Between text and token ids."""

from samewise.text.native import NativeTokenizer
from samewise.text.stream import TextStream
from samewise.text.tokenizer import Tokenizer
from samewise.text.transcript import Transcript

__all__ = ["NativeTokenizer", "TextStream", "Tokenizer", "Transcript"]
