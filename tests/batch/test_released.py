"""Jobs that a released version left unfinished. Each folder of `released` is named after that version's commit.

To store a version's jobs, run this with it installed: python tests/batch/test_released.py tests/batch/released/COMMIT
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from safetensors.numpy import save_file

RELEASED = Path(__file__).with_name("released")
WORDS = ["<end>", "<unk>", "one", "two", "red", "blue", "fish", "boat", "and", "is", "the", "say"]
ROWS, STORED_ROWS = 8, 4
# Each job's input, output and flags. The first has no seed, so that the one in its manifest matters.
JOBS = {
    "table": (
        *("table.csv", "table.out.csv", "--template", "say {text}", "--temperature", "1.5", "--stop", "boat boat"),
        *("--override-generation-config", '{"max_new_tokens": 6, "top_k": 5}', "--dtype", "bfloat16"),
    ),
    "openai": ("openai.jsonl", "openai.out.jsonl", "--seed", "3", "--served-model-name", "m"),
}


def write_model(folder):
    """Without transformers, whose files change from version to version, since a manifest holds their hash."""
    folder.mkdir()
    config = {"model_type": "gpt2", "vocab_size": len(WORDS), "n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 32}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(WORDS)}, "unk_token": "<unk>"},
    }
    files = {"config": config | {"eos_token_id": 0}, "tokenizer": tokenizer}
    files["tokenizer_config"] = {"tokenizer_class": "PreTrainedTokenizerFast", "unk_token": "<unk>"}
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    shapes = {"wte.weight": (len(WORDS), 8), "wpe.weight": (32, 8)}
    layers = {"ln_f": (8,), "h.0.ln_1": (8,), "h.0.ln_2": (8,), "h.0.attn.c_attn": (8, 24), "h.0.attn.c_proj": (8, 8)}
    for name, shape in (layers | {"h.0.mlp.c_fc": (8, 32), "h.0.mlp.c_proj": (32, 8)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.RandomState(0)
    tensors = {name: (rng.randint(-32, 32, shape) / 32).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")


def command(job):
    source, target, *flags = JOBS[job]
    return ["batch", "model", "-i", source, "-o", target, *flags]


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("version", sorted(path.name for path in RELEASED.iterdir()))
def test_a_stored_job_goes_on_to_the_bytes_that_its_own_version_wrote(run, tmp_path, monkeypatch, version, job):
    monkeypatch.chdir(shutil.copytree(RELEASED / version, tmp_path / "job"))
    write_model(Path("model"))
    status, _, err = run(*command(job))
    assert (status, f"{ROWS} of {ROWS} rows; {ROWS - STORED_ROWS} in this run" in err) == (3, True), err
    lines = Path(JOBS[job][1]).read_bytes().splitlines(keepends=True)
    if (version, job) == ("de83755", "openai"):
        # That version gave a sampled choice no seed. Rows that it stored stay as they are, and new ones gain only that.
        new_lines, seeds = re.subn(rb'(?<="stop_reason": null), "seed": \d+', b"", b"".join(lines[STORED_ROWS:]))
        # An explanation lists every setting, so it also gains those that are newer.
        newer = rb"(num_beam_groups|diversity_penalty|top_h|sequence_bias|exponential_decay_length_penalty)"
        new_lines, settings = re.subn(
            rb'"%s": \{"value": (null|1|0\.0), "source": "default"\}, ' % newer, b"", new_lines
        )
        lines[STORED_ROWS:] = [new_lines]
        assert (seeds, settings) == (1, 10)
    assert b"".join(lines) == Path(f"expected.{JOBS[job][1]}").read_bytes()


def store(folder):
    """Rows 2 and 6 fail, as they pass the context, and row 3 has an unknown word."""
    texts = [" ".join(WORDS[2 + i : 4 + i]) + " fish" * 40 * (i % 4 == 1) + " ferry" * (i == 2) for i in range(ROWS)]
    folder.mkdir(parents=True)
    (folder / "table.csv").write_text("id,text\n" + "".join(f"{i},{text}\n" for i, text in enumerate(texts)))
    settings = [{"temperature": 1.0, "logprobs": 1}, {"num_beams": 2, "n": 2, "top_p": 0.5, "explain": True}]
    bodies = ({"model": "m", "prompt": text, "max_tokens": 3, **settings[i % 3 == 1]} for i, text in enumerate(texts))
    lines = ({"custom_id": str(i), "url": "/v1/completions", "body": body} for i, body in enumerate(bodies))
    (folder / "openai.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    write_model(folder / "model")
    for job, (_, target, *_) in JOBS.items():
        call = [sys.executable, "-m", "samewise", *command(job)]
        subprocess.run([*call, "--limit", str(STORED_ROWS)], cwd=folder)
        with TemporaryDirectory() as copy:
            subprocess.run(call, cwd=shutil.copytree(folder, copy, dirs_exist_ok=True))
            shutil.copy(Path(copy, target), folder / f"expected.{target}")
    shutil.rmtree(folder / "model")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
