"""`nqk run`: a script sees what it would under `python`, but for the patches."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from tests import reference
from tests.cli.support import COMMAND, matrix, run_process
from tests.support.compare import assert_same

OBSERVER = """\
import atexit, pickle, signal, sys
print(sorted(globals()))
import sibling

class Thing: ...

print(__name__, __file__, __spec__, __package__, sys.argv, sys.path, sibling.NAME)
print(type(pickle.loads(pickle.dumps(Thing()))), signal.getsignal(signal.SIGINT), sys.stdout.errors)
print({"numpy", "numba", "gguf", "torch"} & set(sys.modules), sys.stdin.read())
atexit.register(lambda: print(sibling.NAME, sys.modules["__main__"].Thing))
"""

CONVERTER = """\
import sys
from pathlib import Path

sys.path.insert(1, str(Path(__file__).parent / "gguf-py"))


def main(source, target, type_name):
    import gguf
    import numpy as np

    print(Path(gguf.__file__).parents[1].name)
    lazy, qtype = gguf.LazyNumpyTensor, gguf.GGMLQuantizationType[type_name]
    meta = lazy.eager_to_meta(np.load(source, mmap_mode="r"))
    weight = lazy(meta=meta, func=lambda: print("loading") or np.load(source))
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_tensor("weight", gguf.quants.quantize(weight, qtype), raw_dtype=qtype)
    print("added")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return 7


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
"""


def both_ways(folder, *words):
    return [
        (done.returncode, done.stdout, done.stderr)
        for command in ([*COMMAND, "run"], [sys.executable])
        for done in [
            subprocess.run([*command, *words], cwd=folder, input=b"typed", capture_output=True)
        ]
    ]


@pytest.mark.parametrize(
    "words",
    [
        ["tools/é b.py", "--help", "-h", "--version", "", "a b"],
        ["--", "tools/é b.py", "--", "-x"],
        ["link.py", "--"],
    ],
)
def test_script_sees_what_it_would_under_python(tmp_path, words):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/sibling.py").write_text("NAME = 'sibling'")
    (tmp_path / "tools/é b.py").write_text(OBSERVER)
    (tmp_path / "link.py").symlink_to("tools/é b.py")
    ours, theirs = both_ways(tmp_path, *words)
    assert theirs[0] == 0
    assert ours == theirs


@pytest.mark.parametrize(
    "source",
    [
        b"import sys; sys.exit(5)",
        b"import sys; sys.exit('a message')",
        b"def f():\n    raise ValueError('its own')\nf()",
        b"open('absent')",
        b"x = (",
        b"\xef\xbb\xbfprint(ascii('\xc3\xa9'))\r\nprint(2)\r\n",
        b"# coding: latin-1\nprint(ascii('\xe9'))",
    ],
)
def test_script_ends_as_it_would_under_python(tmp_path, source):
    (tmp_path / "script.py").write_bytes(source)
    ours, theirs = both_ways(tmp_path, "script.py")
    assert ours == theirs


def test_import_hook_is_unseen_and_bears_with_an_old_finder(tmp_path):
    (tmp_path / "script.py").write_text(
        "import copy, sys, types\n"
        "sys.meta_path.insert(1, types.SimpleNamespace(find_module=lambda *_: None))\n"
        "from gguf import quants\n"
        "print(type(quants.__loader__), type(copy.copy(quants.__spec__.loader)))\n"
    )
    ours, theirs = both_ways(tmp_path, "script.py")
    assert theirs[0] == 0
    assert ours == theirs


def test_ctrl_c_is_the_scripts(tmp_path):
    (tmp_path / "script.py").write_text("raise KeyboardInterrupt")
    assert run_process("run", tmp_path / "script.py").status == -signal.SIGINT


def test_refusals(tmp_path):
    assert "absent.py: No such file" in run_process("run", "absent.py").refusal()
    assert "Is a directory" in run_process("run", tmp_path).refusal()
    assert "required: SCRIPT" in run_process("run").refusal(2)


def convert(folder, type_name, command=(*COMMAND, "run")):
    (folder / "convert.py").write_text(CONVERTER)
    np.save(folder / "in.npy", matrix(40, 256))
    paths = (folder / name for name in ("convert.py", "in.npy", "out.gguf"))
    return run_process(*paths, type_name, command=command)


def bring_own_gguf(folder):
    return shutil.copytree(Path(gguf.__file__).parent, folder / "gguf-py/gguf")


@pytest.mark.parametrize("home", ["site-packages", "gguf-py"])
def test_converter_gets_k_quants_and_stays_lazy(tmp_path, home):
    if home == "gguf-py":
        bring_own_gguf(tmp_path)
    outcome = convert(tmp_path, "Q4_K")
    assert (outcome.status, outcome.out, outcome.err) == (7, f"{home}\nadded\nloading\n", "")
    stored = gguf.GGUFReader(tmp_path / "out.gguf").tensors[0].data
    assert_same(np.array(stored), reference.quantize(matrix(40, 256), "q4_k").data)


def test_converter_writes_the_same_file_as_without_nqk(tmp_path):
    files = []
    for command in ([sys.executable], [*COMMAND, "run"]):
        assert convert(tmp_path, "Q8_0", command).status == 7
        files.append((tmp_path / "out.gguf").read_bytes())
        (tmp_path / "out.gguf").unlink()
    assert files[0] == files[1]


def test_host_that_does_not_fit_runs_unpatched_with_a_warning(tmp_path):
    quants = bring_own_gguf(tmp_path) / "quants.py"
    quants.write_text(quants.read_text().replace("_apply_over_grouped_rows", "_renamed"))
    outcome = convert(tmp_path, "Q8_0")
    assert outcome.status == 7
    assert outcome.err.startswith(f"nqk: warning: cannot patch the gguf in {quants.parent}: ")
    assert outcome.err.endswith("nqk fits gguf 0.19, so this one runs unpatched\n")
