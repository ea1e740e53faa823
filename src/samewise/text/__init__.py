"""Between text and token ids."""

from samewise.text.loading import load_tokenizer_files
from samewise.text.stream import TextStream
from samewise.text.tokenizer import Tokenizer
from samewise.text.transcript import Transcript

__all__ = ["TextStream", "Tokenizer", "Transcript", "load_tokenizer_files"]
