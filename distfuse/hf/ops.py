"""The torch ops of transformers, entered by name into the compiler's tables."""

from typing import Any

import torch
from torch import Tensor

from distfuse.capture.patterns.experts import GROUPED_PRODUCTS, through_experts
from distfuse.compile.verifying.evaluating import CALL_REFERENCES, grouped_mm
from distfuse.hf.four_bits import lower_bitsandbytes


class _GradientOfRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routed: Tensor) -> Tensor:
        ctx.save_for_backward(routed)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0], grad, 0), None


def zeros_after_experts(x: Tensor, weights: Tensor, ends: Tensor, *adapting: Any) -> Tensor:
    """torch leaves the rows behind the last group undefined. transformers gives zeros for them, both ways."""
    routed = torch.arange(x.shape[0], device=x.device)[:, None] < ends[-1]
    return torch.where(routed, through_experts(_GradientOfRows.apply(x, routed), weights, ends.int(), *adapting), 0)


def register_ops() -> None:
    lower_bitsandbytes()
    # transformers calls this for the dtypes in which torch cannot trace its own grouped product.
    GROUPED_PRODUCTS["transformers.grouped_mm_fallback"] = zeros_after_experts
    CALL_REFERENCES["transformers.grouped_mm_fallback.default"] = grouped_mm
    CALL_REFERENCES["transformers.grouped_mm_fallback_backward.default"] = lambda x, weights, ends, grad: [
        *grouped_mm(grad, weights.mT, ends),
        *grouped_mm(x.T, grad, ends),
    ]
