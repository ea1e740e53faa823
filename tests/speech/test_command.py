"""`samewise transcribe`, and the other commands on a Whisper."""

import errno
import io
import json
import os
import sys
from pathlib import Path

import pytest
import srt
import webvtt

from samewise.audio import sounds
from samewise.batch.speech import destinations, ledger
from samewise.batch.speech.ledger import LEDGER_NAME
from samewise.cli import transcribing
from samewise.protocols.subtitles import to_srt, to_vtt
from tests.support.speech import encoded, tones


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def transcribe(run, whisper):
    return lambda *arguments, **given: run("transcribe", whisper().name, *arguments, "--threads", 1, **given)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(transcribing, "LLM", lambda *_, **__: pytest.fail("The weights were loaded."))


@pytest.fixture
def text_of(whisper):
    def text(path, **settings):
        [result] = whisper().llm.transcribe(path, **settings)
        return "".join(f"{segment.text.strip()}\n" for segment in result.segments if segment.text.strip()).encode()

    return text


def record(*names, seconds=0.6, seed=0):
    for number, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(encoded(tones(seconds, seed + number)))


def files(folder="."):
    found = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != LEDGER_NAME)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def test_each_format_has_the_librarys_transcript(transcribe, whisper, text_of):
    record("a.wav")
    status, out, err = transcribe("a.wav", "-f", "SRT,text", "-f", "all", "--language", "de", "--task", "translate")
    settings = {"language": "de", "task": "translate", "return_timestamps": True}
    [result], written = whisper().llm.transcribe("a.wav", **settings), files()
    assert (status, out) == (0, "")
    assert "1 transcribed" in err
    assert (written["a.srt"].decode(), written["a.vtt"].decode()) == (to_srt(result), to_vtt(result))
    assert len(list(srt.parse(written["a.srt"].decode()))) == len(webvtt.read("a.vtt")) > 0
    assert written["a.txt"] == text_of("a.wav", **settings)
    saved = json.loads(written["a.json"])
    assert (saved["file"], saved["text"], saved["language"]) == ("a.wav", result.text, "de")


def test_a_folder_is_mirrored_and_a_bad_file_stops_no_other(transcribe, text_of):
    record("in/talk.wav", "in/Talk.mp3", "in/deep/v1.2.WAV", "in/\udcff.wav", "in/._talk.wav", "in/.git/a.wav", "b.txt")
    Path("in/cut.wav").write_bytes(Path("b.txt").read_bytes()[:5000])
    Path("in/slides.pdf").touch()
    status, _, err = transcribe("in", "in/talk.wav", "gone.wav", "b.txt", "-o", "new/out")
    sources = {"talk.wav": "in/talk.wav", "Talk.mp3": "in/Talk.mp3", "deep/v1.2": "in/deep/v1.2.WAV"}
    sources |= {"\udcff": "in/\udcff.wav", "b.txt": "b.txt"}
    assert files("new/out") == {f"{stem}.txt": text_of(source) for stem, source in sources.items()}
    assert status == 3
    for part in (
        "'in/cut.wav' is cut off",
        "no file or folder 'gone.wav'",
        "in/slides.pdf",
        "5 transcribed",
        "2 failed",
    ):
        assert part in err


def test_printing(transcribe, text_of):
    record("long.wav", seconds=2.5)
    record("short.wav", "\udcff.wav")
    Path("empty.wav").touch()
    before = files()
    status, out, _ = transcribe("long.wav", "empty.wav", "short.wav", "-o", "-")
    assert status == 3
    assert out.encode() == b"==> long.wav <==\n%s==> short.wav <==\n%s" % (text_of("long.wav"), text_of("short.wav"))
    assert transcribe("-", stdin=before["short.wav"])[:2] == (0, text_of("short.wav").decode())
    _, out, _ = transcribe("\udcff.wav", "-o", "-", "-f", "json", "--temperature", "0,.2,0.4")
    assert json.loads(out)["file"] == "\udcff.wav"
    assert json.loads(out)["settings"]["fallback_temperatures"]["value"] == [0.2, 0.4]
    assert files() == before


def test_a_second_run_does_only_what_is_missing(transcribe, text_of, request):
    record("a.wav", "b.wav", "c.wav")
    transcribe(".")
    record("b.wav", seed=7)
    assert text_of("b.wav") != files()["b.txt"]
    os.utime("a.wav", (1, 1))
    Path("c.txt").unlink()
    with Path(LEDGER_NAME).open("a") as file:
        file.write('\n{"name": "a.t')
    status, _, err = transcribe(".")
    assert (status, "2 transcribed" in err, "1 already finished" in err) == (0, True, True)
    assert [files()[f"{name}.txt"] for name in "abc"] == [text_of(f"{name}.wav") for name in "abc"]
    assert "Wrote a.srt." in transcribe("a.wav", "-f", "txt,srt")[2]
    request.getfixturevalue("no_loading")
    assert "3 already finished, 0 failed" in transcribe(Path.cwd(), "--overwrite", "--num-beams", 1)[2]


def test_only_overwrite_replaces_a_file(transcribe, run, whisper, text_of):
    record("a.wav", "edited.wav", "both.wav", "mine.wav", "a.mp3")
    transcribe("a.wav", "edited.wav", "both.wav")
    for name in ("edited.txt", "both.txt", "mine.txt"):
        Path(name).write_text("My own words.")
    record("both.wav", seed=9)
    before = files()
    for (status, _, err), expected, message in [
        (transcribe("edited.wav"), 0, "edited.txt was edited after it was written, and is kept"),
        (transcribe("both.wav"), 3, "its recording has changed too"),
        (transcribe("mine.wav"), 3, "mine.txt exists, and samewise has no record"),
        (transcribe("a.mp3"), 3, "the transcript of another recording, a.wav"),
        (transcribe("a.wav", "--language", "zh"), 3, "language was unset and is now 'zh'"),
        (transcribe("a.wav", "--quantization", "int8"), 3, "quantization was unset"),
        (run("transcribe", whisper(multilingual=False).name, "a.wav"), 3, "model was"),
    ]:
        assert (status, message in err) == (expected, True), err
    assert files() == before
    assert transcribe("a.wav", "mine.wav", "--language", "zh", "--overwrite")[0] == 0
    assert [files()["a.txt"], files()["mine.txt"]] == [text_of(name, language="zh") for name in ("a.wav", "mine.wav")]


def test_ctrl_c_keeps_what_is_finished(transcribe, monkeypatch, text_of):
    record("a.wav")
    record("b.wav", seconds=2.5)
    with monkeypatch.context() as patch:
        replace = Path.replace

        def interrupted(draft, target):
            if target.name == "b.txt":
                raise KeyboardInterrupt
            return replace(draft, target)

        patch.setattr(Path, "replace", interrupted)
        status, _, err = transcribe(".")
    assert (status, "Stopped, with 1 transcribed" in err, sorted(files())) == (130, True, ["a.txt", "a.wav", "b.wav"])
    assert "1 already finished, 0 failed" in transcribe(".")[2]
    assert files()["b.txt"] == text_of("b.wav")


def test_faults_during_the_run_fail_one_recording_each(transcribe, monkeypatch):
    record("gone.wav", "good.wav", "taken.wav", "full/a.wav")
    load, append = transcribing.LLM, ledger._append

    def meanwhile(*arguments, **options):
        Path("gone.wav").unlink()
        Path("taken.txt").write_text("Mine.")
        return load(*arguments, **options)

    def append_until_full(path, content):
        if path.parent.name == "full" and path.name == LEDGER_NAME:
            raise OSError(errno.ENOSPC, "No space left")
        append(path, content)

    monkeypatch.setattr(transcribing, "LLM", meanwhile)
    monkeypatch.setattr(ledger, "_append", append_until_full)
    status, _, err = transcribe(".")
    assert (status, sorted(files())) == (3, ["full/a.wav", "good.txt", "good.wav", "taken.txt", "taken.wav"])
    assert files()["taken.txt"] == b"Mine."
    for part in ("Cannot read 'gone.wav'", "has written taken.txt", "Cannot write full/a.txt: No space", "3 failed"):
        assert part in err


def test_a_place_that_cannot_be_written_is_named_before_loading(transcribe, no_loading, monkeypatch):
    def read_only(dir):
        raise OSError(errno.EROFS, "Read-only file system")

    record("a.wav", "b.wav")
    Path("b.txt").mkdir()
    monkeypatch.setattr(destinations.tempfile, "TemporaryFile", read_only)  # Permissions do not stop root.
    status, _, err = transcribe(".")
    assert (status, "Cannot write in .: Read-only" in err, "b.txt is in the way" in err) == (3, True, True)


def test_the_bar_counts_seconds_of_audio(transcribe, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    record("a.wav", "b.wav", seconds=1.5)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert transcribe(".")[0] == 0
    assert "/3 s of audio" in terminal.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("gone.wav", "There is no file or folder"),
        ("none", "No file in none has the ending"),
        ("a.wav -f doc", "must be txt, json, srt, vtt or all"),
        ("a.wav -o out.srt", "-o takes a folder"),
        ("a.wav -o sub/a.wav", "-o takes a folder"),
        ("a.wav -o - -f all", "Only one format"),
        (". -o - -f srt", "cannot be printed as one"),
        ("a.wav -", "is a pipe"),
        ("a.wav sub -o out", "would both need out/a.wav.txt"),
        ("a.wav -f srt --return-timestamps false", "Subtitles need timestamps"),
        ("a.wav --language klingon", "klingon"),
        ("a.wav --task summarize", "task is 'summarize'"),
        ("a.wav --temperature 0,hot", "fallback_temperatures is"),
        ("a.wav --stop x", "No such option"),
        ("a.wav --condition-on-prev-tokens false", "takes no value"),
    ],
)
def test_mistakes_are_refused_before_loading(transcribe, no_loading, arguments, message):
    record("a.wav", "sub/a.wav")
    Path("none").mkdir()
    status, out, err = transcribe(*arguments.split())
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True), err
    assert sorted(map(str, Path().iterdir())) == ["a.wav", "none", "sub"]


def test_a_model_for_text_or_no_pyav_is_refused_before_loading(run, tiny, no_loading, monkeypatch):
    record("a.wav")
    assert "reads text, and no sound" in run("transcribe", tiny("t5").name, "a.wav")[2]
    monkeypatch.setattr(sounds, "find_spec", lambda name: None)
    assert "samewise[audio]" in run("transcribe", "any", "a.wav")[2]


def test_the_other_commands_on_a_whisper(run, whisper):
    model, flags = whisper().name, "--task translate --prompt hi --language de --temperature 0,0.5 --json"
    settings = json.loads(run("explain", model, *flags.split())[1])["settings"]
    values = [settings[name]["value"] for name in ("task", "prompt", "language", "fallback_temperatures")]
    assert values == ["translate", "hi", "de", [0.5]]
    assert "does not know the language 'xx'" in run("explain", model, "--language", "xx")[2]
    Path("in.txt").write_text("a\n")
    for command, *arguments in (["generate", "a"], ["profile", "a"], ["batch", "-i", "in.txt", "-o", "out.txt"]):
        status, out, err = run(command, model, *arguments)
        assert (status, out, err.count("error: "), "samewise transcribe" in err) == (2, "", 1, True)
    assert list(Path().iterdir()) == [Path("in.txt")]
