"""A damaged input or state gives an exit status and a message, and a finished job a readable output."""

import csv
import io
import json
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.mutations import damaged, mutated, rounds

ROWS = [{"id": i, "prompt": text, "settings": '{"max_tokens": 2}'} for i, text in enumerate(["é", 'a, "b"\nc', "=1"])]
REQUEST = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 2}}


def json_lines(rng, rows):
    return "".join(json.dumps(mutated(rng, row) if rng.random() < 0.4 else row) + "\n" for row in rows).encode()


def delimited(rng):
    text = io.StringIO()
    csv.writer(text, delimiter=rng.choice(",;\t")).writerows([ROWS[0], *(row.values() for row in ROWS)])
    return text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"]))


def parquet(_):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), file := io.BytesIO())
    return file.getvalue()


def xlsx(rng):
    """Damaged inside the archive, whose checksums would catch all else."""
    book, whole, result = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in [ROWS[0], *(row.values() for row in ROWS)]:
        book.active.append(list(row))
    book.save(whole)
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(result, "w") as target:
        for name in source.namelist():
            data = source.read(name)
            if "sheet1" in name and rng.random() < 0.5:
                data = data.replace(*rng.choice([(b'r="3"', b'r="999"'), (b'r="B2"', b'r="XFD2"'), (b'"n"', b'"d"')]))
            target.writestr(name, damaged(rng, data) if "props" not in name.lower() and rng.random() < 0.1 else data)
    return result.getvalue()


MAKERS = {
    "in.txt": lambda _: "one\né two\n\nred".encode(),
    "in.csv": delimited,
    "in.tsv": delimited,
    "in.jsonl": lambda rng: json_lines(rng, [*ROWS, {"prompt": [{"role": "user"}], "settings": {"stop": ["a"]}}]),
    "openai.jsonl": lambda rng: json_lines(rng, [REQUEST] * 4),
    "in.parquet": parquet,
    "in.xlsx": xlsx,
}


@pytest.fixture
def batch(run, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ("--max-tokens", 2, "--threads", 1, "--kv-cache-memory-bytes", 1 << 20)
    return lambda source, target, *more: run("batch", tiny("t5").name, "-i", source, "-o", target, *flags, *more)


@pytest.mark.parametrize("name", MAKERS)
def test_inputs(batch, name):
    statuses = set()
    for rng in rounds(name, 50):
        data = MAKERS[name](rng)
        for _ in range(rng.randrange(3) * (name != "in.xlsx")):
            data = damaged(rng, data)
        Path(name).write_bytes(data)
        target = "out." + ("jsonl" if "openai" in name else rng.choice(["jsonl", "csv", "txt", "parquet", "xlsx"]))
        status, _, err = batch(name, target, "--overwrite")
        assert status in (0, 2, 3), err
        statuses.add(status)
        if status != 2 and target == "out.jsonl":
            assert all(isinstance(json.loads(line), dict) for line in Path(target).read_bytes().splitlines())
    assert len(statuses) > 1


def test_states(batch):
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    batch("in.jsonl", "out.csv", "--limit", 2)
    shutil.copytree("out.csv.samewise", "kept")
    statuses = set()
    for rng in rounds("state", 80):
        shutil.copytree("kept", "out.csv.samewise", dirs_exist_ok=True)
        Path("out.csv").unlink(missing_ok=True)
        path = Path("out.csv.samewise", rng.choice(["manifest.json", "answers.jsonl"]))
        data = path.read_bytes()
        values = [data] if path.suffix == ".json" else data.splitlines()
        path.write_bytes(damaged(rng, data) if rng.random() < 0.2 else json_lines(rng, map(json.loads, values)))
        statuses.add(batch("in.jsonl", "out.csv", *["--retry-failed"] * (rng.random() < 0.3))[0])
    assert {0, 2} <= statuses <= {0, 2, 3}
