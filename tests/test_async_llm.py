import asyncio
from concurrent.futures import ThreadPoolExecutor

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
