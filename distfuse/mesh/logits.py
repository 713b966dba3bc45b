"""Logits that are split by vocabulary, and computed only when read. Cross-entropy never reads them."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals import distributed_api as api
from distfuse.mesh.collectives import Gather
from distfuse.mesh.vocabulary import Recipe, cross_entropy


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
                self.value = Gather.apply(self.recipe.local(), self.recipe.vocabulary, self.recipe.tp)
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
            if func is F.cross_entropy and (loss := cross_entropy(args[0].recipe, *args[1:], **kwargs)) is not None:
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
        return recipe if probe.dtype == recipe.dtype else recipe.cast(probe.dtype)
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
        return None, *recipe.gradients(logits, gradient.narrow(-1, *recipe.tp.span(recipe.vocabulary)))


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Logits) -> Tensor:
        return logits.gathered().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient
