"""A cross-entropy on logits that are in memory keeps a few numbers for each row, and no log-probabilities.

Forward reads the logits once. Backward is arithmetic on each logit, which fuses with whatever takes the gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import example, is_pure_between, is_used_elsewhere, name_of, replace
from distfuse.capture.patterns.scoring import keeps_precision, read_loss, shaping_of, slices_of, with_constant_settings
from distfuse.compile.library.softmax import shaped, statistics_by_torch
from distfuse.compile.schedule.tiling import LONGEST_HELD_ROW


class _Loss(torch.autograd.Function):
    """Logits are [sequences, length, classes], so that a slice of each sequence needs no copy."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, class_weight: Tensor | None, reduction: str, options: dict[str, Any]
    ) -> Tensor:
        classes, smoothing = logits.shape[2], options["smoothing"]
        shaping = {"scale": options["scale"], "softcap": options["softcap"]}
        # A generated kernel reads a row once only if it can hold it.
        held = isinstance(classes, int) and classes <= LONGEST_HELD_ROW
        statistics = statistics_by_torch if held or logits.stride(2) != 1 else torch.ops.distfuse.softmax_statistics
        top, log_sum, *spread = statistics(logits, class_weight if smoothing else None, **shaping, spread=smoothing > 0)

        scored = labels != options["ignore_index"]
        target = labels * scored
        picked = shaped(logits.gather(2, target[..., None])[..., 0], **shaping)
        shares = scored.float() if class_weight is None else class_weight[target] * scored
        on_target = mass = shares * (1 - smoothing)
        losses = on_target * (top - picked + log_sum)
        if smoothing:
            elsewhere = smoothing if class_weight is None else smoothing * class_weight.mean()
            losses = losses + elsewhere * log_sum - smoothing * spread[0] / classes
            mass = on_target + elsewhere
        losses, count = torch.where(scored, losses, 0), shares.sum()
        ctx.save_for_backward(logits, class_weight, target, scored, top, log_sum, on_target, mass, count)
        ctx.reduction, ctx.smoothing, ctx.shaping = reduction, smoothing, shaping
        return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, class_weight, *of_rows, count = ctx.saved_tensors
        target, scored, top, log_sum, on_target, mass = (x[..., None] for x in of_rows)
        classes, z = logits.shape[2], shaped(logits, **ctx.shaping)
        # An ignored token has no gradient, even when the factor is infinite.
        factor = torch.where(scored, (grad / count if ctx.reduction == "mean" else grad)[..., None], 0)
        factor = factor * ctx.shaping["scale"]
        is_target = torch.arange(classes, device=z.device, dtype=torch.int32) == target.int()
        gradient = (z - top).exp() * (factor * mass * (-log_sum).exp()) - torch.where(is_target, factor * on_target, 0)
        if ctx.smoothing:
            each = factor * ctx.smoothing / classes
            gradient = gradient - (each if class_weight is None else each * class_weight)
        if softcap := ctx.shaping["softcap"]:
            gradient = gradient * (1 - (z * (1 / softcap)).square())
        return gradient.to(logits.dtype), None, None, None, None


def loss_of_logits(
    logits: Tensor,
    labels: Tensor,
    class_weight: Tensor | None,
    slices: list[tuple[Any, ...]],
    dtype: torch.dtype,
    reduction: str,
    options: dict[str, Any],
) -> Tensor:
    """`slices` pick tokens, one after the other."""
    for index in slices:
        logits = logits[tuple(index)]
    logits = logits[None] if logits.dim() == 2 else logits.flatten(0, -3)
    class_weight = None if class_weight is None else class_weight.float()
    labels, options = with_constant_settings(labels, options)
    loss = _Loss.apply(logits, labels.reshape(logits.shape[:2]), class_weight, reduction, options).to(dtype)
    return loss.reshape(labels.shape) if reduction == "none" else loss


def fuse_cross_entropy(node: fx.Node, notes: list[str]) -> None:
    if (loss := read_loss(node)) is None:
        return
    if isinstance(loss, str):
        notes.append(f"a cross-entropy keeps all its log-probabilities, as {loss}")
        return
    # What cannot be taken into the loss stays before it.
    for length in range(len(loss.chain), loss.spelling, -1):
        chain = loss.chain[:length]
        slices, shaping = slices_of(chain), shaping_of(chain)
        reason = _obstacle(node, chain)
        if not reason and slices is not None and shaping is not None:
            operands = chain[-1], loss.labels, loss.class_weight, slices
            settings = example(node).dtype, loss.reduction, loss.options | shaping
            replace(node, loss_of_logits, [*operands, *settings], chain[:-1])
            return
    notes.append(
        f"a cross-entropy keeps all its log-probabilities, as {reason or 'they are indexed in an unknown way'}"
    )


def _obstacle(loss: fx.Node, chain: list[fx.Node]) -> str | None:
    if not keeps_precision(chain):
        return "they change their precision, or are float64"
    ends = [number for number, node in enumerate(chain[:-1], 1) if name_of(node) == "log_softmax"]
    if ends and is_used_elsewhere(chain[: ends[0]], loss):
        return "they are used elsewhere too"
    if len(chain) > 1 and not is_pure_between(chain[-2], loss):
        return "something is written in place, or a mode switched, in the middle of it"
    return None
