"""What was written for vLLM: lines for `vllm serve`, and imports."""

import contextlib
import logging
import shlex

import pytest

import samewise
from samewise.server import http_server
from samewise.settings.options import read_options


@pytest.fixture
def start(run, monkeypatch, tmp_path):
    """start(line) gives the model and every option that the server would start with, and what it said."""
    seen = {}

    def engine(model, **options):
        seen.update(vars(read_options(options)), model=model)
        return contextlib.nullcontext()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(samewise, "AsyncLLM", engine, raising=False)
    monkeypatch.setattr(http_server, "reserve_port", lambda config: contextlib.nullcontext())
    monkeypatch.setattr(http_server, "serve", lambda llm, config, listener: seen.update(vars(config)))
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)
    monkeypatch.setattr(logging.getLogger("samewise"), "setLevel", lambda level: None)

    def call(line):
        status, _, err = run("serve", *shlex.split(line))
        assert status == (0 if seen else 2), err
        return seen, err

    return call


@pytest.mark.parametrize(
    ("line", "options", "idle"),
    [
        ("--model a/b --port 9000", {"port": 9000}, ""),
        ("a/b --model=a/b --dtype half", {"dtype": "float16"}, ""),
        ("a/b --tensor-parallel-size 1 -pp 1 -dp=1", {}, "--tensor-parallel-size, --pipeline-parallel-size, --data"),
        ("--enforce-eager a/b --swap-space 4", {}, "--enforce-eager, --swap-space"),
        (
            "a/b --gpu-memory-utilization 0.9 --async-scheduling",
            {"gpu_memory_utilization": 0.9, "async_scheduling": True},
            "",
        ),
        ("a/b --max-model-len 8k", {"max_model_len": 8000}, ""),
        ("a/b --max_model_len 32K --max-num-batched-tokens 1.5k", {"max_model_len": 32768}, ""),
        ("a/b --max-model-len auto", {"max_model_len": None}, ""),
        ("a/b --max-model-len -1 --kv-cache-memory-bytes 2G", {"kv_cache_memory_bytes": 2 << 30}, ""),
        ("a/b --served-model-name x y --api-key k l", {"served_model_name": ["x", "y"], "api_key": ["k", "l"]}, ""),
        ("--served-model-name x y a/b", {"served_model_name": ["x", "y"]}, ""),
        ("--served-model-name x a/b --api-key k", {"served_model_name": ["x"], "api_key": ["k"]}, ""),
        ("--served-model-name x y --model a/b", {"served_model_name": ["x", "y"]}, ""),
        ("a/b --download-dir /data --trust_remote_code", {"download_dir": "/data", "trust_remote_code": True}, ""),
        ("a/b --no-enable-prefix-caching --no-enable-lora", {"enable_prefix_caching": False}, "--enable-lora"),
        ("a/b --enable-auto-tool-choice --tool_call_parser hermes", {"tool_call_parser": "hermes"}, "--enable-auto"),
        ("a/b --reasoning-parser qwen3", {"reasoning_parser": "qwen3"}, ""),
        ("a/b --task generate --generation-config vllm", {"task": None, "generation_config": "vllm"}, "--task"),
        ("a/b --speculative-config.method ngram", {"speculative_config": {"method": "ngram"}}, ""),
        ("a/b --override-generation-config.top_k 5", {"override_generation_config": {"top_k": 5}}, ""),
        ("""a/b --allowed-origins '["*"]' --disable-log-requests""", {"allowed_origins": ["*"]}, "--disable-log"),
        ("""a/b --limit-mm-per-prompt '{"image": 0}' -O3 --kv-cache-dtype auto""", {}, "--limit-mm-per-prompt, --opt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_common_line_starts_the_server(start, line, options, idle):
    seen, said = start(line)
    assert {name: seen[name] for name in ("model", *options)} == {"model": "a/b", **options}
    assert f"have no effect in samewise: {idle}" in said if idle else said == ""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a/b -tp 2", "--tensor-parallel-size=2 is not supported: samewise has no tensor parallelism"),
        ("""a/b --hf-overrides '{"a": 1}'""", "Edit a copy of the model"),
        ("a/b --kv-cache-dtype fp8", "--kv-cache-dtype='fp8' is not supported"),
        ("a/b --lora-modules x=y z", "NAME=PATH"),
        ("a/b --hf-token hf_secret", "--hf-token is not supported"),
        ("a/b -q hqq", "quantization is 'hqq'"),
        ("a/b --max-model-len 8kb", "such as 8k or 8K, or auto"),
        ("a/b --max-model-len --port 1", "--max-model-len needs a value"),
        ("a/b --enforce-eager false", "--enforce-eager takes no value"),
        ("a/b --model c/d", "extra argument"),
        ("a/b --max-modle-len 5", "No such option"),
        ("--config none.yaml", "Cannot read none.yaml"),
    ],
)
def test_a_flag_that_would_change_the_answer_is_refused_by_name(start, line, message):
    seen, said = start(line)
    assert (seen, message in said) == ({}, True), said


def test_flags_beat_a_config_file(start, tmp_path):
    text = "model: a/b\nport: 1\nserved-model-name: [x, y]\napi_key: [k]\nenforce-eager: true\nmax-model-len: 8k\n"
    (tmp_path / "c.yaml").write_text(text + "enable-prefix-caching: false\noverride-generation-config: {top_k: 5}")
    seen, said = start("--config c.yaml --port 2 --api-key l")
    expected = {"model": "a/b", "port": 2, "served_model_name": ["x", "y"], "api_key": ["l"], "max_model_len": 8000}
    expected |= {"enable_prefix_caching": False, "override_generation_config": {"top_k": 5}}
    assert ({name: seen[name] for name in expected}, "--enforce-eager" in said) == (expected, True)
    assert start("c/d --config c.yaml")[0]["model"] == "c/d"


def test_the_environment_is_honoured_or_named(start, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    monkeypatch.setenv("HF_REVISION", "v1")
    (tmp_path / "serving.properties").touch()
    seen, said = start("a/b")
    assert (seen["api_key"], seen["revision"]) == (["k"], None)
    assert "since MODEL is given: serving.properties, HF_REVISION." in said


def test_vllms_task_asks_for_nothing(tiny):
    llm = samewise.LLM(tiny("t5").name, task="generate")
    assert llm.generate("one")[0].outputs == tiny("t5").llm.generate("one")[0].outputs


def test_vllms_import_paths():
    from samewise.inputs import PromptType, TokensPrompt
    from samewise.outputs import RequestOutput
    from samewise.sampling_params import SamplingParams, StructuredOutputsParams

    assert (SamplingParams, StructuredOutputsParams) == (samewise.SamplingParams, samewise.StructuredOutputsParams)
    assert (RequestOutput, TokensPrompt in PromptType.__args__) == (samewise.RequestOutput, True)
    with pytest.raises(ImportError, match="Use StructuredOutputsParams"):
        from samewise.sampling_params import GuidedDecodingParams  # noqa: F401
