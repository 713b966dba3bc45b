"""Matrix products of rows that are sorted by expert. On a GPU, the host never learns how the rows are split.

`ends` is int32 and holds the row at which each group ends. Results for rows behind the last group are undefined.
"""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.kernels import grouped

# torch's kernel works in tiles of 128 and more, most of which an adapter's rank would leave empty.
_THINNEST = 128
_MOST_GROUPS = 1023


def grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, *, transposed: bool, kernels: bool) -> tuple[Tensor]:
    """Each row of `x` times its group's matrix, which is stored as [inner, columns] unless `transposed`."""
    right = matrices.mT if transposed else matrices
    if _suits_torch(x, ends, *right.shape[1:]):
        return (F.grouped_mm(_aligned(x), _aligned(right), offs=ends),)
    if kernels and x.dtype != torch.float64 and x.numel() and matrices.numel():
        return (grouped.multiply(_aligned(x), _aligned(matrices), _aligned(ends), transposed),)
    out = x.new_zeros(len(x), right.shape[2])
    for rows, matrix in zip(_groups(ends), right):
        out[rows] = x[rows] @ matrix
    return (out,)


def grouped_outer(x: Tensor, y: Tensor, ends: Tensor, *, kernels: bool) -> tuple[Tensor]:
    """For each group, its rows of `x` transposed times its rows of `y`: zeros if it has none."""
    if _suits_torch(x, ends, x.shape[1], y.shape[1]):
        return (F.grouped_mm(_aligned(x).T, _aligned(y), offs=ends),)
    if kernels and x.dtype != torch.float64 and x.numel() and y.numel():
        return (grouped.outer(_aligned(x), _aligned(y), _aligned(ends)),)
    return (torch.stack([x[rows].T @ y[rows] for rows in _groups(ends)]),)


def _suits_torch(x: Tensor, ends: Tensor, *sizes: int) -> bool:
    """Anywhere else, torch copies `ends` to the host and loops."""
    native = x.is_cuda and x.dtype == torch.bfloat16 and _has_grouped_kernel(x.device)
    return native and len(x) > 0 and len(ends) <= _MOST_GROUPS and all(n >= _THINNEST and n % 8 == 0 for n in sizes)


@functools.cache
def _has_grouped_kernel(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def _aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x


def _groups(ends: Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in itertools.pairwise([0, *ends.tolist()])]
