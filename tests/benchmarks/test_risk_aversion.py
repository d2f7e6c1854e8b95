from pathlib import Path

import numpy as np
import risk_aversion
from helpers import train

import dqn_ggd_biev


def test_tail_mean_averages_worst_tenth():
    assert risk_aversion.compute_tail_mean(np.arange(30.0)[::-1]) == 1


def test_table_has_one_row_per_setting(capsys):
    """Clock's episodes return 3 and 2 alternately, whatever the actions."""
    for flags in ("--seed 1", "--seed 2", "--risk-aversion 0.5"):
        train(dqn_ggd_biev, flags)
    risk_aversion.main(Path("runs"), episodes=10)
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in capsys.readouterr().out.splitlines()[-2:]]
    assert rows == [["0", "2", "2.5 (2.5 to 2.5)", "2 (2 to 2)"], ["0.5", "1", "2.5 (2.5 to 2.5)", "2 (2 to 2)"]]
