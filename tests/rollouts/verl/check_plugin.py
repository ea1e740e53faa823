"""The plugin's three parts under the real verl, on a local Ray cluster. `make test-verl` runs this."""

import asyncio
import json
import os
import re
from types import SimpleNamespace
from urllib.request import ProxyHandler, Request, build_opener

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import pytest
import ray
from verl.workers.config import HFModelConfig, RolloutConfig
from verl.workers.rollout.base import get_rollout_class
from verl.workers.rollout.replica import get_rollout_replica_class

from samewise import LLM
from samewise.integrations.local_ray import private_cluster
from samewise.integrations.verl.server import RolloutServer
from tests.support.weights import FILTERING, logprobs_of, trained

PROMPT = list(range(5, 30))
SAMPLING = {"temperature": 1.0, "top_p": 1, "top_k": -1, "repetition_penalty": 1.0, "logprobs": True}


@pytest.fixture(scope="module")
def home():
    with private_cluster():
        yield


@pytest.fixture(autouse=True)
def cluster(home):
    ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    yield
    ray.shutdown()


@ray.remote(num_cpus=0)
class Worker:
    """Stands in for a training worker, which needs a GPU."""


async def start(model, **changes):
    settings = {"tensor_model_parallel_size": 1, "prompt_length": 40, "response_length": 60, "ignore_eos": True}
    config, model_config = RolloutConfig(name="samewise", **settings | changes), HFModelConfig(path=str(model.name))
    replica = get_rollout_replica_class("samewise")(0, config, model_config)
    await replica.init_hybrid(SimpleNamespace(workers=[Worker.remote()]))
    return replica, get_rollout_class("samewise")(config, model_config, None)


def ask(replica, prompt=PROMPT, **changes):
    return replica.server_handle.generate.remote(
        request_id="r", prompt_ids=prompt, sampling_params=SAMPLING | changes, image_data=None, video_data=None
    )


def test_a_training_step(tiny, tmp_path):
    old, new = tiny("llama").copy(tmp_path, **FILTERING), trained(tiny("llama"), tmp_path / "new")

    async def check(replica, model, steps):
        answer = await ask(replica, seed=4)
        [expected] = model.llm.generate([PROMPT], temperature=1.0, seed=4, max_tokens=60, ignore_eos=True, logprobs=0)[
            0
        ].outputs
        assert (answer.token_ids, answer.log_probs) == (expected.token_ids, logprobs_of(expected))
        assert (answer.stop_reason, answer.extra_fields["global_steps"]) == ("completed", steps)

    async def scenario():
        replica, rollout = await start(old, full_determinism=True)
        await check(replica, tiny("llama"), None)
        await replica.sleep()
        await replica.wake_up()
        with pytest.raises(ValueError, match="discarded the weights"):
            await ask(replica)

        await rollout.release()
        await rollout.resume(["weights"])
        with pytest.raises(ValueError, match=r"lora\.merge"):
            await rollout.update_weights(iter([]), peft_config={})
        await rollout.update_weights(
            iter(new.theirs.state_dict().items()), peft_config=None, base_sync_done=True, global_steps=3
        )
        await rollout.resume(["kv_cache"])
        await check(replica, new, 3)
        for call in (
            replica.clear_kv_cache,
            replica.release_kv_cache,
            replica.resume_kv_cache,
            replica.start_profile,
            replica.stop_profile,
        ):
            await call()
        await check(replica, new, 3)

        group = await asyncio.gather(*(ask(replica) for _ in range(4)))
        assert len({tuple(answer.token_ids) for answer in group}) == 4
        assert len((await ask(replica, PROMPT * 3)).token_ids) == 25
        body = json.dumps({"model": str(old.name), "prompt": "one", "ignore_eos": True}).encode()
        with build_opener(ProxyHandler({})).open(
            Request(f"http://{replica.server_address}/v1/completions", body)
        ) as reply:
            answer = json.load(reply)
        assert (answer["usage"]["completion_tokens"], answer["weights_version"]) == (60, 3)

    asyncio.run(scenario())


def test_each_field_of_the_config_is_applied_or_named(tiny, caplog):
    model = tiny("llama")
    model_config = HFModelConfig(path=str(model.name))

    def answer(**changes):
        caplog.clear()
        config = RolloutConfig(name="samewise", response_length=20, **changes)
        server = RolloutServer(config, model_config, None, 0)
        return asyncio.run(server.generate(PROMPT, SAMPLING | {"seed": 1}, "r")).log_probs

    def expected(**options):
        with LLM(model.name, rollout=True, **options) as llm:
            return logprobs_of(llm.generate([PROMPT], seed=1, max_tokens=20, logprobs=0)[0].outputs[0])

    assert answer() == expected()
    assert re.findall(r"rollout\.(\w+)=", caplog.text) == ["dtype", "gpu_memory_utilization"]
    assert "have no effect" not in caplog.text
    assert answer(dtype="float16", enforce_eager=True) == expected(dtype="float16") != expected()
    assert "no effect in samewise: rollout.enforce_eager." in caplog.text


def test_an_abort_keeps_the_tokens_so_far_and_holds_new_requests(tiny):
    async def scenario():
        replica, _ = await start(tiny("llama", max_position_embeddings=1 << 17))
        running = ask(replica, max_tokens=100_000)
        await ask(replica)
        await replica.abort_all_requests()
        aborted, held = await running, ask(replica)
        assert (aborted.stop_reason, len(aborted.log_probs)) == ("aborted", len(aborted.token_ids))
        assert aborted.token_ids
        assert not ray.wait([held], timeout=1)[0]
        await replica.resume_generation()
        assert (await held).stop_reason == "completed"
        await replica.abort_all_requests(reject_request=True)
        assert (await ask(replica)).token_ids == []
        with pytest.raises(ValueError, match="tensor_model_parallel_size"):
            await start(tiny("llama"), tensor_model_parallel_size=2)

    asyncio.run(scenario())
