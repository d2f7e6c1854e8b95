"""Fits the value and the two estimators to a policy's raw rewards, by n-step TD with lambda = 1.

A squared TD error is the return's variance over its n steps plus the square of the value network's own error.
A large n counts that error once, not at every step. Two transitions from one state cancel it.

Shapes: T steps, S restored states, O observation features.
"""

from dataclasses import replace

import numpy as np
import torch
from tqdm import trange

from ggd_td.variance.experience import Experience, NStepTransitions
from ggd_td.variance.networks import Network, PositiveNetwork, ReturnNetworks

UPDATES_PER_ROUND = 100  # they share one set of targets
BATCH_SIZE = 256
LEARNING_RATE = 3e-3


def train_network(network: Network, transitions: NStepTransitions, round_count: int, name: str) -> None:
    """Regresses the network on reward + discount * its own next prediction, over transitions (T,)."""
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    learning_rates = iter(np.linspace(LEARNING_RATE, 0, round_count * UPDATES_PER_ROUND).tolist())
    for _ in trange(round_count, desc=f"fitting {name}", unit="round", disable=None):
        indices = np.random.randint(len(transitions.reward), size=(UPDATES_PER_ROUND, BATCH_SIZE))
        next_predictions = network.predict(transitions.next_obs[indices])
        targets = transitions.reward[indices] + transitions.discount[indices] * next_predictions
        for obs, target in zip(torch.as_tensor(transitions.obs[indices]), torch.as_tensor(targets), strict=True):
            optimizer.param_groups[0]["lr"] = next(learning_rates)
            optimizer.zero_grad()
            network.compute_loss(obs, target).backward()
            optimizer.step()


def compute_td_target(value_network: Network, transitions: NStepTransitions) -> np.ndarray:
    return transitions.reward + transitions.discount * value_network.predict(transitions.next_obs)


def fit_networks(experience: Experience, gamma: float, n_step: int, round_count: int) -> ReturnNetworks:
    # A new value network: the agent's critic has scaled rewards or an entropy bonus, and may not estimate a mean.
    networks = ReturnNetworks(experience.obs.shape[1])
    pretrain_value(networks.value, experience, gamma, round_count)
    transitions = experience.build_transitions(gamma, n_step)
    train_network(networks.value, transitions, round_count, "value")
    value = networks.value.predict(transitions.obs)
    target = compute_td_target(networks.value, transitions)

    direct = replace(transitions, reward=(target - value) ** 2, discount=transitions.discount**2)
    networks.direct.set_normalization(experience.obs, shift=0, scale=direct.reward.mean())
    networks.direct.ceiling.fill_(direct.reward.max() / (1 - gamma ** (2 * n_step)))  # the largest reward, repeated
    train_network(networks.direct, direct, round_count, "direct")

    # The paper's update for the second moment M, minus J^2 on both sides: the network then holds M - J^2, which
    # avoids catastrophic cancellation. Moments are taken about the median value, since their error grows with J.
    center = np.median(value)
    indirect = replace(direct, reward=(target - center) ** 2 - (value - center) ** 2)
    networks.indirect.set_normalization(experience.obs, shift=0, scale=indirect.reward.std())
    train_network(networks.indirect, indirect, round_count, "indirect")
    return networks


def pretrain_value(value_network: Network, experience: Experience, gamma: float, round_count: int) -> None:
    """Fits Monte Carlo returns, since TD from a random network is slow. The median reward follows a truncation."""
    episodic = experience.build_transitions(gamma, len(experience.reward))
    returns = episodic.reward + episodic.discount * np.median(experience.reward) / (1 - gamma)
    value_network.set_normalization(experience.obs, shift=returns.mean(), scale=returns.std() or np.abs(returns).mean())
    transitions = replace(episodic, reward=returns, discount=np.zeros_like(episodic.discount))
    train_network(value_network, transitions, round_count, "returns")


def refine_direct(networks: ReturnNetworks, pairs: NStepTransitions, round_count: int) -> None:
    """Fine-tunes on pairs (S, 2). The value of their common start state cancels in their TD errors' difference."""
    first_target, second_target = compute_td_target(networks.value, pairs).T
    transitions = NStepTransitions(
        obs=np.concatenate(pairs.obs),
        reward=np.repeat((first_target - second_target) ** 2 / 2, 2),
        discount=np.concatenate(pairs.discount) ** 2,
        next_obs=np.concatenate(pairs.next_obs),
    )
    if transitions.reward.mean() > networks.direct.ceiling.item():  # a rare event occurred only in the pairs
        networks.direct = PositiveNetwork(transitions.obs.shape[1])
        networks.direct.set_normalization(transitions.obs, shift=0, scale=transitions.reward.mean())
        networks.direct.ceiling.fill_(transitions.reward.max())
    train_network(networks.direct, transitions, round_count, "direct on pairs")
