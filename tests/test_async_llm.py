import asyncio
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from samewise import AsyncLLM, BeamSearchParams, GenerationError, InputError, SamplingParams
from tests.support.engines import inspect, is_empty
from tests.support.http import ENDLESS

PROMPT = "the red fish"


@pytest.fixture
def llm(tiny):
    with AsyncLLM(tiny("t5").name, max_model_len=300_000) as engine:
        yield engine


def run(coroutine):
    """On a thread, since a browser's driver may keep a loop on this one."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(asyncio.run, coroutine).result(60)


def test_each_call_equals_the_blocking_one(tiny, llm):
    blocking, beams, hi = tiny("t5").llm, BeamSearchParams(2, 5), [{"role": "user", "content": PROMPT}]

    async def main():
        calls = [
            llm.generate(PROMPT, n=2, seed=1),
            llm.score(PROMPT, "one"),
            llm.chat(hi, plain_without_template=True, max_tokens=30),
        ]
        assert [results[0].outputs for results in await asyncio.gather(*calls)] == [
            results[0].outputs
            for results in (
                blocking.generate(PROMPT, n=2, seed=1),
                blocking.score(PROMPT, "one"),
                blocking.generate(PROMPT),
            )
        ]
        assert (await llm.beam_search(PROMPT, beams))[0].sequences == blocking.beam_search(PROMPT, beams)[0].sequences
        assert [piece.outputs async for piece in llm.stream(PROMPT)] == [
            piece.outputs for piece in blocking.stream(PROMPT)
        ]

    # Twice, so on two loops.
    run(main())
    run(main())


def test_errors_are_those_of_the_blocking_calls(llm):
    with pytest.raises(InputError, match="top_p"):
        run(llm.generate(PROMPT, top_p=2))
    with pytest.raises(GenerationError) as caught:
        run(llm.generate([PROMPT] * 2, [None, SamplingParams(allowed_token_ids=[5], suppress_tokens=[5])]))
    assert [result is None for result in caught.value.results] == [False, True]


def test_cancelling_or_leaving_stops_the_work(llm):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(llm.generate(PROMPT, **ENDLESS), 0.2)
        assert inspect(llm, is_empty)
        await llm.submit(PROMPT, **ENDLESS)
        assert inspect(llm, is_empty)
        async for _ in llm.stream(PROMPT, **ENDLESS):
            break

    run(main())
    assert inspect(llm, is_empty)


def test_changes_keep_the_order_of_their_calls(llm, tiny):
    async def scenario():
        norm = {"decoder.final_layer_norm.weight": np.ones(40)}
        for _ in range(10):
            await asyncio.gather(llm.update_weights(tiny("t5").name, version=1), llm.update_weights(norm, version=2))
            await asyncio.gather(llm.sleep(), llm.wake_up())
            assert (llm.weights_version, llm.is_sleeping()) == (2, False)
        with await llm.submit(PROMPT, **ENDLESS):
            await llm.wake_up()  # Awake, it has nothing to wait for.
            waiting = asyncio.gather(llm.sleep(), llm.wake_up())
            while len(inspect(llm, lambda core: core.blocked)) < 2:
                await asyncio.sleep(0.001)
        await waiting
        assert not llm.is_sleeping()

    run(scenario())


def test_a_cancelled_update_is_never_made_and_closing_ends_a_waiting_one(llm, tiny):
    async def scenario():
        with await llm.submit(PROMPT, **ENDLESS):
            update = asyncio.ensure_future(llm.update_weights(tiny("t5").name))
            while not inspect(llm, lambda core: len(core.blocked)):
                await asyncio.sleep(0.001)
            later = asyncio.ensure_future(llm.generate(PROMPT))
            update.cancel()
            await later
            assert llm.get_stats().running == 1
        assert (await llm.generate(PROMPT))[0].weights_version == 0
        with await llm.submit(PROMPT, **ENDLESS) as call:
            await llm.sleep(mode="abort")
            with pytest.raises(GenerationError, match="went to sleep"):
                await anext(aiter(call))
        await llm.wake_up()
        with await llm.submit(PROMPT, **ENDLESS):
            waiting = asyncio.ensure_future(llm.sleep())
            await asyncio.sleep(0.05)
            llm.close()
            with pytest.raises(InputError, match="closed"):
                await waiting

    run(scenario())
