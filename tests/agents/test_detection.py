import gymnasium as gym
import numpy as np
import pytest
from helpers import train
from scipy import stats

import ppo_ggd_biev
from ggd_td.agents import detection
from ggd_td.errors import InputError


def test_auroc_matches_mann_whitney_with_ties_and_unequal_groups():
    rng = np.random.default_rng(0)
    groups = [(rng.integers(1, 6, size), rng.integers(5, size=30)) for size in range(20)]
    positives, negatives = map(np.concatenate, zip(*groups, strict=True))
    auroc, low, high = detection.compute_auroc(groups)
    assert auroc == pytest.approx(stats.mannwhitneyu(positives, negatives).statistic / positives.size / negatives.size)
    assert low < auroc < high
    repeated = [(a.repeat(9), b.repeat(9)) for a, b in groups]
    assert detection.compute_auroc(repeated) == pytest.approx((auroc, low, high))


@pytest.mark.parametrize(("terminated", "expected_positives"), [(True, list(range(3, 13))), (False, [])])
def test_positives_are_last_ten_states_before_termination(terminated, expected_positives):
    episode = detection.Episode({"value": np.arange(13)}, 0, 13, terminated)
    positives, negatives = detection.split_by_termination(episode, "value")
    assert positives.tolist() == expected_positives
    assert negatives.tolist() == [0, 1, 2]


def test_each_perturbation_gives_distinct_trajectory():
    final_observations = set()
    for factors in [{}, *detection.PERTURBATIONS.values()]:
        env = gym.make("Hopper-v5")
        detection.perturb_physics(env, factors)
        env.reset(seed=0)
        final_observations.add([env.step(np.full(3, -0.2))[0] for _ in range(30)][-1].round(4).tobytes())
    assert len(final_observations) == 1 + len(detection.PERTURBATIONS)


def test_identity_perturbation_has_auroc_of_one_half(monkeypatch, capsys):
    monkeypatch.setattr(detection, "PERTURBATIONS", {"identity": {"body_mass": 1}})
    detection.measure_detection(detection.Args(train(ppo_ggd_biev, env="Hopper-v4"), episodes=2))
    *lines, identity_row, termination_row = capsys.readouterr().out.splitlines()
    assert "Hopper-v4, the agent from step 64" in lines
    assert identity_row.count("0.50 (0.50 to 0.50)") == 3
    assert "4 of 4" in termination_row


@pytest.mark.parametrize(
    ("episodes", "message"), [(2, "not a MuJoCo environment"), (1, "--episodes"), (10**12, "--episodes")]
)
def test_invalid_input_is_rejected(episodes, message):
    with pytest.raises(InputError, match=message):
        detection.measure_detection(detection.Args(train(ppo_ggd_biev), episodes))
