"""Logits that are computed only if someone reads them.

A model's head and its loss are called apart, with other code between them. The head returns `LazyLogits`, which note
whatever is done to each of their rows. A reduction of those rows then runs with the head, in chunks. Any other use
computes them, and from then on they are an ordinary tensor.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals.distributed_api import is_fsdp_hook
from distfuse.internals.torch_api import (
    outside_inference_mode,
    schema_of,
    tree_leaves,
    tree_map,
    untraced,
    view_base,
    without_subclass_functions,
)
from distfuse.mesh.calls import Call, Head, project
from distfuse.mesh.chunks import Product
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.formulas import (
    Logits,
    Term,
)
from distfuse.mesh.fusing import BYPASSED, fused_loss, reduced
from distfuse.mesh.notes import Note, NotedTensor, from_python
from distfuse.mesh.reductions import REDUCTIONS
from distfuse.mesh.replicas import GradientAverage
from distfuse.mesh.row_ops import noted

aten = torch.ops.aten
# These reach for the data without going through the dispatcher.
_READERS = frozenset(
    {"data_ptr", "tolist", "numpy", "untyped_storage"}
    | {"__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__"}
)
_WRITERS = frozenset(["apply_", "map_", "map2_"])
_WATCHERS = frozenset(["register_hook", "retain_grad", "requires_grad_", "requires_grad="])


def deferred(
    head: Head, product: Product, classes: int, may_be_freed: bool, scored: bool = False, cp: AxisGroup | None = None
) -> Tensor:
    """If they are `scored`, the step has computed its own loss already."""
    if torch.is_inference_mode_enabled():  # Their views are ordinary tensors, so they must be too.
        with torch.inference_mode(False), torch.no_grad():
            return deferred(head, product, classes, may_be_freed, scored, cp)
    return _Defer.apply(*product[:3], Call(head, product, classes, may_be_freed, scored=scored, cp=cp))


class _Defer(torch.autograd.Function):
    """Gives the lazy logits a history, for the uses that read them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Any, call: Call) -> Tensor:
        ctx.save_for_backward(None if weight is None else hidden, weight)
        ctx.tp = call.head.tp
        shadow = torch.empty((*hidden.shape[:-1], call.classes), dtype=call.product.dtype, device="meta")
        logits = Logits((Term(call),))
        note = Note(logits, functools.partial(project, logits), tracked=call.tracked)
        return LazyLogits(shadow, hidden.device, note)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        if weight is None:
            return grad, None, None, None
        grad = grad if ctx.tp is None else grad.narrow(-1, *ctx.tp.span(grad.shape[-1]))
        rows = grad.reshape(-1, len(weight))
        return (
            grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None,
            rows.T @ hidden.reshape(-1, weight.shape[1]).to(grad.dtype) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


class LazyLogits(NotedTensor):
    @classmethod
    @untraced
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__set__":
            name = f"{function.__self__.__name__}="
        with without_subclass_functions():
            if function is F.cross_entropy and (loss := fused_loss(*args, **kwargs)) is not None:
                return loss
            if function in REDUCTIONS and (result := reduced(function, args, kwargs)) is not None:
                return result
            if name in _READERS:
                return getattr(args[0].computed(name).detach().requires_grad_(args[0].requires_grad), name)(
                    *args[1:], **kwargs
                )
            if name in _WRITERS:
                function(*_values(args, name), **kwargs)
                return args[0]
            if name == "data=":
                function(*_values(args, "data"))
                return args[0].follow_value()
            if name in ("clone", "cpu") or (name == "to" and kwargs.get("copy")):  # Whoever copies them keeps them.
                args, kwargs = tree_map(lambda x: x.ordinary(name) if isinstance(x, LazyLogits) else x, (args, kwargs))
                return function(*args, **kwargs)
            if name == "__deepcopy__":
                return args[0].computed(name).clone()
            for call in args[0].note.calls if name in _WATCHERS else ():
                if name == "register_hook" and _ignores_the_gradient(args[1]):
                    call.hooks.append(args[1])
                else:
                    call.fusable, args[0].note.gradient.watched = False, True
            asked = args[1] if function is torch.autograd.grad else ()
            if any(isinstance(x, LazyLogits) and x.note.gradient.bypassed for x in asked):
                raise RuntimeError(BYPASSED)
            result = from_python(function, *args, **kwargs)
            for x in result if isinstance(result, tuple | list) else [result]:
                if isinstance(x, Tensor) and x.requires_grad and (base := view_base(x)) is not x:
                    getattr(base, "views", []).append(weakref.ref(x))
            return result

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # A view of an ordinary tensor must be an ordinary tensor.
            with outside_inference_mode():
                result = op.decompose(*args, **kwargs)  # In this mode, ops such as `reshape` arrive whole.
                return cls.__torch_dispatch__(op, _types, args, kwargs) if result is NotImplemented else result
        if (lazy := noted(op, args, kwargs)) is not None:
            return lazy
        name = op.__name__.partition(".")[0]
        # Autograd would make such a view again from the new shape, and send its gradient to other elements.
        reshapes = torch.Tag.inplace_view in op.tags and op is not aten.detach_.default
        if reshapes and any(view() is not None for view in getattr(args[0], "views", ())):
            raise RuntimeError(f"`{name}` would reshape lazy logits under a view of them: clone() them first")
        values, options = _values((args, kwargs), name)
        result = op(*values, **options)
        for x in tree_leaves((args, kwargs)) if schema_of(op).is_mutable else ():
            if isinstance(x, LazyLogits):
                x.follow_value()
        return result


def _values(tree: Any, reader: str) -> Any:
    return tree_map(lambda x: x.computed(reader) if isinstance(x, LazyLogits) else x, tree)


def _ignores_the_gradient(hook: Any) -> bool:
    """Data parallelism hooks a model's outputs to learn that backward begins, which a fused loss can tell it too."""
    return isinstance(getattr(hook, "__self__", None), GradientAverage) or is_fsdp_hook(hook)
