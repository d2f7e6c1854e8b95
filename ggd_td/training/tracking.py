"""Mirrors a run's logs to Weights & Biases."""

from contextlib import ExitStack
from typing import Any

from ggd_td.errors import reraise_as_input_error
from ggd_td.storage.run_directory import SavedRun


def start_tracking(run: SavedRun, stack: ExitStack) -> None:
    """Call it before the SummaryWriter is made, which wandb patches."""
    import wandb  # here, since it takes a second

    location: Any = {"project": run.flags["wandb_project_name"], "entity": run.flags["wandb_entity"]}
    with reraise_as_input_error("--track", wandb.Error):
        wandb_run = wandb.init(**location, id=run.id, name=run.path.name, resume="allow", sync_tensorboard=True)
    stack.push(lambda _, error, __: wandb_run.finish(exit_code=int(isinstance(error, Exception))))
    wandb_run.config.update(run.flags, allow_val_change=True)
