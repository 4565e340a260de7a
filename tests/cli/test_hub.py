"""Hub names, through the real client and a stand-in hub on loopback."""

import hashlib
import json
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.cli.support import INDEX, SHARDS, matrix, run_process, save, save_sharded, write_index
from tests.quantize.support import contents, save_llama

NAME, COMMIT = "owner/model", "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the one model it knows."""

    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        files = {file.name: file for file in folder.iterdir()}
        status, body, name = 200, b"", path.rpartition("/")[2]
        if path == f"/api/models/{NAME}":
            siblings = [{"rfilename": name} for name in files]
            counts = {"parameters": {"I64": 1, "F32": 2}, "total": 3}
            info = {"id": NAME, "sha": COMMIT, "siblings": siblings, "safetensors": counts}
            body = json.dumps(info).encode()
        elif path.startswith(f"/{NAME}/resolve/") and name in files:
            self.server.asked.add(name)
            self.server.hold()
            body = files[name].read_bytes()
        else:
            status = 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked = save_sharded(tmp_path / "hub"), set()
        server.hold = lambda: None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def no_hub():
    """A port that is ours and refuses every connection."""
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        yield unlistening


@pytest.fixture
def report_from(tmp_path, monkeypatch):
    for name in ("HF_TOKEN", "HF_HUB_OFFLINE", "HF_HUB_VERBOSITY", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.delenv(name, raising=False)

    def run(listener, name=NAME, *more, command="report", format="int4", **environment):
        return run_process(
            *(command, name, *more, f"--format={format}", "--json"),
            HF_ENDPOINT=f"http://127.0.0.1:{listener.getsockname()[1]}",
            HF_HOME=str(tmp_path / "home"),
            HF_HUB_CACHE=str(tmp_path / "cache"),
            HF_HUB_DISABLE_TELEMETRY="1",
            no_proxy="127.0.0.1",
            **environment,
        )

    return run


def test_only_the_weights_are_fetched_and_then_serve_offline(report_from, hub, no_hub, tmp_path):
    save(hub.folder / "consolidated.safetensors", other=matrix())
    assert report_from(hub.socket).json()["matrices"] == 2
    assert hub.asked == {INDEX, *SHARDS}
    assert report_from(no_hub).json()["matrices"] == 2
    next((tmp_path / "cache").rglob(SHARDS[1])).unlink()
    assert "cannot reach" in report_from(no_hub).refusal(status=3)


def test_quantize_also_fetches_the_config_and_tokenizer(report_from, hub, tmp_path):
    save_llama(hub.folder)
    (hub.folder / "pytorch_model.bin").write_bytes(b"not wanted")
    report_from(hub.socket, NAME, tmp_path / "out", command="quantize").json()
    assert hub.asked == {INDEX, *SHARDS, "config.json", "tokenizer.json"}
    assert contents(tmp_path / "out").keys() == hub.asked


def test_offline_output_says_what_the_cache_lacked(report_from, hub, no_hub, tmp_path):
    def notes(listener):
        outcome = report_from(listener, NAME, tmp_path / "out", "--force", command="quantize")
        return outcome.json()["notes"]

    save_llama(hub.folder)
    assert notes(hub.socket) == []
    assert notes(no_hub)[0].endswith("only those in its cache: config.json, tokenizer.json.")
    next((tmp_path / "cache").rglob("tokenizer.json")).unlink()
    assert "its cache: config.json. It has no tokenizer" in notes(no_hub)[0]


def test_kernels_compile_while_the_download_waits(report_from, hub, tmp_path):
    def hold():
        deadline = time.monotonic() + 300
        while not any(kernels.rglob("*.bin")) and time.monotonic() < deadline:
            time.sleep(0.05)
        seen.append(any(kernels.rglob("*.bin")))

    kernels, seen, hub.hold = tmp_path / "kernels", [], hold
    save_llama(hub.folder)
    patience = dict.fromkeys(("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"), "400")
    arguments = NAME, tmp_path / "out", "--threads=2"
    outcome = report_from(
        hub.socket,
        *arguments,
        command="quantize",
        format="bf16",
        NQK_CACHE_DIR=str(kernels),
        **patience,
    )
    assert (outcome.status, outcome.err, outcome.has_compiled) == (0, "", True)
    assert seen[0]


def test_no_network(report_from, no_hub):
    assert "cannot reach the model hub" in report_from(no_hub).refusal(status=3)


def test_mistyped_name_is_not_a_network_failure(report_from, hub):
    assert "no such model" in report_from(hub.socket, "owner/modle").refusal(status=1)


def test_shard_outside_the_repository_is_not_fetched(report_from, hub):
    write_index(hub.folder, first=f"../{SHARDS[0]}")
    assert "outside its folder" in report_from(hub.socket).refusal()
    assert hub.asked == {INDEX}


def test_pickle_is_not_fetched(report_from, hub):
    for file in list(hub.folder.iterdir()):
        file.rename(f"{file}.bin")
    assert "pickle checkpoint" in report_from(hub.socket).refusal()
    assert not hub.asked
