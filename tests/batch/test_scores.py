"""Scores, several texts in a row, and the scoring of a target column."""

import csv
import json
from pathlib import Path

import openpyxl
import pyarrow.parquet
import pytest

from samewise.integrations.ray import Generate

ROWS = [{"prompt": "one fish", "label": "yes"}, {"prompt": "two", "label": "the red fish"}]
BEAMS = ("--num-beams", 3, "-n", 2, "--scores")


def best_two(tiny, prompt):
    first, second = tiny("t5").llm.generate(prompt, num_beams=3, n=2, max_tokens=8)[0].outputs
    return {
        "generated_text": first.text,
        "score": first.score,
        "logprob": first.cumulative_logprob,
        "generated_text_2": second.text,
        "score_2": second.score,
        "logprob_2": second.cumulative_logprob,
        "finish_reason": "length",
    }


def read_back(name):
    if name.endswith(".parquet"):
        return pyarrow.parquet.read_table(name).to_pylist()
    if name.endswith(".xlsx"):
        header, *rows = openpyxl.load_workbook(name).active.values
        return [dict(zip(header, row, strict=True)) for row in rows]
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        if name.endswith(".jsonl"):
            return list(map(json.loads, file))
        rows = list(csv.DictReader(file))
    return [
        {key: float(cell) if key.startswith(("score", "logprob")) else cell or None for key, cell in row.items()}
        for row in rows
    ]


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet", "xlsx"])
def test_the_best_beams_and_their_scores_get_columns_in_every_format(batch, jsonl, tiny, kind):
    jsonl("in.jsonl", ROWS)
    assert batch("in.jsonl", f"out.{kind}", *BEAMS, "--no-escape-formulas", "--limit", 1)[0] == 0
    assert batch("in.jsonl", f"out.{kind}", *BEAMS, "--no-escape-formulas")[0] == 0
    for row, written in zip(ROWS, read_back(f"out.{kind}"), strict=True):
        expected = row | best_two(tiny, row["prompt"]) | {"error": None}
        # xlsx keeps 16 digits.
        close = {key: pytest.approx(cell, rel=1e-15) for key, cell in expected.items() if isinstance(cell, float)}
        assert written == expected | close


def test_a_row_may_ask_for_fewer_texts_but_not_more_and_a_retry_keeps_the_columns(batch, jsonl):
    jsonl("in.jsonl", [{"prompt": "one", "settings": {"n": n}} for n in (1, 3)])
    assert batch("in.jsonl", "out.jsonl", *BEAMS)[0] == 3
    fewer, more = jsonl("out.jsonl")
    assert (fewer["generated_text_2"], fewer["score_2"], fewer["score"] < 0) == (None, None, True)
    assert "room for 2 texts" in more["error"]
    assert "texts_in_a_row was 2 and is now 3" in batch("in.jsonl", "out.jsonl", *BEAMS, "-n", 3, "--retry-failed")[1]


def test_without_beams_the_score_is_the_mean_logprob_of_all_the_sentences(batch, jsonl, tiny):
    jsonl("in.jsonl", [{"prompt": "One fish. Two fish.", "score": 5}])
    assert batch("in.jsonl", "out.jsonl", "--scores", "--split", "sentences", "--output-column", "de")[0] == 0
    outputs = [
        each.outputs[0] for each in tiny("t5").llm.generate(["One fish.", "Two fish."], max_tokens=8, logprobs=0)
    ]
    total, [row] = sum(output.cumulative_logprob for output in outputs), jsonl("out.jsonl")
    assert (row["score"], row["de_logprob"], row["de_score"]) == (5, total, total / 16)


@pytest.mark.parametrize("chat", [False, True])
def test_a_target_column_is_scored(run, jsonl, tiny, tmp_path, chat):
    model, template = tiny("llama"), "{{ messages[0].content }} is"
    jsonl("in.jsonl", [*ROWS, *({"prompt": "one", "label": label} for label in ("", [], [10**6]))])
    flags = ("--chat", "--chat-template", template) if chat else ()
    files = ("-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl")
    status, _, err = run("batch", model.name, *files, "--target-column", "Label", *flags)
    assert (status, "1 failed, 0 were cut" in err) == (3, True), err
    *scored, empty, no_ids, wrong = jsonl("out.jsonl")
    for row, written in zip(ROWS, scored, strict=True):
        messages = [{"role": "user", "content": row["prompt"]}]
        prompt = model.llm.tokenize_chat(messages, chat_template=template) if chat else row["prompt"]
        [output] = model.llm.score([prompt], row["label"])[0].outputs
        total = output.cumulative_logprob
        assert written == row | {"score": total / len(output.token_ids), "logprob": total, "error": None}
    assert [empty["score"], empty["error"], no_ids["score"]] == [None] * 3
    assert "The target has the id 1000000" in wrong["error"]


def test_rays_stage_adds_the_same_columns(tiny):
    stage = Generate(str(tiny("t5").name), {"num_beams": 3, "n": 2, "max_tokens": 8}, scores=True)
    columns = stage({"prompt": ["one fish"]})
    expected = {"prompt": "one fish", **best_two(tiny, "one fish"), "error": ""}
    assert {name: cells[0] for name, cells in columns.items()} == expected
