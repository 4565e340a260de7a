"""Hub names, through the real client and a stand-in hub on loopback."""

import hashlib
import json
import re
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import nqk
from benchmarks.generate_checkpoint import generate
from tests.cli.support import INDEX, SHARDS, matrix, run_process, save, save_sharded, write_index
from tests.convert.support import add_files, contents, save_llama

NAME, COMMIT = "owner/model", "a" * 40


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the one model it knows. Its main branch moves once it is listed."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        files, status, body, headers = contents(server.folder), 200, b"", {}
        revision, _, name = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        if server.refusal and path.startswith(server.refusal[0]):
            _, status, headers = server.refusal
        elif path in (f"/api/models/{NAME}", f"/api/models/{NAME}/revision/v1"):
            siblings = [{"rfilename": name, "size": len(files[name])} for name in files]
            body = json.dumps({"id": NAME, "sha": COMMIT, "siblings": siblings}).encode()
        elif path.startswith(f"/api/models/{NAME}/revision/"):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif revision == COMMIT and name in files:
            body = files[name]
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                status, body = 206, body[int(span[1]) : int(span[2]) + 1]
                server.peeked.add(name)
            elif self.command == "GET":
                server.asked.add(name)
                server.hold(name)
        else:
            status = 404
        self.send_response(status)
        headers = headers | {
            "ETag": f'"{hashlib.sha256(body).hexdigest()}"',
            "X-Repo-Commit": COMMIT,
        }
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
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
        server.peeked, server.refusal, server.hold = set(), None, lambda name: None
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


def test_quantize_fetches_all_but_other_copies_from_one_revision(
    report_from, hub, no_hub, tmp_path
):
    add_files(save_llama(hub.folder), "1_Pooling/config.json", "pytorch_model.bin", "onnx/a.onnx")
    arguments = NAME, tmp_path / "out", "--revision=v1", "--force"
    result = report_from(hub.socket, *arguments, command="quantize").json()
    assert hub.asked == {INDEX, *SHARDS, "config.json", "tokenizer.json", "1_Pooling/config.json"}
    assert contents(tmp_path / "out").keys() == hub.asked
    assert result["notes"][0].endswith("onnx/a.onnx, pytorch_model.bin.")
    assert (
        report_from(no_hub, *arguments, command="quantize").json()["tensors"] == result["tensors"]
    )


def test_a_dry_run_fetches_settings_and_headers(report_from, hub, tmp_path):
    save_llama(hub.folder)
    planned = report_from(
        hub.socket, NAME, tmp_path / "out", "--dry-run", command="quantize"
    ).json()
    assert (hub.asked, hub.peeked) == ({INDEX, "config.json"}, {*SHARDS})
    assert (
        planned["file_bytes"] == nqk.quantize_file(hub.folder, tmp_path / "out", "int4").file_bytes
    )


def test_to_gguf_fetches_only_what_the_file_holds(report_from, hub, no_hub, tmp_path):
    def convert(listener, *options):
        arguments = NAME, tmp_path / "out.gguf", "--force", *options
        return report_from(listener, *arguments, command="quantize", format="Q4_0").json()

    hub.folder = add_files(tmp_path / "model", "pytorch_model.bin", "onnx/a.onnx", "LICENSE")
    generate(hub.folder, width=64)
    planned = convert(hub.socket, "--dry-run")
    assert hub.asked == {"config.json", "tokenizer.json", "tokenizer_config.json"}
    convert(hub.socket)
    assert len(hub.asked) == 4
    assert planned["file_bytes"] == len(written := (tmp_path / "out.gguf").read_bytes())
    convert(no_hub)
    assert (tmp_path / "out.gguf").read_bytes() == written


@pytest.mark.parametrize(("name", "format"), [("out", "int4"), ("out.gguf", "Q4_0")])
def test_a_config_is_refused_before_any_weight_is_asked_for(
    report_from, hub, tmp_path, name, format
):
    save_llama(hub.folder, {"model_type": "unheard_of"})
    outcome = report_from(hub.socket, NAME, tmp_path / name, command="quantize", format=format)
    assert "'unheard_of'" in outcome.refusal()
    assert (hub.asked, hub.peeked) == ({"config.json"}, set())


@pytest.mark.parametrize(
    ("refusal", "status", "cause"),
    [
        (("/api", 429, {}), 3, "rate limit"),
        ((f"/{NAME}", 403, {"X-Error-Code": "GatedRepo"}), 1, "is gated"),
        ((f"/{NAME}", 402, {}), 1, "asks for payment"),
        ((f"/{NAME}/resolve/{COMMIT}/{SHARDS[1]}", 403, {}), 1, f"refuses its file {SHARDS[1]}"),
    ],
)
def test_the_hubs_refusal_is_named(report_from, hub, refusal, status, cause):
    hub.refusal = refusal
    assert cause in report_from(hub.socket).refusal(status)


def test_a_revision_that_is_not_there(report_from, hub, report, model):
    assert "no revision v2" in report_from(hub.socket, NAME, "--revision=v2").refusal()
    assert "only to a hub name" in report(model, "--revision=v1").refusal(2)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["a/model.safetensors"], "only in subfolders (a); download one"),
        (["model.fp16.safetensors", "model.bf16.safetensors"], "variants bf16, fp16"),
        (["imatrix.gguf", "z.gguf"], "download one and name it, such as z.gguf"),
    ],
)
def test_weights_in_another_place(report_from, hub, tmp_path, names, cause):
    hub.folder = add_files(tmp_path / "other", *names)
    assert cause in report_from(hub.socket).refusal()
    assert not hub.asked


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
    def hold(name):
        if name not in SHARDS:
            return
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
