"""Chooses the matmul kernels of compiled code on a CPU. docs/performance.md gives the gains."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match, PatternMatcherPass, register_graph_pattern

aten = torch.ops.aten
# With AVX-512, oneDNN's float32 matmul beats MKL's on AMD. With only AVX2, it is slower.
USE_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()
MIN_ONEDNN_SIZE = 2**21  # multiplications in one matmul, from which oneDNN repays its overhead
MAX_FUSED_DIMENSION = 4  # up to which a fused loop beats a library call, as in the critics' last layer


@torch.library.custom_op("ggd_td::onednn_matmul", mutates_args=())
def onednn_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, for one pair of matrices or a batch of them."""
    if a.ndim == 2:
        return onednn_linear(a, b)
    outputs = a.new_empty(*a.shape[:-1], b.shape[-1])
    for output, x, y in zip(outputs, a, b, strict=True):
        output.copy_(onednn_linear(x, y))  # at once, while it is in the cache
    return outputs


@onednn_matmul.register_fake
def _(a: Tensor, b: Tensor) -> Tensor:
    return a.new_empty(*a.shape[:-1], b.shape[-1])


def onednn_linear(a: Tensor, b: Tensor) -> Tensor:
    weight = b.T if b.is_contiguous() else b.T.contiguous()  # with gaps between rows, oneDNN takes a slow path
    return torch.ops.mkldnn._linear_pointwise.default(a, weight, None, "none", [], "")


def broadcast_matmul(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, in a form that the compiler fuses with the operations before and after it."""
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def choose_matmul(a: Tensor, b: Tensor) -> Callable | None:
    """None leaves torch's own operation."""
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    if a.device.type != "cpu":
        return None
    if a.dtype == torch.float32 and (min(rows, inner) <= MAX_FUSED_DIMENSION or columns == 1):
        return broadcast_matmul
    if a.dtype == torch.float32 and USE_ONEDNN and rows * inner * columns >= MIN_ONEDNN_SIZE:
        return lambda a, b: onednn_matmul(a.contiguous(), b)  # the compiler transposes faster than torch
    return torch.matmul if a.ndim == 3 else None


PATTERNS = PatternMatcherPass()


@register_graph_pattern(CallFunctionVarArgs([aten.mm.default, aten.bmm.default]), pass_dict=PATTERNS)
def rewrite_matmul(match: Match, a: Any, b: Any) -> None:
    matmul = choose_matmul(a.meta["val"], b.meta["val"])
    if matmul not in (None, torch.matmul):
        match.replace_by_example(lambda a, b: matmul(a, b), [a, b])


@register_graph_pattern(CallFunctionVarArgs([aten.addmm.default, aten.baddbmm.default]), pass_dict=PATTERNS)
def rewrite_linear(match: Match, bias: Any, a: Any, b: Any, **factors: float) -> None:
    """Split from the matmul, the bias is added in one pass with the activation."""
    matmul = choose_matmul(a.meta["val"], b.meta["val"])
    if matmul and not factors:
        match.replace_by_example(lambda bias, a, b: matmul(a, b) + bias, [bias, a, b])


class MatmulPass(CustomGraphPass):
    def __call__(self, graph: torch.fx.Graph) -> None:
        PATTERNS.apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((__file__,)) + bytes([USE_ONEDNN])  # the key of torch's cache of compiled graphs


def get_compiler_options() -> dict[str, Any]:
    return {"post_grad_custom_post_pass": MatmulPass(), "size_asserts": False}
