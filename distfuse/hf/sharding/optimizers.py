"""What DTensor does with gradients, and with the lists of tensors that an optimizer's step hands it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from distfuse.internals.distributed_api import dtensor_handlers, local_tensor, placed_like

aten = torch.ops.aten
_place = operator.attrgetter("device_mesh", "placements")


@functools.cache
def install_handlers() -> None:
    handlers, check = dtensor_handlers(), aten._amp_foreach_non_finite_check_and_unscale_.default
    handlers[check] = functools.partial(_check_alike_together, handlers[check])
    for adam in (aten._fused_adam_, aten._fused_adamw_):
        handlers |= dict.fromkeys((adam.default, adam.tensor_lr), _update_local_parts)
    handlers[aten.detach.default] = _detach


def _detach(_op: Any, args: Any, _kwargs: Any) -> torch.Tensor:
    """Autograd detaches each gradient that it stores. DTensor's own way takes twice as long."""
    return placed_like(local_tensor(args[0]).detach(), args[0])


def _check_alike_together(check: Any, op: Any, args: Any, kwargs: Any) -> None:
    """DTensor shares `GradScaler`'s finding only among the ranks that split the first gradient of a list."""
    alike: dict[Any, list[torch.Tensor]] = {}
    for x in args[0]:
        alike.setdefault(_place(x) if isinstance(x, DTensor) else None, []).append(x)
    if plain := alike.pop(None, None):
        op(plain, *args[1:], **kwargs)
    for gradients in alike.values():
        check(op, (gradients, *args[1:]), kwargs)


def _update_local_parts(op: Any, args: Any, kwargs: Any) -> None:
    """Adam works element by element. DTensor takes 40 microseconds a parameter to find that out, at every step."""
    *lists, _step_counts = args
    if _parts_line_up(lists) and not any(isinstance(x, DTensor) for x in kwargs.values()):
        op(*(list(map(local_tensor, each)) for each in args), **kwargs)
    else:
        _dispatch_by_rules(op, args, kwargs)


def _parts_line_up(lists: Sequence[Sequence[Any]]) -> bool:
    """Whether each parameter, its gradient and its moments are DTensors that are split alike, with no sum pending."""
    if not all(type(x) is DTensor for each in lists for x in each):
        return False
    first, *others = (list(map(_place, each)) for each in lists if each)
    return all(each == first for each in others) and not any(x.is_partial() for _, own in first for x in own)


def _dispatch_by_rules(op: Any, args: Any, kwargs: Any) -> None:
    """A handler has no way to decline a call: DTensor applies its rules only to an op that has none."""
    handler = dtensor_handlers().pop(op)
    try:
        op(*args, **kwargs)
    finally:
        dtensor_handlers()[op] = handler
