import pytest
import torch
from helpers import train

import dqn_ggd_biev as dqn
from ggd_td.errors import InputError
from ggd_td.storage.checkpoints import get_agent_file, read_state
from ggd_td.storage.run_directory import SavedRun


def test_read_state_keeps_no_mapping_of_the_file():
    """Windows cannot replace a mapped file. Here, a mapped tensor would show the zeros."""
    file = train(dqn) / "checkpoint.pt"
    state, expected = read_state(file), torch.load(file)["agent"]
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    torch.testing.assert_close(state["agent"], expected, rtol=0, atol=0)


def test_run_without_evaluation_has_agent_but_no_best_agent():
    run = SavedRun.read(train(dqn, "--eval-episodes 0"))
    assert get_agent_file(run) == run.path / "agent.pt"
    with pytest.raises(InputError, match=r"has no best\.pt"):
        get_agent_file(run, best=True)
