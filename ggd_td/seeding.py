"""Seeds the global random number generators, which an environment may draw from."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch


def seed_everything(seed: int) -> None:
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed % 2**32)


@contextmanager
def fork_rng(seed: int) -> Iterator[None]:
    """Seeds Python's, NumPy's and torch's generators, and restores their states on exit."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with ExitStack() as stack, torch.random.fork_rng(gpus):
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        seed_everything(seed)
        yield
