"""Direct and indirect TD estimates of the variance of the return (Sherstan et al., UAI 2018).

Both add a second TD learner, with discount (gamma * lambda)^2, to an ordinary TD learner of the value J.

    direct:    its reward is delta^2, and it learns the variance V
    indirect:  its reward is (R + gamma J')^2 - (gamma lambda J')^2, it learns the second moment M, and V = M - J^2

    python return_variance.py chain --lam 0.9 --out results/chain
    python return_variance.py random-walk --out results/random-walk
    python return_variance.py agent --run-dir RUN --out results/agent
"""

from collections.abc import Callable
from typing import Any

import tyro

from ggd_td.errors import exit_on_input_error, reraise_as_input_error
from ggd_td.variance.agent import AgentVariance
from ggd_td.variance.chain import Chain
from ggd_td.variance.random_walk import RandomWalk


def main() -> None:
    commands: dict[str, Callable[..., Any]] = {"chain": Chain, "random-walk": RandomWalk, "agent": AgentVariance}
    with exit_on_input_error(), reraise_as_input_error("out of memory, so lower the counts", MemoryError):
        tyro.extras.subcommand_cli_from_dict(commands, description=__doc__).run()
