"""A linear head and its cross-entropy become one op, which never holds all the logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import example, is_plain, is_pure_between, is_used_elsewhere, name_of, replace
from distfuse.capture.patterns.scoring import (
    Scoring,
    keeps_precision,
    read_loss,
    shaping_of,
    slices_of,
    with_constant_settings,
)
from distfuse.compile.library.cross_entropy import reduced, targets_of

STAY_APART = "the head and its loss stay apart"


class _HeadLoss(torch.autograd.Function):
    """Forward also computes the gradients of the summed loss, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        class_weight: Tensor | None,
        reduction: str,
        options: dict[str, Any],
        wanted: tuple[bool, bool, bool],
    ) -> Tensor:
        # A head's gradient mixes the tokens, so it can be made ahead only if they will all be weighted alike.
        ahead = (wanted[0], *(needed and reduction != "none" for needed in wanted[1:]))
        operands = hidden, weight, bias, labels, class_weight
        flags = dict(zip(("hidden_grad", "weight_grad", "bias_grad"), ahead))
        losses, *gradients = torch.ops.distfuse.linear_cross_entropy(*operands, **options, **flags)
        scored, _, shares, _ = targets_of(labels, class_weight, options["ignore_index"])
        count = shares.sum()
        ctx.save_for_backward(*operands, scored, count, *gradients)
        ctx.reduction, ctx.options, ctx.wanted = reduction, options, wanted
        return reduced(losses, count, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, (scored, count, *gradients) = ctx.saved_tensors[:5], ctx.saved_tensors[5:]
        factor = grad / count if ctx.reduction == "mean" else grad
        # An ignored token has no gradient, even when the factor is infinite.
        per_token = torch.where(scored, factor, 0)
        scaled = [gradients.pop(0).float() * per_token[:, None]] if ctx.wanted[0] else []
        if ctx.reduction != "none":
            scaled += [gradient * torch.where(scored.any(), factor, 0) for gradient in gradients]
        elif any(ctx.wanted[1:]):
            flags = dict(zip(("weight_grad", "bias_grad"), ctx.wanted[1:]))
            scaled += torch.ops.distfuse.linear_cross_entropy_weight_grads(per_token, *operands, **ctx.options, **flags)
        return *(scaled.pop(0).to(x.dtype) if needed else None for x, needed in zip(operands, ctx.wanted)), *[None] * 5


def head_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    transposed: bool,
    slices: list[tuple[Any, ...]],
    dtypes: tuple[torch.dtype, torch.dtype],
    reduction: str,
    options: dict[str, Any],
) -> Tensor:
    """`slices` pick tokens, one after the other. `dtypes` are those of the logits and of the loss."""
    for index in slices:
        hidden = hidden[tuple(index)]
    head = [hidden.flatten(0, -2), weight.t() if transposed else weight, bias]
    head = [None if x is None else x.to(dtypes[0]) for x in head]
    wanted = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in head)
    class_weight = None if class_weight is None else class_weight.float()
    labels, options = with_constant_settings(labels, options)
    loss = _HeadLoss.apply(*head, labels.flatten(), class_weight, reduction, options, wanted).to(dtypes[1])
    return loss.reshape(labels.shape) if reduction == "none" else loss


def fuse_head_and_loss(node: fx.Node, notes: list[str]) -> None:
    if not isinstance(loss := read_loss(node), Scoring):
        return  # `fuse_cross_entropy` says why.
    chain, head = loss.chain, loss.chain[-1]
    if name_of(head) in ("mul", "div") and any(isinstance(example(x), torch.SymFloat) for x in head.args):
        notes.append("a loss holds all its logits, as they are scaled by a number that changes between calls")
    terms = head.all_input_nodes if name_of(head) == "add" else []
    if any(name_of(x) == "linear" for term in terms for x in (term, *term.all_input_nodes)):
        notes.append(f"{STAY_APART}, as something is added to the logits, such as those of an adapter")
    if name_of(head) not in ("linear", "matmul") or head.kwargs.keys() - {"bias"}:
        return
    hidden, weight, bias = (*head.args, head.kwargs.get("bias"))[:3]
    slices, shaping = slices_of(chain), shaping_of(chain)
    reason = _obstacle(node, chain, example(hidden), example(weight), example(bias))
    if reason or slices is None or shaping is None:
        notes.append(f"{STAY_APART}, as {reason or 'the logits are changed in an unknown way'}")
        return
    options = loss.options | {"smoothing": float(loss.options["smoothing"]), **shaping}
    dtypes = example(head).dtype, example(node).dtype
    operands = hidden, weight, bias, loss.labels, loss.class_weight
    replace(node, head_loss, [*operands, name_of(head) == "matmul", slices, dtypes, loss.reduction, options], chain)


def _obstacle(loss: fx.Node, chain: list[fx.Node], hidden: Tensor, weight: Tensor, bias: Any) -> str | None:
    if is_used_elsewhere(chain, loss):
        return "the logits are used elsewhere too"
    if weight.dim() != 2 or hidden.dim() < 2 or (bias is not None and bias.shape != example(chain[-1]).shape[-1:]):
        return "the head is not one matrix and one vector"
    if not is_plain(hidden, weight):
        return "the head is sharded"
    if not keeps_precision(chain):
        return "the logits change their precision, or are float64"
    return (
        None if is_pure_between(chain[-1], loss) else "something is written in place, or a mode switched, between them"
    )
