"""Between text and token ids."""

from samewise.tokenization.detokenizer import Detokenizer, StopChecker
from samewise.tokenization.loading import load_tokenizer_files
from samewise.tokenization.tokenizer import Tokenizer

__all__ = ["Detokenizer", "StopChecker", "Tokenizer", "load_tokenizer_files"]
