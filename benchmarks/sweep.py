"""Runs every task, variant and seed of a study. --help says more."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's code, not an installed copy

from ggd_td.sweep.command import main

if __name__ == "__main__":
    main()
