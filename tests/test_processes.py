"""An engine beside other engines, an event loop and a limit on cores."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from samewise import LLM
from samewise.backends.machine import usable_cores
from tests.support.weights import behaviour


def test_two_engines_run_side_by_side_and_one_outlives_the_other(tiny):
    expected = [behaviour(tiny(family).llm) for family in ("t5", "llama")]
    with LLM(tiny("llama").name, threads=2) as second:
        with LLM(tiny("t5").name, threads=2) as first, ThreadPoolExecutor(4) as threads:
            assert list(threads.map(behaviour, [first, second] * 10)) == expected * 10
        assert behaviour(second) == expected[1]


def test_the_blocking_calls_work_inside_a_running_loop_as_in_a_notebook(tiny):
    async def cell():
        with LLM(tiny("t5").name) as llm:
            return behaviour(llm), "".join(piece.outputs[0].text for piece in llm.stream("one"))

    with ThreadPoolExecutor(1) as thread:  # A browser's driver may keep a loop on this one.
        found = thread.submit(asyncio.run, cell()).result(60)
    assert found == (behaviour(tiny("t5").llm), tiny("t5").llm.generate("one")[0].outputs[0].text)


COUNT_THREADS = """
import os, sys
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[2])])
from samewise import LLM
llm = LLM(sys.argv[1])
print(llm._engine.core.runner.threads, llm.generate("one fish " * 20)[0].outputs[0].token_ids)
"""


@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="pins a process to two cores")
@pytest.mark.parametrize("cores", [1, 2])
def test_a_pinned_process_computes_on_as_many_threads_as_it_has_cores(tiny, cores):
    printed = subprocess.check_output([sys.executable, "-c", COUNT_THREADS, tiny("t5").name, str(cores)], text=True)
    ids = tiny("t5").llm.generate("one fish " * 20)[0].outputs[0].token_ids
    assert printed == f"{min(cores, usable_cores())} {ids}\n"
