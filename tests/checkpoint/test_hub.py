"""The real hub client, against a small stand-in for the hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub.hf_api
import pytest
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _http

from samewise import LLM, LoadError
from tests.models.test_families import assert_logprobs_match
from tests.support.adapters import save_adapter
from tests.support.models import edit_json

COMMITS = {"main": "a" * 40, "v2": "b" * 40, "pickled": "c" * 40, "refs%2Fpr%2F1": "d" * 40}


@pytest.fixture
def hub(tiny, tmp_path):
    folders = {COMMITS["main"]: tiny("gpt2").name, COMMITS["v2"]: tiny("llama").name}
    folders[COMMITS["pickled"]] = pickled = tiny("gpt2").copy(tmp_path).name
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")  # Reading it would fail.
    (pickled / "generation_config.json").unlink()
    folders["d" * 40] = tiny("gpt2").name
    today = "2026-01-01T00:00:00.000Z"

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body=b"{}", **headers):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def fail(self, how):
            if how == "silent":
                self.rfile.read(1)  # Until the client gives up.
            elif how != "hangs up":
                self.reply(how, RateLimit='"api";r=0;t=10')

        def do_GET(self):
            is_api = self.path.startswith("/api/")
            _, name, *rest = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
            revision = rest[1] if rest[1:] else "main"
            commit = COMMITS.get(revision, revision)
            folder = self.server.others.get(name) or folders.get(commit)
            if is_api and self.server.busy:
                self.fail(self.server.busy.pop())
            elif rest[:1] == ["discussions"]:
                entry = {"title": "", "num": 1, "author": {"name": "SFconvertbot"}, "createdAt": today}
                entry |= {"status": "open", "isPullRequest": True, "repo": {"name": "org/model", "type": "model"}}
                self.reply(200, json.dumps({"count": 1, "start": 0, "discussions": [entry]}).encode())
            elif rest[:1] == ["commits"]:
                commits = [{"id": x * 40, "authors": [], "date": today, "title": "", "message": ""} for x in "dc"]
                self.reply(200, json.dumps(commits).encode())
            elif rest[:1] == ["tree"]:
                self.reply(200, b"[]")
            elif name == "absent":
                self.reply(401, X_Error_Code="RepoNotFound")
            elif name == "gated" and not is_api:
                self.reply(401, X_Error_Code="GatedRepo")
            elif not folder:
                self.reply(404, X_Error_Code="RevisionNotFound")
            elif is_api:
                siblings = [{"rfilename": path.name} for path in folder.iterdir()]
                self.reply(200, json.dumps({"id": f"org/{name}", "sha": commit, "siblings": siblings}).encode())
            elif not (folder / rest[2]).exists():
                self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            else:
                body = (folder / rest[2]).read_bytes()
                self.server.fetched.append(rest[2])
                self.reply(200, body, X_Repo_Commit=commit, ETag=hashlib.sha1(body).hexdigest())

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:

        def run(*arguments, **environment):
            own = {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path),
                "HF_HUB_DISABLE_TELEMETRY": "1",
            }
            variables = {"PATH": os.environ["PATH"], **own, **environment}
            return subprocess.run(
                [sys.executable, "-m", "samewise", *arguments], env=variables, capture_output=True, text=True
            )

        server.run, server.fetched, server.busy, server.others = run, [], [], {}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def waits(hub, tmp_path, monkeypatch):
    """Points this process at the stand-in, and notes the client's waits in place of sleeping."""
    endpoint, seconds = f"http://127.0.0.1:{hub.server_port}", []
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    for client in (huggingface_hub.hf_api.api, transformers.utils.hub.hf_api()):
        monkeypatch.setattr(client, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(_http.time) | {"sleep": seconds.append}))
    return seconds


@pytest.mark.parametrize(
    ("faults", "expected"),
    [([429], [11]), (["silent"], [1]), (["hangs up"], [1]), ([503, 502, 500, 504, 503], [1, 2, 4, 8, 8])],
    ids=str,
)
def test_the_library_retries_as_it_does_for_a_download(hub, waits, tiny, monkeypatch, faults, expected):
    if faults == ["silent"]:
        monkeypatch.setattr("samewise.checkpoint.hub._PATIENT_SECONDS", 0)
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1)
    hub.busy += faults
    tiny("gpt2").check("one", LLM("org/model"), max_new_tokens=3)
    assert waits == expected


def test_only_a_whole_copy_spares_the_wait(hub, waits, tmp_path):
    LLM("org/model")
    hub.busy += ["hangs up"]
    LLM("org/model")
    assert (waits, hub.busy) == ([], [])
    next(tmp_path.glob("hub/*/snapshots/*/model.safetensors")).unlink()
    hub.busy += ["hangs up"]
    LLM("org/model")
    assert waits == [1]


def test_a_hub_that_stays_out_of_reach(hub, waits):
    for fault, message in (("hangs up", "the hub is out of reach"), (429, "limits the rate")):
        hub.busy += [fault] * 6
        with pytest.raises(LoadError, match=message):
            LLM("org/model")


@pytest.mark.parametrize("backend", ["cpu", "transformers"])
def test_all_downloads_go_to_download_dir(hub, waits, tiny, tmp_path, run, backend):
    adapted = save_adapter(tiny("gpt2"), tmp_path / "adapter")
    edit_json(adapted.name / "adapter_config.json", base_model_name_or_path="org/model")
    hub.others |= {"adapter": adapted.name, "tokenizer": tiny("gpt2").name}
    options = {"download_dir": str(tmp_path / "own"), "tokenizer": "org/tokenizer", "backend": backend}
    assert_logprobs_match(adapted, LLM("org/adapter", **options))
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]
    assert run("compare", "org/adapter", "--prompt", "one", "--max-tokens", "3", *flags)[0] == 0
    kept = sorted(path.name for path in tmp_path.glob("own/models--*"))
    assert kept == [f"models--org--{name}" for name in ("adapter", "model", "tokenizer")]
    assert not (tmp_path / "hub").exists()

    hub.busy += ["hangs up"] * 3
    assert_logprobs_match(adapted, LLM("org/adapter", **options))
    assert (waits, hub.busy) == ([], [])


def test_each_revision_loads_and_then_loads_without_the_hub(hub, tiny):
    calls = {"gpt2": ("generate", "org/model", "one"), "llama": ("generate", "org/model", "one", "--revision", "v2")}
    online = {family: hub.run(*call, "--json").stdout for family, call in calls.items()}
    hub.shutdown()
    hub.server_close()
    for family, call in calls.items():
        assert (
            json.loads(online[family])["outputs"][0]["token_ids"]
            == tiny(family).llm.generate("one")[0].outputs[0].token_ids
        )
        assert (
            hub.run(*call, "--json", **({"HF_HUB_OFFLINE": "1"} if family == "gpt2" else {})).stdout == online[family]
        )


def test_a_pickled_model_takes_the_hubs_conversion_also_offline(hub):
    call = ("generate", "org/model", "one", "--revision", "pickled")
    online = hub.run(*call)
    offline = hub.run(*call, HF_HUB_OFFLINE="1")
    assert (online.returncode, offline.stdout, offline.stderr) == (0, online.stdout, online.stderr), online.stderr
    assert "pytorch_model.bin" not in hub.fetched


def test_a_partial_cache_is_not_silent(hub, tmp_path):
    assert hub.run("explain", "org/model").returncode == 0
    next(tmp_path.glob("hub/*/snapshots/*/generation_config.json")).unlink()
    assert "The cache has no generation_config.json" in hub.run("explain", "org/model", HF_HUB_OFFLINE="1").stderr


def test_a_cached_model_does_not_wait_for_a_busy_hub(hub):
    online = hub.run("generate", "org/model", "one")
    hub.busy += [429, 429]
    assert (hub.run("generate", "org/model", "one").stdout, hub.busy) == (online.stdout, [429])
    assert online.returncode == 0


def test_explain_fetches_no_weights(hub):
    assert "max_tokens" in hub.run("explain", "org/model").stdout
    assert set(hub.fetched) == {"config.json", "generation_config.json"}


@pytest.mark.parametrize(
    ("arguments", "environment", "message"),
    [
        (["org/absent"], {}, "Check the spelling"),
        (["org/gated"], {}, "is gated. Accept its terms"),
        (["org/model", "--revision", "v9"], {}, "no revision 'v9'"),
        (["org/model"], {"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_model_out_of_reach_gets_one_line(hub, arguments, environment, message):
    done = hub.run("generate", *arguments, "one", **environment)
    [line] = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (1, "")
    assert message in line
