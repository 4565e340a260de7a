import contextlib
import json
import pickle
import tempfile

from tests.pipeline.released import CASES, DIGESTS, PICKLES, arrays, run

digests, stored = {}, arrays()
for case in CASES:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        stored[case], digests[case] = run(case)
DIGESTS.write_text(json.dumps(digests, indent=1) + "\n", encoding="utf-8")
PICKLES.write_bytes(pickle.dumps(stored))
