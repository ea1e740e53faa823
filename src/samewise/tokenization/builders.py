"""Builds the tokenizer that transformers runs, which is often not the one in tokenizer.json.

transformers' tokenizer classes keep that file's vocabulary and put steps of their own around it.
"""

import base64
import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from samewise.checkpoint import ModelFiles
from samewise.checkpoint.gguf.files import GgufFiles
from samewise.errors import LoadError, brief
from samewise.tokenization import from_gguf, from_sentencepiece
from samewise.tokenization.config import ROLES, NeedsTransformersError, TokenizerConfig, added_tokens, token_text
from samewise.tokenization.languages import MBART, MBART50
from samewise.tokenization.spoken_languages import code_of


class MismatchedTokenizerError(NeedsTransformersError):
    """The class was made for another kind of vocabulary. transformers builds it anyway, and it splits texts badly."""


def _state(step: Any) -> dict[str, Any]:
    return {} if step is None else dict(json.loads(step.__getstate__()))


def _plain_bpe(stored: Tokenizer, *, byte_fallback: bool) -> Tokenizer:
    model = stored.model
    model.dropout = model.unk_token = None
    model.fuse_unk = model.byte_fallback = byte_fallback
    model.ignore_merges = False
    tokenizer = Tokenizer(model)
    if stored.post_processor is not None:
        tokenizer.post_processor = stored.post_processor
    return tokenizer


def _gpt2(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    tokenizer = _plain_bpe(stored, byte_fallback=False)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _roberta(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    tokenizer = _gpt2(stored, config)
    ends: list[Any] = [
        (text := token_text(config[role]), stored.token_to_id(text)) for role in ("sep_token", "cls_token")
    ]
    tokenizer.post_processor = processors.RobertaProcessing(*ends)
    return tokenizer


def _llama(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    tokenizer = _plain_bpe(stored, byte_fallback=True)
    adds_space = config.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if config.get("legacy") else "first"
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    if config.get("as_sentencepiece"):
        marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(marks), pre_tokenizers.Sequence([])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if adds_space else steps)
    return tokenizer


def _neox(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    tokenizer = _gpt2(stored, config)
    tokenizer.normalizer, tokenizer.post_processor = normalizers.NFC(), processors.ByteLevel()
    return tokenizer


def _qwen(stored: Tokenizer, config: TokenizerConfig, words: str = from_gguf.QWEN_WORDS) -> Tokenizer:
    tokenizer = _gpt2(stored, config)
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")), use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(words), "isolated"), to_bytes])
    return tokenizer


def _gemma(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    tokenizer = _llama(stored, {"add_prefix_space": False})
    tokenizer.model.unk_token = token_text(config["unk_token"])
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    return tokenizer


def _precompiled(stored: Tokenizer) -> list[Any]:
    normalizer = _state(stored.normalizer)
    steps = (step for step in normalizer.get("normalizers", [normalizer]) if step.get("type") == "Precompiled")
    return [normalizers.Precompiled(base64.b64decode(step["precompiled_charsmap"])) for step in steps][:1]


def _spaces(into: str) -> Any:
    return normalizers.Replace(Regex(" {2,}"), into)


def _by_pieces(stored: Tokenizer, cleaning: list[Any], *, splits_first: bool) -> Tokenizer:
    tokenizer = Tokenizer(stored.model)
    tokenizer.normalizer = normalizers.Sequence(cleaning)
    first = [pre_tokenizers.WhitespaceSplit()] * splits_first
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*first, pre_tokenizers.Metaspace()])
    tokenizer.decoder = decoders.Metaspace()
    return tokenizer


def _t5(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    return _by_pieces(stored, _precompiled(stored), splits_first=True)


def _pegasus(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    first = _precompiled(stored) or [normalizers.Replace("\n", " ")]
    return _by_pieces(stored, [*first, _spaces(" ")], splits_first=False)


def _mbart(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    return _by_pieces(stored, [*_precompiled(stored), normalizers.Strip(left=False), _spaces("▁")], splits_first=True)


def _mbart50(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    return _by_pieces(stored, [*_precompiled(stored), normalizers.Strip(left=False), _spaces(" ")], splits_first=False)


def _nllb(stored: Tokenizer, config: TokenizerConfig) -> Tokenizer:
    stored.model.dropout, stored.model.fuse_unk, stored.model.byte_fallback = None, True, False
    stored.model.unk_token, first = token_text(config["unk_token"]), _precompiled(stored)
    return _by_pieces(stored, first and [*first, _spaces(" ")], splits_first=False)


class _TokenizerClass(NamedTuple):
    build: Callable[[Tokenizer, TokenizerConfig], Tokenizer]
    defaults: TokenizerConfig
    frame: tuple[str, ...] = ()
    """The settings whose tokens it puts around the text, which is $A. Without any, the file decides."""
    arrange: from_sentencepiece.Arrange = from_sentencepiece.as_they_are

    @property
    def model(self) -> type:
        """The kind of vocabulary that its steps are made for."""
        return models.Unigram if self.build in (_t5, _pegasus, _mbart, _mbart50) else models.BPE


_FAIRSEQ = dict(zip(ROLES, ("<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"), strict=True))
_HUNGRY_MASK = {"content": "<mask>", "lstrip": True, "normalized": True}  # It takes the space before it.
_ROBERTA = _TokenizerClass(_roberta, _FAIRSEQ)
_ENDS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_T5 = _TokenizerClass(_t5, {**_ENDS, "extra_ids": 100}, ("$A", "eos_token"), from_sentencepiece.for_t5)
_GPT2_ENDS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
_QWEN_ENDS = dict.fromkeys(("pad_token", "eos_token", "unk_token"), "<|endoftext|>")
# Combining marks count as letters.
_WORDS_WITH_MARKS = from_gguf.QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_PADS_LEFT = {"padding_side": "left"}
_CODE_FIRST, _CODE_LAST = ("src_lang", "$A", "eos_token"), ("$A", "eos_token", "src_lang")
_TRANSCRIPT = ("transcript_mark", "language_mark", "task_mark", "no_timestamps_mark", "$A", "eos_token")
_CLASSES = {
    "BartTokenizer": _ROBERTA,
    "RobertaTokenizer": _ROBERTA,
    "GPT2Tokenizer": _TokenizerClass(_gpt2, _GPT2_ENDS),
    "GPTNeoXTokenizer": _TokenizerClass(_neox, _GPT2_ENDS | {"pad_token": "<|padding|>"}),
    "Qwen2Tokenizer": _TokenizerClass(_qwen, _QWEN_ENDS),
    "Qwen3_5Tokenizer": _TokenizerClass(partial(_qwen, words=_WORDS_WITH_MARKS), _QWEN_ENDS),
    "LlamaTokenizer": _TokenizerClass(
        _llama, {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", **_PADS_LEFT}
    ),
    "GemmaTokenizer": _TokenizerClass(
        _gemma, {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")} | _PADS_LEFT
    ),
    "WhisperTokenizer": _TokenizerClass(_gpt2, _GPT2_ENDS, _TRANSCRIPT),
    "T5Tokenizer": _T5,
    "MT5Tokenizer": _T5,
    "PegasusTokenizer": _TokenizerClass(
        _pegasus,
        {**_ENDS, "mask_token": "<mask_2>", "mask_token_sent": "<mask_1>"},
        _T5.frame,
        from_sentencepiece.for_pegasus,
    ),
    "MBartTokenizer": _TokenizerClass(
        _mbart, {**_FAIRSEQ, "src_lang": "en_XX", "class_tokens": MBART}, _CODE_LAST, from_sentencepiece.for_mbart
    ),
    "MBart50Tokenizer": _TokenizerClass(
        _mbart50,
        {**_FAIRSEQ, "bos_token": None, "src_lang": "en_XX", "class_tokens": MBART50},
        _CODE_FIRST,
        from_sentencepiece.for_mbart,
    ),
    "NllbTokenizer": _TokenizerClass(
        _nllb,
        {**_FAIRSEQ, "src_lang": "eng_Latn", "mask_token": _HUNGRY_MASK},
        _CODE_FIRST,
        from_sentencepiece.for_fairseq,
    ),
}
_AS_STORED = _TokenizerClass(lambda stored, config: stored, {})
_OTHER_VOCABULARY = re.compile(r"vocab\.txt|tekken\.json|tiktoken\.model|tokenizer\.model\..+")
_GENERIC_NAMES = (None, "PreTrainedTokenizer", "TokenizersBackend")


def knows(name: str | None) -> bool:
    return name in _CLASSES or name in _GENERIC_NAMES


def build(files: ModelFiles, given: TokenizerConfig, name: str | None) -> tuple[Tokenizer, TokenizerConfig]:
    """The pipeline, and the tokenizer's settings with its class's defaults filled in."""
    kind = _CLASSES.get(name or "", _AS_STORED)
    stored = _read(files, kind, _filled(kind, given))
    if name == "LlamaTokenizer" and "ByteLevel" in json.dumps([_state(stored.pre_tokenizer), _state(stored.decoder)]):
        kind = _AS_STORED  # transformers too takes this for a mislabelled file.
    if kind is not _AS_STORED and not isinstance(stored.model, kind.model):
        raise MismatchedTokenizerError(
            f"{files.name} calls for a {name}, which needs a {kind.model.__name__} vocabulary, "
            f"but its tokenizer's is {type(stored.model).__name__}"
        )
    config = _filled(kind, given)
    # The Trainer saves whatever its last call had switched on.
    if stored.truncation:
        config.setdefault("truncation_side", stored.truncation["direction"])
    if stored.padding:
        config.setdefault("pad_token", stored.padding["pad_token"])
        config["padding_side"] = given.get("padding_side", stored.padding["direction"])
    stored.no_truncation()
    stored.no_padding()
    added = list(added_tokens(stored.get_added_tokens_decoder(), config))
    tokenizer = kind.build(stored, config)
    tokenizer.add_tokens(added)
    _put_frame(tokenizer, config, kind.frame, has_own="tokenizer.json" in files.names)
    tokenizer.encode_special_tokens = bool(config.get("split_special_tokens"))
    return tokenizer, config


def _filled(kind: _TokenizerClass, given: TokenizerConfig) -> dict[str, Any]:
    config = {**kind.defaults, **{name: value for name, value in given.items() if value or name != "src_lang"}}
    for role in ROLES:
        if isinstance(kind.defaults.get(role), dict) and isinstance(config[role], str):
            config[role] = {**kind.defaults[role], "content": config[role]}
    if kind.arrange is from_sentencepiece.for_pegasus:
        config["class_tokens"] = from_sentencepiece.pegasus_tokens(config)
    if kind.frame == _TRANSCRIPT:
        language, untimed = code_of(str(config.get("language") or "")), not config.get("predict_timestamps")
        words = "startoftranscript", language, config.get("task"), "notimestamps" * untimed
        config |= {role: word and f"<|{word}|>" for role, word in zip(_TRANSCRIPT, words, strict=False)}
    return config


def _put_frame(tokenizer: Tokenizer, config: TokenizerConfig, frame: tuple[str, ...], *, has_own: bool) -> None:
    if frame == _CODE_FIRST and config.get("legacy_behaviour"):
        frame = _CODE_LAST
    if frame == _TRANSCRIPT:
        frame = tuple(role for role in frame if role == "$A" or config[role])
    if not (frame or has_own):
        frame = (
            *["bos_token"] * bool(config.get("add_bos_token")),
            "$A",
            *["eos_token"] * bool(config.get("add_eos_token")),
        )
    if len(frame) > 1:
        specials = [(role, tokenizer.token_to_id(token_text(config[role]))) for role in frame if role != "$A"]
        if absent := [token_text(config[role]) for role, number in specials if number is None]:
            raise LoadError(f"The tokenizer has no token {brief(absent[0])}. Copy all the model's tokenizer files.")
        tokenizer.post_processor = processors.TemplateProcessing(single=list(frame), special_tokens=specials)


def _read(files: ModelFiles, kind: _TokenizerClass, config: TokenizerConfig) -> Tokenizer:
    if isinstance(files, GgufFiles):
        return from_gguf.convert(files)
    if "tokenizer.json" in files.names:
        names = ["tokenizer.json"]
    elif {"vocab.json", "merges.txt"} <= files.names:
        names = ["vocab.json", "merges.txt"]
    elif (file := from_sentencepiece.find_file(files)) and kind is not _AS_STORED:
        return from_sentencepiece.convert(files, file, kind.arrange, config)
    elif other := file or next(filter(_OTHER_VOCABULARY.fullmatch, sorted(files.names)), None):
        raise NeedsTransformersError(
            f"{files.name} has its vocabulary in {other}, and no class that samewise reads it with"
        )
    else:
        raise LoadError(
            f"{files.name} has no tokenizer. "
            "Call the tokenizer's save_pretrained() on that folder, or name the base model with the option `tokenizer`."
        )
    paths = [str(files.path(name)) for name in names]
    with files.reading(" or ".join(names)):
        stored = Tokenizer.from_file(*paths) if len(paths) == 1 else Tokenizer(models.BPE.from_file(*paths))
    return stored if len(paths) == 1 else _gpt2(stored, {})
