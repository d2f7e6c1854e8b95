import pytest
from variance_helpers import run_tool

AGENT_COUNT_FLAGS = ("steps", "rounds", "episodes", "states", "rollouts", "num-envs")


@pytest.mark.parametrize(
    ("command_line", "cause"),
    [
        ("chain --lam 1.5", "--lam must be from 0 to 1"),
        ("chain --lam nan", "--lam must be from 0 to 1"),
        ("chain --runs 0", "--runs must be from 1"),
        ("random-walk --kappa-bar -1", "--kappa-bar must be"),
        ("random-walk --alpha 1 --steps 5000", "diverged"),
        ("agent --run-dir nowhere", "nowhere holds no run"),
        ("agent --run-dir nowhere --rollouts 1", "--rollouts must be from 2"),
        ("agent --run-dir nowhere --episodes 0", "--episodes must be from 1"),
        ("agent --run-dir nowhere --num-envs 0", "--num-envs must be from 1 to 1024"),
        ("chain --episodes 1e12", "--episodes must be from 1"),
        ("chain --runs 1e300", "--runs must be from 1"),
        ("chain --episodes 1e7 --runs 1000", "--episodes times --runs must be"),
        ("chain --episodes 2.5", "--episodes must be an integer, not '2.5'"),
        ("chain --seed -1", "--seed must be from 0"),
        ("random-walk --runs 1e12", "--runs must be from 1"),
        ("random-walk --steps 1e9 --runs 1e5", "--steps times --runs must be"),
        ("random-walk --steps many", "--steps must be an integer, not 'many'"),
        ("random-walk --steps inf", "--steps must be an integer"),
        *((f"agent --run-dir nowhere --{name} 1e12", f"--{name} must be from") for name in AGENT_COUNT_FLAGS),
        *((f"agent --run-dir nowhere --{name} nan", f"--{name} must be an integer") for name in AGENT_COUNT_FLAGS),
        ("agent --run-dir nowhere --states 1e4 --rollouts 1e6", "--states times --rollouts must be"),
    ],
)
def test_invalid_input_gives_one_line_error(command_line, cause, monkeypatch):
    with pytest.raises(SystemExit, match=cause) as exit_info:
        run_tool(monkeypatch, command_line)
    assert len(exit_info.value.code.splitlines()) == 1
    assert len(exit_info.value.code) < 200
