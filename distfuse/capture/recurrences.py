"""The recurrent layers' library ops as differentiable functions, which Dynamo takes whole. They also run eagerly."""

from typing import Any

import torch
from torch import Tensor

from distfuse.compile.library.convolution import CAUSAL_CONVOLUTION
from distfuse.compile.library.delta_rule import DELTA_RULE, DELTA_RULE_BACKWARD
from distfuse.compile.library.table import LibraryOp, widened
from distfuse.compile.target import target_for


def _call(op: LibraryOp, *operands: Any, **options: Any) -> list[Tensor]:
    if type(operands[0]) is not Tensor:  # It is being traced.
        return getattr(torch.ops.distfuse, op.name)(*operands, **options)
    dense = (x.contiguous() if x is not None and x.dim() < 4 else x for x in operands)
    kernels = target_for(operands[0].device).executor != "reference"
    return [x for x in op.run(*dense, **options, kernels=kernels) if x is not None]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, segments: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, taps, segments)
        return _call(CAUSAL_CONVOLUTION, x, taps, segments, reverse=False)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, taps, segments), of_x, of_taps = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            (of_x,) = _call(CAUSAL_CONVOLUTION, grad, taps, segments, reverse=True)
        if ctx.needs_input_grad[1]:  # A single tap of 1 shifts the tokens.
            numbers = torch.arange(len(taps), device=x.device)[:, None].expand(taps.shape)
            singles = ((numbers == tap).to(taps.dtype) for tap in range(len(taps)))
            shifted = (_call(CAUSAL_CONVOLUTION, x, single, segments, reverse=False)[0] for single in singles)
            of_taps = torch.stack([(widened(grad) * each).sum((0, 1)) for each in shifted]).to(taps.dtype)
        return of_x, of_taps, None


@torch.compiler.allow_in_graph
def causal_convolution(x: Tensor, taps: Tensor, segments: Tensor | None) -> Tensor:
    """As `compile/library/convolution.py` defines it."""
    return _Convolution.apply(x, taps, segments)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, final: bool, *operands: Any) -> tuple[Tensor, ...]:
        ctx.save_for_backward(*operands)
        return tuple(_call(DELTA_RULE, *operands, final=final))

    @staticmethod
    def backward(ctx: Any, grad: Tensor, d_final: Tensor | None = None) -> tuple[Tensor | None, ...]:
        return (None, *_call(DELTA_RULE_BACKWARD, grad, d_final, *ctx.saved_tensors), None)[:7]


@torch.compiler.allow_in_graph
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, initial: Tensor | None, final: bool
) -> tuple[Tensor, ...]:
    """As `compile/library/delta_rule.py` defines it."""
    return _DeltaRule.apply(final, q, k, v, log_decay, beta, initial)
