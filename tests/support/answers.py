"""The reference's slow answers, shared by the runs that repeat the parity tests.

They are kept only where NQK_TEST_ANSWERS names a folder, which `.ci/run` makes and removes.
"""

import hashlib
import os
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np

from tests import reference

WORTH_KEEPING = 0.01  # seconds


def ask_reference(name, *args, **options):
    function = getattr(reference, name)
    if not (folder := os.environ.get("NQK_TEST_ANSWERS")):
        return function(*args, **options)
    # With other flags the reference is another program, which must run.
    question = name, args, options, np.__version__, os.environ.get("CFLAGS")
    path = Path(folder, hashlib.blake2b(pickle.dumps(question), digest_size=16).hexdigest())
    if path.exists():
        return pickle.loads(path.read_bytes())
    began = time.process_time()
    answer = function(*args, **options)
    if time.process_time() - began >= WORTH_KEEPING:
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as draft:
            pickle.dump(answer, draft)
        Path(draft.name).replace(path)
    return answer
