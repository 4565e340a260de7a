"""Several calibrated files in one run."""

from pathlib import Path

import pytest

import nqk
from devtools.gguf_models import save_llama
from tests.calibration.support import SMALL, TEXT
from tests.calibration.test_calibration import stop_at
from tests.support.checkpoints import contents

pytestmark = pytest.mark.torch

BITS = 3.5, 4.6, 6
OPTIONS = {"calibrate": TEXT, "types": "q2_k,q4_k,q6_k", **SMALL}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("source") / "model.gguf")


@pytest.fixture(scope="module")
def release(source):
    return nqk.quantize_file(source, f"{source.parent}/release/", bits=BITS, **OPTIONS)


def test_each_file_is_that_of_a_run_alone(source, release, tmp_path):
    for bits, file in zip(BITS, release.files, strict=True):
        alone = nqk.quantize_file(source, path := tmp_path / f"{bits}.gguf", bits=bits, **OPTIONS)
        assert file.kl_divergence == pytest.approx(alone.kl_divergence, rel=1e-3)
        assert Path(file.destination).read_bytes() == path.read_bytes()


def test_the_card_has_each_divergence_and_nothing_of_the_text(release):
    card = Path(release.destination, "README.md").read_text(encoding="utf-8")
    for file in release.files:
        (row,) = (
            line for line in card.splitlines() if f"| `{Path(file.destination).name}`" in line
        )
        assert row.endswith(f" | {file.kl_divergence:.3g} |")
    assert f"calibrate={TEXT.name!r}" in card
    assert str(TEXT.parent) not in card
    assert TEXT.read_text(encoding="utf-8")[:30] not in card


def test_it_resumes(source, release, tmp_path):
    resumed = tmp_path / "release"
    with pytest.raises(KeyboardInterrupt):
        nqk.quantize_file(source, f"{resumed}/", bits=BITS, **OPTIONS, **stop_at(0.7))
    assert [path.suffix for path in tmp_path.iterdir()] == [".calibration"]
    stages = set()
    progress = {"calibration_progress": lambda stage, *_: stages.add(stage)}
    nqk.quantize_file(source, f"{resumed}/", bits=BITS, **OPTIONS, **progress)
    assert stages == {"Calibrating (resumed)", "Checking the result"}
    assert contents(resumed) == contents(Path(release.destination))
    assert list(tmp_path.iterdir()) == [resumed]


def test_presets_beside_a_size_and_more_than_one_walk_takes(source, tmp_path):
    formats = "BF16,Q4_0,Q2_K,Q8_0"
    result = nqk.quantize_file(source, f"{tmp_path}/out/", formats, bits=5, calibrate=TEXT, **SMALL)
    floats, q4, q2, q8, sized = (file.kl_divergence for file in result.files)
    assert floats is None
    assert q8 < sized < q4 < q2
    assert all(f.kl_divergence < f.uncalibrated_kl_divergence for f in result.files[1:3])
