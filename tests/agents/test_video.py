import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import ROOT, train
from PIL import Image, ImageSequence

import dqn_ggd_biev
import ppo_ggd_biev
from ggd_td.agents.evaluation import Args, evaluate_run
from ggd_td.agents.plots import AnimatedPlot
from ggd_td.agents.uncertainty import Uncertainty
from ggd_td.errors import InputError


@pytest.fixture
def run():
    return train(dqn_ggd_biev, "--eval-cutoff 200", "agent_envs:BrightnessRamp-v0")


def read_gif(file):
    """The frames, and their delays in milliseconds."""
    with Image.open(file) as gif:
        frames = [(np.array(frame.convert("RGB")), frame.info["duration"]) for frame in ImageSequence.Iterator(gif)]
    return map(np.array, zip(*frames, strict=True))


@pytest.mark.parametrize(
    "frame_format",
    [
        {},
        {"dtype": "float32", "white": 1},
        {"dtype": "float64"},
        {"dtype": "int64"},
        {"shape": [16, 16]},
        {"shape": [16, 16, 4]},
    ],
)
def test_every_frame_is_recorded(run, frame_format):
    for file in ("a.gif", "a.mp4"):
        evaluate_run(Args(run, video=Path(file), env_kwargs=frame_format))
    for frames in (next(read_gif("a.gif")), imageio.mimread("a.mp4")):
        assert np.mean(frames, (1, 2, 3)) == pytest.approx([0, 85, 170, 255], abs=2)


@pytest.mark.parametrize("fps", [4, 30, 50, 125])
def test_video_duration_matches_episode(run, fps):
    for file in ("a.gif", "a.mp4"):
        evaluate_run(Args(run, video=Path(file), env_kwargs={"fps": fps, "steps": 123}))
    frames, delays = read_gif("a.gif")
    assert delays.min() >= 20  # browsers lengthen any shorter delay
    assert delays.sum() == pytest.approx(1000 * 124 / fps, abs=20)
    assert frames[-1].min() == 255
    with imageio.get_reader("a.mp4") as reader:
        assert reader.get_meta_data()["duration"] == pytest.approx(124 / fps, abs=0.02)


def test_last_frame_is_recorded_at_eval_cutoff(run):
    evaluate_run(Args(run, video=Path("a.gif"), env_kwargs={"fps": 90, "steps": 255}))
    assert next(read_gif("a.gif"))[-1].mean() == 200


def test_invalid_frame_is_rejected_and_existing_file_is_kept(run):
    Path("a.gif").write_text("existing")
    with pytest.raises(InputError, match="not an image"):
        evaluate_run(Args(run, video=Path("a.gif"), env_kwargs={"shape": [3, 16, 16]}))
    assert Path("a.gif").read_text() == "existing"


def test_cartpole_is_recorded_as_gif():
    [length] = evaluate_run(Args(train(dqn_ggd_biev, env="CartPole-v1"), video=Path("pole.gif")))
    assert 1 < len(imageio.mimread("pole.gif")) <= length


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_mujoco_is_recorded_without_display():
    run = train(ppo_ggd_biev, env="Hopper-v4", max_episode_steps=3, width=96, height=64)
    environ = {name: value for name, value in os.environ.items() if name not in ("DISPLAY", "MUJOCO_GL")}
    subprocess.run([sys.executable, ROOT / "evaluate.py", run, "--video", "videos/a b.mp4"], env=environ, check=True)
    frames = imageio.mimread("videos/a b.mp4")
    assert np.shape(frames) == (4, 64, 96, 3)
    assert np.std(frames) > 10


@pytest.mark.parametrize(("camera_kwargs", "is_visible"), [({}, True), ({"camera_id": -1}, False)])
def test_tracking_camera_is_default_for_mujoco(camera_kwargs, is_visible):
    """The hopper starts 10 m from the origin. It is the only red object in the scene."""
    model = Path(gym.__file__).parent / "envs/mujoco/assets/hopper.xml"
    Path("offset.xml").write_text(model.read_text().replace('name="torso" pos="0 ', 'name="torso" pos="10 '))
    env_kwargs = {"max_episode_steps": 1, "width": 96, "height": 64} | camera_kwargs
    run = train(ppo_ggd_biev, env="Hopper-v5", xml_file="./offset.xml", **env_kwargs)
    subprocess.run([sys.executable, ROOT / "evaluate.py", run, "--video", "offset.gif"], check=True)
    red, green = np.moveaxis(imageio.imread("offset.gif").astype(int), -1, 0)[:2]
    assert (red > green + 20).any() == is_visible


def test_uncertainty_plot_is_saved_and_appended_to_frames(run):
    evaluate_run(Args(run, video=Path("a.gif"), uncertainty=True, out=Path("plots")))
    assert imageio.imread("plots/uncertainty.png").std() > 0
    frames, _ = read_gif("a.gif")
    assert frames.shape == (4, 240, 560, 3)
    assert frames[:, :, :240].mean((1, 2, 3)) == pytest.approx([0, 85, 170, 255], abs=4)
    darkness = (255 - frames[:3, :, 240:]).sum((1, 2, 3))
    assert darkness[0] < darkness[1] < darkness[2]


def test_animated_plot_shows_peak_at_its_step():
    plot = AnimatedPlot(Uncertainty(np.eye(40)[25], None, None), 240)
    changes = [np.abs(plot.render_step(step).astype(int) - plot.render_step(step - 1)).sum() for step in range(1, 40)]
    assert 1 + np.argmax(changes) == 25
