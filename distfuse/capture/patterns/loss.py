"""A linear head and its cross-entropy become one op, which never holds all the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from distfuse.capture.patterns.matching import (
    example,
    is_float_cast,
    is_plain,
    is_pure_between,
    is_used_elsewhere,
    name_of,
    replace,
)
from distfuse.capture.patterns.scoring import (
    Scoring,
    keeps_precision,
    read_loss,
    shaping_of,
    slices_of,
    with_constant_settings,
)
from distfuse.compile.library.cross_entropy import reduced, targets_of
from distfuse.compile.library.loss import DIFFERENTIABLE
from distfuse.internals.dynamo_api import hint

STAY_APART = "the head and its loss stay apart"
_FLAGS = [f"{name}_grad" for name in DIFFERENTIABLE]
_ALIGNMENT = 8  # cuBLAS is several times slower on rows that are no multiple of 16 bytes.


class _Term(NamedTuple):
    """`factor * (hidden @ weight.T + bias)`. Logits are one, or with adapters the sum of several."""

    hidden: Any
    weight: Any
    bias: Any
    transposed: bool
    factor: float


class _HeadLoss(torch.autograd.Function):
    """Forward also computes the gradients of the summed loss, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        adapter: Tensor | None,
        labels: Tensor,
        class_weight: Tensor | None,
        reduction: str,
        options: dict[str, Any],
        wanted: tuple[bool, ...],
    ) -> Tensor:
        # A head's gradient mixes the tokens, so it can be made ahead only if they will all be weighted alike.
        ahead = (wanted[0], *(needed and reduction != "none" for needed in wanted[1:]))
        operands = hidden, weight, bias, labels, class_weight, adapter
        flags = dict(zip(_FLAGS, ahead))
        losses, *gradients = torch.ops.distfuse.linear_cross_entropy(*operands, **options, **flags)
        scored, _, shares, _ = targets_of(labels, class_weight, options["ignore_index"])
        count = shares.sum()
        ctx.save_for_backward(*operands, scored, count, *gradients)
        ctx.reduction, ctx.options, ctx.wanted = reduction, options, wanted
        return reduced(losses, count, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        operands, (scored, count, *gradients) = ctx.saved_tensors[:6], ctx.saved_tensors[6:]
        factor = grad / count if ctx.reduction == "mean" else grad
        # An ignored token has no gradient, even when the factor is infinite.
        per_token = torch.where(scored, factor, 0)
        scaled = [gradients.pop(0).float() * per_token[:, None]] if ctx.wanted[0] else []
        if ctx.reduction != "none":
            scaled += [gradient * torch.where(scored.any(), factor, 0) for gradient in gradients]
        elif any(ctx.wanted[1:]):
            flags = dict(zip(_FLAGS[1:], ctx.wanted[1:]))
            scaled += torch.ops.distfuse.linear_cross_entropy_weight_grads(per_token, *operands, **ctx.options, **flags)
        return *(scaled.pop(0).to(operands[0].dtype) if needed else None for needed in ctx.wanted), *[None] * 5


def head_loss(
    terms: Sequence[Sequence[Any]],
    labels: Tensor,
    class_weight: Tensor | None,
    slices: list[tuple[Any, ...]],
    dtypes: tuple[torch.dtype, torch.dtype],
    reduction: str,
    options: dict[str, Any],
) -> Tensor:
    """`slices` pick tokens, one after the other. `dtypes` are those of the logits and of the loss."""
    hidden, *matrices = _as_one_product([*map(_Term._make, terms)], dtypes[0])
    for index in slices:
        hidden = hidden[tuple(index)]
    head = [hidden.flatten(0, -2), *matrices]
    wanted = tuple(x is not None and x.requires_grad and torch.is_grad_enabled() for x in head)
    class_weight = None if class_weight is None else class_weight.float()
    labels, options = with_constant_settings(labels, options)
    loss = _HeadLoss.apply(*head, labels.flatten(), class_weight, reduction, options, wanted).to(dtypes[1])
    return loss.reshape(labels.shape) if reduction == "none" else loss


def _as_one_product(terms: list[_Term], dtype: torch.dtype) -> list[Any]:
    """Hidden states, weight, bias and adapter. The first term's weight is not copied."""
    hiddens = [(x.hidden if x.factor == 1 else x.hidden * x.factor).to(dtype) for x in terms]
    weight, *thin = ((x.weight.t() if x.transposed else x.weight).to(dtype) for x in terms)
    biases = [x.bias if x.factor == 1 else x.bias * x.factor for x in terms if x.bias is not None]
    bias = sum(biases[1:], biases[0]).to(dtype) if biases else None
    if not thin:
        return [hiddens[0], weight, bias, None]
    zeros = 0, -sum(x.shape[1] for x in thin) % _ALIGNMENT
    return [F.pad(torch.cat(hiddens, -1), zeros), weight, bias, F.pad(torch.cat(thin, 1), zeros)]


def _terms_of(node: Any, factor: float, passed: list[fx.Node]) -> list[tuple[fx.Node, float]]:
    """What `node` adds up, each with its factor. `passed` gets the nodes on the way, last first."""
    name, numbers = name_of(node), [x for x in getattr(node, "args", ()) if type(x) in (int, float)]
    if name == "add" and not node.kwargs and len(node.args) == 2:
        passed.append(node)
        return [term for x in node.args for term in _terms_of(x, factor, passed)]
    if is_float_cast(node) or (name == "mul" and numbers and not node.kwargs):
        passed.append(node)
        return _terms_of(node.all_input_nodes[0], factor * numbers[0] if name == "mul" else factor, passed)
    return [(node, factor)]


def _is_product(node: Any) -> bool:
    return name_of(node) in ("linear", "matmul") and len(node.args) > 1 and not node.kwargs.keys() - {"bias"}


def fuse_head_and_loss(node: fx.Node, notes: list[str]) -> None:
    if not isinstance(loss := read_loss(node), Scoring):
        return  # `fuse_cross_entropy` says why.
    chain, head = loss.chain, loss.chain[-1]
    if name_of(head) in ("mul", "div") and any(isinstance(example(x), torch.SymFloat) for x in head.args):
        notes.append("a loss holds all its logits, as they are scaled by a number that changes between calls")
    passed: list[fx.Node] = []
    found = _terms_of(head, 1, passed) if name_of(head) == "add" else [(head, 1)]
    if not all(_is_product(x) and example(x).shape == example(head).shape for x, _ in found):
        if passed and any(name_of(x) == "linear" for x, _ in found):
            notes.append(f"{STAY_APART}, as something other than a scaled linear layer is added to the logits")
        return
    found.sort(key=lambda term: -hint(example(term[0].args[0]).shape[-1]))
    terms = [_Term._make([*(*x.args, x.kwargs.get("bias"))[:3], name_of(x) == "matmul", by]) for x, by in found]
    products = [x for x, _ in found]
    absorbed = list(dict.fromkeys([*chain[:-1], *passed, *reversed(products)]))
    slices, shaping = slices_of(chain), shaping_of(chain)
    reason = _obstacle(node, absorbed, products, terms)
    if reason or slices is None or shaping is None:
        notes.append(f"{STAY_APART}, as {reason or 'the logits are changed in an unknown way'}")
        return
    options = loss.options | {"smoothing": float(loss.options["smoothing"]), **shaping}
    dtypes = example(products[0]).dtype, example(node).dtype
    operands = [*map(tuple, terms)], loss.labels, loss.class_weight
    replace(node, head_loss, [*operands, slices, dtypes, loss.reduction, options], absorbed)


def _obstacle(loss: fx.Node, absorbed: list[fx.Node], products: list[fx.Node], terms: list[_Term]) -> str | None:
    if is_used_elsewhere(absorbed, loss):
        return "the logits are used elsewhere too"
    for hidden, weight, bias in (map(example, term[:3]) for term in terms):
        classes = example(products[0]).shape[-1:]
        if weight.dim() != 2 or hidden.dim() < 2 or (bias is not None and bias.shape != classes):
            return "the head is not one matrix and one vector"
        if not is_plain(hidden, weight):
            return "the head is sharded"
    if not keeps_precision([*absorbed, products[0]]):
        return "the logits change their precision, or are float64"
    if example(products[0]).dtype == torch.float16 and any(example(x).dtype != torch.float16 for x in products):
        return "its adapter is float32, and would underflow in the head's float16: use autocast, or bfloat16"
    if not is_pure_between(min(products), loss):
        return "something is written in place, or a mode switched, between them"
    return None
