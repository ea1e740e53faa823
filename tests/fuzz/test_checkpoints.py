"""A damaged model loads or is refused. It never gives a traceback, a crash or a huge allocation."""

import json
import struct
from contextlib import contextmanager

import peft
import pytest

from samewise import LLM, GenerationError, InputError, LoadError
from samewise.settings.fields import BY_ANY_NAME
from tests.support.models import DISTINCT, Model
from tests.support.mutations import damaged, mutated, rounds

ABSENT_KEYS = ["rope_scaling", "task_specific_params", "quantization_config", "added_tokens_decoder", "tokenizer_class"]
ABSENT_KEYS += ["extra_ids", "chat_template", "num_decoder_layers", "head_dim", "rope_type", "factor", "prefix"]


def works(folder):
    try:
        with LLM(folder, backend="cpu", threads=1, kv_cache_memory_bytes=1 << 20) as llm:
            llm.generate("one fish", max_tokens=3, n=1)
    except GenerationError as error:
        if error.__cause__:
            raise
        return False
    except (InputError, LoadError) as error:
        if isinstance(error.__cause__, MemoryError):
            raise
        return False
    return True


@contextmanager
def edited(path, edit):
    original = path.read_bytes()
    path.write_bytes(edit(original))
    yield
    path.write_bytes(original)


def fuzz(folder, files, count, edit):
    assert works(folder)
    outcomes = set()
    for rng in rounds(str(files), count):
        with edited(folder / rng.choice(files), lambda data, rng=rng: edit(rng, data)):
            outcomes.add(works(folder))
    assert False in outcomes


def as_json(names):
    def edit(rng, data):
        return damaged(rng, data) if rng.random() < 0.05 else json.dumps(mutated(rng, json.loads(data), names)).encode()

    return edit


def as_safetensors(rng, data):
    end = 8 + struct.unpack_from("<Q", data)[0]
    if rng.random() < 0.3:
        return damaged(rng, data, rng.choice([end, None]))
    header = json.loads(data[8:end])
    entry = header[rng.choice([name for name in header if name != "__metadata__"])]
    if rng.random() < 0.3:
        entry["shape"] = rng.choice([entry["shape"][::-1], [1, *entry["shape"]]])
    elif rng.random() < 0.2:
        entry["dtype"] = rng.choice(["I32", "U32", "F16", "BOOL"])
    else:
        header = mutated(rng, header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data[end:]


@pytest.fixture
def folder(tiny, tmp_path, family, request):
    made = tiny(family).copy(tmp_path).name
    request.getfixturevalue("little_memory")
    return made


@pytest.mark.parametrize("family", DISTINCT)
def test_configs(folder):
    fuzz(folder, ["config.json"], 60, as_json(ABSENT_KEYS))


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_generation_files(folder):
    fuzz(folder, ["generation_config.json"], 150, as_json(list(BY_ANY_NAME)))


@pytest.mark.parametrize("family", DISTINCT)
def test_tokenizers(folder):
    files = sorted(path.name for path in folder.glob("*.json") if path.name.startswith(("tokenizer", "vocab")))
    fuzz(folder, files, 30, as_json(ABSENT_KEYS))


@pytest.mark.parametrize("family", ["marian"])
def test_sentencepiece_files(folder):
    fuzz(folder, ["source.spm"], 30, damaged)


@pytest.mark.parametrize("family", ["t5", "bart", "gpt2", "llama"])
def test_weights(folder):
    fuzz(folder, ["model.safetensors"], 40, as_safetensors)


@pytest.mark.parametrize("family", ["llama"])
def test_adapters(folder, tmp_path):
    adapter = tmp_path / "adapter"
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, rank_pattern={"q_proj": 2})
    peft.get_peft_model(Model(folder).theirs, config).save_pretrained(adapter)
    # Another name for the base would be looked up on the hub.
    base = {"base_model_name_or_path": str(folder), "revision": None}

    def edit(rng, data):
        content = mutated(rng, json.loads(data))
        return json.dumps(content | base if isinstance(content, dict) else content).encode()

    fuzz(adapter, ["adapter_config.json"], 100, edit)
    fuzz(adapter, ["adapter_model.safetensors"], 40, as_safetensors)
