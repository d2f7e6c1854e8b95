"""The replay buffer, and SAC's n-step windows against a loop."""

import numpy as np
import pytest
import torch
from helpers import SAC, make_agent, parametrize_scripts, read_checkpoint, train

import dqn_ggd_biev
import sac_ggd_biev
from ggd_td.storage.buffers import get_buffer_state

GAMMA = 0.5


def compute_windows(steps, n_step):
    """Each step is (obs, action, reward, next_obs, terminated, truncated), all (N,). Returns T * N rows of a Batch."""
    rows = []
    for start, (obs, action, *_) in enumerate(steps):
        for env in range(len(obs)):
            reward_sum, discount = 0.0, 1.0
            for _, _, reward, next_obs, terminated, truncated in steps[start : start + n_step]:
                reward_sum += discount * reward[env]
                discount *= GAMMA
                row = [obs[env], action[env], reward_sum, next_obs[env], terminated[env], discount]
                if terminated[env] or truncated[env]:
                    break
            rows.append(row)
    return rows


def wrap_rows(rows, capacity):
    """The contents of a ring buffer after `rows` were added in order."""
    return list({index % capacity: row for index, row in enumerate(rows)}.values())


@parametrize_scripts(SAC)
@pytest.mark.parametrize("n_step", [1, 2, 4])
@pytest.mark.parametrize(("num_envs", "buffer_size"), [(1, 1000), (3, 1000), (1, 4), (3, 12), (3, 17)])
def test_n_step_windows_match_loop_after_every_step(script, n_step, num_envs, buffer_size):
    flags = f"--n-step {n_step} --num-envs {num_envs} --buffer-size {buffer_size} --gamma {GAMMA}"
    agent = make_agent(script, f"{flags} --total-timesteps 1000")
    buffer, rng = script.ReplayBuffer(agent.args, agent), np.random.default_rng(0)
    steps, episode_steps = [], np.zeros(num_envs, int)
    for _ in range(60):
        terminated, truncated = rng.random((2, num_envs)) < 0.12
        steps.append((*rng.normal(size=(4, num_envs)), terminated, truncated))
        buffer.add(*steps[-1][:5], episode_steps=episode_steps)
        episode_steps = np.where(terminated | truncated, 0, episode_steps + 1)
        expected = wrap_rows(compute_windows(steps, n_step), buffer_size)
        np.testing.assert_allclose(buffer.rows[: buffer.added], expected, atol=1e-6)


class StepRecorder:
    """Records what SAC's train adds to its buffer. A Clock truncates its episode when the observation reaches 3."""

    def __init__(self, monkeypatch):
        self.steps, add = [], sac_ggd_biev.ReplayBuffer.add

        def record_and_add(buffer, *transitions, episode_steps):
            columns = [x.flatten() for x in transitions]
            self.steps.append((*columns, columns[3] == 3))
            add(buffer, *transitions, episode_steps=episode_steps)

        monkeypatch.setattr(sac_ggd_biev.ReplayBuffer, "add", record_and_add)


@pytest.mark.parametrize("buffer_size", [1000, 51])
@pytest.mark.parametrize("n_step", [2, 3])
def test_n_step_windows_stop_at_episode_ends_and_at_resume(n_step, buffer_size, monkeypatch):
    """The first run stops two steps into an episode of three."""
    recorder, expected = StepRecorder(monkeypatch), []
    flags = f"--run-dir run --n-step {n_step} --num-envs 2 --gamma {GAMMA} --buffer-size {buffer_size}"
    for total in (64, 84):
        run = train(sac_ggd_biev, f"{flags} --total-timesteps {total}")
        expected += compute_windows(recorder.steps, n_step)
        recorder.steps.clear()
    assert len(expected) == 84
    np.testing.assert_allclose(read_checkpoint(run)["buffer"]["rows"], wrap_rows(expected, buffer_size))


@parametrize_scripts(SAC)
def test_td_target_uses_discount_of_each_window(script):
    agent = make_agent(script, "--n-step 3 --ent-coef 0 --no-autotune")
    agent.target_critic.net[-1].weight.zero_()
    agent.target_critic.net[-1].bias.fill_(8)
    zeros, discount = torch.zeros(3, 1), torch.tensor([[0.5], [0.25], [0.125]])
    target = agent.td_target(script.Batch(zeros, zeros, zeros + 1, zeros, zeros, discount))
    assert target.tolist() == [[5, 3, 2]] * 5


@parametrize_scripts(["sac_ggd_biev", "dqn_ggd_biev"])
def test_buffer_wraps_and_samples_and_saves_only_filled_rows(script):
    agent = make_agent(script, "--buffer-size 5")
    buffer = script.ReplayBuffer(agent.args, agent)

    def add_rows(*values):
        options = {} if script is dqn_ggd_biev else {"episode_steps": np.zeros(len(values), int)}
        buffer.add(*[np.array(values)] * 5, **options)

    add_rows(1, 2)
    assert get_buffer_state(buffer)["rows"].untyped_storage().nbytes() == 2 * len(script.Batch._fields) * 4
    assert set(buffer.sample(200).obs.flatten().tolist()) == {1, 2}
    for values in ((3, 4), (5, 6), (7,)):
        add_rows(*values)
    assert buffer.rows[:, 0].tolist() == [6, 7, 3, 4, 5]
    assert set(buffer.sample(200).obs.flatten().tolist()) == {3, 4, 5, 6, 7}
