"""Hub names, through the real client and a stand-in hub on loopback."""

import hashlib
import json
import re
import socket
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import nqk
from devtools.generate_checkpoint import generate
from tests.cli.support import INDEX, SHARDS, matrix, run_process, save, save_sharded, write_index
from tests.containers.adapters.support import save_adapter, save_base
from tests.support.checkpoints import add_files, contents, save_llama

NAME, COMMIT, REFS = "owner/model", "a" * 40, ("main", "v1")
# The real command. It notes each pause between requests in a file, and does not wait.
HURRIED = """
import os, sys, time
from nqk._cli import main
def sleep(seconds, real=time.sleep):
    if seconds < 1:
        return real(seconds)
    with open(os.environ["PAUSES"], "a") as file:
        print(seconds, file=file)
time.sleep = sleep
sys.exit(main())
"""


class Hub(BaseHTTPRequestHandler):
    """Serves `server.folder` as the one model it knows. Its main branch moves once it is listed."""

    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        files, status, body, headers = contents(server.folder), 200, b"", {}
        revision, _, name = path.removeprefix(f"/{NAME}/resolve/").partition("/")
        request = "RANGE" if "Range" in self.headers else self.command, path.rpartition("/")[2]
        if server.faults.get(request):
            status, headers = server.faults[request].pop(0)
            if status is None:
                return  # The connection is dropped.
        elif server.refusal and path.startswith(server.refusal[0]):
            _, status, headers = server.refusal
        elif path in (f"/api/models/{NAME}", *(f"/api/models/{NAME}/revision/{r}" for r in REFS)):
            siblings = [{"rfilename": name, "size": len(files[name])} for name in files]
            body = json.dumps({"id": NAME, "sha": server.commit, "siblings": siblings}).encode()
        elif path.startswith(f"/api/models/{NAME}/tree/"):
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": "0"} for n in files]
            body = json.dumps(tree).encode()
        elif path.startswith(f"/api/models/{NAME}/revision/"):
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif revision == server.commit and name in files:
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
            "X-Repo-Commit": server.commit,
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
        server.commit, server.faults = COMMIT, {}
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
            *(command, name, *more, *[f"--format={format}"] * bool(format), "--json"),
            command=[sys.executable, "-c", HURRIED],
            PAUSES=str(tmp_path / "pauses"),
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
    assert [note.split(": ")[1] for note in result["notes"][:2]] == ["onnx/.", "pytorch_model.bin."]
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


def pauses(tmp_path):
    return [float(line) for line in (tmp_path / "pauses").read_text().split()]


def test_passing_faults_are_waited_out_and_the_new_commit_is_read(report_from, hub, tmp_path):
    def convert():
        arguments = NAME, tmp_path / "out", "--force"
        return report_from(hub.socket, *arguments, command="quantize").json()

    save_llama(hub.folder)
    convert()
    hub.commit, limit = "b" * 40, {"RateLimit": '"api";r=0;t=55'}
    (hub.folder / "tokenizer.json").write_text("{}")
    hub.faults = {
        ("GET", "model"): [(503, {}), (None, {}), (429, {"Retry-After": "30"}), (429, limit)],
        ("RANGE", SHARDS[0]): [(429, {})],
        ("HEAD", "config.json"): [(502, {})],
        ("GET", "tokenizer.json"): [(503, {})],
    }
    assert not any("cache" in note for note in convert()["notes"])
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"
    assert not any(hub.faults.values())
    assert pauses(tmp_path)[:4] == [1, 2, 30, 55]


def test_an_old_commit_does_not_stand_in_for_one_that_fails(report_from, hub, tmp_path):
    save_llama(hub.folder)
    report_from(hub.socket, NAME, tmp_path / "old", command="quantize").json()
    hub.commit, hub.refusal = "b" * 40, (f"/{NAME}/resolve", 503, {})
    outcome = report_from(hub.socket, NAME, tmp_path / "new", command="quantize")
    assert "HTTP 503" in outcome.refusal(3)
    assert pauses(tmp_path) == [1, 2, 4, 8, 8]


@pytest.mark.parametrize(
    ("name", "format", "lost"),
    [
        ("out", "int4", "tokenizer.json"),
        ("out.gguf", "Q4_0", "chat_template.jinja"),
        ("out.gguf", "Q4_0", "README.md"),
    ],
)
def test_the_cache_serves_only_if_it_has_all_that_the_output_needs(
    report_from, hub, no_hub, tmp_path, name, format, lost
):
    def convert(listener):
        arguments = NAME, tmp_path / name, "--force"
        return report_from(listener, *arguments, command="quantize", format=format)

    hub.folder = add_files(tmp_path / "model", "README.md")
    (hub.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    generate(hub.folder, width=64)
    convert(hub.socket).json()
    next((tmp_path / "cache").rglob(lost)).unlink()
    assert f"its cache lacks {NAME}/{lost}" in convert(no_hub).refusal(3)


@pytest.mark.torch
def test_compare_waits_out_faults_and_needs_the_tokenizer(report_from, hub, no_hub, tmp_path):
    from tests.calibration.support import save_checkpoint

    def compare(listener):
        arguments = NAME, hub.folder, "--context=8", "--chunks=1"
        return report_from(listener, *arguments, command="compare", format=None)

    hub.folder = tmp_path / "model"
    save_checkpoint(hub.folder, "llama")
    hub.faults = {("GET", "model"): [(429, {})], ("GET", "tokenizer.json"): [(503, {})]}
    assert compare(hub.socket).json()["kl_divergence"] == 0
    assert not any(hub.faults.values())
    assert compare(no_hub).json()["notes"][0].startswith("Read from the cache")
    next((tmp_path / "cache").rglob("tokenizer_config.json")).unlink()
    assert f"its cache lacks {NAME}/tokenizer_config.json" in compare(no_hub).refusal(3)


def test_a_cache_that_another_program_filled(report_from, hub, no_hub, tmp_path):
    save_llama(hub.folder)
    endpoint = f"http://127.0.0.1:{hub.socket.getsockname()[1]}"
    done = run_process(
        command=[
            sys.executable,
            "-c",
            f"import huggingface_hub as h; h.snapshot_download({NAME!r})",
        ],
        HF_ENDPOINT=endpoint,
        HF_HOME=str(tmp_path / "home"),
        HF_HUB_CACHE=str(tmp_path / "cache"),
        HF_HUB_DISABLE_TELEMETRY="1",
        no_proxy="127.0.0.1",
    )
    assert done.status == 0, done.err
    arguments = no_hub, NAME, tmp_path / "out", "--force"
    notes = report_from(*arguments, command="quantize", HF_HUB_OFFLINE="1").json()["notes"]
    assert notes[0].startswith(f"Read from the cache, at commit {COMMIT[:12]}")
    assert not (tmp_path / "pauses").exists()
    next((tmp_path / "cache").rglob(f"{COMMIT}.json")).unlink()
    assert "nothing shows that the cache" in report_from(*arguments, command="quantize").refusal(3)
    assert report_from(no_hub).json()["matrices"] == 4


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


@pytest.mark.torch
def test_a_pickle_under_the_usual_name_is_read(report_from, hub):
    import torch

    for file in list(hub.folder.iterdir()):
        file.unlink()
    torch.save({"weight": torch.ones(8, 64)}, hub.folder / "pytorch_model.bin")
    assert report_from(hub.socket).json()["weights"] == 512


def test_an_adapters_base_is_fetched_at_its_revision(report_from, hub, no_hub, tmp_path):
    hub.folder, out = save_base(tmp_path / "base"), tmp_path / "out.gguf"
    lora = save_adapter(tmp_path / "lora", NAME, revision="v1")
    nqk.quantize_file(lora, expected := tmp_path / "expected.gguf", "Q8_0", base=hub.folder)
    for listener in (hub.socket, no_hub):
        result = report_from(listener, lora, out, "--force", command="quantize", format="Q8_0")
        assert f"The adapter was merged into {NAME}." in result.json()["notes"]
        assert out.read_bytes() == expected.read_bytes()
    save_adapter(lora, NAME, revision="v2")
    assert "has no revision v2" in report_from(hub.socket, lora).refusal()


def test_an_adapter_on_the_hub_cannot_choose_a_folder_here(report_from, hub, tmp_path):
    base, out = save_base(tmp_path / "base"), tmp_path / "out"
    hub.folder = save_adapter(tmp_path / "lora", base)
    assert "name its base with --base" in report_from(hub.socket).refusal()
    run = partial(report_from, hub.socket, NAME, "--base", base, command="quantize", format="bf16")
    assert "lies inside the source" in run(base / "out").refusal()
    run(out).json()
    nqk.quantize_file(hub.folder, tmp_path / "expected", "bf16")
    assert contents(out) == contents(tmp_path / "expected")


def test_a_pickle_under_another_name_is_not_fetched(report_from, hub):
    for file in list(hub.folder.iterdir()):
        file.rename(f"{file}.bin")
    assert "pickle checkpoint" in report_from(hub.socket).refusal()
    assert not hub.asked
