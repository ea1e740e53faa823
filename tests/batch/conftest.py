import json

import pytest


@pytest.fixture
def batch(run, tiny, tmp_path, monkeypatch):
    """batch(input, output, *flags) runs in a folder of its own, and gives the status and stderr."""
    monkeypatch.chdir(tmp_path)

    def call(source, target, *flags, model=None):
        status, out, err = run("batch", model or tiny("t5").name, "-i", source, "-o", target, "--max-tokens", 8, *flags)
        assert out == ""
        return status, err

    return call


@pytest.fixture
def answer(tiny):
    return lambda prompt, **settings: (
        tiny("t5").llm.generate(prompt, **{"max_tokens": 8, **settings})[0].outputs[0].text
    )


@pytest.fixture
def jsonl(tmp_path):
    """Reads a file, or first writes the rows, of which a text stays as it is."""

    def use(name, rows=None):
        if rows is not None:
            lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
            return (tmp_path / name).write_text("".join(f"{line}\n" for line in lines))
        return list(map(json.loads, (tmp_path / name).read_text().splitlines()))

    return use
