"""The training harness and the tools. Each training script also runs without this package."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ggd_td.agents.trained import TrainedAgent


def load(run_dir: str | Path, best: bool = False, script: str | Path | None = None) -> "TrainedAgent":
    """A run's latest or best agent, on the CPU. `script` is the file that trained it, as in evaluate.py --script."""
    # Imported here, since every training run and every tool imports this package.
    from ggd_td.agents.trained import TrainedAgent
    from ggd_td.scripts import import_run_script
    from ggd_td.storage.run_directory import SavedRun

    run = SavedRun.read(Path(run_dir).expanduser())
    agent = TrainedAgent(import_run_script(run, Path(script) if script else None), run, best)
    agent.flat_env.close()  # a simulator may allow only one instance, and the caller needs it
    return agent
