"""Writes a policy as a file that runs without this project."""

import logging
from pathlib import Path

import torch
from torch import Tensor, nn

from ggd_td.agents.trained import TrainedAgent
from ggd_td.errors import InputError
from ggd_td.storage.atomic import create_atomic


class ExportedPolicy(nn.Module):
    def __init__(self, agent: TrainedAgent) -> None:
        super().__init__()
        self.agent = agent.module
        self.action_map = agent.action_map

    def forward(self, obs: Tensor) -> Tensor:
        """Flat, unnormalized observations (B, O) -> the environment's actions (B, ...)."""
        return self.action_map(self.agent(obs))


def export_policy(agent: TrainedAgent, file: Path) -> None:
    """As ONNX, or as torch.export's .pt2, according to the suffix of `file`."""
    policy = ExportedPolicy(agent).eval().requires_grad_(False)
    example = (torch.zeros(2, *agent.flat_env.observation_space.shape),)  # torch treats a batch size of 1 as static
    program = torch.export.export(policy, example, dynamic_shapes=({0: torch.export.Dim("batch")},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the user's paths, and the file may be shared
    with create_atomic(file) as temporary_path:
        if file.suffix.lower() == ".pt2":
            torch.export.save(program, temporary_path)
        else:
            save_onnx(program, temporary_path)


def save_onnx(program: torch.export.ExportedProgram, file: Path) -> None:
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    logger.addFilter(is_unrelated_to_torchvision)
    try:
        torch.onnx.export(
            program,
            f=file,
            output_names=["action"],
            dynamic_shapes=({0: "batch"},),  # the program keeps only a generated name for the axis
            external_data=False,
            verbose=False,
        )
    except ImportError as error:
        command = 'uv sync --inexact --extra onnx (or pip install -e ".[onnx]")'
        raise InputError(f"{error}. ONNX export needs the onnx extra: in the clone, run {command}") from error
    finally:
        logger.removeFilter(is_unrelated_to_torchvision)


def is_unrelated_to_torchvision(record: logging.LogRecord) -> bool:
    """Without torchvision, the exporter warns about each of its operators, even if the model uses none."""
    return "torchvision is not installed" not in record.getMessage()
