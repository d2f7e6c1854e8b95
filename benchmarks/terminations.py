"""Runs only the check at terminations of the TD-error analysis, with no fits. See --help."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # this clone's code, not an installed copy

from ggd_td.td_errors.terminations import main

if __name__ == "__main__":
    main()
