"""A SentencePiece file as the vocabulary that transformers makes of it, for a checkpoint without tokenizer.json."""

import re
from collections.abc import Callable
from typing import Any

from tokenizers import AddedToken, Tokenizer, models, normalizers

from samewise.checkpoint import ModelFiles
from samewise.tokenization.config import NeedsTransformersError, TokenizerConfig, token_text

Pieces = list[tuple[str, float]]
Arrange = Callable[[Pieces, TokenizerConfig], Pieces]

_FILES = ("spiece.model", "sentencepiece.bpe.model", "tokenizer.model")
_LONGEST = 512  # SentencePiece makes no longer piece.
_TIKTOKEN_LINE = re.compile(rb"[A-Za-z0-9+/=]+ \d+\r?\n")


def find_file(files: ModelFiles) -> str | None:
    return next((name for name in _FILES if name in files.names), None)


def _tokens(config: TokenizerConfig, *roles: str) -> Pieces:
    return [(token_text(config[role]), 0.0) for role in roles if config.get(role)]


def as_they_are(pieces: Pieces, config: TokenizerConfig) -> Pieces:
    return pieces


def for_t5(pieces: Pieces, config: TokenizerConfig) -> Pieces:
    return pieces + [(f"<extra_id_{i}>", 0.0) for i in reversed(range(min(config["extra_ids"], 10_000)))]


def for_fairseq(pieces: Pieces, config: TokenizerConfig) -> Pieces:
    config = {**config, "bos_token": config["bos_token"] or "<s>"}  # mBART-50 has it, under no name.
    return _tokens(config, "bos_token", "pad_token", "eos_token", "unk_token") + pieces[3:]


def for_mbart(pieces: Pieces, config: TokenizerConfig) -> Pieces:
    return (
        for_fairseq(pieces, config) + [(code, 0.0) for code in config["class_tokens"]] + _tokens(config, "mask_token")
    )


def _reserved(config: TokenizerConfig) -> list[str]:
    return [f"<unk_{i}>" for i in range(2, min(config.get("offset", 103), 10_000))]


def pegasus_tokens(config: TokenizerConfig) -> list[str]:
    return [token for token, _ in _tokens(config, "mask_token_sent")] + _reserved(config)


def for_pegasus(pieces: Pieces, config: TokenizerConfig) -> Pieces:
    first = _tokens(config, "pad_token", "eos_token", "mask_token_sent", "mask_token")
    return first + [(token, -100.0) for token in _reserved(config)] + pieces[2:]


def convert(files: ModelFiles, name: str, arrange: Arrange, config: TokenizerConfig) -> Tokenizer:
    from sentencepiece import sentencepiece_model_pb2

    proto, data = sentencepiece_model_pb2.ModelProto(), files.path(name).read_bytes()
    if _TIKTOKEN_LINE.match(data):
        raise NeedsTransformersError(f"{name} in {files.name} is in tiktoken's format, which samewise does not read")
    with files.reading(name):
        proto.ParseFromString(data)
        if not proto.pieces:
            raise ValueError("it has no pieces")
        charsmap = proto.normalizer_spec.precompiled_charsmap
        normalizer = normalizers.Precompiled(charsmap) if charsmap else None
    pieces = arrange([(piece.piece, piece.score) for piece in proto.pieces], config)
    ids = {piece: number for number, (piece, _) in enumerate(pieces)}
    # mBART's file is named for BPE, and is not.
    is_bpe = proto.trainer_spec.model_type == proto.trainer_spec.BPE and arrange is not for_mbart
    model: Any = (
        models.BPE(ids, merges_of(ids)) if is_bpe else models.Unigram(pieces, ids[token_text(config["unk_token"])])
    )
    tokenizer = Tokenizer(model)
    if normalizer:
        tokenizer.normalizer = normalizer
    whole = (p for p in proto.pieces if p.type == p.CONTROL or (is_bpe and p.type == p.USER_DEFINED))
    tokenizer.add_tokens([AddedToken(p.piece, normalized=False, special=p.type == p.CONTROL) for p in whole])
    return tokenizer


def merges_of(ids: dict[str, int]) -> list[tuple[str, str]]:
    """Every way to make each piece of two others. Earlier pieces merge first."""
    cuts = ((piece[:cut], piece[cut:]) for piece in ids if len(piece) <= _LONGEST for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in ids and right in ids]
