"""A linear head and its cross-entropy become one op, which never holds all the logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.rewrites.matching import (
    bound,
    example,
    is_float_cast,
    is_pure_between,
    is_used_elsewhere,
    name_of,
    replace,
)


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
        scored = labels != options["ignore_index"]
        shares = scored if class_weight is None else class_weight[labels * scored] * scored
        count = shares.sum(dtype=torch.float32)
        ctx.save_for_backward(*operands, scored, count, *gradients)
        ctx.reduction, ctx.options, ctx.wanted = reduction, options, wanted
        return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count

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
    return _HeadLoss.apply(*head, labels, class_weight, reduction, dict(options), wanted).to(dtypes[1])


def fuse_head_and_loss(node: fx.Node, notes: list[str]) -> None:
    if name_of(node) != "cross_entropy":
        return
    defaults = {"size_average": None, "ignore_index": -100, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}
    given = bound(node, "input", "target", weight=None, **defaults)
    chain = [given["input"]]
    while _passes_logits_on(chain[-1]):
        chain.append(next(arg for arg in chain[-1].args if isinstance(example(arg), Tensor)))
    head = chain[-1]
    if name_of(head) not in ("linear", "matmul") or head.kwargs.keys() - {"bias"}:
        return
    hidden, weight, bias = (*head.args, head.kwargs.get("bias"))[:3]
    slices, shaping = _slices(chain), _shaping(chain)
    reason = _obstacle(node, chain, given, example(hidden), example(weight), example(bias))
    if reason or slices is None or shaping is None:
        notes.append(f"the head and its loss stay apart, as {reason or 'the logits are changed in an unknown way'}")
        return
    options = {"ignore_index": given["ignore_index"], "smoothing": float(given["label_smoothing"]), **shaping}
    dtypes = example(head).dtype, example(node).dtype
    operands = hidden, weight, bias, given["target"], given["weight"]
    replace(node, head_loss, [*operands, name_of(head) == "matmul", slices, dtypes, given["reduction"], options], chain)


def _passes_logits_on(node: Any) -> bool:
    name = name_of(node)
    if name in ("mul", "div"):
        return not node.kwargs and sum(type(arg) in (int, float) for arg in node.args[name == "div" :]) == 1
    if name in ("view", "reshape", "flatten", "getitem", "contiguous", "clone", "tanh"):
        before, after = example(node.args[0]), example(node)
        return isinstance(before, Tensor) and min(before.dim(), after.dim()) > 1 and before.shape[-1] == after.shape[-1]
    return is_float_cast(node)


def _slices(chain: list[fx.Node]) -> list[tuple[Any, ...]] | None:
    """The slices of tokens, if all come before the tokens are flattened."""
    slices, reshaped = [], False
    for node in reversed(chain[:-1]):
        reshaped |= (
            name_of(node) in ("view", "reshape", "flatten") and example(node).shape != example(node.args[0]).shape
        )
        if name_of(node) == "getitem":
            index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            reaches_classes = Ellipsis in index or len(index) == example(node.args[0]).dim()
            whole = index[-1] is Ellipsis or index[-1] == slice(None) or not reaches_classes
            if reshaped or not whole or not all(isinstance(part, slice) or part is Ellipsis for part in index):
                return None
            slices.append(index)
    return slices


def _shaping(chain: list[fx.Node]) -> dict[str, float] | None:
    """The `scale` and `softcap` with which the logits are `softcap * tanh(scale * z / softcap)`, or `scale * z`."""
    factors = [1.0]
    for node in reversed(chain[:-1]):
        if name_of(node) == "tanh":
            factors.append(1.0)
        elif name_of(node) in ("mul", "div"):
            number = next(arg for arg in node.args if isinstance(arg, int | float))
            if not 0 < number < float("inf"):
                return None
            factors[-1] *= number if name_of(node) == "mul" else 1 / number
    if len(factors) > 2:
        return None
    return (
        {"scale": factors[0] * factors[1], "softcap": factors[1]}
        if factors[1:]
        else {"scale": factors[0], "softcap": 0.0}
    )


def _obstacle(
    loss: fx.Node, chain: list[fx.Node], given: dict[str, Any], hidden: Tensor, weight: Tensor, bias: Any
) -> str | None:
    if is_used_elsewhere(chain, loss):
        return "the logits are used elsewhere too"
    labels, logits = example(given["target"]), example(given["input"])
    if (
        labels.dtype != torch.int64
        or logits.dim() != 2
        or given["size_average"] is not None
        or given["reduce"] is not None
    ):
        return "the loss is not over rows of logits with a class index for each"
    if any(isinstance(given[name], fx.Node) for name in ("ignore_index", "label_smoothing")):
        return "the loss's settings change between calls"
    if weight.dim() != 2 or hidden.dim() < 2 or (bias is not None and bias.dim() != 1):
        return "the head is not one matrix and one vector"
    if any(type(x).__name__ == "DTensor" for x in (hidden, weight)):
        return "the head is sharded"
    precision = example(chain[-1]).dtype
    if precision == torch.float64 or any(example(x).dtype not in (precision, torch.float32) for x in chain):
        return "the logits change their precision, or are float64"
    if given["weight"] is not None and example(given["weight"]).requires_grad:
        return "the class weights need a gradient"
    return (
        None if is_pure_between(chain[-1], loss) else "something is written in place, or a mode switched, between them"
    )
