"""A cross-entropy on logits that are in memory keeps a few numbers for each row, and no log-probabilities.

Forward reads the logits once. Backward is arithmetic on each logit, which fuses with whatever takes the gradient.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import example, is_pure_between, is_used_elsewhere, name_of, replace
from distfuse.capture.patterns.scoring import keeps_precision, read_loss, shaping_of, slices_of, with_constant_settings
from distfuse.compile.library import cross_entropy as formula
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
        weights, spread = class_weight if smoothing else None, smoothing > 0
        if held or logits.stride(2) != 1:
            top, log_sum, total = formula.statistics(formula.shaped(logits, **shaping), weights, spread)
        else:
            top, log_sum, *totals = torch.ops.distfuse.softmax_statistics(logits, weights, **shaping, spread=spread)
            total = totals[0] if spread else None
        targets = formula.targets_of(labels, class_weight, options["ignore_index"])
        picked = formula.shaped(logits.gather(2, targets.labels[..., None])[..., 0], **shaping) - top
        losses = formula.losses_from_statistics(log_sum, picked, total, targets, classes, smoothing)
        count = targets.shares.sum()
        ctx.save_for_backward(logits, top, log_sum, count, *targets)
        ctx.reduction, ctx.options = reduction, options
        return formula.reduced(losses, count, reduction)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, top, log_sum, count, *targets = ctx.saved_tensors
        smoothing, scale, softcap = (ctx.options[name] for name in ("smoothing", "scale", "softcap"))
        z, factors = formula.shaped(logits, scale, softcap), (grad / count if ctx.reduction == "mean" else grad) * scale
        gradient = formula.logit_gradients(z, top, log_sum, factors, formula.Targets(*targets), smoothing, softcap)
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
