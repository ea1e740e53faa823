import asyncio
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

from samewise import LLM, AsyncLLM, GenerationError, InputError
from tests.support.effort import cases
from tests.support.engines import inspect
from tests.support.models import DISTINCT, FAMILIES, GPT2, T5, edit_tensors
from tests.support.weights import LONG_PROMPT, behaviour, resident_megabytes, trained

BACKENDS = pytest.mark.parametrize("backend", ["cpu", "torch", "transformers"])
ENDLESS = {"max_tokens": 200_000, "ignore_eos": True}


def parameters(model, only=""):
    return [(name, tensor) for name, tensor in model.theirs.named_parameters() if only in name]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        *((family, options) for family in DISTINCT for options in ({}, {"backend": "torch"}, {"quantization": "int8"})),
        *((family, {"backend": "transformers"}) for family in FAMILIES),
        *((family, {"quantization": "int4"}) for family in FAMILIES),
        *(("llama", {"backend": backend, "dtype": "bfloat16"}) for backend in ("cpu", "torch", "transformers")),
    ],
    ids=str,
)
def test_an_update_gives_a_fresh_engines_bits(tiny, tmp_path, family, options):
    old, new = tiny(family), trained(tiny(family), tmp_path / "new")
    with LLM(old.name, **options) as llm, LLM(new.name, **options) as fresh:
        before, after = behaviour(llm), behaviour(fresh)
        assert before != after
        assert llm.update_weights(parameters(new)) == 1
        assert behaviour(llm) == after
        llm.update_weights(old.theirs.state_dict())
        assert behaviour(llm) == before
        llm.sleep(2)
        assert llm.update_weights(new.name, version=7) == 7
        llm.wake_up()
        assert behaviour(llm) == after
        assert llm.generate("one")[0].weights_version == llm.weights_version == 7


@pytest.mark.parametrize("name", cases([T5], [GPT2, T5]))
def test_no_cache_outlives_the_weights_of_a_real_model(real, tmp_path, name):
    """t5-small is stored in bfloat16 until the update needs more."""
    network = type(real(name).theirs).from_pretrained(name)
    with torch.no_grad():
        for parameter in network.parameters():
            parameter *= 1 + torch.rand(parameter.shape[-1]) / 10
    network.save_pretrained(tmp_path)
    with LLM(name) as llm, LLM(tmp_path, tokenizer=name) as fresh:
        before = behaviour(llm)
        assert llm.generate([LONG_PROMPT])[0].num_cached_tokens > 0
        llm.update_weights(network.named_parameters())
        assert behaviour(llm) == behaviour(fresh) != before


@BACKENDS
@pytest.mark.parametrize(
    ("family", "only"), [("llama", "0.self_attn.k_proj"), ("t5", ".v."), ("bart", "q_proj.bias"), ("gpt2", "ln_")]
)
def test_some_weights_without_the_checkpoint_at_hand(tiny, tmp_path, backend, family, only):
    old = tiny(family).copy(tmp_path)
    edit_tensors(old.name, lambda tensors: [tensor.copy_(tensor.bfloat16()) for tensor in tensors.values()])
    new = trained(old, tmp_path / "new", only)
    with LLM(old.name, backend=backend) as llm, LLM(new.name, backend=backend) as fresh:
        shutil.rmtree(old.name)
        before = behaviour(llm)
        llm.update_weights({name: tensor.detach().double().numpy() for name, tensor in parameters(new, only)})
        assert behaviour(llm) == behaviour(fresh) != before


def test_the_forms_that_tensors_come_in(tiny, tmp_path):
    new = trained(tiny("llama"), tmp_path / "new")
    rounded = {name: tensor.detach().bfloat16() for name, tensor in parameters(new)}

    def through_one_buffer():
        buffer = torch.empty(max(tensor.numel() for tensor in rounded.values()))
        return ((name, buffer[: t.numel()].view_as(t).copy_(t)) for name, t in rounded.items())

    as_numpy = {
        name.removeprefix("model."): np.asfortranarray(t.float().numpy().astype(ml_dtypes.bfloat16))
        for name, t in rounded.items()
    }
    expected = behaviour(LLM(new.name, dtype="bfloat16"))
    for weights in (rounded, through_one_buffer(), as_numpy):
        with LLM(tiny("llama").name) as llm:
            llm.update_weights(weights)
            assert behaviour(llm) == expected


@BACKENDS
def test_a_refused_update_changes_nothing(tiny, tmp_path, backend):
    good = dict(parameters(trained(tiny("gpt2"), tmp_path / "new")))
    last = "transformer.h.1.mlp.c_proj.weight"
    with LLM(tiny("gpt2").name, backend=backend, dtype="float16") as llm:
        before = behaviour(llm)
        for bad, message in [
            (good | {"transformer.ln_f.wieght": torch.ones(42)}, "no tensor .* Did you mean transformer.ln_f.weight"),
            (good | {last: torch.ones(42, 168)}, re.escape("[42, 168], but must have [168, 42]")),
            (good | {last: torch.ones(168, 42, dtype=torch.int8)}, "does not hold floats"),
            (good | {last: torch.ones(168, 42, device="meta")}, "Cannot read"),
            (good | {last: good[last] * 1e9}, "too large for float16"),
            (good | {last: [1.0]}, "must be a PyTorch tensor"),
            (good | {"lm_head.weight": good["transformer.wte.weight"] * 2}, "are tied"),
            ([*good.items(), (last, good[last])], "twice"),
            ([], "no weights"),
            (tiny("gpt2").theirs, "must be .* pairs"),
            (tmp_path / "absent", "no weights at"),
        ]:
            with pytest.raises(ValueError, match=message):
                llm.update_weights(bad)
        assert llm.generate([LONG_PROMPT])[0].num_cached_tokens > 0 or backend == "transformers"
        llm.sleep()
        llm.wake_up()
        assert (behaviour(llm), llm.weights_version) == (before, 0)


def test_int8_takes_a_fused_matrix_whole(tiny):
    with pytest.raises(InputError, match="rounded together"):
        LLM(tiny("llama").name, quantization="int8").update_weights(parameters(tiny("llama"), "q_proj"))


def wait_until(llm, condition):
    deadline = time.monotonic() + 60
    while not inspect(llm, condition):
        assert time.monotonic() < deadline


def test_an_update_comes_between_the_requests_before_it_and_after(tiny, tmp_path):
    new = trained(tiny("t5"), tmp_path / "new")
    with LLM(tiny("t5").name, max_model_len=1 << 18) as llm, ThreadPoolExecutor() as threads:
        stream = llm.stream("one", **ENDLESS)
        pieces = [next(stream)]
        update = threads.submit(llm.update_weights, parameters(new))
        wait_until(llm, lambda core: len(core.blocked) == 1)
        later = threads.submit(llm.generate, "one", logprobs=0)
        wait_until(llm, lambda core: len(core.blocked) == 2)
        pieces += [next(stream) for _ in range(29)]
        assert not update.done()
        stream.close()
        assert {piece.weights_version for piece in pieces} == {0}
        [old] = tiny("t5").llm.generate("one", ignore_eos=True)
        assert [piece.outputs[0].token_ids[0] for piece in pieces] == old.outputs[0].token_ids
        assert later.result()[0].outputs == new.llm.generate("one", logprobs=0)[0].outputs
        assert later.result()[0].weights_version == update.result() == 1


def test_only_an_update_that_is_taken_aborts(tiny):
    with LLM(tiny("t5").name, max_model_len=1 << 18) as llm:
        stream = llm.stream("one", **ENDLESS)
        next(stream)
        with pytest.raises(InputError, match="no tensor"):
            llm.update_weights({"x": np.ones(1)}, abort=True)
        assert llm.get_stats().running == 1
        llm.update_weights(parameters(tiny("t5")), abort=True)
        with pytest.raises(GenerationError, match="aborted for an update"):
            list(stream)


@BACKENDS
def test_it_never_wakes_into_older_weights(tiny, tmp_path, backend):
    new = trained(tiny("bart"), tmp_path / "new")
    after = behaviour(LLM(new.name, backend=backend))

    async def scenario(llm):
        await llm.update_weights(new.theirs.state_dict())
        await llm.sleep()
        await llm.wake_up(["weights"])
        assert llm.is_sleeping()
        with pytest.raises(InputError, match="asleep"):
            await llm.generate("one")
        await llm.wake_up(["kv_cache"])
        assert (await llm.generate([LONG_PROMPT], max_tokens=12, ignore_eos=True))[0].outputs[0].token_ids == after[0][
            0
        ][0][0]

    asyncio.run(scenario(AsyncLLM(tiny("bart").name, backend=backend)))
    with LLM(tiny("bart").name, backend=backend) as llm:
        llm.sleep(2)
        llm.sleep(1)
        llm.wake_up()
        assert llm.is_sleeping()
        with pytest.raises(InputError, match="no weights at"):
            llm.update_weights(tmp_path)
        with pytest.raises(InputError, match="must have all of them"):
            llm.update_weights(parameters(new, "decoder"))
        with pytest.raises(InputError, match="discarded the weights"):
            llm.generate("one")
        llm.update_weights(new.name / "model.safetensors")
        assert behaviour(llm) == after


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_sleep_and_updates_give_the_memory_back(real, backend):
    weights = real(GPT2).theirs.state_dict()
    with LLM(GPT2, backend=backend) as llm:
        llm.generate([[token] * 200 for token in range(8)], max_tokens=1)  # 59 MB of pages.
        awake = resident_megabytes()
        llm.sleep(1)
        dozing = resident_megabytes()
        for name in [name for name in weights if "c_fc.weight" in name] * 3:  # 9 MB each.
            llm.update_weights({name: weights[name]})
        updated = resident_megabytes()
        llm.sleep(2)
        assert (awake - dozing > 50, updated - dozing < 30, updated - resident_megabytes() > 290) == (True,) * 3
