"""Runs the examples of the docs and of `--help`, and follows the links."""

import ast
import asyncio
import copy
import inspect
import logging
import os
import re
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import ray.data
import typer.main
from datasets import Dataset
from huggingface_hub import hf_hub_download
from trl import GRPOConfig, GRPOTrainer

import samewise
from samewise.cli import _app
from samewise.server import http_server, properties
from tests.support.adapters import save_adapter
from tests.support.effort import IS_THOROUGH
from tests.support.gguf_files import save_gguf
from tests.support.models import SMOL, T5
from tests.support.pieces import with_own_tokenizer
from tests.support.speech import encoded, tones

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
COMMANDS = typer.main.get_command(_app).commands
# They need a cluster, an image or the network. test_ray.py and .ci/check-install do the like.
NOT_RUN = re.compile(r"--ray |^(docker|pip|cmake|export) |^\+?actor_rollout_ref|^python -m ")


def examples():
    for page in PAGES:
        for language, text in BLOCK.findall(page.read_text()):
            if language == "diff":
                text = "".join(line[1:] for line in text.splitlines(keepends=True) if line[0] != "-")
                language = "sh" if text.startswith("samewise") else "python"
            if language == "python":
                yield page.stem, language, text
            elif language in ("sh", "console"):
                lines = (line.removeprefix("$ ") for line in text.replace("\\\n", "").splitlines())
                yield from ((page.stem, "sh", line) for line in lines if not NOT_RUN.search(line))
    for name, command in COMMANDS.items():
        yield from ((f"{name} --help", "sh", line) for line in re.findall(r"Example: (.*)", command.help))


def each(language):
    chosen = [pytest.param(text, id=page) for page, kind, text in examples() if kind == language]
    return pytest.mark.parametrize("example", chosen)


@pytest.fixture
def chat_model(example, tiny, real):
    """A quick run copies the weights of a tiny model only."""
    copies_weights = re.search(r"named_parameters|LoRARequest", example)
    return tiny("llama", max_position_embeddings=512) if copies_weights and not IS_THOROUGH else real(SMOL)


@pytest.fixture
def localised(chat_model, tiny, real, whisper, serve, tmp_path, monkeypatch):
    """Puts small models in the place of large ones, and this test's servers in the place of port 8000."""
    monkeypatch.chdir(tmp_path)

    def server(text):
        if "update_weights" in text:
            return serve(real(T5), api_key="k", enable_weight_routes=True)
        if "talk.mp3" in text:
            return serve(whisper(), served_model_name=str(whisper().name))
        if "--against" in text:
            return serve("t5")
        name = SMOL if SMOL in text else T5
        return serve(real(name), served_model_name=name)

    def nllb():
        return with_own_tokenizer(tiny("m2m_100", vocab_size=240).copy(tmp_path / "nllb"), "NllbTokenizer").name

    def localise(text):
        text = re.sub(r"(localhost|127\.0\.0\.1):8000", lambda _: f"127.0.0.1:{server(text).port}", text)
        text = re.sub(r"facebook/nllb[\w-]+", lambda _: str(nllb()), text)
        if "openai/whisper" in text or "talk.mp3" in text:
            text = re.sub(r"openai/whisper[\w.-]+", str(whisper().name), text)
            Path("talks").mkdir()
            for path in ("talk.mp3", "talks/talk.mp3"):
                Path(path).write_bytes(encoded(tones(0.6), "mp3", "libmp3lame"))
            Path("call.wav").write_bytes(encoded(tones(0.4)))
        if ".gguf" in text:
            text = re.sub(r"\S+\.gguf", str(save_gguf(tiny("t5"), tmp_path, "F32").name), text)
        if "samewise compare" in text:  # tests/compare runs it on t5-small.
            text = re.sub(rf"google-t5/t5-\w+|{SMOL}", str(tiny("t5").name), text)
        for folder in re.findall(r"adapters/\w+", text):
            save_adapter(chat_model, tmp_path / folder, target_modules=["q_proj"])
        if not IS_THOROUGH:
            text = text.replace('model="facebook/bart-large-cnn"', f'model="{T5}"')
        text = text.replace('device="cuda"', 'backend="torch", device="cpu"')
        text = text.replace('"examples/', f'"{ROOT}/examples/')
        text = re.sub(r"HuggingFaceTB/SmolLM2-(135M|1\.7B)-Instruct", str(chat_model.name), text)
        return re.sub(r"\bMODEL\b|google-t5/t5-large|google/flan-t5-base", T5, text)

    return localise


@each("python")
@pytest.mark.filterwarnings("ignore")
def test_a_python_example_runs(example, localised, chat_model):
    text = "The ferry leaves at noon."

    def map_batches(stage, fn_constructor_kwargs, **_):
        assert stage(**fn_constructor_kwargs)({"text": pd.Series([text]).to_numpy()})["generated_text"][0]

    names = {name: getattr(samewise, name) for name in ("LLM", "AsyncLLM")}
    names |= {"name": T5, "prompt": text, "article": text, "prompts": [text], "texts": [text], "ray": ray}
    names |= {"llm": chat_model.llm, "messages": [{"role": "user", "content": text}], "schema": {"type": "boolean"}}
    names |= {"model": copy.copy(chat_model.theirs), "reward": lambda completions, **_: [0.0] * len(completions)}
    names |= {"GRPOTrainer": GRPOTrainer, "GRPOConfig": GRPOConfig}
    is_rays = "map_batches" in example
    names["dataset"] = SimpleNamespace(map_batches=map_batches) if is_rays else Dataset.from_dict({"prompt": [text]})
    result = eval(compile(localised(example), "example", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    if inspect.iscoroutine(result):
        with ThreadPoolExecutor(1) as thread:  # A browser's driver may keep a loop on this one.
            thread.submit(asyncio.run, result).result()


@each("sh")
def test_a_command_runs(example, localised, run, tiny, monkeypatch):
    program, *arguments = shlex.split(line := localised(example), comments=True)
    if program == "make":
        assert re.search(rf"^{arguments[0]}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
    elif program == "python":
        source = (ROOT / arguments[0]).read_text()
        assert [flag for flag in arguments if flag.startswith("--") and f'"{flag}"' not in source] == []
    elif program == "curl":
        Path("model.safetensors").symlink_to(hf_hub_download(T5, "model.safetensors"))
        subprocess.run(
            line.replace("curl", "curl -f --noproxy '*'"), shell=True, check=True, env=os.environ | {"KEY": "k"}
        )
    else:
        assert Path(program).name == "samewise"
        Path("news.csv").write_text("article,title\nThe ferry leaves at noon.,Ferry\n")
        Path("in.txt").write_text("Thank you.\n")
        monkeypatch.setattr(properties, "SAGEMAKER_FOLDER", tiny("t5").name)
        monkeypatch.setattr(http_server, "reserve_port", lambda config: nullcontext())
        monkeypatch.setattr(http_server, "serve", lambda llm, config, listener: None)
        monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
        status, _, errors = run(*arguments)
        logging.getLogger("samewise").setLevel(logging.NOTSET)  # A server raises it.
        assert status == 0, errors


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example(run, name):
    assert f"Example: samewise {name} " in run(name, "--help")[1]


def test_the_example_of_a_family_is_its_source():
    [quoted] = [text for kind, text in BLOCK.findall((ROOT / "docs/contributing.md").read_text()) if kind == "py"]
    assert set(quoted.splitlines()) <= set((ROOT / "src/samewise/models/olmo2.py").read_text().splitlines())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = (page.parent / path if path else page).read_text()
        headings = [re.sub(r"[^\w -]", "", each).lower() for each in re.findall(r"^#+ (.*)", target, re.MULTILINE)]
        assert not anchor or anchor in [each.replace(" ", "-") for each in headings], f"{path}#{anchor}"
    assert page == PAGES[0] or f"(docs/{page.name})" in PAGES[0].read_text()
