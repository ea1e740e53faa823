import json
from pathlib import Path

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from samewise.batch.tasks import join_sentences, split_sentences
from samewise.engine.queues import Queues


def test_a_bad_row_gets_its_error_in_its_place(batch, jsonl, answer):
    rows = [{"id": i, "prompt": f"fish {i}"} for i in range(12)]
    rows[2] = '{"prompt": "one'
    rows[4]["settings"] = {"temprature": 0.5}
    rows[5]["settings"] = {"num_beams": 3, "max_new_tokens": 4}
    rows[6] = {"id": 6, "text": "one"}
    rows[7]["prompt"], rows[8]["prompt"], rows[9]["prompt"] = "", "one " * 5000, "中"
    rows[10]["options"] = {"A": "yes", "B": "no"}
    rows[11] = "[" * 100_000
    jsonl("in.jsonl", rows)
    status, err = batch("in.jsonl", "out.jsonl")
    out = jsonl("out.jsonl")
    assert status == 3
    assert "12 of 12 rows" in err
    assert "5 failed, 6 were cut by the length limit, 1 held unknown tokens" in err
    for index, words in {
        2: "not valid JSON",
        4: "Did you mean temperature",
        6: "no 'prompt'",
        8: "limit is 4096",
        11: "nests",
    }.items():
        assert out[index]["error"].startswith(f"Line {index + 1}: ")
        assert words in out[index]["error"]
        assert out[index]["generated_text"] is None
    assert out[0] == {**rows[0], "generated_text": answer("fish 0"), "finish_reason": "length", "error": None}
    assert out[5]["generated_text"] == answer("fish 5", num_beams=3, max_tokens=4)
    assert (out[7]["generated_text"], out[7]["error"], out[10]["error"]) == ("", None, None)


def test_a_rows_length_beats_the_flags_and_its_settings_must_be_an_object(batch, jsonl, answer):
    jsonl("in.jsonl", [{"prompt": "one", "settings": each} for each in ({"max_length": 3}, "max_tokens=3", "")])
    batch("in.jsonl", "out.jsonl")
    short, bad, plain = jsonl("out.jsonl")
    assert (short["generated_text"], plain["generated_text"]) == (answer("one", max_tokens=2), answer("one"))
    assert "--settings-column none" in bad["error"]


def test_lines_stay_parallel_and_the_default_length_is_for_whole_texts(run, tiny, tmp_path):
    (tmp_path / "in").write_bytes(b"one\n\ntwo\rfish\n")
    newline = tiny("gpt2").tokenizer("\n").input_ids[0]
    flags = ("-i", tmp_path / "in", "-o", tmp_path / "out", "--template", "{line}:")
    status, _, err = run("batch", tiny("gpt2", n_positions=600).name, *flags, "--allowed-token-ids", newline)
    assert (status, (tmp_path / "out").read_text()) == (0, f"{' ' * 511}\n\n{' ' * 511}\n")
    assert "2 texts had line breaks" in err


def test_templates_and_sentences(batch, jsonl, answer):
    jsonl("in.jsonl", [{"To": "red", "the.text": " One fish. Dr. Smith is red!\n\nYes", "n": 3.0}])
    template = "{{{to}}} {n}: {the.text}"
    assert (
        batch("in.jsonl", "out.jsonl", "--template", template, "--column", "the.text", "--split", "sentences")[0] == 0
    )
    one, two, yes = (answer(f"{{red}} 3: {text}").strip() for text in ("One fish.", "Dr. Smith is red!", "Yes"))
    assert jsonl("out.jsonl")[0]["generated_text"] == f" {one} {two}\n\n{yes}"


@pytest.mark.parametrize("text", ["a", " . . ", 'He said "No." Then\tleft…\r\n1. x\u2028y', "e.g. 3.5 🦉! x\x00y"])
def test_splitting_loses_nothing(text):
    sentences, gaps = split_sentences(text, "en")
    assert "".join(gap + sentence for gap, sentence in zip(gaps, [*sentences, ""], strict=True)) == text


def test_a_translation_gets_the_spaces_that_its_source_lacks():
    assert join_sentences(["Good.", "Yes."], split_sentences("很好。是的。", "zh")[1]) == "Good. Yes."


def test_sampled_rows_differ_and_follow_the_jobs_seed_and_their_position(batch, jsonl, answer):
    jsonl("in.jsonl", [{"prompt": "one"}] * 5 + [{"prompt": "one", "settings": {"seed": 9}}])
    for name, flags in {"a": (1,), "b": (1, "--max-num-seqs", 1), "c": (2,)}.items():
        batch("in.jsonl", f"{name}.txt", "--temperature", 50, "--seed", *flags)
    a, b, c = (Path(f"{name}.txt").read_text().splitlines() for name in "abc")
    assert a == b
    assert len({*a, *c}) == 11
    assert a[5] == answer("one", temperature=50, seed=9)


def test_an_openai_batch_file(batch, jsonl, tiny):
    def request(url="/v1/completions", **body):
        return {"custom_id": f"r{len(rows)}", "method": "POST", "url": url, "body": {"model": "m", **body}}

    rows = []
    for i in range(5):
        rows.append(request(prompt=f"fish {i}", max_tokens=3, store=True))
    rows.append(request("/v1/chat/completions", messages=[{"role": "user", "content": "one"}], logprobs=True))
    rows.append(request(prompt=["one", "two"], n=2, seed=1))
    rows.append(request("/v1/embeddings", input="one"))
    rows.append(request(prompt="one", model="other"))
    rows.append(request(prompt="one", temprature=0.5))
    jsonl("in.jsonl", [*rows, "{broken"])
    assert batch("in.jsonl", "out.jsonl", "--served-model-name", "m")[0] == 3
    out = jsonl("out.jsonl")
    assert [line["custom_id"] for line in out] == [*(row["custom_id"] for row in rows), None]
    assert [line["response"]["status_code"] for line in out] == [200] * 7 + [404, 404, 400, 400]
    assert [line["error"]["message"].split(":")[0] for line in out[7:]] == ["Line 8", "Line 9", "Line 10", "Line 11"]
    assert "Did you mean temperature?" in out[9]["error"]["message"]
    [choice] = Completion.model_validate(out[0]["response"]["body"]).choices
    assert choice.text == tiny("t5").llm.generate("fish 0", max_tokens=3)[0].outputs[0].text
    assert len(ChatCompletion.model_validate(out[5]["response"]["body"]).choices[0].logprobs.content) == 8
    assert len(out[6]["response"]["body"]["choices"]) == 4


def test_chat(batch, jsonl, tiny):
    template = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    messages = [{"role": "system", "content": "red"}, {"role": "user", "content": "one"}]
    jsonl("in.jsonl", [{"prompt": "one"}, {"prompt": messages}])
    batch("in.jsonl", "out.jsonl", "--chat", "--system", "red", "--chat-template", template)
    [result] = tiny("t5").llm.chat(messages, chat_template=template, max_tokens=8)
    assert [row["generated_text"] for row in jsonl("out.jsonl")] == [result.outputs[0].text] * 2


@pytest.mark.parametrize(
    ("content", "flags", "words"),
    [
        ({"promt": "x"}, (), "no column 'prompt'. Did you mean promt?"),
        ({"prompt": "x", "Generated_Text": ""}, (), "--output-column"),
        ({"prompt": "x", "error": ""}, (), "column 'error' already"),
        ({"prompt": "x"}, ("--template", "{a"), "cannot be read"),
        ({"prompt": "x"}, ("--template", "a"), "names no column"),
        ({"prompt": "x"}, ("-n", 2, "-o", "out.txt"), "room for one text"),
        ({"prompt": "x"}, ("-n", 2, "--split", "sentences"), "neither --split"),
        ({"prompt": "x", "Score": 1}, ("--scores",), "column 'score' already"),
        ({"prompt": "x"}, ("--target-column", "label"), "no column 'label'"),
        ({"prompt": "x", "label": "y"}, ("--target-column", "label"), "score does not take max_tokens"),
        ({"prompt": "x"}, ("--chat",), "no chat template"),
        ({"prompt": "x"}, ("--retry-failed",), "no job"),
        ({"prompt": "x"}, ("--encoding", "rot13"), "Cannot read"),
        ({"prompt": "x"}, ("-o", "in.jsonl", "--overwrite"), "not the input"),
        ({"prompt": "x"}, ("-o", "no/out.jsonl"), "no folder"),
        ({"prompt": "x"}, ("-i", "-"), "no file"),
        (json.dumps([{"prompt": "x"}], indent=1), (), "not JSON Lines"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(batch, jsonl, tmp_path, content, flags, words):
    jsonl("in.jsonl", [content])
    status, err = batch("in.jsonl", "out.jsonl", *flags)
    assert (status, words in err) == (2, True), err
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_a_files_rows_are_one_call_and_so_preempt_no_other(batch, jsonl, monkeypatch):
    seen, begin_step = set(), Queues.begin_step

    def watched(queues):
        seen.add((queues.policy.num_calls, queues.num_preemptions))
        return begin_step(queues)

    monkeypatch.setattr(Queues, "begin_step", watched)
    jsonl("in.jsonl", [{"prompt": f"fish {i}"} for i in range(12)])
    assert batch("in.jsonl", "out.jsonl", "--max-num-seqs", 2)[0] == 0
    assert seen - {(0, 0)} == {(1, 0)}
