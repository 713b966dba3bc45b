"""Flash attention with dropout, which gives and takes torch's random state. Operands are 4-D."""

import torch
from torch import Tensor

_aten = torch.ops.aten


def flash_dropout_forward(q: Tensor, k: Tensor, v: Tensor, p: float, causal: bool, scale: float | None) -> list[Tensor]:
    """The output, the log-sum-exp, and the two tensors of the random state."""
    results = _aten._scaled_dot_product_flash_attention.default(q, k, v, p, causal, scale=scale)
    return [results[0], results[1], results[6], results[7]]


def flash_dropout_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    p: float,
    causal: bool,
    seed: Tensor,
    offset: Tensor,
    scale: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    lengths = (None, None, q.shape[2], k.shape[2])
    return _aten._scaled_dot_product_flash_attention_backward.default(
        grad, q, k, v, out, lse, *lengths, p, causal, seed.view(torch.uint64), offset, scale=scale
    )
