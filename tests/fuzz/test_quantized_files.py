"""A damaged GGUF file or quantized checkpoint loads or is refused, as any other model does."""

import json
import struct
from functools import partial

import gguf
import pytest

from tests.fuzz.test_checkpoints import as_json, as_safetensors, edited, fuzz, works
from tests.support.gguf_files import SIZES, save_gguf
from tests.support.mutations import NUMBERS, damaged, rounds
from tests.support.quantized_folders import save_compressed, save_fp8, save_grouped


def with_another_number(rng, data, place):
    """In a count, a length, a type or a value."""
    code = rng.choice(["<B", "<I", "<I", "<Q"])
    size = struct.calcsize(code)
    [old] = struct.unpack_from(code, data, place)
    new = rng.choice([old + 1, old - 1, old * 2, rng.randrange(42), rng.choice(NUMBERS)]) % (1 << 8 * size)
    return data[:place] + struct.pack(code, new) + data[place + size :]


@pytest.mark.parametrize("family", SIZES)
def test_gguf_headers(tiny, tmp_path, request, family):
    path = save_gguf(tiny(family, **SIZES[family]), tmp_path, "Q5_0").name
    reader, places = gguf.GGUFReader(path), []
    for field in (*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:8])):
        sizes = [part.nbytes for part in field.parts[:9]]
        places += [field.offset + sum(sizes[:count]) for count in range(len(sizes))]
    end = int(reader.data_offset)
    del reader, field
    request.getfixturevalue("little_memory")
    outcomes = set()
    for rng in rounds(family, 300):
        aimed = partial(with_another_number, rng, place=rng.choice(places))
        with edited(path, aimed if rng.random() < 0.8 else partial(damaged, rng, within=rng.choice([end, None]))):
            outcomes.add(works(path))
    assert outcomes == {False, True}


@pytest.mark.parametrize(
    "save",
    [
        partial(save_grouped, method="gptq", scattered=True),
        partial(save_grouped, method="awq"),
        partial(save_fp8, block=[64, 64]),
        partial(save_compressed, preset="W4A16_ASYM", group_size=32),
    ],
)
def test_quantized_safetensors(tiny, tmp_path, request, save):
    folder = save(tiny("llama", **SIZES["llama"]), tmp_path).name
    request.getfixturevalue("little_memory")
    fuzz(folder, ["model-1.safetensors", "model-2.safetensors"], 50, as_safetensors)
    in_scheme = as_json(["bits", "group_size", "format", "version", "weight_block_size", "sparsity_config"])

    def edit(rng, data):
        config = json.loads(data)
        scheme = in_scheme(rng, json.dumps(config.pop("quantization_config")).encode())
        return json.dumps(config).encode()[:-1] + b', "quantization_config": ' + scheme + b"}"

    fuzz(folder, ["config.json"], 50, edit)
