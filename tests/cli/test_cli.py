import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from samewise.settings.fields import FIELDS
from samewise.settings.options import OPTIONS
from tests.support.models import GPT2, SMOL, T5

COMMAND = [sys.executable, "-m", "samewise"]


def on_terminal(*arguments, typed=None, interrupt=False):
    """The exit status, and each read from the terminal."""
    ours, theirs = pty.openpty()
    with subprocess.Popen([*COMMAND, *map(str, arguments)], stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        os.write(ours, typed or b"")
        reads = []
        try:
            while data := os.read(ours, 4096):
                reads.append(data)
                if interrupt and len(reads) == 1:
                    process.send_signal(signal.SIGINT)
        except OSError:  # How Linux ends a terminal.
            pass
    os.close(ours)
    return process.returncode, reads


def test_the_main_job():
    done = subprocess.run([*COMMAND, "generate", T5, "Who are you?"], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "Wer bist du?\n", "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_stdin_gives_a_line_for_each_line(run, encoding):
    status, out, _ = run("generate", T5, stdin="Who are you?\r\n\r\nHow do you like your egg made\r\n".encode(encoding))
    assert (status, out) == (0, "Wer bist du?\n\nWie m aime o egg made\n")


def test_whole_takes_stdin_as_one_prompt(run, tiny):
    assert (
        json.loads(run("generate", tiny("gpt2").name, "--whole", "--json", stdin=b"one\ntwo\n")[1])["prompt"]
        == "one\ntwo"
    )


def test_flags_mean_what_keywords_mean_and_json_is_strict(run, tiny):
    model = tiny("gpt2")
    flags = (
        "--max-new-tokens 5 -n 2 --top-k 2 --seed 3 --stop 12 --stop x --suppress-tokens 4,5 "
        "--no-skip-special-tokens --logprobs 5 --logprobs-mode processed_logprobs --threads 1"
    )
    _, out, err = run("generate", model.name, "one", "--json", "--logit-bias", '{"7": 1.5}', *flags.split())
    shown = json.loads(out, parse_constant=pytest.fail)
    [expected] = model.llm.generate(
        "one", max_tokens=5, n=2, top_k=2, seed=3, stop=["12", "x"], suppress_tokens=[4, 5], logit_bias={7: 1.5}
    )
    assert [output["token_ids"] for output in shown["outputs"]] == [output.token_ids for output in expected.outputs]
    assert shown["settings"]["stop"] == {"value": ["12", "x"], "source": "request"}
    assert min(entry["logprob"] for entry in shown["outputs"][0]["logprobs"][0].values()) == -9999
    assert "at 5 tokens. Raise it with --max-tokens" in err


def test_every_option_and_setting_has_a_flag(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    status, out, _ = run("generate", "--help")
    assert status == 0
    assert [name for name in (*FIELDS, *OPTIONS) if f"--{name.replace('_', '-')} " not in out] == []


def test_chat(run, real):
    [expected] = real(SMOL).llm.chat([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    assert run("generate", SMOL, "--chat", "--system", "Be brief.", "Hi") == (0, expected.outputs[0].text + "\n", "")


def test_explain_needs_no_weights(run, tiny, tmp_path):
    folder = tiny("gpt2").copy(tmp_path, num_beams=4, max_length=50).name
    (folder / "model.safetensors").unlink()
    [line] = [
        line for line in run("explain", folder, "--num-beams", "2")[1].splitlines() if line.startswith("num_beams")
    ]
    assert line.split() == ["num_beams", "2", "request", "overrides", "4", "(model)"]
    assert json.loads(run("explain", folder, "--json")[1])["settings"]["max_length"] == {"value": 50, "source": "model"}
    _, out, err = run("explain", folder, "--for", "openai", "--prompt", " one two")
    assert (json.loads(out)["max_tokens"], err) == (48, "not the same in openai: num_beams=4\n")


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["a", "--top-p", "2"], b"", "top_p is 2, but must be"),
        (["a", "--max-tokens", "many"], b"", "max_tokens is 'many'"),
        (["a", "--max-tokens", "3", "--max-new-tokens", "4"], b"", "two names"),
        (["a", "--temprature", "1"], b"", "--temperature"),
        (["a", "--system", "x"], b"", "needs --chat"),
        (["--do-sample", "false"], b"a", "or --no-do-sample"),
        (["-"], b"a\n\n\n" + b"b" * 300, "Line 4 of standard input"),
        (["a", "--chat"], b"", "no chat template"),
        (["\udcff"], b"", "not valid Unicode"),
        ([], b"\n", "no prompt"),
        ([], b"a\ncaf\xe9", "Line 2 of standard input is not UTF-8"),
        ([], "a".encode("utf-16-le"), "UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_line(run, tiny, arguments, stdin, message):
    status, out, err = run("generate", tiny("gpt2").name, *arguments, stdin=stdin)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_failed_prompt_loses_no_other(run, tiny):
    status, out, err = run(
        "generate",
        tiny("gpt2").name,
        " one",
        " two",
        "--max-tokens",
        "1",
        "--no-repeat-ngram-size",
        "1",
        "--allowed-token-ids",
        *tiny("gpt2").tokenizer(" one").input_ids,
    )
    assert (status, out) == (1, "\n one\n")
    assert "1 of 2 prompts failed" in err


def test_a_terminal_gets_a_stream_that_ctrl_c_ends_quietly():
    status, reads = on_terminal("generate", GPT2, "Once", "--max-tokens", "1000", "--ignore-eos", interrupt=True)
    assert status == 130
    assert b"Traceback" not in b"".join(reads)
    assert b"length limit" not in b"".join(reads)


def test_a_terminal_gets_no_control_characters(tiny):
    [escape] = tiny("gpt2").tokenizer("\x1b").input_ids
    _, reads = on_terminal("generate", tiny("gpt2").name, "a", "--allowed-token-ids", escape, "--max-tokens", "1")
    assert b"".join(reads).startswith(b"\\x1b\r\n")


def test_a_terminal_takes_prompts_one_by_one():
    status, reads = on_terminal("generate", T5, typed=b"Who are you?\n\x04")
    assert status == 0
    assert b"Wer bist du?\r\n" in b"".join(reads)


def test_a_progress_bar_counts_the_prompts(tiny, capsys):
    tiny("gpt2").llm.generate(["a"] * 3, use_tqdm=True)
    assert "3/3" in capsys.readouterr().err
    tiny("gpt2").llm.generate(["a"] * 3)
    assert capsys.readouterr().err == ""


def test_a_plain_run_says_how_to_repeat_it_and_what_only_json_shows(run, tiny):
    arguments = ["generate", tiny("gpt2").name, "one", "--top-p", ".9", "--logprobs", "1"]
    _, out, err = run(*arguments)
    assert "only with --json" in err
    assert run(*arguments, "--seed", err.split("--seed ")[1].split()[0])[1] == out


def test_profile_accounts_for_all_the_time_and_work(run, tiny):
    status, out, _ = run("profile", tiny("t5").name, "one two", "red fish", "--ignore-eos", "--json")
    report = json.loads(out)
    parts = {part["name"]: part for part in report["parts"]}
    assert (status, report["tokens"]) == (0, 60)
    assert sum(part["seconds"] for part in parts.values()) == pytest.approx(report["seconds"])
    assert {"encoder: attention", "decoder: cross-attention", "head: sampler", "Python in steps"} <= parts.keys()
    assert parts["decoder: linear 40 to 51"]["of_arithmetic"] > 0
    assert "Of bandwidth" in run("profile", tiny("gpt2").name, "--one-by-one", stdin=b"one\ntwo\n")[1]
    assert run("profile", tiny("gpt2").name, "one", "--backend", "torch")[0] == 2


def test_each_command_shows_its_own_default_length(run):
    shown = [" ".join(run(command, "--help")[1].replace("│", "").split()) for command in ("generate", "batch")]
    assert [text.split("scores the prompt. Built in: ")[1].split(".")[0] for text in shown] == ["30", "512"]
