"""Downloads, from a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from runner.config.schema import Model
from runner.errors import RunFailed, UserError
from runner.model.base import load_weights
from runner.runs import hub
from runner.runs.recipe_code import model_permissions

from support import tiny

COMMIT = "a" * 40
MODEL = Model(source=["some/model"], revision=COMMIT)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        name, server = self.path.rpartition("/")[2], self.server
        file = server.folder / name
        server.asked.append(self.path)
        refusal = next((how for part, how in server.refusals.items() if part in self.path), None)
        if not refusal and not ("/resolve/" in self.path and file.is_file()):
            refusal = 404, server.missing
        status, code = refusal or (200, "")
        body = b"" if refusal else file.read_bytes()
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            if body:
                server.sent.append(name)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *unused):
        pass


def point_at(monkeypatch, port):
    """Points this process, and those that it starts, at a Hub on this loopback port."""
    address, cache = f"http://127.0.0.1:{port}", str(Path("cache").absolute())
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    values = {"ENDPOINT": address, "HUGGINGFACE_CO_URL_TEMPLATE": template}
    for name, value in (values | {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": cache}).items():
        monkeypatch.setattr(constants, name, value)
    variables = {"HF_ENDPOINT": address, "HF_HUB_CACHE": cache, "HF_HUB_OFFLINE": "0"}
    for name, value in (variables | {"no_proxy": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def server(here, monkeypatch):
    tiny.new_model("llama").save_pretrained("served", max_shard_size="200KB")
    tiny.tokenizer().save_pretrained("served")
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client waits between its tries.
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.refusals, server.sent = here / "served", {}, []
        server.missing, server.asked = "EntryNotFound", []
        point_at(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "runner", *arguments], capture_output=True, text=True, env=os.environ
    )


@pytest.mark.slow
def test_a_download_shows_progress_and_comes_after_the_warning(server, basics):
    config = json.loads(Path("served/config.json").read_text())
    shutil.copy("served/config.json", "config.json")
    huge = {"hidden_size": 2**15, "intermediate_size": 2**19, "num_hidden_layers": 4}
    Path("served/config.json").write_text(json.dumps(config | huge))
    server.refusals = {".safetensors": (403, "GatedRepo")}
    done = command(*basics, "model.source=some/huge", "merge=false")
    assert done.returncode == 2
    assert done.stderr.index("No overrides make it fit") < done.stderr.index("some/huge is gated")

    shutil.copy("config.json", "served/config.json")
    server.refusals = {}
    done = command(*basics, "model.source=some/model", "--json")
    assert json.loads(done.stdout)["lineage"]["base_revision"] == COMMIT
    shards = sorted(file.name for file in server.folder.glob("*.safetensors"))
    assert len(shards) > 1
    assert [name for name in server.sent if name.endswith(".safetensors")] == shards
    for name in shards:
        assert f"Downloading {name} of some/model: 100%" in done.stderr


def test_a_mirror_that_answers_with_a_bare_404(server, cli, basics):
    server.missing, server.refusals = "", {"some/typo": (404, "")}
    assert cli(*basics, "model.source=some/model", "--json").json["status"] == "finished"
    answer = cli(*basics, "model.source=some/typo")
    assert (answer.status, "was not found" in answer.err) == (2, True)


def test_weights_are_looked_for_only_at_their_commit_and_only_until_they_are_on_disk(server):
    server.missing = ""  # The client remembers no such answer.
    load_weights(MODEL, torch.float32)
    assert all(COMMIT in path for path in server.asked)
    assert "generation_config.json" in server.sent
    server.asked.clear()
    load_weights(MODEL, torch.float32)
    assert server.asked == []


CAUSES = [
    ((429, ""), RunFailed, "rate limit"),
    ((503, ""), RunFailed, r"unavailable \(503\)"),
    ((403, "GatedRepo"), UserError, "is gated"),
    ((401, "RepoNotFound"), UserError, "was not found.*Check the name"),
    ((404, "RevisionNotFound"), UserError, "no such revision"),
]


@pytest.mark.parametrize(("refusal", "kind", "message"), CAUSES)
@pytest.mark.parametrize("file", ["config.json", "chat_template.jinja", "index.json", "00002-of"])
def test_each_refusal_gets_its_own_cause_and_a_retry_goes_on(server, file, refusal, kind, message):
    def fetch():
        hub.fetch_tokenizer("some/model", hub.commit_of("some/model", None))
        hub.fetch_weights(MODEL)

    server.refusals = {file: refusal}
    with pytest.raises(kind, match=message):
        fetch()
    assert not hub.has_weights(MODEL)
    server.refusals = {}
    fetch()
    assert hub.has_weights(MODEL)
    assert len(set(server.sent)) == len(server.sent)


@pytest.mark.parametrize("key", ["model.source", "data.train"])
def test_the_hubs_failure_is_not_wrong_input(server, cli, basics, key):
    server.refusals = {"": (429, "")}
    answer = cli(*basics, f"{key}=some/name")
    assert (answer.status, "rate limit (429)" in answer.err) == (1, True)


def test_being_offline_is_named(server, cli, basics, models, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(monkeypatch, closed.getsockname()[1])
        answer = cli(*basics, "model.source=some/model")
        assert (answer.status, "Is this machine offline?" in answer.err) == (1, True)
        assert cli("check", *basics, f"model.source=[some/model,{models('llama')}]").status == 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    answer = cli(*basics, "model.source=some/model")
    assert (answer.status, "HF_HUB_OFFLINE forbids" in answer.err) == (2, True)


def test_only_a_model_without_safetensors_is_said_to_have_none(server):
    for file in server.folder.glob("model*"):
        file.unlink()
    (server.folder / "pytorch_model.bin").write_bytes(b"weights")
    with pytest.raises(UserError, match="it has no safetensors"):
        hub.fetch_weights(MODEL)
    assert "pytorch_model.bin" not in server.sent
    hub.fetch_weights(MODEL.model_copy(update={"allow_pickle": True}))
    assert "pytorch_model.bin" in server.sent


def test_the_cached_commit_is_used_without_asking_the_hub(server):
    assert not (hub.folder_of("some/model", COMMIT) / "config.json").exists()
    # The server has no README.md, so the data set gets a commit in the cache but no files.
    for kind in ("model", "dataset"):
        assert hub.commit_of("some/model", None, kind) == COMMIT
        server.asked.clear()
        assert (hub.commit_of("some/model", None, kind), server.asked) == (COMMIT, [])
    assert (hub.folder_of("some/model", COMMIT) / "config.json").is_file()


def test_a_file_that_the_hub_lacks_is_asked_for_once(server):
    hub.fetch_processor("some/model", COMMIT)
    assert server.asked
    server.asked.clear()
    hub.fetch_processor("some/model", COMMIT)
    assert server.asked == []


def test_a_name_that_the_hub_forbids_is_wrong_input(server):
    with pytest.raises(UserError, match="some/a--b"):
        hub.commit_of("some/a--b", None)
    with pytest.raises(UserError, match="some/a--b"):
        hub.fetch_tokenizer("some/a--b", COMMIT)


def test_a_model_that_is_not_cached_yet_and_has_no_code_needs_no_consent(server):
    assert list(model_permissions(MODEL.model_copy(update={"trust_remote_code": True}))) == []


def test_a_finished_run_on_a_hub_model_needs_neither_the_hub_nor_a_model_library(
    server, cli, basics
):
    settings = [*basics, "model.source=some/model", "--json"]
    run_id = cli(*settings).json["id"]
    server.asked.clear()
    line = [sys.executable, "-X", "importtime", "-m", "runner", *settings]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (json.loads(done.stdout)["id"], server.asked) == (run_id, [])
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert not imported & {"torch", "transformers"}
