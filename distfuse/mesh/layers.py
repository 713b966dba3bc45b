"""What a layer does before and after its own forward when its weights are split.

A behaviour goes into a subclass of the layer's class. Blocks then have equal types, and so share one graph.
An adapter's wrapper takes the behaviour in place of the layer inside it, so that adapters add no collective.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from distfuse.internals.distributed_api import managed_by_fsdp
from distfuse.internals.torch_api import autocast_dtype
from distfuse.mesh.calls import postponed_like
from distfuse.mesh.chunks import Product
from distfuse.mesh.collectives import AxisGroup, Gather, Split, Sum, SumGradient
from distfuse.mesh.logits import deferred
from distfuse.mesh.vocabulary import SplitHead

if TYPE_CHECKING:
    from distfuse.mesh.placement import LocalParameters

Behaviour = Callable[..., Any]
COMPILER = "_distfuse_compiler"  # The attribute that `jit` sets on the layers of a head.
# Each block's, which a step puts in place only to call it. A bound step calls few, and so writes to few modules.
LOCAL_PARAMETERS: WeakKeyDictionary[nn.Module, LocalParameters] = WeakKeyDictionary()


@dataclass(frozen=True)
class Share:
    tp: AxisGroup
    extent: int = 0  # Of the axis that the behaviour cares about, before it is split.


@dataclass(frozen=True)
class ExpertShare:
    ep: AxisGroup
    experts: int  # On all ranks together.
    arguments: tuple[str, ...]  # The names of the tokens, their choices and the choices' weights.


class Inputs:
    """The inputs that sibling column layers have met in this call: one all-reduce serves all that read the same."""

    def __init__(self) -> None:
        self.met: list[tuple[Tensor, Tensor]] | None = None

    def enter(self, x: Tensor, tp: AxisGroup) -> Tensor:
        if not x.requires_grad:
            return x
        for earlier, entered in self.met or ():
            if earlier is x:
                return entered
        entered = SumGradient.apply(x, tp)
        if self.met is not None:
            self.met.append((x, entered))
        return entered


def parent_of_columns(module: Any, forward: Behaviour, *args: Any, **kwargs: Any) -> Any:
    module.column_inputs.met = []
    try:
        return forward(module, *args, **kwargs)
    finally:
        module.column_inputs.met = None


def column(module: Any, forward: Behaviour, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return forward(module, module.sibling_inputs.enter(x, module.tp_share.tp), *args, **kwargs)


def column_of_logits(module: Any, forward: Behaviour, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    entered = SumGradient.apply(x, module.tp_share.tp) if x.requires_grad else x
    return forward(module, postponed_like(entered, x), *args, **kwargs)


def column_then_gather(module: Any, forward: Behaviour, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return Gather.apply(column(module, forward, x, *args, **kwargs), module.tp_share.extent, module.tp_share.tp)


def row(module: Any, forward: Behaviour, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    share = module.tp_share
    if x.shape[-1] != share.tp.span(share.extent)[1]:
        raise ValueError(
            f"A rowwise layer got {x.shape[-1]} features, not this rank's part of {share.extent}. "
            "Make the layer before it colwise, or this one rowwise_split_input."
        )
    return Sum.apply(forward(module, x, *args, **kwargs), share.tp, True)


def split_then_row(module: Any, forward: Behaviour, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return row(module, forward, Split.apply(x, module.tp_share.tp), *args, **kwargs)


def dropout_of_part(module: Any, forward: Behaviour, x: Tensor) -> Tensor:
    """Ranks draw the same random numbers, so each draws the whole activation's mask and keeps its own part."""
    if not module.training or module.p in (0, 1):
        return forward(module, x)
    share = module.tp_share
    kept = forward(module, x.new_ones(*x.shape[:-1], share.extent)) != 0
    return x * kept.narrow(-1, *share.tp.span(share.extent)) * (1 / (1 - module.p))


def shared_tail(module: Any, forward: Behaviour, *args: Any, **kwargs: Any) -> Tensor:
    """A whole layer whose last features go straight to every head, as latent attention's rotary key does."""
    out, tail = forward(module, *args, **kwargs), module.tp_share.extent
    return torch.cat([out[..., :-tail], SumGradient.apply(out[..., -tail:], module.tp_share.tp)], -1)


def lookup(module: Any, forward: Behaviour, ids: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    share = module.tp_share
    start, length = share.tp.span(share.extent)
    # An id outside the vocabulary stays on every rank, for the lookup to refuse.
    elsewhere = ((ids < start) | (ids >= start + length)) & (ids >= 0) & (ids < share.extent)
    rows = forward(module, (ids - start).masked_fill(elsewhere, 0), *args, **kwargs)
    return Sum.apply(rows.masked_fill(elsewhere.unsqueeze(-1), 0), share.tp, False)


def defer_logits(module: Any, forward: Behaviour, x: Tensor) -> Tensor:
    """For the linear layers that produce logits: the head, and its adapters' second factors."""
    dtype = autocast_dtype(x) or x.dtype
    share, product = module.tp_share, Product(x, module.weight, module.bias, dtype)
    head = SplitHead(share.tp, share.extent, vars(module).get(COMPILER))
    return deferred(head, product, share.extent, managed_by_fsdp(module), cp=vars(module).get("cp_group"))


def behave(module: nn.Module, behaviour: Behaviour, traced: bool = True) -> None:
    module.__class__ = _subclass(type(module), behaviour, traced)  # type: ignore[arg-type]


@functools.cache
def _subclass(base: Any, behaviour: Behaviour, traced: bool) -> type:
    inner = base.forward

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return behaviour(self, inner, *args, **kwargs)

    return type(base.__name__, (base,), {"forward": forward if traced else torch.compiler.disable(forward)})
