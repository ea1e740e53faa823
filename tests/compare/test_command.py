import json
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from samewise import LLM, GenerationError
from tests.support.effort import thorough
from tests.support.models import T5, edit_tensors

QUESTIONS = ["--prompt", "Who are you?", "--prompt", "How do you like your egg made"]
FISH = ["--prompt", "the red fish", "--prompt", "one two", "--max-tokens", "8"]


def test_t5_matches_in_every_type_on_both_backends(run):
    status, out, _ = run("compare", T5, "--dtype", "float16,bfloat16,float32", "--backend", "cpu,torch", *QUESTIONS)
    assert status == 0
    assert out.count("2/2 match") == 6
    assert out.count("Wer bist du?") == 4 * 3 + 2 * 2


@thorough
def test_the_example_prints_both_texts():
    example = Path(__file__).parents[2] / "examples" / "offline_inference_enc_dec.py"
    done = subprocess.run(
        [sys.executable, example, "--model", T5, "--dtype", "bfloat16"], capture_output=True, text=True
    )
    assert "Native PyTorch: 'Wer bist du?'\nsamewise:       'Wer bist du?'" in done.stdout


@pytest.mark.parametrize(
    ("family", "backends"),
    [("t5", "cpu,torch,transformers"), ("bart", "cpu,torch"), ("gpt2", "cpu"), ("llama", "torch")],
)
def test_a_sound_model_has_no_departing_layer(run, tiny, family, backends):
    status, out, _ = run(
        "compare", tiny(family).name, "--backend", backends, "--trace", "--json", "--num-beams", "2", *FISH
    )
    assert status == 0
    for cell in json.loads(out)["cells"]:
        [trace] = cell["traces"]
        assert trace["fault"] is None
        assert len(trace["layers"]) >= 4
        assert max(layer["error"] for layer in trace["layers"]) < 1e-4
        assert cell["engine"] == "transformers" or trace["layers"][1]["error"] > 0


def test_an_overflow_in_float16_is_an_error_and_the_trace_names_its_layer(run, tiny, tmp_path):
    model, layer = tiny("t5").copy(tmp_path), "decoder.block.1.layer.2.DenseReluDense"

    def inflate(tensors):
        tensors[f"{layer}.wi.weight"] *= 50_000
        tensors[f"{layer}.wo.weight"] /= 500

    edit_tensors(model.name, inflate)
    with pytest.raises(GenerationError, match=r"not finite.*--trace"):
        LLM(model.name, backend="torch", device="cpu", dtype="float16").generate("the red fish")

    arguments = ["compare", model.name, "--dtype", "float16", "--backend", "torch,cpu", "--trace", *FISH]
    status, out, _ = run(*arguments)
    assert status == 1
    assert f"torch: The output of {layer}.wo is the first that is not finite." in out
    assert f"native PyTorch: The output of {layer}.wi is the first that is not finite." in out
    half, wide = json.loads(run(*arguments, "--json")[1], parse_constant=pytest.fail)["cells"]
    assert (half["passes"], wide["passes"], half["cases"][0]["native_is_finite"]) == (False, True, False)
    assert [each["name"] for each in half["traces"][0]["layers"] if each["peak"] > 65504] == ["decoder.block.1"]


def test_a_mismatch_gets_its_token_its_candidates_and_its_layer(run, tiny, monkeypatch):
    from samewise.models.gpt2 import Gpt2

    monkeypatch.setattr(Gpt2, "_attention_scale", lambda self, layer: -1.0 if layer else 21**-0.5)
    status, out, _ = run("compare", tiny("gpt2").name, "--trace", *FISH)
    assert status == 1
    assert "not a near-tie" in out
    assert "The input of h.1.attn.c_proj is the first that departs" in out
    case = json.loads(run("compare", tiny("gpt2").name, "--json", *FISH)[1])["cells"][0]["cases"][0]
    divergence = case["divergence"]
    assert case["verdict"]["margin"] > 1e-3
    assert [divergence[side][0]["text"] for side in ("likeliest", "reference_likeliest")] == [
        divergence["token"],
        divergence["reference_token"],
    ]


def test_a_file_that_samples_is_compared_without_sampling(run, tiny, tmp_path):
    (tmp_path / "prompts.txt").write_bytes("one\r\n\r\nfish é\r\n".encode("utf-16"))
    status, out, _ = run(
        "compare",
        tiny("gpt2")
        .copy(tmp_path, do_sample=True, num_return_sequences=2, exponential_decay_length_penalty=[1, 3.0])
        .name,
        "--prompts-file",
        tmp_path / "prompts.txt",
        "--json",
    )
    [cell] = json.loads(out)["cells"]
    assert (status, [case["prompt"] for case in cell["cases"]]) == (0, ["one", "fish é"])
    assert "Sampling (model) is off" in cell["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--temperature", "1"], "cannot judge samples"),
        (["--presence-penalty", "1"], "presence_penalty"),
        (["--dtype", "float16,int4"], "dtype is 'int4'"),
        (["--prompts-file", "/no/such/file"], "Cannot read"),
        (["--chat-template", "{{ messages }}"], "plain text"),
        (["--download-dir", __file__], "must be a folder"),
        (["--against", ""], "is empty"),
        (["--against", "localhost:8000"], "takes a URL"),
        (["--against", "http://127.0.0.1:9", "--trace"], "Leave out"),
    ],
)
def test_a_mistake_gets_one_line(run, tiny, arguments, message):
    status, out, err = run("compare", tiny("gpt2").name, "--prompt", "a", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.fixture
def serve(tiny):
    """A small OpenAI-style server on this machine, with the faults that a test asks for."""
    servers = []

    def start(defaults=(), strict=False, crowd_sensitive=False, key=None, mute=False):
        active = []

        class Handler(BaseHTTPRequestHandler):
            def reply(self, status, body):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

            def do_GET(self):
                is_allowed = key is None or self.headers["Authorization"] == f"Bearer {key}"
                self.reply(*((200, {"data": [{"id": "served"}]}) if is_allowed else (401, {"error": "Unauthorized"})))

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                assert (self.path, body.pop("model")) == ("/v1/completions", "served")
                if body.pop("return_token_ids", False) and strict:
                    return self.reply(400, {"error": "unknown field"})
                active.append(self)
                time.sleep(0.05 * crowd_sensitive)
                crowded = (
                    {"no_repeat_ngram_size": 1, "logit_bias": {5: 100}} if crowd_sensitive and len(active) > 1 else {}
                )
                [output] = (
                    tiny("gpt2").llm.generate(body.pop("prompt"), **{**dict(defaults), **body, **crowded})[0].outputs
                )
                active.remove(self)
                tops = [
                    {entry.decoded_token: entry.logprob for entry in entries.values()}
                    for entries in output.logprobs or ()
                ]
                choice = {"text": "" if mute else output.text, "logprobs": {"top_logprobs": tops}} | (
                    {} if strict else {"token_ids": output.token_ids}
                )
                return self.reply(200, {"choices": [choice]})

            def log_message(self, *_):
                pass

        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.socket.listen(64)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}/v1"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.mark.parametrize(
    ("faults", "status", "findings"),
    [
        ({}, 0, ["2/2 match", "no settings are greedy", "no answer changed"]),
        (
            {"defaults": {"temperature": 1.0}, "strict": True},
            0,
            ["2/2 match", "no settings are sampled", "no token ids"],
        ),
        ({"defaults": {"repetition_penalty": 0.01}}, 1, ["0/2 match", "not a near-tie", "This side's:          '"]),
        ({"defaults": {"repetition_penalty": 0.01}, "strict": True}, 1, ["0/2 match", "where the reference has"]),
        ({"mute": True}, 1, ["0/2 match", "not what they decode to"]),
        ({"crowd_sensitive": True}, 1, ["2/2 match", "answers changed"]),
    ],
    ids=str,
)
def test_against_a_server(run, tiny, serve, faults, status, findings):
    found, out, _ = run("compare", tiny("gpt2").name, "--against", serve(**faults), *FISH)
    assert (found, [finding for finding in findings if finding not in out]) == (status, []), out


def test_a_servers_key(run, tiny, serve):
    arguments = ["compare", tiny("gpt2").name, "--against", serve(key="secret"), *FISH]
    assert "answered 401" in run(*arguments)[2]
    assert run(*arguments, "--api-key", "secret")[0] == 0
