"""What each op of a fusion means, in torch. The reference executor runs this where the others run a kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.extents import Polynomial, evaluate
from distfuse.compile.ir import HALVES, Value
from distfuse.compile.pointwise import POINTWISE
from distfuse.compile.schedule.steps import Launch


def _held(dtype: torch.dtype, precise: bool = False) -> torch.dtype:
    return torch.float64 if precise and dtype.is_floating_point else torch.float32 if dtype in HALVES else dtype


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


def _reduce(x: Tensor, how: str, dims: tuple[int, ...]) -> Tensor:
    if how == "prod":
        for dim in reversed(dims):
            x = x.prod(dim, dtype=x.dtype)
        return x
    return x.sum(dims, dtype=x.dtype) if how == "sum" else x.amax(dims) if how == "max" else x.amin(dims)


MEANINGS: dict[str, Callable[..., Tensor]] = {
    **{name: row.reference for name, row in POINTWISE.items()},
    "cast": lambda x, dtype: x.to(dtype),
    "from_host": lambda x: x,
    "broadcast": _broadcast,
    "permute": lambda x, order: x.permute(order),
    "reshape": lambda x, shape: x.reshape(shape),
    "slice": _slice,
    "cat": lambda *pieces, dim: torch.cat(pieces, dim),
    "store": lambda x, strides: x,
    "gather": lambda table, *indices: table[_checked(table, indices)],
    "scatter": lambda table, new, *indices, accumulate: table.index_put(_checked(table, indices), new, accumulate),
    "reduce": _reduce,
    "partial_reduce": lambda x, how, dims, parts: _reduce(x, how, dims),
    "thin_matmul": torch.matmul,
    "partial_matmul": lambda a, b, tiled, parts: a @ b,
}


def meaning(
    value: Value, operands: Sequence[Tensor], sizes: Mapping[str, int], device: torch.device, precise: bool = False
) -> Tensor:
    """One value from its operands. Half precision is held in float32, as in a kernel; if `precise`, all in float64."""

    def concrete(attr: Any) -> Any:
        if isinstance(attr, tuple):
            return tuple(map(concrete, attr))
        return evaluate(attr, sizes) if isinstance(attr, Polynomial) else attr

    attrs = {key: attr if key in ("parts", "strides") else concrete(attr) for key, attr in value.attrs.items()}
    rounds = attrs.pop("exact", False) or value.op == "cast"
    if value.op == "partial_matmul" and not precise:  # A kernel rounds the tile that it multiplies.
        operands = [x.to(arg.dtype).to(x.dtype) for x, arg in zip(operands, value.args)]
    if value.op == "constant":
        result = torch.full((), attrs["value"], dtype=_held(value.dtype), device=device)
    elif value.op == "iota":
        result = torch.arange(attrs["size"], device=device)
    elif value.op == "bitcast":
        result = operands[0].to(value.args[0].dtype).view(value.dtype)
    else:
        result = MEANINGS[value.op](*operands, **attrs).to(device)
    return (result.to(value.dtype) if rounds else result).to(_held(value.dtype, precise))


def reference_results(
    launch: Launch, symbols: Sequence[str], device: torch.device, precise: bool = False
) -> Callable[[Sequence[int], Sequence[Any]], Iterator[tuple[Value, Tensor]]]:
    """From the sizes and what the fusions read, gives each value that they write. Partial results come combined."""
    reads = list({value: None for fusion in launch for value in fusion.reads})
    written = {value for fusion in launch for value in fusion.written}
    values = list({value: None for fusion in launch for value in fusion.values})
    last_use = {arg: value for value in values for arg in value.args}

    def results(sizes: Sequence[int], buffers: Sequence[Any]) -> Iterator[tuple[Value, Tensor]]:
        bound = dict(zip(symbols, sizes))
        known = {value: torch.as_tensor(x, dtype=_held(value.dtype, precise)) for value, x in zip(reads, buffers)}
        for value in values:
            for arg in value.args:
                if arg not in known:  # It feeds a piece of a concatenation that no index reaches.
                    shape = [evaluate(size, bound) for size in arg.shape]
                    known[arg] = torch.zeros(shape, dtype=_held(arg.dtype, precise), device=device)
            known[value] = result = meaning(value, [known[arg] for arg in value.args], bound, device, precise)
            if value in written:
                known[value] = result.to(value.dtype).to(result.dtype)
                yield value, result
            for arg in value.args:
                if last_use[arg] is value:
                    known.pop(arg, None)

    return results


def reference_kernel(launch: Launch, symbols: Sequence[str], device: torch.device) -> Callable[..., None]:
    """Takes the sizes, then what the fusions read, then what they write."""
    written = [value for fusion in launch for value in fusion.written]
    results = reference_results(launch, symbols, device)

    def run(sizes: Sequence[int], *buffers: Any) -> None:
        destinations = dict(zip(reversed(written), reversed(buffers)))
        for value, result in results(sizes, buffers):
            how = value.attrs.get("how", "sum")
            if "parts" in value.attrs and how in ("sum", "prod"):
                destinations[value].fill_(int(how == "prod"))[0] = result
            else:
                destinations[value].copy_(result)

    return run
