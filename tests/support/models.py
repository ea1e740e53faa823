"""Tiny random models that transformers builds and saves, and each model's two implementations side by side."""

import json
import shutil
import string
from functools import cached_property
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from samewise import LLM
from samewise.compare import reference
from samewise.compare.judge import judge
from tests.support.pieces import save_pieces

FAMILIES = ("t5", "bart", "gpt2", "llama")
# Each with the family whose sizes it takes, and its own switches.
_WINDOW = {"sliding_window": 21}
RELATIVES = {
    "mt5": ("t5", {}),
    "umt5": ("t5", {}),
    "marian": ("bart", {"eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 1, "scale_embedding": True}),
    "mbart": ("bart", {"decoder_start_token_id": 2}),
    "m2m_100": ("bart", {}),
    "pegasus": ("bart", {}),
    "mistral": ("llama", _WINDOW),
    "qwen2": ("llama", {"use_sliding_window": True, "max_window_layers": 1, **_WINDOW}),
    "qwen3": ("llama", {"head_dim": 14}),
    "gemma3_text": ("llama", {"head_dim": 18, "layer_types": ["sliding_attention", "full_attention"], **_WINDOW}),
}
ALL_FAMILIES = (*FAMILIES, *RELATIVES)
T5, FLAN, GPT2 = "google-t5/t5-small", "google/flan-t5-small", "distilbert/distilgpt2"
SMOL, BART = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/bart-large-cnn"

_WORDS = ["the", "red", "fish", "one", "two", "yes", "no", "and", "is"]
_LETTERS = string.ascii_letters + string.digits + ".,?!'\":-é"


def _merged(space, base):
    merges = [(space + word[:i], word[i]) for word in _WORDS for i in range(len(word))]
    merges = list(dict.fromkeys(merges))
    pieces = dict.fromkeys([*base, *map("".join, merges)])
    return {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges}


def tiny_tokenizer(family):
    if family == "t5":
        pieces = ["<pad>", "</s>", "<unk>", "▁", *_LETTERS, *("▁" + word for word in (*_WORDS, ".", "'", "n"))]
        vocab = [(piece, -1.0) for piece in [*pieces, "<extra_id_1>", "<extra_id_0>"]]
        return hf.T5Tokenizer(vocab=vocab, extra_ids=2, clean_up_tokenization_spaces=True)
    if family == "llama":
        base = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *_LETTERS]
        return hf.LlamaTokenizer(**_merged("▁", base), add_bos_token=True)
    if family == "bart":
        return hf.RobertaTokenizer(
            **_merged("Ġ", ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), "<mask>"])
        )
    return hf.GPT2Tokenizer(**_merged("Ġ", ["<|endoftext|>", *sorted(ByteLevel.alphabet())]))


def own_tokenizer(family, folder):
    """Of the class that the family's checkpoints have."""
    if family in ("mt5", "umt5", "mistral"):
        return tiny_tokenizer(RELATIVES[family][0])
    if family in ("qwen2", "qwen3"):
        return hf.Qwen2Tokenizer(**_merged("Ġ", ["<|endoftext|>", *sorted(ByteLevel.alphabet())]))
    if family == "gemma3_text":
        specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
        return hf.GemmaTokenizer(**_merged("▁", [*specials, "▁", *_LETTERS]), add_bos_token=True)
    kind = {
        "marian": "MarianTokenizer",
        "m2m_100": "M2M100Tokenizer",
        "mbart": "MBartTokenizer",
        "pegasus": "PegasusTokenizer",
    }[family]
    return getattr(hf, kind).from_pretrained(save_pieces(folder, kind))


# No size is a multiple of a Vec, so that every edge of the kernels runs.
_CONFIGS = {
    "t5": {"d_model": 40, "d_kv": 10, "d_ff": 51, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0},
    "bart": {
        "d_model": 36,
        "encoder_layers": 2,
        "decoder_layers": 2,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 3,
        "encoder_ffn_dim": 50,
        "decoder_ffn_dim": 45,
        "max_position_embeddings": 256,
        "forced_eos_token_id": None,
    },
    "gpt2": {"n_embd": 42, "n_layer": 2, "n_head": 2, "n_positions": 256, "bos_token_id": 0, "eos_token_id": 0},
    "llama": {
        "hidden_size": 40,
        "intermediate_size": 53,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
    },
}


def model_class(config):
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def save_tiny(folder, family, like=None, **changes):
    """`like` names the family whose sizes and tokenizer a foreign one takes."""
    tokenizer = own_tokenizer(family, Path(folder)) if family in RELATIVES else tiny_tokenizer(like or family)
    like, own = RELATIVES.get(family, (like, {}))
    changes = own | changes
    config = hf.AutoConfig.for_model(
        family, **{"vocab_size": len(tokenizer) + 3, **_CONFIGS[like or family], **changes}
    )
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    with torch.no_grad():
        # transformers' own start, with unit norms and no biases, would hide most mistakes.
        for name, tensor in model.state_dict().items():
            is_norm = name.endswith("weight") and tensor.dim() == 1
            if family in ("marian", "pegasus") and "embed_positions" in name:
                continue
            tensor.normal_(1.0 if is_norm else 0.0, 0.25)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return Path(folder)


def edit_json(path, **changes):
    """None removes a key."""
    content = {**(json.loads(path.read_text()) if path.exists() else {}), **changes}
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not None}))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


class Model:
    def __init__(self, name):
        self.name, self._references = name, {}

    @cached_property
    def llm(self):
        return LLM(self.name)

    @cached_property
    def theirs(self):
        return model_class(hf.AutoConfig.from_pretrained(self.name)).from_pretrained(self.name, dtype=torch.float32)

    @cached_property
    def tokenizer(self):
        return hf.AutoTokenizer.from_pretrained(self.name)

    def copy(self, folder, **generation):
        """With these keys in its generation file."""
        folder = Path(shutil.copytree(self.name, folder / "model"))
        edit_json(folder / "generation_config.json", **generation)
        return Model(folder)

    def reference(self, prompt, decoder_ids=None, **settings):
        """Run once, since every backend is held against the same answers."""
        ids = self.tokenizer(prompt).input_ids if isinstance(prompt, str) else prompt
        if (key := repr((ids, decoder_ids, settings))) not in self._references:
            self._references[key] = reference.generate(self.theirs, self.tokenizer, ids, settings, decoder_ids)
        return self._references[key]

    def check(self, prompt, llm=None, **settings):
        """Runs both with settings under transformers' names, and returns our result."""
        [result] = (llm or self.llm).generate([prompt], **settings)
        verdict = judge(self.reference(prompt, **settings), result.outputs)
        assert verdict.passes, verdict
        return result

    def logprobs(self, history, source=None, temperature=1.0):
        """The reference's, after each token of the history."""
        inputs = {"input_ids": [history]} if source is None else {"input_ids": [source], "decoder_input_ids": [history]}
        with torch.no_grad():
            logits = self.theirs(**{name: torch.tensor(ids) for name, ids in inputs.items()}).logits[0]
        return (logits / temperature).log_softmax(-1)
