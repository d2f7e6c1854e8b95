"""Records an episode, and writes it as an MP4 or a GIF at the environment's frame rate."""

import math
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
from PIL import Image

from ggd_td.errors import require
from ggd_td.storage.atomic import create_atomic

DEFAULT_FPS = 30  # for an environment with no render_fps
MAX_GIF_FPS = 30  # browsers show a delay under 20 ms as 100 ms, and every frame adds to the file size


def select_tracking_camera(env: Any) -> None:
    """For a MuJoCo model that has one. Gymnasium 1.4's default camera is static, so the agent leaves the frame."""
    if renderer := getattr(env.unwrapped, "mujoco_renderer", None):
        names = [renderer.model.camera(index).name for index in range(renderer.model.ncam)]
        if "track" in names:
            renderer.camera_id = names.index("track")


class VideoRecorder(gym.Wrapper):
    """Keeps the frames of one episode, from its reset to its last step."""

    def __init__(self, env: gym.Env, file: Path) -> None:
        super().__init__(env)
        self.file = file
        self.is_gif = file.suffix.lower() == ".gif"
        self.fps = env.metadata.get("render_fps") or DEFAULT_FPS
        self.stride = math.ceil(self.fps / MAX_GIF_FPS) if self.is_gif else 1
        self.step_count = 0
        self.max_pixel_value = 0.0
        self.compressed_frames: dict[int, bytes] = {}  # by step. Uncompressed, an episode of Hopper takes 700 MB
        self.shape: tuple[int, ...] = ()
        self.dtype = np.dtype(np.uint8)

    def reset(self, **kwargs: Any) -> Any:
        result = self.env.reset(**kwargs)
        self.capture_frame()
        return result

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.step_count += 1
        if self.step_count % self.stride == 0:
            self.capture_frame()
        return result

    def capture_frame(self) -> None:
        frame: Any = np.atleast_3d(self.env.render())
        is_image = frame.dtype.kind in "biuf" and frame.ndim == 3 and frame.shape[2] in (1, 3, 4)
        require(is_image, f"render() returned {frame.dtype} {frame.shape}, not an image (height, width, 3)")
        if not self.compressed_frames:
            self.shape, self.dtype = frame.shape, frame.dtype
        require(frame.shape == self.shape, f"render() changed the frame's shape from {self.shape} to {frame.shape}")
        self.max_pixel_value = max(self.max_pixel_value, float(frame.max()))
        self.compressed_frames[self.step_count] = zlib.compress(frame.astype(self.dtype).tobytes(), 1)

    def capture_last_frame(self) -> None:
        """The stride may have skipped the episode's last step."""
        if self.step_count not in self.compressed_frames:
            self.capture_frame()

    def iterate_frames(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each recorded step, and its frame (height, width, 3) in uint8."""
        # The range is inferred from the whole video, since a single frame may be dark.
        scale = 255.0 if self.dtype.kind in "bf" and self.max_pixel_value < 2 else 1.0
        for step, compressed in self.compressed_frames.items():
            frame = np.frombuffer(zlib.decompress(compressed), self.dtype).reshape(self.shape)[..., :3]
            if self.dtype != np.uint8:
                frame = np.nan_to_num(frame * scale).clip(0, 255).round().astype(np.uint8)
            yield step, np.ascontiguousarray(np.broadcast_to(frame, (*self.shape[:2], 3)))

    def write_frames(self, frames: Iterable[np.ndarray]) -> None:
        """`frames` has one image for each item of iterate_frames()."""
        with create_atomic(self.file) as temporary_path:
            if self.is_gif:
                first, *rest = (Image.fromarray(frame).quantize() for frame in frames)
                delays = self.compute_gif_delays()
                first.save(temporary_path, save_all=True, append_images=rest, duration=delays, loop=0)
            else:
                writer: Any = imageio.get_writer(temporary_path, fps=self.fps, macro_block_size=2)
                with writer:
                    for frame in frames:
                        writer.append_data(frame)

    def compute_gif_delays(self) -> list[int]:
        """In milliseconds. A GIF stores centiseconds; rounding the timestamps keeps the error from accumulating."""
        steps = np.array([*self.compressed_frames, self.step_count + 1])
        centiseconds = np.round(100 * steps / self.fps).astype(int)
        return (10 * np.diff(centiseconds).clip(min=2)).tolist()
