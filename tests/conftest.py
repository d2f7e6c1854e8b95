import os

os.environ["OMP_NUM_THREADS"] = "1"  # before torch loads: parallel workers would compete for the cores

import signal
import sys
from pathlib import Path

import pytest
import torch
import toy_envs


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    inherited = filter(None, [os.environ.get("PYTHONPATH")])
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(Path(__file__).parent), *inherited]))  # for toy_envs
    torch.manual_seed(0)
    toy_envs.ACTIONS.clear()
    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM") if hasattr(signal, name)]
    handlers = {getattr(signal, name): signal.getsignal(getattr(signal, name)) for name in names}
    recursion_limit = sys.getrecursionlimit()
    yield
    sys.setrecursionlimit(recursion_limit)  # torch's compiler raises it
    for number, handler in handlers.items():  # a script's main installs its own
        signal.signal(number, handler)
