"""The few numbers for each row from which a cross-entropy and its gradient follow, in one read of the logits."""

import itertools
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.library.cross_entropy import reference_chunks, shaped, statistics
from distfuse.compile.library.table import LibraryOp, aligned, contiguous, widened
from distfuse.compile.ops import same_shape
from distfuse.kernels import cross_entropy


def softmax_statistics(
    logits: Tensor, class_weight: Tensor | None, *, scale: float, softcap: float, spread: bool, kernels: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The `statistics` of `shaped(logits)`, which are [sequences, length, classes]. All else is fp32."""
    if not kernels:
        return statistics(shaped(logits, scale, softcap), class_weight, spread)
    class_weight = None if class_weight is None else aligned(class_weight)
    return cross_entropy.softmax_statistics(logits, class_weight, scale, softcap, spread)


def _reference(
    logits: Tensor, class_weight: Tensor | None, *, scale: float, softcap: float, spread: bool
) -> list[Tensor | None]:
    results: list[Any] = [widened(logits.new_empty(logits.shape[:2])) for _ in range(2 + spread)]
    for place in itertools.product(range(len(logits)), reference_chunks(*logits.shape[1:])):
        for result, part in zip(results, statistics(shaped(logits[place], scale, softcap), class_weight, spread)):
            result[place] = part
    return [*results, None][:3]


def _check(logits: Value, class_weight: Value | None, **_options: Any) -> None:
    if logits.rank != 3 or (class_weight and not same_shape(class_weight.shape, logits.shape[2:])):
        raise InvalidGraph(f"{logits} are not sequences of rows of logits, with the class weights {class_weight}")


def _results(logits: Value, _class_weight: Value | None, *, spread: bool, **_options: Any) -> list[TensorType | None]:
    each = TensorType(logits.shape[:2], torch.float32)
    return [each, each, each if spread else None]


LibraryOp(
    "Tensor logits, Tensor? class_weight, *, float scale, float softcap, bool spread",
    run=softmax_statistics,
    reference=_reference,
    results=_results,
    check=_check,
    layouts=lambda logits, class_weight, **_: [None, *contiguous(class_weight)],
).register()
