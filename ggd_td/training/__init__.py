"""Everything about a training run that is the same for every algorithm. docs/architecture.md describes it."""

from ggd_td.training.run import Run

__all__ = ["Run"]
