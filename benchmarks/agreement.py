"""Compares one system's loss and gradients with another's."""

import math
from dataclasses import dataclass
from typing import Any

import torch

# Two right bf16 computations of a deep model differ by a few percent. A lost or doubled term differs by far more.
LOSS_LIMIT = 0.01
OVERALL_LIMIT = 0.15
TENSOR_LIMIT = 0.4
# Holds a rank-16 adapter whole. Larger gradients are sampled, to keep a full fine-tune's probe small.
MOST_ELEMENTS = 2**18

Probe = dict[str, Any]


@dataclass(frozen=True)
class Distance:
    """Each as a share of the reference's size."""

    loss: float
    overall: float
    worst: float
    worst_tensor: str


FP8_NOISE = Distance(0, 0.3, 0.4, "")  # What rounding every large product to 8 bits may add.


def take_probe(model: torch.nn.Module, loss: torch.Tensor) -> Probe:
    gradients = {}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            # An odd stride does not stay in one column of a matrix.
            stride = (parameter.numel() // MOST_ELEMENTS) | 1
            gradients[name] = parameter.grad.flatten()[::stride].to("cpu", torch.float32, copy=True)
    return {"loss": float(loss), "gradients": gradients}


def distance(probe: Probe, reference: Probe) -> Distance:
    loss = abs(probe["loss"] - reference["loss"]) / abs(reference["loss"])
    ours, theirs = probe["gradients"], reference["gradients"]
    if unmatched := sorted(ours.keys() ^ theirs.keys()):
        return Distance(loss, math.inf, math.inf, unmatched[0])
    errors = {name: float((ours[name] - theirs[name]).norm().nan_to_num(math.inf, math.inf)) for name in theirs}
    sizes = {name: float(gradient.norm()) for name, gradient in theirs.items()}
    size = math.hypot(*sizes.values())
    # Some gradients are zero but for rounding, such as that of a key's bias.
    negligible = 0.01 * size / math.sqrt(len(sizes))
    shares = {name: errors[name] / max(sizes[name], negligible) for name in theirs}
    worst = max(shares, key=shares.__getitem__)
    return Distance(loss, math.hypot(*errors.values()) / size, shares[worst], worst)


def objection(found: Distance, noise: Distance | None = None) -> str | None:
    """Why the two do not agree, if so. `noise` is eager's distance from itself under other dropout masks."""
    noise = noise or Distance(0, 0, 0, "")
    for what, value, limit in [
        ("the loss", found.loss, LOSS_LIMIT),
        (f"the gradient of {found.worst_tensor}", found.worst, math.hypot(TENSOR_LIMIT, 1.25 * noise.worst)),
        ("the whole gradient", found.overall, math.hypot(OVERALL_LIMIT, 1.25 * noise.overall)),
    ]:
        if not value <= limit:
            return f"{what} is {value:.1%} off eager's, and {limit:.1%} is allowed"
    return None
