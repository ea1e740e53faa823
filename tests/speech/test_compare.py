"""`samewise compare` on a Whisper, and the margins by which its reference decides."""

import copy
import json
from dataclasses import replace

import peft
import pytest
import torch

from samewise.compare.speech import compare_recording, judge_transcript, transcribe_reference, transcribe_watched
from tests.support.effort import cases, thorough
from tests.support.speech import encoded, tones

SETTINGS = [
    {"num_beams": 3, "return_timestamps": "word", "prompt": "ab", "max_tokens": 9},
    {"language": "german", "task": "translate", "condition_on_prev_tokens": True, "max_length": 8},
    {"logprob_threshold": -2.0, "no_speech_threshold": 1e-4, "min_tokens": 4, "max_tokens": 8},
    {"generation_config": "none", "repetition_penalty": 1.3},
    {"return_token_timestamps": True, "max_tokens": 2},
    {},
]


def reference_of(model, samples, **settings):
    params = model.llm._speech.requests(1, settings)[0].params
    return transcribe_reference(model.theirs, model.tokenizer, samples, params)


def with_window(transcript, number, **changes):
    windows = list(transcript.windows)
    windows[number] = windows[number]._replace(**changes)
    return replace(transcript, windows=windows)


@pytest.fixture
def recording(tmp_path):
    (path := tmp_path / "tones.wav").write_bytes(encoded(tones(1.4)))
    return path


@pytest.mark.parametrize("settings", cases(SETTINGS[:3], SETTINGS), ids=str)
def test_the_two_sides_agree(whisper, settings):
    model = whisper()
    assert compare_recording(model.llm, model.theirs, model.tokenizer, tones(1.6), **settings).verdict.kind == "equal"
    assert model.theirs.generation_config.num_beams is None


def test_another_token_is_judged_by_the_margin_of_its_window(whisper):
    model, samples = whisper(), tones(0.9)
    reference = reference_of(model, samples, max_tokens=5)
    window = reference.windows[0]
    history = torch.tensor([window.prompt_ids + window.token_ids[:2]])
    with torch.no_grad():
        logits = model.theirs(model.features(samples).input_features, decoder_input_ids=history).logits[0, -1]
    finding = judge_transcript(reference, with_window(reference, 0, token_ids=[*window.token_ids[:2], 77]))
    assert (finding.verdict.kind, finding.place, finding.token) == ("different", "token 3 of the window at 0 s", 77)
    assert finding.verdict.margin == pytest.approx(float(logits[window.token_ids[2]] - logits[77]), abs=1e-4)


@pytest.mark.parametrize(("nudge", "kind"), [(2e-4, "near-tie"), (0.1, "different")])
def test_a_detected_language_is_a_decision(whisper, nudge, kind):
    model, samples = whisper(), tones(0.9)
    ours = transcribe_watched(model.llm, samples, {"max_tokens": 2})
    detected = ours.windows[0].prompt_ids[1]
    rival = next(token for token in model.theirs.generation_config.lang_to_id.values() if token != detected)

    def put_ahead(module, inputs, logits):
        logits[..., rival] = logits[..., detected] + nudge

    with model.theirs.proj_out.register_forward_hook(put_ahead):
        finding = judge_transcript(reference_of(model, samples, max_tokens=2), ours)
    assert (finding.verdict.kind, finding.place, finding.reference_token) == (kind, "the language", rival)
    assert finding.verdict.margin == pytest.approx(nudge, abs=1e-5)


@pytest.mark.parametrize("beams", [1, 2])
def test_the_timestamp_rule_is_a_decision(whisper, beams):
    """Text that the rule has only just banned has no score left, and is a near-tie all the same."""
    model, samples = whisper(), tones(0.9)
    first, text = model.theirs.generation_config.no_timestamps_token_id + 1, 77

    def reference_where_timestamps_lead_by(lead):
        def set_logits(module, inputs, logits):
            logits[:] = -30 - torch.arange(logits.shape[-1]) / 2
            logits[..., first], logits[..., text] = 0, 0
            logits[..., first + 20 : first + 22] = torch.tensor([0.7, 0.3]).log() + lead

        with model.theirs.proj_out.register_forward_hook(set_logits):
            settings = {"language": "en", "return_timestamps": True, "max_tokens": 3, "num_beams": beams}
            reference = reference_of(model, samples, **settings)
            search = reference.searches[0]
            return reference.windows[0].token_ids, search.margin([first, text, text], 2)

    assert reference_where_timestamps_lead_by(-3e-4)[0] == [first, text, text]
    for lead in (3e-4, 0.05):
        tokens, margin = reference_where_timestamps_lead_by(lead)
        assert tokens == [first, text, first + 20]
        assert margin == pytest.approx(lead, abs=2e-5)


def test_equal_tokens_must_give_equal_segments(whisper):
    reference = reference_of(whisper(), tones(0.9), max_tokens=3)
    finding = judge_transcript(reference, replace(reference, segments=[reference.segments[0]._replace(end=7.0)]))
    assert (finding.verdict.kind, finding.place) == ("different", "the field end of segment 1")


def test_the_command_reports_each_cell(run, whisper, recording):
    flags = ["--backend", "cpu,torch", "--language", "de", "--task", "translate", "--prompt", "ab", "--max-tokens", 5]
    status, out, _ = run("compare", whisper().name, recording, *flags, "--json")
    report = json.loads(out)
    assert (status, [cell["engine"] for cell in report["cells"]]) == (0, ["cpu", "torch"])
    [case] = report["cells"][0]["cases"]
    [expected] = whisper().llm.transcribe(recording, language="de", task="translate", prompt="ab", max_tokens=5)
    assert (case["texts"], case["reference"], case["duration"]) == ([expected.text], [expected.text], 1.4)
    assert min(case["seconds"], case["native_seconds"]) > 0


def test_the_command_says_where_rounded_weights_depart(run, whisper, recording):
    status, out, _ = run("compare", whisper().name, recording, "--quantization", "int4", "--max-tokens", 12)
    assert status == 1
    for words in ("where the reference has", "not a near-tie", "1.4 s of sound took samewise", "runs in int4"):
        assert words in out


@thorough
def test_the_reference_of_an_adapter_is_pefts(run, whisper, recording, tmp_path):
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(copy.deepcopy(whisper().theirs), config).save_pretrained(tmp_path / "lora")
    flags = ["--adapter", tmp_path / "lora", "--dtype", "float32,bfloat16", "--json"]
    wide, narrow = json.loads(run("compare", whisper().name, recording, *flags)[1])["cells"]
    assert wide["passes"]
    assert wide["cases"][0]["reference"] != [whisper().llm.transcribe(recording)[0].text]
    assert narrow["cases"][0]["reference"] == wide["cases"][0]["reference"]
    assert (narrow["dtype"], narrow["error"]) == ("bfloat16", None)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--trace"], "--trace is for models that read text"),
        (["--original", "other"], "--original is for models that read text"),
        (["--temperature", "0.5"], "cannot judge samples"),
        (["--presence-penalty", "1"], "has no presence_penalty"),
        (["--prompt", "a", "--prompt", "b"], "Give it once"),
        (["missing.wav"], "Cannot read 'missing.wav'"),
        (None, "Name some recordings"),
    ],
)
def test_the_command_refuses(run, whisper, recording, flags, words):
    status, _, error = run("compare", whisper().name, *([recording, *flags] if flags else []))
    assert (status, error.count("\n")) == (2, 1)
    assert words in error
