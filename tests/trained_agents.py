"""Briefly trained agents for every kind of action and observation space."""

from helpers import train

import dqn_ggd_biev
import ggd_td
import ppo_continuous
import ppo_discrete_noisy
import sac_ggd_biev

SPACE_CASES = [  # a script, and keys of toy_envs.ACTION_SPACES and toy_envs.OBSERVATION_SPACES
    (sac_ggd_biev, "lopsided", "dict"),
    (sac_ggd_biev, "matrix", "image"),
    (sac_ggd_biev, "scalar", "scalar"),
    (sac_ggd_biev, "integer", "offset"),
    (sac_ggd_biev, "pinned", "scalar"),
    (ppo_continuous, "unbounded", "image"),
    (ppo_continuous, "huge", "scalar"),
    (ppo_discrete_noisy, "multi", "dict"),
    (dqn_ggd_biev, "offset", "image"),
    (dqn_ggd_biev, "binary", "offset"),
]


def train_on_spaces(script, actions, observations):
    """The run directory, its agent, and seven observations."""
    run = train(script, env="Spaces", actions=actions, observations=observations)
    agent = ggd_td.load(run)
    agent.observation_space.seed(0)
    return run, agent, [agent.observation_space.sample() for _ in range(7)]
