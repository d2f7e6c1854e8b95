"""The networks for a policy's value and both estimates of its return's variance, saved as networks.pt.

Shapes: B observations, O observation features.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ggd_td.errors import InputError, require
from ggd_td.storage.atomic import open_atomic

FILE_NAME = "networks.pt"


class Network(nn.Module):
    """Maps an observation to a scalar. Values and variances differ greatly in magnitude, so each has its own scale."""

    obs_mean: Tensor
    obs_std: Tensor
    shift: Tensor
    unit: Tensor  # the output's scale. Saved files use this key

    def __init__(self, obs_size: int) -> None:
        super().__init__()
        hidden = [layer for size in (obs_size, 64, 64) for layer in (nn.Linear(size, 64), nn.ReLU())]
        self.layers = nn.Sequential(*hidden, nn.Linear(64, 1))
        self.register_buffer("obs_mean", torch.zeros(obs_size))
        self.register_buffer("obs_std", torch.ones(obs_size))
        self.register_buffer("shift", torch.zeros((), dtype=torch.float64))
        self.register_buffer("unit", torch.ones((), dtype=torch.float64))

    def set_normalization(self, obs: np.ndarray, shift: float, scale: float) -> None:
        std, self.obs_mean = torch.std_mean(torch.as_tensor(obs), 0)
        self.obs_std = torch.where(std > 1e-6, std, 1.0)
        self.shift.fill_(shift)
        self.unit.fill_(max(scale, 1e-30))  # all targets may be equal

    def compute_raw_output(self, obs: Tensor) -> Tensor:
        """(B, O) -> (B,)"""
        return self.layers((obs - self.obs_mean) / self.obs_std)[:, 0].double()

    def forward(self, obs: Tensor) -> Tensor:
        return self.shift + self.unit * self.compute_raw_output(obs)

    def compute_loss(self, obs: Tensor, target: Tensor) -> Tensor:
        return ((self(obs) - target) / self.unit).square().mean()

    @torch.no_grad()
    def predict(self, obs: np.ndarray) -> np.ndarray:
        """(..., O) -> (...)"""
        rows = torch.tensor(obs, dtype=torch.float32).reshape(-1, obs.shape[-1])
        return torch.cat([self(batch) for batch in rows.split(4096)]).numpy().reshape(obs.shape[:-1])


class PositiveNetwork(Network):
    """Its raw output is a logarithm, so that it resolves small variances beside large ones."""

    ceiling: Tensor

    def __init__(self, obs_size: int) -> None:
        super().__init__(obs_size)
        self.register_buffer("ceiling", torch.full((), torch.inf, dtype=torch.float64))

    def forward(self, obs: Tensor) -> Tensor:
        # At a rare state the exponential can be huge, and bootstrapping would amplify it until it overflowed.
        return (self.unit * self.compute_raw_output(obs).exp()).minimum(self.ceiling)

    def compute_loss(self, obs: Tensor, target: Tensor) -> Tensor:
        """Gamma regression. It penalizes relative errors, and unlike a fit to log(target), its minimum is the mean."""
        epsilon = 1e-6  # without it, the loss has no minimum where the targets are 0
        raw = self.compute_raw_output(obs)
        log_estimate = raw.logaddexp(torch.full_like(raw, math.log(epsilon)))
        return ((target / self.unit + epsilon) * (-log_estimate).exp() + log_estimate).mean()


class ReturnNetworks(nn.Module):
    def __init__(self, obs_size: int) -> None:
        super().__init__()
        self.value = Network(obs_size)
        self.direct = PositiveNetwork(obs_size)
        self.indirect = Network(obs_size)

    def predict(self, obs: Any) -> dict[str, np.ndarray]:
        """The value and both variances (...), at observations (..., O) from the environment that load_agent returns."""
        obs = np.asarray(obs)
        obs_size = len(self.value.obs_mean)
        require(obs.shape[-1:] == (obs_size,), f"observations must have the shape (..., {obs_size}), not {obs.shape}")
        return {name: getattr(self, name).predict(obs) for name in ("value", "direct", "indirect")}

    def save(self, directory: Path) -> None:
        with open_atomic(directory / FILE_NAME) as file:
            torch.save(self.state_dict(), file)

    @classmethod
    def load(cls, directory: str | Path) -> ReturnNetworks:
        """From the --out directory of `return_variance.py agent`."""
        file = Path(directory).expanduser() / FILE_NAME
        try:
            state = torch.load(file, "cpu", weights_only=True)
            with torch.random.fork_rng([]):  # initialization must not advance the caller's generator
                networks = cls(len(state["value.obs_mean"]))
            networks.load_state_dict(state)
        except Exception as error:  # damage can surface as almost any error
            raise InputError(f"{file} is damaged or missing: {' '.join(str(error).split())}") from error
        return networks
