"""A Dask cluster for `--scheduler`."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError, Executor
from contextlib import contextmanager

from nqk._errors import MissingExtraError, how_to_install

_PATIENCE_SECONDS = 10


@contextmanager
def cluster_client(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise MissingExtraError(f"--scheduler needs Dask; {how_to_install('dask')}") from None
    # An error is one line, and a lost worker is no error. Dask logs through tornado and asyncio
    # too, from its own thread and even after the client has closed.
    logging.disable()
    try:
        client = Client(address, timeout=_PATIENCE_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ValueError(
            f"cannot reach a Dask scheduler at {address}: {error}; check the address, and that"
            " `dask scheduler` runs there"
        ) from None
    with client:
        if not client.nthreads():
            raise ValueError(
                f"the Dask scheduler at {address} has no workers; start one with `dask worker"
                f" {address}`"
            )
        try:
            yield client
        except (KilledWorker, CancelledError, ImportError, RuntimeError) as error:
            raise ValueError(
                f"the Dask cluster at {address} failed: {error!r}; see the workers' logs"
            ) from None
