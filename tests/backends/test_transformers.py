"""Families that samewise lacks."""

import subprocess
import sys
from pathlib import Path

import pytest

from samewise import LLM, InputError, LoadError
from tests.support.models import edit_json, edit_tensors

PROMPT = "the red fish is one"
FOREIGN = {
    "gpt_neox": {"like": "llama"},
    "opt": {"like": "llama", "ffn_dim": 50, "word_embed_proj_dim": 40},
    "gemma2": {"like": "llama", "sliding_window": 6, "head_dim": 8},
    "bloom": {"like": "gpt2", "hidden_size": 40},
    "mamba": {"like": "llama", "state_size": 4},
    "openai-gpt": {"like": "gpt2"},
    "blenderbot": {"like": "bart"},
    "longt5": {"like": "t5", "local_radius": 3},
}


@pytest.mark.parametrize("family", FOREIGN)
def test_a_foreign_family_equals_the_reference(tiny, caplog, family):
    model = tiny(family, **FOREIGN[family])
    llm = LLM(model.name)
    assert "transformers backend" in caplog.text
    assert f"no kernels for the model_type '{family}'" in caplog.text
    for search in ({}, {"num_beams": 3, "num_return_sequences": 2}):
        result = model.check(PROMPT, llm, max_new_tokens=14, repetition_penalty=1.3, **search)
        assert result.prompt_token_ids == model.tokenizer(PROMPT).input_ids


@pytest.mark.parametrize("family", ["llama", "t5"])
def test_each_token_is_read_once(tiny, family):
    llm, widths = LLM(tiny(family).name, backend="transformers"), []
    embedding = llm._engine.core.runner.model.get_decoder().embed_tokens
    embedding.register_forward_hook(lambda _, inputs, __: widths.append(inputs[0].shape[1]))
    llm.generate(PROMPT, max_tokens=4, ignore_eos=True)
    assert widths[1:] == [1, 1, 1]


def test_a_dtype_rounds_the_weights_as_on_cpu(tiny):
    ours, theirs = (LLM(tiny("llama").name, dtype="bfloat16", backend=backend) for backend in ("cpu", "transformers"))
    scores = [
        llm.score(PROMPT, " two fish")[0].outputs[0].cumulative_logprob for llm in (ours, theirs, tiny("llama").llm)
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert scores[0] != pytest.approx(scores[2], abs=1e-4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(max(tensors))), "lacks the tensor"),
        (lambda folder: edit_json(folder / "config.json", hidden_size=80), "cannot load"),
        (lambda folder: edit_json(folder / "config.json", model_type="bert"), "does not generate text"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_folder_gets_one_line(tiny, tmp_path, damage, message):
    folder = tiny("gpt_neox", like="llama").copy(tmp_path).name
    damage(folder)
    with pytest.raises(LoadError, match=message) as caught:
        LLM(folder)
    assert "\n" not in str(caught.value)


def test_a_backend_that_cannot_do_it_says_which_can(tiny):
    with pytest.raises(LoadError, match="Use the transformers backend"):
        LLM(tiny("gpt_neox", like="llama").name, backend="cpu")
    with pytest.raises(InputError, match="Use the torch backend"):
        LLM(tiny("gpt2").name, backend="cpu", device="cuda")
    with pytest.raises(InputError, match=r"device is cuda:99, but PyTorch .* sees"):
        LLM(tiny("gpt2").name, device="cuda:99")


def test_without_the_torch_extra_each_feature_says_to_install_it(tiny):
    known, foreign = str(tiny("t5").name), str(tiny("gpt_neox", like="llama").name)
    calls = [["generate", known, "a", "--backend", name] for name in ("torch", "transformers")]
    calls += [
        ["generate", known, "a", "--device", "cuda"],
        ["generate", foreign, "a"],
        ["compare", known],
        ["compare", known, "--against", "http://127.0.0.1:9"],
    ]
    example = str(Path(__file__).parents[2] / "examples" / "offline_inference_enc_dec.py")
    script = f"""
import runpy, sys
sys.modules["torch"] = sys.modules["transformers"] = None
from samewise.cli import main
print(*map(main, {calls}))
runpy.run_path({example!r})
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split() == ["1"] * len(calls)
    assert [line.endswith('pip install "samewise[torch]"') for line in done.stderr.splitlines()] == [True] * (
        len(calls) + 1
    )
