"""Matrix products of rows that are sorted by expert. On a GPU, the host never learns how the rows are split.

`ends` is int32 and holds the row at which each group ends. Results for rows behind the last group are undefined.
"""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.library.table import LibraryOp, aligned
from distfuse.compile.ops import same_shape
from distfuse.kernels import grouped

# torch's kernel works in tiles of 128 and more, most of which an adapter's rank would leave empty.
_THINNEST = 128
_MOST_GROUPS = 1023


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, *, transposed: bool, kernels: bool) -> tuple[Tensor]:
    """Each row of `x` times its group's matrix, which is stored as [inner, columns] unless `transposed`."""
    right = matrices.mT if transposed else matrices
    if _suits_torch(x, ends, *right.shape[1:]):
        return (F.grouped_mm(aligned(x), aligned(right), offs=ends),)
    if kernels and x.dtype != torch.float64 and x.numel() and matrices.numel():
        return (grouped.multiply(aligned(x), aligned(matrices), aligned(ends), transposed),)
    return _matmul_by_loop(x, matrices, ends, transposed=transposed)


def adapted_grouped_matmul(
    x: Tensor,
    matrices: Tensor,
    thin: Tensor,
    factors: Tensor,
    ends: Tensor,
    *,
    transposed: bool,
    factors_transposed: bool,
    kernels: bool,
) -> tuple[Tensor]:
    """The sum of two `grouped_matmul`s, of which the second is an adapter's. It is rounded once."""
    if kernels and x.numel() and matrices.numel():
        x, matrices, thin, factors, ends = map(aligned, (x, matrices, thin, factors, ends))
        return (grouped.multiply(x, matrices, ends, transposed, thin, factors, factors_transposed),)
    return _adapted_by_loop(
        x, matrices, thin, factors, ends, transposed=transposed, factors_transposed=factors_transposed
    )


def grouped_outer(x: Tensor, y: Tensor, ends: Tensor, *, kernels: bool) -> tuple[Tensor]:
    """For each group, its rows of `x` transposed times its rows of `y`: zeros if it has none."""
    if _suits_torch(x, ends, x.shape[1], y.shape[1]):
        return (F.grouped_mm(aligned(x).T, aligned(y), offs=ends),)
    if kernels and x.dtype != torch.float64 and x.numel() and y.numel():
        return (grouped.outer(aligned(x), aligned(y), aligned(ends)),)
    return _outer_by_loop(x, y, ends)


def _matmul_by_loop(x: Tensor, matrices: Tensor, ends: Tensor, *, transposed: bool) -> tuple[Tensor]:
    right = matrices.mT if transposed else matrices
    out = x.new_zeros(len(x), right.shape[2])
    for rows, matrix in zip(_groups(ends), right):
        out[rows] = x[rows] @ matrix
    return (out,)


def _adapted_by_loop(*operands: Tensor, transposed: bool, factors_transposed: bool) -> tuple[Tensor]:
    x, matrices, thin, factors, ends = operands
    (adapting,) = _matmul_by_loop(thin, factors, ends, transposed=factors_transposed)
    return (_matmul_by_loop(x, matrices, ends, transposed=transposed)[0] + adapting,)


def _outer_by_loop(x: Tensor, y: Tensor, ends: Tensor) -> tuple[Tensor]:
    return (torch.stack([x[rows].T @ y[rows] for rows in _groups(ends)]),)


def _suits_torch(x: Tensor, ends: Tensor, *sizes: int) -> bool:
    """Anywhere else, torch copies `ends` to the host and loops."""
    native = x.is_cuda and x.dtype == torch.bfloat16 and _has_grouped_kernel(x.device)
    return native and len(x) > 0 and len(ends) <= _MOST_GROUPS and all(n >= _THINNEST and n % 8 == 0 for n in sizes)


@functools.cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def _groups(ends: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]


def _check_matmul(x: Value, matrices: Value, ends: Value, *, transposed: bool) -> None:
    groups, inner = matrices.shape[0], matrices.shape[2 if transposed else 1]
    if not same_shape((*ends.shape, *x.shape[1:]), (groups, inner)) or ends.dtype != torch.int32:
        raise InvalidGraph(f"rows of {x} that end at {ends} cannot be multiplied by {matrices}")


def _check_outer(x: Value, y: Value, ends: Value) -> None:
    if not (x.rank == y.rank == 2 and same_shape(x.shape[:1], y.shape[:1])) or ends.dtype != torch.int32:
        raise InvalidGraph(f"{x} and {y} are not the same rows, in groups that end at {ends}")


GROUPED_MATMUL = LibraryOp(
    "Tensor x, Tensor matrices, Tensor ends, *, bool transposed",
    run=grouped_matmul,
    reference=_matmul_by_loop,
    results=lambda x, w, ends, transposed: [TensorType((x.shape[0], w.shape[1 if transposed else 2]), x.dtype)],
    check=_check_matmul,
    flops=lambda x, w, ends, transposed: 2 * x.numel * w.shape[1 if transposed else 2],
    sharding=lambda *_, transposed: [[None, "k"], [None, *("nk" if transposed else "kn")], [], [None, "n"]],
    undefined=lambda x, w, ends, transposed: {0: slice(int(ends[-1]), None)} if len(ends) else {},
).register()
ADAPTED_GROUPED_MATMUL = LibraryOp(
    "Tensor x, Tensor matrices, Tensor thin, Tensor factors, Tensor ends, *, bool transposed, bool factors_transposed",
    run=adapted_grouped_matmul,
    reference=_adapted_by_loop,
    results=lambda x, w, *_, transposed, **__: GROUPED_MATMUL.results(x, w, None, transposed=transposed),
    flops=lambda x, w, thin, *_, transposed, **__: 2 * (x.numel + thin.numel) * w.shape[1 if transposed else 2],
    undefined=lambda *operands, **_: {0: slice(int(operands[-1][-1]), None)} if len(operands[-1]) else {},
).register()
GROUPED_OUTER = LibraryOp(
    "Tensor x, Tensor y, Tensor ends",
    run=grouped_outer,
    reference=_outer_by_loop,
    results=lambda x, y, ends: [TensorType((ends.shape[0], x.shape[1], y.shape[1]), x.dtype)],
    check=_check_outer,
    flops=lambda x, y, ends: 2 * x.numel * y.shape[1],
).register()
