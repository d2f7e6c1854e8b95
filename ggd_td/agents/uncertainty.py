"""Computes a critic's value and its two uncertainties, in the units of the environment's rewards.

Shapes: B observations, O features, K members, H heads, M networks (in SAC, the members of all twins).
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ggd_td.heads import compute_expected_error
from ggd_td.storage.checkpoints import State, get_error_scale
from ggd_td.storage.run_directory import SavedRun

CHUNK_SIZE = 1024  # observations per forward pass, which bounds the memory


class Uncertainty(NamedTuple):
    """Each is a float for one observation and action, or an array (B,) for a batch."""

    value: Any  # the members' mean
    aleatoric: Any  # the mean |TD error| that the head expects. None with no head, or with no error scale
    epistemic: Any  # the members' standard deviation. None with one member


class UncertaintyEstimator:
    def __init__(self, agent: Any, loss: Any, run: SavedRun, state: State) -> None:
        """`agent` is a script's Agent, restored from `state`. `loss` is its CriticLoss, or None."""
        self.agent = agent
        self.loss = loss
        self.run = run
        self.state = state

    @torch.no_grad()
    def estimate(self, obs: Tensor, action: Tensor) -> Uncertainty:
        """For unnormalized observations (B, O), and actions (B,) or (B, A) in the agent's form."""
        chunks = zip(obs.split(CHUNK_SIZE), action.split(CHUNK_SIZE), strict=True)
        predictions = [self.agent.predict(*chunk) for chunk in chunks]
        values, raw_heads = (torch.cat(outputs, -1).double() for outputs in zip(*predictions, strict=True))
        member_values = float(self.agent.reward_scale) * values.flatten(0, -2).numpy()  # (M, B)
        epistemic = member_values.std(0, ddof=1) if len(member_values) > 1 else None
        return Uncertainty(member_values.mean(0), self.compute_aleatoric(raw_heads), epistemic)

    def compute_aleatoric(self, raw_heads: Tensor) -> np.ndarray | None:
        """(..., K, H, B) -> (B,)."""
        if self.loss is None or not self.loss.head_names or self.error_scale == 0:
            return None
        head_params = {name: x.flatten(0, -2) for name, x in self.loss.read_heads(raw_heads).items()}  # (M, B)
        if hasattr(self.loss, "expected_abs_error"):
            magnitude = self.loss.expected_abs_error(head_params).numpy()
        else:  # a user's copy of a 0.5.0 script
            magnitude = compute_expected_error(
                {name: x.numpy() for name, x in head_params.items()}, self.loss.exact_nll
            )
        return self.error_scale * magnitude.mean(0)

    @cached_property
    def error_scale(self) -> float:
        """Converts a head's output to the units of the rewards. 0 if it is unknown."""
        return get_error_scale(self.agent, self.run, self.state) * float(self.agent.reward_scale)
