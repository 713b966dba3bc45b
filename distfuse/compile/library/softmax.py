"""The few numbers for each row from which a cross-entropy and its gradient follow, in one read of the logits."""

import torch
from torch import Tensor

from distfuse.kernels import cross_entropy


def softmax_statistics(
    logits: Tensor, class_weight: Tensor | None, *, scale: float, softcap: float, spread: bool, kernels: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """For each row of z: its maximum m, `log(sum(exp(z - m)))` and, with `spread`, `sum(class_weight * (z - m))`.

    z is `shaped(logits)`, which are [sequences, length, classes]. The class weights and the results are fp32.
    """
    if not kernels:
        return statistics_by_torch(logits, class_weight, scale=scale, softcap=softcap, spread=spread)
    if class_weight is not None and class_weight.data_ptr() % 16:
        class_weight = class_weight.clone()
    return cross_entropy.softmax_statistics(logits, class_weight, scale, softcap, spread)


def statistics_by_torch(
    logits: Tensor, class_weight: Tensor | None, *, scale: float, softcap: float, spread: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    z = shaped(logits, scale, softcap)
    top = z.amax(-1)
    shifted = z - top[..., None]
    total = (shifted if class_weight is None else shifted * class_weight).sum(-1) if spread else None
    return top, shifted.exp().sum(-1).log(), total


def shaped(logits: Tensor, scale: float, softcap: float) -> Tensor:
    """`scale * logits` in fp32, soft-capped unless `softcap` is zero."""
    return softcap * torch.tanh(logits.float() * (scale / softcap)) if softcap else logits.float() * scale
