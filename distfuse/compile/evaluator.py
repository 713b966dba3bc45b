"""Runs the IR's ops through torch: in place of kernels, to verify kernels and rewrites, and for dtypes they lack."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.extents import Polynomial, evaluate
from distfuse.compile.ir import MATMULS, NARROW_FLOATS, Value
from distfuse.compile.pointwise import POINTWISE

FLOATS = (*NARROW_FLOATS, torch.float32, torch.float64)


def _broadcast(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


def _slice(x: Tensor, dim: int, start: int, size: int, step: int) -> Tensor:
    if step < 0:
        return _slice(x, dim, start + (size - 1) * step, size, -step).flip(dim)
    return x[(*[slice(None)] * dim, slice(start, start + size * step, step))]


def _checked(table: Tensor, indices: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """torch would take a negative index to count from the end."""
    for size, index in zip(table.shape, indices):
        distinct = index.as_strided(
            [n if step else min(n, 1) for n, step in zip(index.shape, index.stride())], index.stride()
        )
        if bool(((distinct < 0) | (distinct >= size)).any()):
            raise IndexError(f"index out of range for a dimension of size {size}")
    return tuple(indices)


def _dequantize(codes: Tensor, scales: Tensor, table: Tensor, shape: Sequence[int], block: int, **_: Any) -> Tensor:
    count = math.prod(shape)
    codes = torch.stack([codes >> 4, codes & 15], 1).flatten() if len(table) == 16 else codes
    return (table[codes[:count].int()] * scales.repeat_interleave(block)[:count]).view(shape)


def reduce(x: Tensor, how: str, dims: tuple[int, ...]) -> Tensor:
    if how == "prod":
        for dim in reversed(dims):
            x = x.prod(dim, dtype=x.dtype)
        return x
    return x.sum(dims, dtype=x.dtype) if how == "sum" else x.amax(dims) if how == "max" else x.amin(dims)


_MEANINGS: dict[str, Callable[..., Tensor]] = {
    **{name: row.reference for name, row in POINTWISE.items()},
    "bitcast": lambda x, dtype: x.view(dtype),
    "broadcast": _broadcast,
    "permute": lambda x, order: x.permute(order),
    "reshape": lambda x, shape: x.reshape(shape),
    "slice": _slice,
    "gather": lambda table, *indices: table[_checked(table, indices)],
    "dequantize": _dequantize,
    "scatter": lambda table, new, *indices, accumulate: table.index_put(_checked(table, indices), new, accumulate),
    **dict.fromkeys(("cast", "store", "from_host"), lambda x, **_: x),
    **dict.fromkeys(("cat", "pack", "assemble"), lambda *pieces, dim: torch.cat(pieces, dim)),
    **dict.fromkeys(("reduce", "partial_reduce"), reduce),
    **dict.fromkeys(MATMULS, torch.matmul),
}
# These say how a result is rounded, laid out or cut into partial results, and not what it is.
_INCIDENTAL = ("exact", "strides", "parts", "tiled")


def meaning(op: str, operands: Sequence[Tensor], attrs: Mapping[str, Any], device: torch.device) -> Tensor:
    """One op on tensors in whatever dtypes they have. The caller gives the result its dtype, even that of a cast."""
    if op == "constant":
        return torch.full((), attrs["value"], dtype=held_as(attrs["dtype"]), device=device)
    if op == "iota":
        return torch.arange(attrs["size"], device=device)
    return _MEANINGS[op](*operands, **{key: attr for key, attr in attrs.items() if key not in _INCIDENTAL})


def held_as(dtype: torch.dtype, floats: torch.dtype | None = None) -> torch.dtype:
    """The dtype to compute in: `floats` for every float, or without that float32 for narrower ones, as in a kernel."""
    if floats is None:
        return torch.float32 if dtype in NARROW_FLOATS else dtype
    return floats if dtype in FLOATS else floats.to_complex() if dtype.is_complex else dtype


class Evaluator:
    """Values are `held_as` `floats`. With `rounds`, casts and exact ops round to their own dtype, as kernels do."""

    def __init__(
        self, sizes: Mapping[str, int], device: torch.device, floats: torch.dtype | None = None, rounds: bool = True
    ) -> None:
        self.sizes, self.device, self.floats, self.rounds = sizes, device, floats, rounds

    def run(self, values: Sequence[Value], known: dict[Value, Any], kept: Sequence[Value] = ()) -> Iterator[Value]:
        """Gives each value once it is in `known`, which it leaves after its last use unless it is `kept`."""
        last_use = {arg: value for value in values for arg in value.args} | dict.fromkeys(kept)
        for value in values:
            # What is given is widened at each use, so that no weight is held in float64 from forward to backward.
            known[value] = self.held(self.compute(value, [self.held(known[arg]) for arg in value.args]))
            yield value
            for arg in value.args:
                if last_use[arg] is value:
                    known.pop(arg, None)

    def compute(self, value: Value, operands: list[Any]) -> Any:
        """Partial results come combined."""
        if value.op == "bitcast":
            operands = [operands[0].to(value.args[0].dtype)]
        elif value.op == "partial_matmul" and self.floats is None:  # A kernel rounds the tile that it multiplies.
            operands = [x.to(arg.dtype).to(x.dtype) for x, arg in zip(operands, value.args)]
        attrs = {key: self.concrete(attr) for key, attr in value.attrs.items() if key not in _INCIDENTAL}
        result = meaning(value.op, operands, attrs, self.device).to(self.device)
        rounds = self.rounds and (value.op == "cast" or value.attrs.get("exact"))
        return (result.to(value.dtype) if rounds else result).to(held_as(value.dtype, self.floats))

    def held(self, x: Any) -> Any:
        return x.to(held_as(x.dtype, self.floats)) if isinstance(x, Tensor) else x

    def concrete(self, attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(self.concrete, attr))
        return evaluate(attr, self.sizes) if isinstance(attr, Polynomial) else attr
