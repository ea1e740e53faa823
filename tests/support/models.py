"""Tiny random models that transformers builds and saves, and each model's two implementations side by side."""

import json
import shutil
import string
from copy import deepcopy
from functools import cached_property
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from samewise import LLM
from samewise.compare import reference
from samewise.compare.judge import judge
from tests.support.effort import cases
from tests.support.pieces import save_pieces

FAMILIES = ("t5", "bart", "gpt2", "llama")
_WINDOW = {"sliding_window": 21}
# Its switch lies within most tests' sequences.
_LONGROPE = {
    "original_max_position_embeddings": 24,
    "partial_rotary_factor": 0.6,
    "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.2, 2.0], "long_factor": [1.5, 3.0, 9.0]},
}
_GEMMA2 = {
    "head_dim": 18,
    "query_pre_attn_scalar": 12,
    **_WINDOW,
    "attn_logit_softcapping": 3.0,
    "final_logit_softcapping": 9.0,
}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
_GROWING_QUERIES = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 16.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
_GEMMA4 = {
    "num_hidden_layers": 5,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    **_WINDOW,
    "head_dim": 6,
    "global_head_dim": 18,
    "hidden_size_per_layer_input": 7,
    "vocab_size_per_layer_input": 500,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention", "sliding_attention", "full_attention"],
    "final_logit_softcapping": 9.0,
}
_QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 19,
    "head_dim": 24,
    "eos_token_id": 2,
}
# Each with the family whose sizes it takes, and its own switches.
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
    "phi3": ("llama", {"pad_token_id": 0, "eos_token_id": 2, **_LONGROPE}),
    "gpt_neox": ("llama", {"rotary_pct": 0.4}),
    "opt": ("llama", {"ffn_dim": 50}),
    "gemma2": ("llama", _GEMMA2),
    "smollm3": ("llama", {"no_rope_layer_interval": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}),
    "granite": ("llama", _MULTIPLIERS),
    "olmo2": ("llama", {"eos_token_id": 2}),
    "ministral3": ("llama", {"head_dim": 12, "pad_token_id": 0, "rope_parameters": _GROWING_QUERIES}),
    "gemma4_text": ("llama", _GEMMA4),
    "qwen3_5_text": ("llama", _QWEN3_5),
    "qwen3_moe": ("llama", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}),
    "t5gemma": ("t5", {}),
    "longt5": ("t5", {"encoder_attention_type": "transient-global", "local_radius": 5, "global_block_size": 4}),
}
# Each with its text model, and the smallest vision model that transformers builds for it.
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
WRAPPERS = {
    "gemma3": ("gemma3_text", {**_VISION, "image_size": 28, "patch_size": 14}),
    "gemma4": ("gemma4_text", {**_VISION, "num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4}),
    "mistral3": ("ministral3", {**_VISION, "model_type": "pixtral", "head_dim": 16, "image_size": 28}),
    "qwen3_5": ("qwen3_5_text", {**_VISION, "depth": 1, "num_heads": 1, "out_hidden_size": 40, "patch_size": 2}),
}
ALL_FAMILIES = (*FAMILIES, *RELATIVES)
# For tests of what relatives mostly share: in a quick run, only those with a mechanism of their own.
DISTINCT = cases((*FAMILIES, "m2m_100", "phi3", "gemma4_text", "qwen3_5_text", "qwen3_moe", "t5gemma"), ALL_FAMILIES)
T5, FLAN, GPT2 = "google-t5/t5-small", "google/flan-t5-small", "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
SMOL, BART = "HuggingFaceTB/SmolLM2-135M-Instruct", "facebook/bart-large-cnn"

_WORDS = ["the", "red", "fish", "one", "two", "yes", "no", "and", "is"]
_LETTERS = string.ascii_letters + string.digits + ".,?!'\":-é"


def byte_pair_vocabulary(space, base):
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
        return hf.LlamaTokenizer(**byte_pair_vocabulary("▁", base), add_bos_token=True)
    if family == "bart":
        return hf.RobertaTokenizer(
            **byte_pair_vocabulary("Ġ", ["<s>", "<pad>", "</s>", "<unk>", *sorted(ByteLevel.alphabet()), "<mask>"])
        )
    return hf.GPT2Tokenizer(**byte_pair_vocabulary("Ġ", ["<|endoftext|>", *sorted(ByteLevel.alphabet())]))


def own_tokenizer(family, folder):
    """Of the class that the family's checkpoints have."""
    if family in ("mt5", "umt5", "longt5", "mistral", "ministral3", "phi3"):
        return tiny_tokenizer(RELATIVES[family][0])
    if family in ("opt", "smollm3", "granite", "olmo2"):
        return tiny_tokenizer("gpt2")
    if "qwen" in family or family == "gpt_neox":
        kind = {"gpt_neox": hf.GPTNeoXTokenizer, "qwen3_5_text": hf.Qwen3_5Tokenizer}.get(family, hf.Qwen2Tokenizer)
        return kind(**byte_pair_vocabulary("Ġ", ["<|endoftext|>", *sorted(ByteLevel.alphabet())]))
    if "gemma" in family:
        specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
        return hf.GemmaTokenizer(**byte_pair_vocabulary("▁", [*specials, "▁", *_LETTERS]), add_bos_token=True)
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
    if config.model_type in WRAPPERS:
        return hf.AutoModelForImageTextToText
    return hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM


def tiny_config(family, vocab_size, like=None, **changes):
    if family in WRAPPERS:
        text, vision = WRAPPERS[family]
        text = tiny_config(changes.pop("text", text), vocab_size, **changes.pop("text_config", {}))
        return hf.AutoConfig.for_model(family, text_config=text.to_dict(), vision_config=vision, **changes)
    if family == "t5gemma":
        shared = {"vocab_size": vocab_size, **_CONFIGS["llama"], **_GEMMA2}
        narrower = {"hidden_size": 36, "num_attention_heads": 3, "num_key_value_heads": 1, "sliding_window": 4}
        encoder, decoder = shared | narrower | changes.pop("encoder", {}), shared | changes.pop("decoder", {})
        return hf.T5GemmaConfig(encoder=encoder, decoder=decoder, vocab_size=vocab_size, **changes)
    like, own = RELATIVES.get(family, (like, {}))
    return hf.AutoConfig.for_model(family, vocab_size=vocab_size, **deepcopy(_CONFIGS[like or family] | own | changes))


def save_tiny(folder, family, like=None, **changes):
    """`like` names the family whose sizes and tokenizer a foreign one takes."""
    text = WRAPPERS[family][0] if family in WRAPPERS else family
    tokenizer = own_tokenizer(text, Path(folder)) if text in RELATIVES else tiny_tokenizer(like or family)
    config = tiny_config(family, changes.pop("vocab_size", len(tokenizer) + 3), like, **changes)
    torch.manual_seed(0)
    model = model_class(config).from_config(config)
    with torch.no_grad():
        # transformers' own start, with unit norms and no biases, would hide most mistakes.
        for name, tensor in model.state_dict().items():
            is_norm = name.endswith(("weight", "layer_scalar")) and tensor.dim() == 1
            if family in ("marian", "pegasus") and "embed_positions" in name:
                continue
            # A delta net's state should last for dozens of tokens.
            tensor.normal_(1.0 if is_norm else -3.0 if name.endswith("A_log") else 0.0, 0.25)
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
        return type(self)(folder)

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
