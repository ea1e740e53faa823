"""On a cluster of two nodes, both on this machine's loopback address."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

import psutil
import pytest
import ray
from ray._common.usage import usage_lib
from ray.cluster_utils import Cluster

from samewise.cli.batch import with_ray_address
from samewise.integrations.local_ray import private_cluster
from samewise.integrations.ray import Generate
from tests.support.effort import thorough

SAMPLING = ("--temperature", 9, "--seed", 1)


@pytest.fixture(scope="module")
def cluster():
    node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
    with private_cluster():
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        cluster.add_node(**node)
        yield cluster
        ray.shutdown()
        cluster.shutdown()


def start(tiny, *flags):
    command = ["batch", tiny("t5").name, "-i", "in.jsonl", "-o", "out.csv", "--max-tokens", 8, *SAMPLING, *flags]
    return subprocess.Popen([sys.executable, "-m", "samewise", *map(str, command)], stderr=subprocess.PIPE, text=True)


def wait_for_rows(job):
    journal = Path("out.csv.samewise/answers.jsonl")
    while not (journal.exists() and journal.stat().st_size):
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.005)


@thorough
def test_the_output_is_the_single_processs_even_if_a_worker_is_killed(batch, jsonl, tiny, cluster):
    jsonl("in.jsonl", [{"prompt": f"fish {i}"} if i % 999 else "{" * 2 for i in range(1, 9000)])
    batch("in.jsonl", "whole.csv", *SAMPLING)
    with start(tiny, "--ray", cluster.address) as job:
        wait_for_rows(job)
        actors = [
            child for child in psutil.Process().children(recursive=True) if "MapWorker" in "".join(child.cmdline())
        ]
        assert len({actor.ppid() for actor in actors}) == 2
        actors[0].kill()
        assert Path("out.csv").stat().st_size < Path("whole.csv").stat().st_size / 2
        assert job.wait(200) == 3, job.stderr.read()
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


@thorough
def test_a_stage_for_map_batches(tiny, answer, cluster):
    ray.init(cluster.address)
    rows = [{"id": i, "pair": {"en": text}} for i, text in enumerate(["one", "", "two " * 5000, "red"])]
    arguments = {"model": str(tiny("t5").name), "template": "the {pair.en}", "settings": {"max_tokens": 8}}
    dataset = ray.data.from_items(rows).map_batches(
        Generate, fn_constructor_kwargs=arguments, num_cpus=1, compute=ray.data.ActorPoolStrategy(size=1)
    )
    found = sorted(dataset.take_all(), key=lambda row: row["id"])
    ray.shutdown()
    assert [row["generated_text"] for row in found] == [answer("the one"), "", "", answer("the red")]
    assert [bool(row["error"]) for row in found] == [False, False, True, False]


def test_a_local_cluster_gives_the_same_output_and_listens_only_on_the_loopback_address(batch, jsonl, tiny):
    jsonl("in.jsonl", [{"prompt": f"fish {i}"} for i in range(3000)])
    with start(tiny, "--ray") as job:
        wait_for_rows(job)
        addresses = set()
        for process in (driver := psutil.Process(job.pid), *driver.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                addresses |= {each.laddr.ip for each in process.net_connections() if each.status == "LISTEN"}
        assert job.wait(200) == 0, job.stderr.read()
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    batch("in.jsonl", "whole.csv", *SAMPLING)
    assert Path("out.csv").read_bytes() == Path("whole.csv").read_bytes()


def test_a_local_cluster_neither_reports_nor_asks_which_cloud_it_is_in(monkeypatch, tmp_path):
    questions = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: questions.append(1) or "")
    monkeypatch.setenv("HOME", str(tmp_path))

    def start_reporting():
        usage_lib.get_cluster_config_to_report(Path("~/ray_bootstrap_config.yaml").expanduser())

    with private_cluster():
        start_reporting()
        assert not usage_lib._usage_stats_report_url().startswith("http")
    assert not questions
    start_reporting()
    assert questions


def test_the_address_is_optional():
    assert with_ray_address(["--ray", "org/model", "--ray", "host:6379", "--ray"]) == [
        *("--ray=local", "org/model", "--ray", "host:6379", "--ray=local")
    ]
