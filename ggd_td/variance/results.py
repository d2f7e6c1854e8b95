"""Writes an experiment's results.json."""

import json
from pathlib import Path
from typing import Any

from ggd_td.storage.atomic import open_atomic


def write_results(output_directory: Path, results: Any) -> None:
    with open_atomic(output_directory / "results.json") as file:
        file.write(json.dumps(results, indent=2, default=lambda array: array.tolist()).encode())
    print(f"Results and figures are in {output_directory}")
