import gc
import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from samewise.batch.state import Journal, digest
from samewise.batch.writers import WRITERS
from tests.support.effort import cases, repetitions, thorough
from tests.support.models import edit_json

SAMPLING = ("--temperature", 9, "--seed", 1)


def write_rows(jsonl, count):
    jsonl("in.jsonl", [{"id": i, "prompt": f"fish {i}" if i % 50 else "one " * 5000 * (i == 50)} for i in range(count)])


def start(tiny, target, *flags, **arguments):
    command = ["batch", tiny("t5").name, "-i", "in.jsonl", "-o", target, "--max-tokens", 8, *SAMPLING, *flags]
    return subprocess.Popen(
        [sys.executable, "-m", "samewise", *map(str, command)], stderr=subprocess.PIPE, text=True, **arguments
    )


def size(path):
    return path.stat().st_size if path.exists() else 0


@pytest.mark.parametrize("kind", cases(["csv"], ["csv", "parquet"]))
def test_killed_at_random_points_it_ends_with_the_same_bytes(batch, jsonl, tiny, kind):
    write_rows(jsonl, 3000)
    batch("in.jsonl", f"whole.{kind}", *SAMPLING)
    journal, end = Path(f"out.{kind}.samewise/answers.jsonl"), size(Path(f"whole.{kind}.samewise/answers.jsonl"))
    for point in sorted(random.Random(kind).sample(range(end * 3 // 4), repetitions(2, 4))):
        with start(tiny, f"out.{kind}") as job:
            while size(journal) <= point and job.poll() is None:
                time.sleep(0.001)
            job.kill()
        assert job.returncode == -signal.SIGKILL
        assert kind != "csv" or Path("out.csv").read_bytes()[-1:] in b"\n"
    status, err = batch("in.jsonl", f"out.{kind}", *SAMPLING)
    assert (status, "3000 in this run" in err) == (3, False)
    assert Path(f"out.{kind}").read_bytes() == Path(f"whole.{kind}").read_bytes()


@pytest.mark.parametrize("kind", ["jsonl", "xlsx"])
def test_a_full_disk_stops_it_in_the_middle_of_a_write(batch, jsonl, tiny, kind):
    write_rows(jsonl, 400)
    for limit in cases([3001], [100, 3001, 12_345]):
        with start(
            tiny,
            f"out.{kind}",
            preexec_fn=lambda limit=limit: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        ) as job:
            err = job.stderr.read()
        assert (job.returncode, "the same command" in err, "Traceback" in err) == (1, True, False), err
    batch("in.jsonl", f"out.{kind}", *SAMPLING)
    batch("in.jsonl", f"whole.{kind}", *SAMPLING)
    assert Path(f"out.{kind}").read_bytes() == Path(f"whole.{kind}").read_bytes()


@pytest.mark.parametrize("kind", WRITERS)
def test_ctrl_c_leaves_no_writer_open(batch, jsonl, monkeypatch, kind):
    """The collector would close it after its file, and print a traceback."""
    write_rows(jsonl, 5)
    ignored = []

    def interrupt(*_):
        raise KeyboardInterrupt

    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "unraisablehook", ignored.append)
        patch.setattr(Journal, "append", interrupt)
        assert batch("in.jsonl", f"out.{kind}", *SAMPLING)[0] == 130
        gc.collect()
    assert ignored == []
    assert batch("in.jsonl", f"out.{kind}", *SAMPLING)[0] == batch("in.jsonl", f"whole.{kind}", *SAMPLING)[0] == 0
    assert Path(f"out.{kind}").read_bytes() == Path(f"whole.{kind}").read_bytes()


def test_any_cut_of_the_journal_and_the_output_resumes_with_the_drawn_seed(batch, jsonl):
    write_rows(jsonl, 40)
    batch("in.jsonl", "out.csv", "--temperature", 9)
    whole, rng = Path("out.csv").read_bytes(), random.Random(0)
    for _ in range(25):
        for path in (Path("out.csv"), Path("out.csv.samewise/answers.jsonl")):
            os.truncate(path, rng.randrange(size(path)))
        assert batch("in.jsonl", "out.csv", "--temperature", 9)[0] == 0
        assert Path("out.csv").read_bytes() == whole


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_retry_redoes_only_the_failed_rows_wherever_it_is_stopped(batch, jsonl, monkeypatch, kind):
    write_rows(jsonl, 60)
    truncating, replace, results = (
        ("--retry-failed", "--truncate-prompt-tokens", 20, "--max-tokens", 3),
        Path.replace,
        set(),
    )
    for stop in range(7):
        target, renames = f"{stop}.{kind}", iter(range(99))

        def failing(*arguments, stop=stop, renames=renames):
            if next(renames) == stop:
                raise KeyboardInterrupt
            return replace(*arguments)

        assert batch("in.jsonl", target)[0] == 3
        before = jsonl(target) if kind == "jsonl" else None
        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", failing)
            status, err = batch("in.jsonl", target, *truncating)
        assert batch("in.jsonl", target, *truncating)[0] == batch("in.jsonl", target)[0] == 0
        results.add(Path(target).read_bytes())
    assert (status, len(results)) == (0, 1)
    assert "1 in this run, with 3 tokens" in err
    assert "1 prompts were truncated" in err
    if before:
        assert [i for i, (old, new) in enumerate(zip(before, jsonl(target), strict=True)) if old != new] == [50]


def test_what_has_changed_is_refused_by_name(batch, jsonl, tiny, tmp_path):
    model = tiny("t5").copy(tmp_path).name
    write_rows(jsonl, 9)
    batch("in.jsonl", "out.jsonl", "--limit", 3, model=model)
    started = Path("out.jsonl").read_bytes()

    def refusal(*flags):
        status, err = batch("in.jsonl", "out.jsonl", *flags, model=model)
        assert (status, Path("out.jsonl").read_bytes()) == (2, started)
        return err

    assert "num_beams was unset and is now 2" in refusal("--num-beams", 2)
    assert "quantization was unset" in refusal("--quantization", "int8")
    assert "output_column was" in refusal("--output-column", "x", "--retry-failed")
    with FileLock("out.jsonl.samewise/lock"):
        assert "Another job" in refusal()
    write_rows(jsonl, 10)
    assert "input was" in refusal()
    write_rows(jsonl, 9)
    original = (model / "generation_config.json").read_bytes()
    edit_json(model / "generation_config.json", num_beams=2)
    assert "model was 'sha256:" in refusal()
    (model / "generation_config.json").write_bytes(original)
    assert "6 in this run" in batch("in.jsonl", "out.jsonl", "--threads", 1, model=model)[1]
    assert "9 of 9 rows; 0 in this run" in batch("in.jsonl", "out.jsonl", "--limit", 2, model=model)[1]
    edit_json(Path("out.jsonl.samewise/manifest.json"), format_version=3)
    assert "newer samewise" in batch("in.jsonl", "out.jsonl", model=model)[1]


@pytest.mark.parametrize(
    ("flag", "contents"), [("--chat-template", ("{{ 1 }}", "{{ 2 }}")), ("--generation-config", ("{}", '{"top_k": 2}'))]
)
def test_a_file_among_the_settings_may_not_change(batch, jsonl, flag, contents):
    write_rows(jsonl, 4)
    for content, status in zip(contents, (0, 2), strict=True):
        Path("file").write_text(content)
        assert batch("in.jsonl", "out.jsonl", flag, "file", "--limit", 2)[0] == status


def test_an_engine_that_does_not_start_costs_nothing(batch, jsonl):
    write_rows(jsonl, 4)
    assert batch("in.jsonl", "out.jsonl", "--quantization", "int8", "--kv-cache-memory-bytes", 9)[0] == 2
    assert batch("in.jsonl", "out.jsonl")[0] == 0
    assert batch("in.jsonl", "out.jsonl", "--overwrite", "--kv-cache-memory-bytes", 9)[0] == 2
    assert len(jsonl("out.jsonl")) == 4


def test_the_rest_may_take_the_settings_of_a_retry(batch, jsonl):
    jsonl("in.jsonl", [{"prompt": "one " * 5000}] * 3)
    truncating = ("--truncate-prompt-tokens", 9)
    runs = [("--limit", 1), ("--retry-failed", *truncating), truncating]
    assert [batch("in.jsonl", "out.jsonl", *flags)[0] for flags in runs] == [3, 0, 0]
    assert [row["error"] for row in jsonl("out.jsonl")] == [None] * 3


@thorough
def test_memory_does_not_grow_with_the_file(tiny, jsonl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    peaks = []
    for count in (1000, 10_000):
        jsonl("in.jsonl", [{"prompt": "one", "ballast": "x" * 3000}] * count)
        with start(tiny, f"{count}.jsonl", "--max-tokens", 1) as job:
            peak = 0
            while job.poll() is None:  # rusage would count this process, from before the exec.
                with suppress(psutil.Error):
                    peak = max(peak, psutil.Process(job.pid).memory_info().rss)
                time.sleep(0.01)
        assert job.returncode == 0
        peaks.append(peak)
    assert peaks[1] < 1.1 * peaks[0]


@pytest.mark.parametrize("target", ["out.csv", "out.xlsx"])
def test_no_file_of_anothers_is_overwritten(batch, jsonl, target):
    write_rows(jsonl, 3)
    for words in ("no job's output", "not what this job wrote"):
        Path(target).write_text("mine")
        status, err = batch("in.jsonl", target)
        assert (status, words in err, Path(target).read_text()) == (2, True, "mine")
        assert batch("in.jsonl", target, "--overwrite")[0] == 0


def test_a_job_in_format_1_goes_on(batch, jsonl, tiny):
    """The manifest and the journal as the first release wrote them."""
    jsonl("in.jsonl", [{"prompt": "one"}] * 3)
    batch("in.jsonl", "probe.jsonl")
    probed = json.loads(Path("probe.jsonl.samewise/manifest.json").read_text())["identity"]
    identity = {
        "input": probed["input"],
        "model": probed["model"],
        "max_tokens": 8,
        "split_language": "en",
        "chat": False,
    }
    identity |= {"settings_column": "settings", "output_column": "generated_text", "escape_formulas": True}
    identity |= {"input_format": "jsonl", "output_format": "jsonl"}
    manifest = {
        "identity": identity,
        "seed": 5,
        "finished_rows": None,
        "outputs": [],
        "retry": None,
        "past_retries": [],
    }
    Path("out.jsonl.samewise").mkdir()
    jsonl("out.jsonl.samewise/manifest.json", [manifest | {"format_version": 1}])
    jsonl(
        "out.jsonl.samewise/answers.jsonl",
        ['{"text":"a","finish_reason":"stop","tokens":2,"has_unknown":true}', '{"error":"b","status":400}'],
    )
    assert "1 in this run" in batch("in.jsonl", "out.jsonl")[1]
    assert [(row["generated_text"], row["error"]) for row in jsonl("out.jsonl")[:2]] == [
        ("a", None),
        (None, "Line 2: b"),
    ]


@pytest.mark.parametrize(
    ("name", "content", "then", "now"),
    [
        ("in.txt", "prompt\none\n", ["prompt", "one"], None),
        ("in.txt", "one\rtwo\nred\n", ["one\rtwo", "red"], ["one", "two", "red"]),
        ("in.csv", "id,prompt\n1,one\nid,prompt\n2,two", ["one", "prompt", "two"], ["one", "two"]),
        ("in.csv", "Column:,prompt\nid,prompt\n1,one", ["prompt", "one"], ["one"]),
        ("in.csv", 'id,prompt\r1,"a\rb"\r2,c', ["a\rb", "c"], ["a\nb", "c"]),
    ],
)
def test_a_job_in_format_1_keeps_the_rows_that_its_version_found(batch, jsonl, answer, name, content, then, now):
    Path(name).write_text("prompt\n")
    batch(name, "out.jsonl", "--input-format", name[-3:])
    Path(name).write_bytes(content.encode())
    manifest = Path("out.jsonl.samewise/manifest.json")
    identity = json.loads(manifest.read_text())["identity"] | {"input": digest(Path(name))}
    edit_json(manifest, format_version=1, identity=identity)
    jsonl("out.jsonl.samewise/answers.jsonl", [{"text": "stored"}])
    Path("out.jsonl").unlink()
    for _ in range(2):
        status, err = batch(name, "out.jsonl")
        assert (status, "The job keeps those rows" in err) == (0, True), err
        rows = [(row["prompt"], row["generated_text"]) for row in jsonl("out.jsonl")]
        assert rows == [(then[0], "stored"), *((text, answer(text)) for text in then[1:])]
    status, _ = batch(name, "out.jsonl", "--overwrite")
    assert (None if status else [row["prompt"] for row in jsonl("out.jsonl")]) == now
