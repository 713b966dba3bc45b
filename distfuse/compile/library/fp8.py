"""A matrix product of FP8 operands that have a scale for each row. Without FP8 hardware, float32 stands in."""

import torch
from torch import Tensor

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.ir import FP8, TensorType, Value
from distfuse.compile.library.table import LibraryOp, widened
from distfuse.compile.ops import same_shape
from distfuse.internals.torch_api import scaled_mm


def fp8_matmul(
    x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, *_unrounded: Tensor | None, kernels: bool
) -> tuple[Tensor]:
    """`x` times the transpose of `weight`, in bfloat16, whose range is that of the scales."""
    if not (x.is_cuda and kernels and len(x)):
        return _emulated(x, weight, x_scales, weight_scales)
    return (scaled_mm(x, weight.T, x_scales[:, None], weight_scales[None]),)


def _emulated(x: Tensor, weight: Tensor, x_scales: Tensor, weight_scales: Tensor, *_: Tensor | None) -> tuple[Tensor]:
    product = (x.to(x_scales.dtype) @ weight.to(x_scales.dtype).T) * x_scales[:, None] * weight_scales
    return (product.bfloat16() if x.dtype == FP8 else product,)


def _rounding_error(results: tuple[Tensor], *operands: Tensor) -> float:
    """Against the product of the last two operands, which are those from before their rounding."""
    exact = widened(operands[-2]) @ widened(operands[-1])
    return float((results[0] - exact).norm() / exact.norm().clamp(min=torch.finfo(exact.dtype).tiny))


def _check(x: Value, weight: Value, x_scales: Value, weight_scales: Value, *_: Value | None) -> None:
    sizes = (*x_scales.shape, x.shape[1], *weight_scales.shape, x.shape[1])
    if not same_shape((*x.shape, *weight.shape), sizes) or {x.dtype, weight.dtype} != {FP8}:
        raise InvalidGraph(f"{x} and {weight} are not FP8 rows of one length, scaled by {x_scales} and {weight_scales}")


FP8_MATMUL = LibraryOp(
    "Tensor x, Tensor weight, Tensor x_scales, Tensor weight_scales, Tensor? unrounded_x, Tensor? unrounded_weight",
    run=fp8_matmul,
    reference=_emulated,
    results=lambda x, weight, *_: [TensorType((x.shape[0], weight.shape[0]), torch.bfloat16)],
    check=_check,
    flops=lambda x, weight, *_: 2 * x.numel * weight.shape[0],
    intended_error=_rounding_error,
).register()
