"""The same inputs give a release's bytes and results, and what it pickled still opens."""

import dataclasses
import json
import pickle

import pytest

from tests.pipeline.released import CASES, DIGESTS, PICKLES, arrays, run
from tests.support.compare import assert_same


@pytest.fixture(scope="module")
def stored():
    return pickle.loads(PICKLES.read_bytes())


@pytest.mark.parametrize("case", CASES)
def test_files_and_results(case, stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, digests = run(case)
    assert digests == json.loads(DIGESTS.read_text(encoding="utf-8"))[case]
    added = {"file_bytes": None, "source_file_bytes": None, "notes": stored[case].notes}
    # Reasons are sentences for people, whose wording may change.
    pairs = zip(result.tensors, stored[case].tensors, strict=True)
    added["tensors"] = tuple(dataclasses.replace(a, reason=a.reason and b.reason) for a, b in pairs)
    assert dataclasses.replace(result, **added) == stored[case]


def test_pickled_arrays(stored):
    fresh = arrays()
    assert_same(stored["solved"], fresh["solved"])
    assert_same(stored["blocks"], fresh["blocks"])
    assert_same(stored["hessian"].matrix, fresh["hessian"].matrix)
    assert stored["hessian"].samples == 2
