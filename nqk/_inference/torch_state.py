"""The state of torch and transformers while nqk runs a model. All of it is put back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers

import nqk


@contextmanager
def borrowed_torch() -> Iterator[None]:
    threads, verbosity = torch.get_num_threads(), transformers.logging.get_verbosity()
    torch.set_num_threads(min(threads, nqk.get_num_threads()))
    transformers.logging.set_verbosity_error()
    try:
        # Building a model draws random numbers, which must not disturb the caller's.
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" not in str(error):  # The rest of the message varies by system.
            raise
        raise MemoryError("out of memory; fewer samples or a shorter context need less") from None
    finally:
        torch.set_num_threads(threads)
        transformers.logging.set_verbosity(verbosity)
