"""Small tokenizers, in the files that each class of transformers' first came with."""

import io
import json
import random
import string
from functools import cache

import sentencepiece
import tokenizers
import transformers as hf
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES

NLLB_CODES = ["deu_Latn", "eng_Latn", "fra_Latn", "zho_Hans"]

_M2M_CODES = [f"__{code}__" for code in FAIRSEQ_LANGUAGE_CODES["m2m100"]]
_WORDS = ["the", "red", "fish", "one", "two", "yes", "no", "and", "is", "Who", "are", "you"]
_T5_IDS = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
_LLAMA = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
_GEMMA = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"}
# Each class's file, how it is trained, and its settings.
CLASSES = {
    "T5Tokenizer": ("spiece.model", _T5_IDS, {"extra_ids": 3}),
    "PegasusTokenizer": ("spiece.model", _T5_IDS, {"offset": 6}),
    "MBartTokenizer": ("sentencepiece.bpe.model", {}, {}),
    "MBart50Tokenizer": ("sentencepiece.bpe.model", {}, {"src_lang": "de_DE"}),
    "NllbTokenizer": ("sentencepiece.bpe.model", {"model_type": "bpe"}, {"additional_special_tokens": NLLB_CODES}),
    "LlamaTokenizer": ("tokenizer.model", {"model_type": "bpe", **_LLAMA}, {"add_bos_token": True}),
    "GemmaTokenizer": ("tokenizer.model", {"model_type": "bpe", **_LLAMA, **_GEMMA}, {"add_bos_token": True}),
    "M2M100Tokenizer": ("sentencepiece.bpe.model", {"model_type": "bpe"}, {"additional_special_tokens": _M2M_CODES}),
    "MarianTokenizer": ("source.spm", {}, {}),
}
# These have vocab.json and merges.txt, vocab.txt, or no vocabulary.
OTHER_CLASSES = [
    "GPT2Tokenizer",
    "RobertaTokenizer",
    "BartTokenizer",
    "Qwen2Tokenizer",
    "GPTNeoXTokenizer",
    "BertTokenizer",
    "ByT5Tokenizer",
]


@cache
def _train(seed=0, **options):
    rng, model = random.Random(seed), io.BytesIO()
    lines = [" ".join(rng.choices(_WORDS, k=6)) + rng.choice(".,?!") for _ in range(200)]
    lines += [" ".join(string.ascii_letters + string.digits + "'é你")]
    size = 100 + 256 * options.get("byte_fallback", 0)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, vocab_size=size, hard_vocab_limit=False,
        character_coverage=1.0, minloglevel=2, num_threads=1, **options,
    )  # fmt: skip
    return model.getvalue()


def save_pieces(folder, kind):
    name, training, settings = CLASSES[kind]
    (folder / name).write_bytes(_train(**training))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind, **settings}))
    model = sentencepiece.SentencePieceProcessor(str(folder / name))
    pieces = sorted(map(model.id_to_piece, range(3, len(model))))
    if kind == "MarianTokenizer":
        (folder / "target.spm").write_bytes(_train(model_type="char"))
        pieces = ["</s>", "<pad>", "<unk>", ">>fra<<", ">>deu<<", *pieces]
    elif kind == "M2M100Tokenizer":
        pieces = ["<s>", "<pad>", "</s>", "<unk>", *pieces]
    else:
        return folder
    (folder / "vocab.json").write_text(json.dumps({piece: number for number, piece in enumerate(pieces)}))
    return folder


def save_old_files(folder, kind):
    """For any of `CLASSES` and `OTHER_CLASSES`."""
    if kind in CLASSES:
        return save_pieces(folder, kind)
    if kind == "BertTokenizer":
        letters = [start + letter for start in ("", "##") for letter in string.ascii_lowercase]
        vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *".,?!'你", *letters, *_WORDS]
        (folder / "vocab.txt").write_text("\n".join(vocabulary))
    elif kind != "ByT5Tokenizer":
        pairs = tokenizers.ByteLevelBPETokenizer()
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"]
        pairs.train_from_iterator([" ".join(_WORDS)] * 2, vocab_size=290, special_tokens=specials, show_progress=False)
        pairs.save_model(str(folder))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    return folder


def without_tokenizer(model):
    for path in [*model.name.glob("*token*"), *model.name.glob("vocab.json")]:
        path.unlink()
    return model


def with_own_tokenizer(model, kind):
    without_tokenizer(model)
    getattr(hf, kind).from_pretrained(save_pieces(model.name, kind)).save_pretrained(model.name)
    return model
