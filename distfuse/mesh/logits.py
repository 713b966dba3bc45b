"""Logits that are split by vocabulary, and computed only when read. Cross-entropy never reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals import distributed_api as api
from distfuse.mesh.collectives import Gather, Team

CHUNK_ELEMENTS = 1 << 25


@dataclass(frozen=True)
class Recipe:
    """This rank's logits are `steps(sum(input @ weight.T) + bias)`, in `dtype`. Adapters add inputs and weights."""

    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...]
    bias: Tensor | None
    steps: tuple[Callable[[Tensor], Tensor], ...]
    dtype: torch.dtype
    vocabulary: int
    team: Team

    def tensors(self) -> tuple[Tensor | None, ...]:
        return (*self.inputs, *self.weights, self.bias)

    def with_tensors(self, tensors: Sequence[Any]) -> Recipe:
        terms = (len(tensors) - 1) // 2
        return replace(self, inputs=tuple(tensors[:terms]), weights=tuple(tensors[terms:-1]), bias=tensors[-1])

    def on_rows(self, function: Callable[[Tensor], Tensor]) -> Recipe:
        return replace(self, inputs=tuple(map(function, self.inputs)))

    def then(self, step: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> Recipe:
        return replace(self, steps=(*self.steps, step), dtype=dtype or self.dtype)

    def local(self) -> Tensor:
        with torch.autocast(self.inputs[0].device.type, enabled=False):
            logits = F.linear(self.inputs[0], self.weights[0], self.bias)
            for x, weight in zip(self.inputs[1:], self.weights[1:]):
                logits = logits + F.linear(x, weight)
            for step in self.steps:
                logits = step(logits)
        return logits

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


class Logits(Tensor):
    recipe: Recipe
    value: Tensor | None = None  # All of them, once read.
    readable: Tensor | None = None  # The same, tied to this tensor's place in autograd.

    @staticmethod
    def of(recipe: Recipe) -> Logits:
        return _Defer.apply(recipe, *recipe.tensors())

    def gathered(self) -> Tensor:
        if self.value is None:
            with torch.no_grad(), api.labelled("reading the logits, which every rank of tp must do"):
                self.value = Gather.apply(self.recipe.local(), self.recipe.vocabulary, self.recipe.team)
        return self.value

    def read(self) -> Tensor:
        if self.readable is None:
            with torch.enable_grad():
                self.readable = _Read.apply(self)
        return self.readable

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if getattr(func, "__name__", "") == "__get__" else getattr(func, "__name__", "")
        if name in _ABOUT_THE_TENSOR:
            with api.as_plain_tensors():
                return func(*args, **kwargs)
        if args and _unread(args[0]):
            if func is F.cross_entropy and (loss := _cross_entropy(args[0].recipe, *args[1:], **kwargs)) is not None:
                return loss
            if (recipe := _deferred(name, func, args[0], args[1:], kwargs)) is not None:
                return args[0] if recipe is args[0].recipe else Logits.of(recipe)
        args, kwargs = api.map_instances(Logits, Logits.read, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = api.map_instances(Logits, Logits.gathered, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read().__reduce_ex__(protocol)


_ABOUT_THE_TENSOR = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "is_floating_point", "is_complex"}
    | {"is_cuda", "is_cpu", "is_meta", "is_sparse", "is_nested", "stride", "is_contiguous", "element_size"}
    | {"requires_grad", "grad_fn", "is_leaf", "_base", "register_hook", "_backward_hooks", "_version"}
)
_SCALINGS = ("mul", "__mul__", "__rmul__", "div", "__truediv__")


def _unread(value: Any) -> bool:
    return isinstance(value, Logits) and value.value is None


def _deferred(name: str, func: Any, logits: Logits, args: Any, kwargs: Any) -> Recipe | None:
    """What models and losses do between the head and the loss, as a new recipe. None for anything else."""
    recipe = logits.recipe
    if name == "contiguous" and not args and not kwargs:
        return recipe
    if name in ("float", "to"):
        probe = func(recipe.inputs[0].new_empty(0, dtype=recipe.dtype), *args, **kwargs)
        if probe.device != logits.device or not probe.is_floating_point():
            return None
        return recipe if probe.dtype == recipe.dtype else recipe.then(lambda t: t.to(probe.dtype), probe.dtype)
    if kwargs:
        return None
    if name == "detach":
        return recipe.with_tensors([t if t is None else t.detach() for t in recipe.tensors()])
    if name == "tanh":
        return recipe.then(torch.tanh)
    if name in _SCALINGS and isinstance(args[0], int | float):
        if recipe.steps:
            return recipe.then(lambda t: func(t, *args))
        bias = recipe.bias if recipe.bias is None else func(recipe.bias, *args)
        return replace(recipe.on_rows(lambda x: func(x, *args)), bias=bias)
    if name in ("add", "__add__") and _unread(args[0]) and args[0].shape == logits.shape:
        other = args[0].recipe
        if recipe.steps or other.steps or other.bias is not None:
            return None
        dtype = torch.promote_types(recipe.dtype, other.dtype)
        return replace(recipe, inputs=recipe.inputs + other.inputs, weights=recipe.weights + other.weights, dtype=dtype)
    if name in ("view", "reshape", "flatten") and not isinstance(args[0] if args else 0, torch.dtype):
        shape = func(torch.empty(logits.shape, device="meta"), *args).shape
        if shape[-1] == recipe.vocabulary:
            return recipe.on_rows(lambda x: x.reshape(*shape[:-1], x.shape[-1]))
    if name == "__getitem__":
        index = args[0] if isinstance(args[0], tuple) else (args[0],)
        if all(isinstance(part, int | slice) or part is Ellipsis for part in index):
            reaches_last = Ellipsis in index or len(index) >= logits.dim()
            if not reaches_last or index[-1] in (Ellipsis, slice(None)):
                return recipe.on_rows(lambda x: x[index])
    return None


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Recipe, *tensors: Tensor | None) -> Logits:
        ctx.recipe = recipe.with_tensors([None])
        ctx.save_for_backward(*tensors)
        x = recipe.inputs[0]
        logits = api.tensor_without_storage(Logits, (*x.shape[:-1], recipe.vocabulary), recipe.dtype, x.device)
        logits.recipe = recipe
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        recipe = ctx.recipe.with_tensors(ctx.saved_tensors).detached()
        with torch.enable_grad():
            logits = recipe.local()
        return None, *recipe.gradients(logits, gradient.narrow(-1, *recipe.team.span(recipe.vocabulary)))


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Logits) -> Tensor:
        return logits.gathered().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


def _cross_entropy(
    recipe: Recipe,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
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
    mine = classes.narrow(0, *recipe.team.span(recipe.vocabulary)) if label_smoothing else None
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


class _Statistics(torch.autograd.Function):
    """Each row's log-sum-exp, target logit and class-weighted sum, over all ranks: one small collective.

    Logits exist a chunk of rows at a time, and are computed again in backward.
    """

    @staticmethod
    def forward(ctx: Any, recipe: Recipe, target: Tensor, classes: Tensor | None, *tensors: Any) -> tuple[Tensor, ...]:
        start, length = recipe.team.span(recipe.vocabulary)
        here = (target >= start) & (target < start + length)
        column = (target - start).clamp(0, length - 1).unsqueeze(1)
        parts = []
        for rows in _chunks(recipe):
            logits = _widened(recipe.on_rows(lambda x, rows=rows: x[rows]).local())  # type: ignore[misc]
            picked = logits.gather(1, column[rows]).squeeze(1) * here[rows]
            total = torch.zeros_like(picked) if classes is None else (logits * classes).sum(1)
            parts.append(torch.stack([logits.logsumexp(1), picked, total]))
        ranks = api.all_gather(torch.cat(parts, 1), recipe.team.size, recipe.team.group)
        normalizer = ranks[:, 0].logsumexp(0)
        ctx.recipe = recipe.with_tensors([None])
        ctx.save_for_backward(normalizer, column, here, classes, *tensors)
        return normalizer, ranks[:, 1].sum(0), ranks[:, 2].sum(0)

    @staticmethod
    def backward(ctx: Any, of_normalizer: Tensor, of_picked: Tensor, of_total: Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        normalizer, column, here, classes, *tensors = ctx.saved_tensors
        recipe = ctx.recipe.with_tensors(tensors).detached()
        terms = len(recipe.inputs)
        chunks: list[list[Any]] = []
        sums: list[Any] = []
        for rows in _chunks(recipe):
            with torch.enable_grad():
                chunk = recipe.on_rows(lambda x, rows=rows: x[rows])
                logits = chunk.local()
            gradient = (logits.detach() - normalizer[rows, None]).exp_().mul_(of_normalizer[rows, None])
            gradient.scatter_add_(1, column[rows], (of_picked[rows] * here[rows]).unsqueeze(1))
            if classes is not None:
                gradient.addr_(of_total[rows], classes.to(gradient.dtype))
            found = chunk.gradients(logits, gradient)
            chunks.append(found[:terms])
            if sums:
                sums = [total if more is None else total.add_(more) for total, more in zip(sums, found[terms:])]
            else:
                sums = [first if first is None else _widened(first) for first in found[terms:]]
        return None, None, None, *(None if parts[0] is None else torch.cat(parts) for parts in zip(*chunks)), *sums
