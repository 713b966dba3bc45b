"""The few numbers for each row from which a cross-entropy and its gradient follow, in one read of the logits."""

from torch import Tensor

from distfuse.compile.library.cross_entropy import shaped, statistics
from distfuse.kernels import cross_entropy


def softmax_statistics(
    logits: Tensor, class_weight: Tensor | None, *, scale: float, softcap: float, spread: bool, kernels: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `statistics` of `shaped(logits)`, which are [sequences, length, classes]. All else is fp32."""
    if not kernels:
        return statistics(shaped(logits, scale, softcap), class_weight, spread)
    if class_weight is not None and class_weight.data_ptr() % 16:
        class_weight = class_weight.clone()
    return cross_entropy.softmax_statistics(logits, class_weight, scale, softcap, spread)
