"""With stand-ins for verl's configs. verl/check_plugin.py has the real ones."""

from types import SimpleNamespace

import pytest

from samewise import InputError
from samewise.integrations.verl_config import engine_options
from samewise.settings.options import read_options

ROLLOUT = {
    "dtype": "bfloat16", "gpu_memory_utilization": 0.5, "max_num_batched_tokens": 8192, "max_num_seqs": 256,
    "logprobs_mode": "processed_logprobs", "quantization": None, "enable_prefix_caching": True, "response_length": 512,
    "top_k": -1, "top_p": 1, "repetition_penalty": 1.0, "engine_kwargs": {"vllm": {}}, "enforce_eager": False,
    "enable_chunked_prefill": True, "disable_log_stats": True, "enable_sleep_mode": True, "load_format": "dummy",
    "scheduling_policy": "fcfs", "enable_rollout_routing_replay": False, "cudagraph_capture_sizes": None,
    "standalone_gpu_memory_utilization": None, "quantization_config_file": None,
}  # fmt: skip
MODEL = SimpleNamespace(local_tokenizer_path="a/b", custom_chat_template=None, override_config={})


def configured(**changes):
    options, notes = engine_options(SimpleNamespace(**ROLLOUT | changes), MODEL)
    return read_options(options), notes


@pytest.mark.parametrize(
    ("changes", "option", "value", "named"),
    [
        ({}, "max_num_batched_tokens", 8192, "rollout.gpu_memory_utilization=0.5 is not applied"),
        ({"engine_kwargs": {"samewise": {"device": "cuda"}}}, "gpu_memory_utilization", 0.5, "rollout.dtype"),
        ({}, "dtype", "auto", "rollout.dtype=bfloat16 is not applied"),
        ({"max_num_batched_tokens": 100_000}, "max_num_batched_tokens", 65536, "max_num_batched_tokens shrank"),
        ({"top_p": 0.9}, "logprobs_mode", "temperature_logprobs", "rollout.logprobs_mode=processed_logprobs is not"),
        ({"engine_kwargs": {"vllm": {"seed": 1}}}, "seed", None, "no effect in samewise: rollout.engine_kwargs.vllm."),
    ],
)
def test_a_field_that_is_not_applied_is_named(changes, option, value, named):
    config, notes = configured(**changes)
    assert getattr(config, option) == value
    assert named in " ".join(notes)


def test_what_is_applied_needs_no_note():
    own = {"engine_kwargs": {"samewise": {"kv_cache_memory_bytes": "1G"}}}
    config, notes = configured(dtype="float16", logprobs_mode="raw_logprobs", **own)
    assert (config.dtype, config.logprobs_mode, config.kv_cache_memory_bytes) == ("float16", "raw_logprobs", 1 << 30)
    assert notes == []
    with pytest.raises(InputError, match="quantization is 'fp8'"):
        configured(quantization="fp8")
