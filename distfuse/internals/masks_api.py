"""Writes through a boolean mask, spelled so that they can be traced with gradients.

torch's derivative of `x[mask] = values` reads `grad[mask]`, whose size depends on the data.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PUTS = (torch.index_put, Tensor.index_put)
_PUTS_IN_PLACE = (torch.index_put_, Tensor.index_put_, Tensor.__setitem__)


class MaskedWrites(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function not in _PUTS + _PUTS_IN_PLACE or not torch.is_grad_enabled():
            return function(*args, **kwargs)
        given = dict(zip(("input", "indices", "values", "accumulate"), args)) | kwargs
        x, indices, values = given["input"], given["indices"], given["values"]
        if function is not Tensor.__setitem__:
            indices = [slice(None) if index is None else index for index in indices]
        found = _under_mask(x, indices) if getattr(values, "requires_grad", False) else None
        if found is None:
            return function(*args, **kwargs)
        view, dim, mask = found
        new = _written(view, dim, mask.to(x.device), values.to(x), given.get("accumulate", False))
        if function in _PUTS:
            return torch.empty_like(x).copy_(new)
        view.copy_(new)
        return None if function is Tensor.__setitem__ else x


def _under_mask(x: Tensor, indices: Any) -> tuple[Tensor, int, Tensor] | None:
    """For one mask among numbers and slices: the view that those select, the mask's first dimension there, and it."""
    indices = tuple(indices) if isinstance(indices, tuple | list) else (indices,)
    places = [n for n, index in enumerate(indices) if isinstance(index, Tensor | list | tuple | bool)]
    mask = indices[places[0]] if len(places) == 1 else None
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool or not mask.dim():
        return None
    before, after = indices[: places[0]], indices[places[0] + 1 :]
    view = x[(*before, *[slice(None)] * mask.dim(), *after)]

    def kept(some: Sequence[Any]) -> int:
        return sum(index is None or isinstance(index, slice) for index in some)

    dim = view.dim() - kept(after) - mask.dim() if ... in before else kept(before)
    return (view, dim, mask) if view.shape[dim : dim + mask.dim()] == mask.shape else None


def _written(x: Tensor, dim: int, mask: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    """`values` broadcast to the shape of `x[mask]`, in which `dim` counts the chosen elements."""
    rank = x.dim() - mask.dim() + 1
    values = values.reshape((1,) * (rank - values.dim()) + values.shape[max(values.dim() - rank, 0) :])
    count = values.shape[dim]
    if count != 1:
        torch._assert_async(
            mask.sum() == count, "shape mismatch: give one value for each element that the mask selects"
        )
    if count > 1:
        spread = values.index_select(dim, (mask.flatten().cumsum(0) - 1).clamp(0, count - 1)).unflatten(dim, mask.shape)
    else:
        spread = (values if count else values.sum(dim, keepdim=True)).unflatten(dim, (1,) * mask.dim())
    chosen = mask.reshape(*mask.shape, *(1,) * (rank - dim - 1))
    return torch.where(chosen, x + spread if accumulate else spread, x)
