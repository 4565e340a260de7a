"""Several GGUF files in one run, with their model card."""

import json
import shlex
import stat

import pytest
import yaml

import nqk
from devtools import gguf_models as models
from devtools.generate_checkpoint import generate
from nqk._pipeline import measurements
from tests.containers.adapters.support import save_adapter, save_base
from tests.support.checkpoints import contents

TYPES = "q4_0,q8_0"
DOCUMENTS = {"README.md", "Modelfile"}


@pytest.fixture
def model(tmp_path):
    return models.save_llama(tmp_path / "Tiny-1M-BF16.gguf")


@pytest.fixture
def checkpoint(tmp_path):
    generate(folder := tmp_path / "alice" / "my-tune", layers=1, width=64)
    return folder


def card_of(folder):
    _, front, body = (folder / "README.md").read_text(encoding="utf-8").split("---\n", 2)
    return yaml.safe_load(front), body


def test_each_file_is_that_of_a_run_alone(model, out, monkeypatch):
    calls, real = [], measurements._costs
    monkeypatch.setattr(measurements, "_costs", lambda *x: calls.append(1) or real(*x))
    seen = []
    result = nqk.quantize_file(
        model, f"{out}/", ["q4_k", "Q4_K_M", "bf16"], size="0.9MB, 1400kB", bits=[8.25],
        progress=lambda *pair: seen.append(pair),
    )  # fmt: skip
    assert len(calls) == 1
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1] == seen[0][1]
    wanted = [{"format": "Q4_K_M"}, {"format": "BF16"}, {"size": 900_000}, {"size": 1_400_000}]
    starts = "Q4_K_M.", "BF16.", "900kB-", "1.4MB-", "8.25bpw-"
    written = contents(out)
    for file, options, start in zip(result.files, [*wanted, {"bits": 8.25}], starts, strict=True):
        nqk.quantize_file(model, alone := model.with_name("alone.gguf"), force=True, **options)
        assert file.destination.startswith(str(out / f"Tiny-1M-{start}"))
        assert written.pop(file.destination.removeprefix(f"{out}/")) == alone.read_bytes()
    assert written.keys() == DOCUMENTS
    assert result.file_bytes == sum(map(len, contents(out).values()))


@pytest.mark.parametrize(
    ("name", "flags", "files"),
    [
        ("out/", "--format Q8_0", ["Q8_0"]),
        ("out", "--format Q8_0,bf16", ["Q8_0", "BF16"]),
        ("out/", "--format Q8_0 --format bf16", ["Q8_0", "BF16"]),
        ("out/", "--bits 12 --bits 13,12 --types q8_0", ["12bpw-Q8_0", "13bpw-Q8_0"]),
    ],
)
def test_a_folder_of_presets_or_sizes_is_a_release(
    checkpoint, quantize, tmp_path, name, flags, files
):
    assert quantize(checkpoint, f"{tmp_path}/{name}", *flags.split()).status == 0
    assert contents(tmp_path / "out").keys() == {f"my-tune-{f}.gguf" for f in files} | DOCUMENTS


def test_a_float_type_alone_still_gives_a_checkpoint(checkpoint, out):
    assert nqk.quantize_file(checkpoint, f"{out}/", "f16").files == ()
    assert (out / "config.json").exists()


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("out.gguf", "--size 1MB,2MB", "--size has several values"),
        ("out/", "--format int4,int8", "--format has several values"),
        ("out/", "--format Q8_0,Q4_KM", "unknown GGUF preset 'Q4_KM'"),
        ("out/", "--format Q8_0,", "unknown GGUF preset ''"),
        ("out/", "--size 1MB,1kB", "--size is too small"),
        ("out/", "--size 1MB,big", "'big' is not a size"),
        ("out/", "--bits 9,x", "'9,x' is not a valid number"),
        ("out/", "--format Q8_0 --block 32", "--block applies only to"),
        ("out/", "--format Q8_0 --save-plan plan", "not to a release"),
        ("out/", "--bits 20 --measurements out/costs.json", "named twice"),
    ],
)
def test_refusals(checkpoint, quantize, out, monkeypatch, name, flags, cause):
    monkeypatch.chdir(out.parent)
    assert cause in quantize(checkpoint, name, *flags.split()).refusal(2)
    assert not any(out.parent.iterdir())


def test_the_folder_appears_whole_or_not_at_all(model, out):
    def stop(done, total):
        if done > 0.75 * total:
            raise KeyboardInterrupt

    assert len(nqk.quantize_file(model, f"{out}/", "Q4_0,Q8_0", dry_run=True).files) == 2
    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(model, f"{out}/", "Q4_0,Q8_0", progress=stop)
    assert not any(out.parent.iterdir())
    nqk.quantize_file(model, f"{out}/", "Q4_0,Q8_0")
    earlier = contents(out.parent)
    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(model, f"{out}/", "F16,Q8_0", progress=stop, force=True)
    assert contents(out.parent) == earlier


def test_force_replaces_only_an_earlier_release(model, out):
    first = nqk.quantize_file(model, f"{out}/", "Q4_0,Q8_0", split_max_size="1MB")
    assert first.files[1].destination == str(out / "Tiny-1M-Q8_0-00001-of-00002.gguf")
    assert (out / "Modelfile").read_text().startswith("FROM ./Tiny-1M-Q4_0.gguf\n")
    with pytest.raises(nqk.CheckpointError, match="exists; pass `force=True`"):
        nqk.quantize_file(model, f"{out}/", "F16")
    (out / "mine.gguf").touch()
    with pytest.raises(nqk.CheckpointError, match=r"holds mine\.gguf, which is no part"):
        nqk.quantize_file(model, f"{out}/", "F16", force=True)
    (out / "mine.gguf").unlink()
    last = nqk.quantize_file(model, f"{out}/", "F16", force=True, split_max_size="2MB")
    assert last.notes[0].startswith("There is no Modelfile, since Ollama takes no shards")
    shards = {f"Tiny-1M-F16-0000{n}-of-00002.gguf" for n in (1, 2)}
    assert contents(out).keys() == {"README.md", *shards}


def test_a_private_model_gives_a_private_release(model, out):
    model.chmod(0o600)
    nqk.quantize_file(model, f"{out}/", "Q8_0")
    modes = {stat.S_IMODE(path.stat().st_mode) for path in out.iterdir()}
    assert (stat.S_IMODE(out.stat().st_mode), modes) == (0o700, {0o600})


def test_the_cards_command_makes_the_release_again(checkpoint, quantize, out, monkeypatch):
    (rules := checkpoint.with_name("rules.txt")).write_text("attn_k=q4_0")
    flags = "--format=Q8_0,Q4_0", "--tensor-type=attn_(v|q)=f16", "--tensor-type-file", rules
    flags += "--override-kv=general.author=str:A ``` B", "--exclude=ffn_up", "--threads=1"
    assert quantize(checkpoint, out, *flags).status == 0
    body = card_of(out)[1]
    assert "alice" not in body
    assert str(out.parent) not in body
    *_, opening, command, closing = body.splitlines()
    assert (opening, closing) == ("````sh", "````")
    monkeypatch.chdir(checkpoint.parent)
    assert quantize(*shlex.split(command)[2:]).status == 0
    assert contents(checkpoint.with_name("out")) == contents(out)


def test_the_cards_call_makes_the_release_again(model, out, monkeypatch):
    nqk.quantize_file(model, f"{out}/", size=["1MiB", 1_200_000], types=TYPES, exclude="output")
    call = card_of(out)[1].splitlines()[-2]
    assert call == (
        "nqk.quantize_file('Tiny-1M-BF16.gguf', 'out/', size=['1MiB', '1.2MB'],"
        " exclude=['output'], types=['q4_0', 'q8_0'])"
    )
    monkeypatch.chdir(model.parent)
    eval(call)
    assert contents(model.with_name("out")) == contents(out)


@pytest.mark.parametrize(
    ("base", "facts"),
    [
        ("owner/Base-1B", {"base_model": "owner/Base-1B", "base_model_relation": "finetune"}),
        ("/home/alice/base", {}),
        ("./alice/base", {}),
    ],
)
def test_a_local_models_base_and_licence(checkpoint, out, base, facts):
    given = {"license": "mit", "language": ["en"], "datasets": ["alice/diary"], "base_model": base}
    (checkpoint / "README.md").write_text(f"---\n{json.dumps(given)}\n---\nalice")
    nqk.quantize_file(checkpoint, out, "Q8_0")
    front, body = card_of(out)
    assert front == facts | {"license": "mit", "language": ["en"], "tags": ["gguf", "nqk"]}
    assert "alice" not in body
    size = (out / "my-tune-Q8_0.gguf").stat().st_size / 1e6
    assert f"| `my-tune-Q8_0.gguf` | {size:.1f} MB | 8." in body


def test_a_hub_model_is_the_base(tmp_path, out):
    generate(folder := tmp_path / "models--owner--Tiny-1M" / "snapshots" / "abc", 1, 64)
    (folder / "README.md").write_text("---\nlicense: other\nlicense_link: LICENSE\n---\n")
    nqk.quantize_file(folder, out, "Q8_0")
    front = card_of(out)[0]
    assert (front["base_model"], front["base_model_relation"]) == ("owner/Tiny-1M", "quantized")
    assert front["license_link"] == "https://huggingface.co/owner/Tiny-1M/blob/main/LICENSE"
    assert (out / "Tiny-1M-Q8_0.gguf").exists()


@pytest.mark.parametrize("is_named_by_option", [False, True])
def test_an_adapters_base_needs_no_card(tmp_path, out, is_named_by_option):
    base = save_base(tmp_path / "models--owner--Base" / "snapshots" / "abc")
    (base / "README.md").write_text("---\nlicense: mit\nbase_model: owner/Older\n---\n")
    adapter = save_adapter(tmp_path / "lora", "/gone" if is_named_by_option else base)
    nqk.quantize_file(adapter, out, "Q8_0", base=str(base) if is_named_by_option else None)
    front = card_of(out)[0]
    assert (front["base_model"], front["license"]) == ("owner/Base", "mit")


def test_the_modelfile_is_for_a_file_that_ollama_loads(model, out):
    nqk.quantize_file(model, f"{out}/", "Q2_0,Q8_0")
    assert (out / "Modelfile").read_text().startswith("FROM ./Tiny-1M-Q8_0.gguf\n")
    result = nqk.quantize_file(model, f"{out}/", "Q8_0", tensor_types={"up": "f8_e4m3"}, force=True)
    assert result.notes[0].startswith("There is no Modelfile")
    assert "ollama" not in card_of(out)[1].lower()


def test_names_and_text_stay_text(model, out):
    source = model.rename(model.with_name("-<b>[a](b) $(c)|\n# é.gguf"))
    licence = {"general.license": "mit\n---\nbase_model: x", "general.license.link": "javascript:x"}
    nqk.quantize_file(source, f"{out}/", "Q8_0", override_kv=licence)
    assert contents(out).keys() == {"b-a-b-c-é-Q8_0.gguf", *DOCUMENTS}
    front, body = card_of(out)
    assert front == {"license": r"mit\n---\nbase_model: x", "tags": ["gguf", "nqk"]}
    assert body.splitlines()[1] == r"# -\<b\>\[a\]\(b\) \$\(c\)\|\\n\# é in GGUF"
    assert "ollama create b-a-b-c-q8_0 -f Modelfile" in body
