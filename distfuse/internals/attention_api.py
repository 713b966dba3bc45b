"""The kernels behind `F.scaled_dot_product_attention`, which give and take the log-sum-exp that it hides.

Tensors are [batch, heads, length, size], and `lse` is [batch, heads, queries]. There is no dropout, so the random
state that the backward ops take is never read.
"""

import math

import torch
from torch import Tensor

_aten = torch.ops.aten

Forward = tuple[Tensor, Tensor]
Backward = tuple[Tensor, Tensor, Tensor]


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Forward:
    out, lse, *_ = _aten._scaled_dot_product_cudnn_attention.default(q, k, v, None, True, 0.0, causal, scale=scale)
    return out, lse.view(q.shape[:3])


def cudnn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Backward:
    """torch caches cuDNN's plans by the strides of q, k and v alone, so those of `grad` and `out` must never vary."""
    unused = q.new_empty((), dtype=torch.int64)
    lengths = (None, None, q.shape[2], k.shape[2])
    return _aten._scaled_dot_product_cudnn_attention_backward.default(
        grad, q, k, v, out, lse.unsqueeze(3), unused, unused, None, *lengths, 0.0, causal, scale=scale
    )


def flash_forward(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Forward:
    """Its causal mask ends at the bottom right, which is torch's only for as many keys as queries."""
    return _aten._scaled_dot_product_flash_attention.default(q, k, v, 0.0, causal, scale=scale)[:2]


def flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, causal: bool, scale: float
) -> Backward:
    unused = q.new_empty(2, dtype=torch.uint64)
    lengths = (None, None, q.shape[2], k.shape[2])
    return _aten._scaled_dot_product_flash_attention_backward.default(
        grad, q, k, v, out, lse, *lengths, 0.0, causal, unused, unused, scale=scale
    )


def efficient_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Forward:
    """Takes no grouped heads, and a `bias` of full shape with aligned rows."""
    out, lse, *_ = _aten._scaled_dot_product_efficient_attention.default(q, k, v, bias, True, 0.0, causal, scale=scale)
    return out, lse[:, :, : q.shape[2]]


def efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Backward:
    lse = torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=math.inf)  # As its forward leaves it.
    unused = torch.empty((), dtype=torch.int64, device="cpu")
    return _aten._scaled_dot_product_efficient_attention_backward.default(
        grad, q, k, v, bias, out, lse, unused, unused, 0.0, [True, True, True, False], causal, scale=scale
    )[:3]


def cpu_forward(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float) -> Forward:
    return _aten._scaled_dot_product_flash_attention_for_cpu.default(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)


def cpu_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    bias: Tensor | None,
    causal: bool,
    scale: float,
) -> Backward:
    return _aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
        grad, q, k, v, out, lse, 0.0, causal, attn_mask=bias, scale=scale
    )
