"""Cross-entropy over a head that is split by vocabulary. Logits exist a chunk of rows at a time, on one rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals import distributed_api as api
from distfuse.mesh.collectives import TensorParallelGroup

CHUNK_ELEMENTS = 1 << 26


@dataclass(frozen=True)
class Recipe:
    """This rank's logits are `steps(sum(input @ weight.T) + bias)`, in `dtype`. Adapters add inputs and weights."""

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    steps: tuple[Callable[[Tensor], Tensor], ...]
    dtype: torch.dtype
    vocabulary: int
    tp: TensorParallelGroup

    def tensors(self) -> tuple[Tensor | None, ...]:
        return (*self.inputs, *self.weights, self.bias)

    def with_tensors(self, tensors: Sequence[Any]) -> Recipe:
        terms = (len(tensors) - 1) // 2
        return replace(self, inputs=tuple(tensors[:terms]), weights=tuple(tensors[terms:-1]), bias=tensors[-1])

    def on_rows(self, function: Callable[[Tensor], Tensor]) -> Recipe:
        return replace(self, inputs=tuple(map(function, self.inputs)))

    def rows(self, rows: slice) -> Recipe:
        return self.on_rows(lambda x: x[rows])

    def then(self, step: Callable[[Tensor], Tensor]) -> Recipe:
        dtype = self.dtype
        return replace(self, steps=(*self.steps, lambda logits: step(logits.to(dtype))))

    def cast(self, dtype: torch.dtype) -> Recipe:
        """Widening changes no value, so it is no step, and leaves the loss free to take its kernel."""
        widens = torch.promote_types(self.dtype, dtype) == dtype
        return replace(self if widens else self.then(lambda logits: logits.to(dtype)), dtype=dtype)

    def local(self) -> Tensor:
        with torch.autocast(self.inputs[0].device.type, enabled=False):
            logits = F.linear(self.inputs[0], self.weights[0], self.bias)
            for x, weight in zip(self.inputs[1:], self.weights[1:]):
                logits = logits + F.linear(x, weight)
            for step in self.steps:
                logits = step(logits)
        return logits.to(self.dtype)

    def detached(self) -> Recipe:
        return self.with_tensors(
            [t if t is None else t.detach().requires_grad_(t.requires_grad) for t in self.tensors()]
        )

    def gradients(self, logits: Tensor, gradient: Tensor) -> list[Tensor | None]:
        """Of `tensors()`, for logits that `local()` made."""
        wanted = [t is not None and t.requires_grad for t in self.tensors()]
        sources: list[Any] = [t for t, want in zip(self.tensors(), wanted) if want]
        found = iter(torch.autograd.grad(logits, sources, gradient.to(logits.dtype)))
        return [next(found) if want else None for want in wanted]


def cross_entropy(
    recipe: Recipe,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """`F.cross_entropy` of the logits, or None for arguments that need them all, or that torch should refuse."""
    rows = recipe.inputs[0]
    if rows.dim() != 2 or target.shape != rows.shape[:1] or target.dtype != torch.long or not len(rows):
        return None
    if size_average is not None or reduce is not None or reduction not in ("mean", "sum", "none"):
        return None
    if not 0 <= label_smoothing <= 1 or (weight is not None and weight.shape != (recipe.vocabulary,)):
        return None
    counted = target != ignore_index
    target = target.masked_fill(~counted, 0)
    classes = torch.ones(recipe.vocabulary, device=rows.device) if weight is None else weight
    share = classes.gather(0, target) * counted  # Also refuses a label outside the vocabulary.
    mine = classes.narrow(0, *recipe.tp.span(recipe.vocabulary)) if label_smoothing else None
    normalizer, picked, total = _Statistics.apply(recipe, target, mine, *recipe.tensors())
    losses = (normalizer - picked) * share
    if label_smoothing:
        spread = (normalizer * classes.sum() - total) * counted / recipe.vocabulary
        losses = (1 - label_smoothing) * losses + label_smoothing * spread
    loss = losses if reduction == "none" else losses.sum() / (share.sum() if reduction == "mean" else 1)
    return loss if torch.is_autocast_enabled(rows.device.type) else loss.to(recipe.dtype)


def _chunks(recipe: Recipe) -> list[slice]:
    rows = max(1, CHUNK_ELEMENTS // len(recipe.weights[0]))
    return [slice(start, start + rows) for start in range(0, len(recipe.inputs[0]), rows)]


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _takes_kernel(recipe: Recipe, classes: Tensor | None) -> bool:
    from distfuse.compile.target import target_for

    x = recipe.inputs[0]
    simple = classes is None and not recipe.steps and all(t.dtype == x.dtype for t in recipe.inputs)
    has_data = type(x) is Tensor  # `estimate` passes imagined tensors.
    return simple and has_data and recipe.dtype != torch.float64 and target_for(x.device).executor != "reference"


def _through_kernel(chunk: Recipe, column: Tensor, upstream: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The chunk's logits, those in `column`, and each row's log-sum-exp on this rank.

    With `upstream`, the logits come back as this rank's own softmax times that, except in `column`.
    """
    from distfuse.kernels import cross_entropy as kernel

    x, length = chunk.inputs[0], len(chunk.weights[0])
    logits = x.new_empty(len(x), -(-length // 64) * 64)[:, :length]  # An uneven part must not misalign the rows.
    if chunk.bias is None:
        torch.mm(x, chunk.weights[0].T, out=logits)
    else:
        torch.addmm(chunk.bias, x, chunk.weights[0].T, out=logits)
    for x, weight in zip(chunk.inputs[1:], chunk.weights[1:]):
        logits.addmm_(x, weight.T)
    picked = logits.gather(1, column).squeeze(1).float()
    losses, options = torch.empty_like(picked), kernel.LossOptions(-1, 0.0, 1.0, 0.0)
    gain = None if upstream is None else 1.0
    kernel.cross_entropy(logits, column.squeeze(1).clone(), None, upstream, losses, options, gain)
    return logits, picked, losses + picked


def _statistics(chunk: Recipe, column: Tensor, classes: Tensor | None) -> Tensor:
    if _takes_kernel(chunk, classes):
        _, picked, normalizer = _through_kernel(chunk, column, None)
        return torch.stack([normalizer, picked, torch.zeros_like(picked)])
    logits = _widened(chunk.local())
    picked = logits.gather(1, column).squeeze(1)
    total = torch.zeros_like(picked) if classes is None else (logits * classes).sum(1)
    return torch.stack([logits.logsumexp(1), picked, total])


def _gradients(chunk: Recipe, column: Tensor, classes: Tensor | None, facts: Tensor) -> list[Tensor | None]:
    normalizer, own_normalizer, of_normalizer, of_picked, of_total = facts
    if _takes_kernel(chunk, classes):
        gradient, picked, _ = _through_kernel(chunk, column, of_normalizer * (own_normalizer - normalizer).exp())
        in_column = of_normalizer * (picked - normalizer).exp() + of_picked
        gradient.scatter_(1, column, in_column.unsqueeze(1).to(gradient.dtype))
        pairs = list(zip(chunk.inputs, chunk.weights))
        return [
            *(gradient @ weight if x.requires_grad else None for x, weight in pairs),
            *(gradient.T @ x if weight.requires_grad else None for x, weight in pairs),
            gradient.sum(0) if chunk.bias is not None and chunk.bias.requires_grad else None,
        ]
    with torch.enable_grad():
        logits = chunk.local()
    gradient = (logits.detach() - normalizer.unsqueeze(1)).exp_().mul_(of_normalizer.unsqueeze(1))
    gradient.scatter_add_(1, column, of_picked.unsqueeze(1))
    if classes is not None:
        gradient.addr_(of_total, classes.to(gradient.dtype))
    return chunk.gradients(logits, gradient)


class _Statistics(torch.autograd.Function):
    """Each row's log-sum-exp, target logit and class-weighted sum, over all ranks.

    Backward computes the logits again, so that one small collective serves any number of chunks.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, target: Tensor, classes: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
        start, length = recipe.tp.span(recipe.vocabulary)
        here = (target >= start) & (target < start + length)
        column = (target - start).clamp(0, length - 1).unsqueeze(1)
        own = torch.cat([_statistics(recipe.rows(rows), column[rows], classes) for rows in _chunks(recipe)], 1)
        own[1].masked_fill_(~here, 0)
        ranks = api.all_gather(own, recipe.tp.size, recipe.tp.group)
        normalizer = ranks[:, 0].logsumexp(0)
        ctx.recipe = recipe.with_tensors([None])
        ctx.save_for_backward(normalizer, own[0], column, here, classes, *tensors)
        return normalizer, ranks[:, 1].sum(0), ranks[:, 2].sum(0)

    @staticmethod
    def backward(ctx: Any, of_normalizer: Tensor, of_picked: Tensor, of_total: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        normalizer, own_normalizer, column, here, classes, *tensors = ctx.saved_tensors
        recipe = ctx.recipe.with_tensors(tensors).detached()
        facts = torch.stack([normalizer, own_normalizer, of_normalizer, of_picked * here, of_total])
        terms = len(recipe.inputs)
        chunks: list[list[Any]] = []
        sums: list[Any] = []
        for rows in _chunks(recipe):
            with torch.enable_grad():
                chunk = recipe.rows(rows)
            found = _gradients(chunk, column[rows], classes, facts[:, rows])
            chunks.append(found[:terms])
            if sums:
                sums = [total if more is None else total.add_(more) for total, more in zip(sums, found[terms:])]
            else:
                sums = [first if first is None else _widened(first) for first in found[terms:]]
        return None, None, None, *(None if parts[0] is None else torch.cat(parts) for parts in zip(*chunks)), *sums
