"""Gives a timed process the same conditions, whichever library it trains with."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def isolate_process(threads: int, empty_cache: bool) -> Iterator[str]:
    """Pins this process, discards its stdout, and yields a temporary directory. Enter it before importing torch."""
    if sys.platform == "linux":
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])  # JAX has no other limit
    with tempfile.TemporaryDirectory() as directory, open(os.devnull, "w") as null_device:
        os.environ.update(OMP_NUM_THREADS=str(threads), JAX_PLATFORMS="cpu", TQDM_DISABLE="1")
        os.environ["SB3_LOGDIR"] = directory  # or each model leaves a directory behind
        if empty_cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{directory}/cache"  # so that compiling is timed in full
        os.dup2(null_device.fileno(), 1)
        yield directory
