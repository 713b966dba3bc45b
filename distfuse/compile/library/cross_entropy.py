"""Cross-entropy in torch ops: from logits to a few statistics for each row, and from those to losses and gradients.

The statistics may as well come from a kernel, or from several ranks.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from distfuse.compile.library.table import widened

_MOST_REFERENCE_LOGITS = 2**25


class Targets(NamedTuple):
    """For each row: whether it is scored, its label, and its share in a mean. The last two are 0 if it is ignored."""

    scored: Tensor
    labels: Tensor
    shares: Tensor
    class_weight: Tensor | None


def targets_of(labels: Tensor, class_weight: Tensor | None, ignore_index: int) -> Targets:
    scored = labels != ignore_index
    labels = labels * scored
    return Targets(
        scored, labels, scored.float() if class_weight is None else class_weight[labels] * scored, class_weight
    )


def shaped(logits: Tensor, scale: float, softcap: float) -> Tensor:
    """`scale * logits` in at least fp32, soft-capped unless `softcap` is zero."""
    logits = widened(logits)
    return softcap * torch.tanh(logits * (scale / softcap)) if softcap else logits * scale


def statistics(z: Tensor, class_weight: Tensor | None, spread: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """For each row: its maximum m, `log(sum(exp(z - m)))` and, with `spread`, `sum(class_weight * (z - m))`."""
    top = z.amax(-1)
    shifted = z - top[..., None]
    total = (shifted if class_weight is None else shifted * class_weight).sum(-1) if spread else None
    return top, shifted.exp().sum(-1).log(), total


def losses_from_statistics(
    log_sum: Tensor, picked: Tensor, total: Tensor | None, targets: Targets, classes: int, smoothing: float
) -> Tensor:
    """Each row's loss, from its log-sum-exp, its label's logit and, with smoothing, its class-weighted sum of logits.

    All three may be those of the logits less any one number for each row, such as its maximum.
    """
    on_label, elsewhere = _masses(targets, smoothing, log_sum.dtype)
    losses = on_label * (log_sum - picked)
    if smoothing:
        assert total is not None
        losses = losses + elsewhere * log_sum - smoothing * total / classes
    return torch.where(targets.scored, losses, 0)


def reduced(losses: Tensor, count: Tensor, reduction: str) -> Tensor:
    """`count` is the sum of the targets' shares."""
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / count


def logit_gradients(
    z: Tensor, top: Tensor, log_sum: Tensor, factors: Tensor, targets: Targets, smoothing: float, softcap: float
) -> Tensor:
    """The gradient of `sum(factors * losses)` for the logits that `softcap` made into `z`."""
    classes = z.shape[-1]
    on_label, elsewhere = _masses(targets, smoothing, z.dtype)
    mass = on_label + elsewhere if smoothing else on_label
    # An ignored token has no gradient, even when its factor is infinite.
    factors = torch.where(targets.scored, factors, 0)
    top, log_sum, factors, on_label, mass, labels = (
        x[..., None] for x in (top, log_sum, factors, on_label, mass, targets.labels)
    )
    is_label = torch.arange(classes, device=z.device, dtype=torch.int32) == labels.int()
    gradient = (z - top).exp() * (factors * mass * (-log_sum).exp()) - torch.where(is_label, factors * on_label, 0)
    if smoothing:
        each = factors * smoothing / classes
        gradient = gradient - (each if targets.class_weight is None else each * targets.class_weight)
    return gradient * (1 - (z * (1 / softcap)).square()) if softcap else gradient


def _masses(targets: Targets, smoothing: float, dtype: torch.dtype) -> tuple[Tensor, Tensor | float]:
    """The weight of each row's label, and the weight that smoothing spreads over all classes."""
    weights = targets.class_weight
    elsewhere = smoothing * weights.mean() if smoothing and weights is not None else smoothing
    return targets.shares.to(dtype) * (1 - smoothing), elsewhere


def reference_chunks(tokens: int, classes: int) -> list[slice]:
    """Runs of rows whose logits need little memory even in float64."""
    step = max(1, _MOST_REFERENCE_LOGITS // classes)
    return [slice(start, start + step) for start in range(0, tokens, step)]
