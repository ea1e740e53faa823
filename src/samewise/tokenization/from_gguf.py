"""A GGUF file's vocabulary, as the tokenizer.json that it was made from."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from samewise.checkpoint.gguf.files import GgufFiles
from samewise.checkpoint.gguf.vocabulary import TokenType, Vocabulary
from samewise.errors import LoadError, brief
from samewise.tokenization import from_sentencepiece

_ADVICE = "Name the model that it was made from with the option `tokenizer`."
_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

QWEN_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
_LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_TEKKEN_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class _Splitting(NamedTuple):
    """How a byte-level BPE cuts a text into words. The file has only a name for it."""

    words: str | None = None
    """None is GPT-2's pattern."""
    splits_digits: bool = False
    composes: bool = False
    takes_whole_words: bool = False


_SPLITTINGS = {
    # SmolLM's tokenizer.json splits digits, but transformers runs it as a GPT2Tokenizer, which does not.
    **dict.fromkeys(("gpt-2", "phi-2", "smollm"), _Splitting()),
    **dict.fromkeys(("starcoder", "refact"), _Splitting(splits_digits=True)),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _Splitting(_LLAMA3_WORDS, takes_whole_words=True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting(_LLAMA3_WORDS)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _Splitting(QWEN_WORDS, composes=True)),
    **dict.fromkeys(("tekken", "pixtral"), _Splitting(_TEKKEN_WORDS, takes_whole_words=True)),
}


def convert(files: GgufFiles) -> Tokenizer:
    vocabulary = files.vocabulary
    if not vocabulary.size:
        raise LoadError(f"{files.name} has no vocabulary. {_ADVICE}")
    if not (build := _MODELS.get(vocabulary.model)):
        raise LoadError(f"{files.name} has a {brief(vocabulary.model)} tokenizer, which samewise lacks. {_ADVICE}")
    if vocabulary.model == "gpt2" and vocabulary.pre not in _SPLITTINGS:
        raise LoadError(
            f"{files.name} cuts texts into words by the rule {brief(vocabulary.pre)}, which samewise lacks. {_ADVICE}"
        )
    with files.reading("its vocabulary"):
        tokenizer = build(vocabulary, list(vocabulary.tokens)[: vocabulary.size])
        kinds = {number: vocabulary.types[number] for number in vocabulary.named}
        tokenizer.add_tokens(
            [
                AddedToken(vocabulary.named[number], normalized=False, special=bool(kind != TokenType.USER_DEFINED))
                for number, kind in kinds.items()
            ]
        )
    return tokenizer


def _byte_level(vocabulary: Vocabulary, tokens: list[str]) -> Tokenizer:
    splitting = _SPLITTINGS[vocabulary.pre]
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in vocabulary.merges)]
    ids = {token: number for number, token in enumerate(tokens)}
    if stray := next((pair for pair in merges if not {*pair, "".join(pair)} <= ids.keys()), None):
        raise ValueError(f"its merge {brief(' '.join(stray))} has a token that its vocabulary lacks")
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.takes_whole_words))
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] * splitting.splits_digits
    if splitting.words:
        steps.append(pre_tokenizers.Split(Regex(splitting.words), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.words))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _piece_pairs(vocabulary: Vocabulary, tokens: list[str]) -> Tokenizer:
    """SentencePiece's BPE has no list of merges. It makes the piece with the highest score first."""
    ranked = np.argsort(-vocabulary.scores[: len(tokens)].astype(np.float64), kind="stable").tolist()
    ordinary = {tokens[number]: number for number in ranked if vocabulary.types[number] == TokenType.NORMAL}
    ids = {token: number for number, token in enumerate(tokens)}
    return Tokenizer(models.BPE(ids, from_sentencepiece.merges_of(ordinary)))


def _unigram(vocabulary: Vocabulary, tokens: list[str]) -> Tokenizer:
    pieces = list(zip(tokens, map(float, vocabulary.scores), strict=False))
    pieces = from_sentencepiece.for_t5(pieces, {"extra_ids": vocabulary.lost_sentinels})
    tokenizer = Tokenizer(models.Unigram(pieces, int(np.argmax(vocabulary.types == TokenType.UNKNOWN))))
    if isinstance(charsmap := vocabulary.get("precompiled_charsmap"), np.ndarray):
        tokenizer.normalizer = normalizers.Precompiled(charsmap.tobytes())
    return tokenizer


_MODELS: dict[str, Callable[[Vocabulary, list[str]], Tokenizer]] = {
    "gpt2": _byte_level,
    "llama": _piece_pairs,
    "t5": _unigram,
}
