"""The real hub client, against a small stand-in for the hub on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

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

        def do_GET(self):
            is_api = self.path.startswith("/api/")
            _, name, *rest = self.path.split("?")[0].removeprefix("/api/models").strip("/").split("/")
            revision = rest[1] if rest[1:] else "main"
            commit = COMMITS.get(revision, revision)
            if is_api and self.server.busy:
                self.reply(self.server.busy.pop())
            elif rest[:1] == ["discussions"]:
                entry = {"title": "", "num": 1, "author": {"name": "SFconvertbot"}, "createdAt": today}
                entry |= {"status": "open", "isPullRequest": True, "repo": {"name": "org/model", "type": "model"}}
                self.reply(200, json.dumps({"count": 1, "start": 0, "discussions": [entry]}).encode())
            elif rest[:1] == ["commits"]:
                commits = [{"id": x * 40, "authors": [], "date": today, "title": "", "message": ""} for x in "dc"]
                self.reply(200, json.dumps(commits).encode())
            elif name == "absent":
                self.reply(401, X_Error_Code="RepoNotFound")
            elif name == "gated" and not is_api:
                self.reply(401, X_Error_Code="GatedRepo")
            elif commit not in folders:
                self.reply(404, X_Error_Code="RevisionNotFound")
            elif is_api:
                siblings = [{"rfilename": path.name} for path in folders[commit].iterdir()]
                self.reply(200, json.dumps({"id": f"org/{name}", "sha": commit, "siblings": siblings}).encode())
            elif not (folders[commit] / rest[2]).exists():
                self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
            else:
                body = (folders[commit] / rest[2]).read_bytes()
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

        server.run, server.fetched, server.busy = run, [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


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
    assert "the hub is out of reach" in hub.run("generate", "org/other", "one").stderr


def test_a_pickled_model_takes_the_hubs_conversion_also_offline(hub):
    call = ("generate", "org/model", "one", "--revision", "pickled")
    online = hub.run(*call)
    offline = hub.run(*call, HF_HUB_OFFLINE="1")
    assert (online.returncode, offline.stdout, offline.stderr) == (0, online.stdout, online.stderr), online.stderr
    assert "pytorch_model.bin" not in hub.fetched


def test_a_busy_hub_is_asked_again_and_a_partial_cache_is_not_silent(hub, tmp_path):
    hub.busy += [429]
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
