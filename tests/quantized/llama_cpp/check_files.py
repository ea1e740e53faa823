"""Files from llama.cpp's own converter and quantizer. `make test-llama-cpp` runs it."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from huggingface_hub import snapshot_download

from samewise import LLM
from samewise.checkpoint import locate
from samewise.checkpoint.gguf.header import read_header
from samewise.checkpoint.gguf.vocabulary import Vocabulary
from samewise.tokenization import load_tokenizer_files
from tests.backends.test_cpu import runner_of
from tests.quantized.test_gguf_files import TEXTS
from tests.support.gguf_files import PACKED_KINDS, finish
from tests.support.models import FLAN, GPT2, SMOL, T5, Model

SOURCE = Path(os.environ["LLAMA_CPP"])
PROMPT = "translate English to German: The ferry leaves at noon, and"


def call(*command):
    subprocess.run(list(map(str, command)), check=True, capture_output=True)


@pytest.fixture(scope="module")
def convert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")

    def get(name):
        if not (path := folder / f"{Path(name).name}.gguf").exists():
            files = snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.model", "*.txt"])
            if name == GPT2:  # The converter stumbles over the masks that old checkpoints hold.
                for part in (Model(name).theirs, Model(name).tokenizer):
                    part.save_pretrained(files := folder / "saved")
            call(sys.executable, SOURCE / "convert_hf_to_gguf.py", files, "--outtype", "f32", "--outfile", path)
        return path

    return get


@pytest.mark.parametrize("name", [SMOL, GPT2, T5, FLAN])
def test_a_converted_model_has_the_originals_bits_and_ids(convert, name):
    ours, original = LLM(convert(name)), LLM(name)
    settings = {"max_tokens": 12, "logprobs": 5}
    assert ours.generate(PROMPT, **settings)[0].outputs == original.generate(PROMPT, **settings)[0].outputs
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    assert [ours.get_tokenizer().encode(text) for text in TEXTS] == tokenizer(TEXTS).input_ids


@pytest.mark.parametrize("kind", [*PACKED_KINDS, "Q4_K_M", "Q3_K_S"])
def test_a_quantized_model_is_the_one_that_transformers_dequantizes(convert, tmp_path, kind):
    """distilgpt2's rows are in whole blocks of 256. transformers' config and tokenizer are the original's."""
    path = tmp_path / "model.gguf"
    call(SOURCE / "build/bin/llama-quantize", convert(GPT2), path, kind)
    model = Model(GPT2)
    read = hf.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=path.name, dtype=torch.float32)
    model.theirs.load_state_dict(read.state_dict())
    model.theirs.save_pretrained(tmp_path / "dense")
    llm, dense = LLM(path), LLM(tmp_path / "dense", tokenizer=GPT2)
    assert kind not in PACKED_KINDS or kind in runner_of(llm).storage
    assert model.check(PROMPT, llm, max_new_tokens=12).outputs[0].token_ids
    assert llm.generate(PROMPT, logprobs=5)[0].outputs == dense.generate(PROMPT, logprobs=5)[0].outputs


def test_a_split_model(convert, tmp_path):
    call(SOURCE / "build/bin/llama-gguf-split", "--split-max-tensors", 30, convert(GPT2), tmp_path / "model")
    assert len(list(tmp_path.iterdir())) == 3
    assert LLM(tmp_path).generate(PROMPT, logprobs=5)[0].outputs == LLM(GPT2).generate(PROMPT, logprobs=5)[0].outputs


@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "gpt-2", "starcoder", "refact"])
def test_llama_cpps_vocabularies_give_the_ids_that_it_recorded_from_the_originals(tmp_path, name):
    path = SOURCE / "models" / f"ggml-vocab-{name}.gguf"
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    for key, field in gguf.GGUFReader(path).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    for key in ("embedding_length", "feed_forward_length", "block_count", "context_length", "attention.head_count"):
        writer.add_uint32(f"llama.{key}", 2)
    writer.add_tensor("token_embd.weight", np.zeros((len(Vocabulary(read_header(path).metadata).tokens), 2), "e"))
    finish(writer)
    tokenizer = load_tokenizer_files(locate(tmp_path), None)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().split("\n")[:-1]]
    if name == "llama-spm":  # SentencePiece puts its space before any text, and transformers 5 not before another.
        texts = [" " * text.startswith(" ") + text for text in texts]
    assert [tokenizer.encode(text, add_special_tokens=False) for text in texts] == expected
