"""Chooses tiles for the block-sparse attention kernels, and launches them.

All tensors are [batch, heads, length, size] with a unit last stride, and sizes and other strides divisible by 8.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
from torch import Tensor

from distfuse.kernels.attention import PADDING, STRIDE_UNIT, attend, key_gradients, query_gradient
from distfuse.kernels.launch import launch
from distfuse.kernels.masks import Mask

LARGEST_HEAD = 256


@dataclass(frozen=True)
class Tiling:
    """A program owns `rows` rows of the scores, and takes `columns` of them at a time."""

    rows: int
    columns: int
    warps: int
    stages: int


@dataclass(frozen=True)
class Tilings:
    """For each kernel. `key_gradients` reads statistics of whole tiles, so `key.columns <= query.rows`."""

    forward: Tiling
    query: Tiling
    key: Tiling


# By the head's padded size. One warp group on 64 rows leaves room for several programs on a multiprocessor, whose
# softmax and matrix products then overlap, and wastes little on the diagonal of a short sequence.
TILINGS = {
    64: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(64, 64, 4, 2), Tiling(64, 64, 4, 2), Tiling(128, 32, 8, 3)),
    256: Tilings(Tiling(128, 32, 8, 2), Tiling(128, 32, 8, 2), Tiling(128, 32, 8, 2)),
}

# For wide heads on a GPU with little shared memory.
_FRUGAL = Tilings(*[Tiling(32, 32, 4, 1)] * 3)


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the rows' log-sum-exp, which is zero for a row that sees no key. `scale` must be positive."""
    batch, heads, queries, _ = q.shape
    out = _allocate(q, v.shape[3])
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    _launch(attend, _tilings(q, v).forward, (q, k, v), (out, lse), mask, scale)
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    batch, heads, queries, size = q.shape
    tilings = _tilings(q, v)
    dq, dk, dv = _allocate(q, size), _allocate(k, size), _allocate(v, v.shape[3])
    statistics = lse.new_empty((batch, heads, -(-queries // PADDING.value) * PADDING.value, 2))
    _launch(query_gradient, tilings.query, (q, k, v, grad, out), (lse, statistics, dq), mask, scale)
    for results in [(dk, dv)] if max(size, v.shape[3]) <= 128 else [(dk, None), (None, dv)]:
        _launch(key_gradients, tilings.key, (q, k, v, grad), (statistics, *results), mask, scale)
    return dq, dk, dv


def _launch(
    kernel: triton.JITFunction,
    tiling: Tiling,
    strided: tuple[Tensor, ...],
    dense: tuple[Tensor | None, ...],
    mask: Mask,
    scale: float,
) -> None:
    batch, heads, queries, size = strided[0].shape
    _, groups, keys, size_v = strided[2].shape
    transposed = kernel is key_gradients
    tiles = mask.tiles(tiling.rows, tiling.columns, transposed=transposed)
    mask_batches, mask_heads, strips, _ = tiles.entries.shape
    bias = None
    if mask.additive:
        bias = mask.bias(mask.tensor.dtype).transposed if transposed else mask.bias(mask.tensor.dtype).padded
    unit = STRIDE_UNIT.value
    constants: dict[str, Any] = {"SHARING": heads // groups if mask_heads == 1 else 1} if transposed else {}
    launch(
        kernel,
        batch * (groups if transposed else heads) * strips,
        *(*strided, *dense, tiles.entries, tiles.bits, bias),
        *[stride // unit for tensor in strided for stride in tensor.stride()[:3]],
        *(batch, heads, queries, keys, mask_batches, mask_heads, scale),
        warps=tiling.warps,
        stages=tiling.stages,
        GROUP=heads // groups,
        D=size,
        DV=size_v,
        WIDTH=_width(size),
        WIDTH_V=_width(size_v),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        **constants,
    )


def _allocate(like: Tensor, size: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty_strided((batch, heads, length, size), (length * heads * size, size, heads * size, 1))


def _tilings(q: Tensor, v: Tensor) -> Tilings:
    width = _width(max(64, q.shape[3], v.shape[3]))
    return TILINGS[width] if width == 64 or _has_large_shared_memory(q.device) else _FRUGAL


def _width(size: int) -> int:
    return max(16, 1 << (size - 1).bit_length())


@functools.cache
def _has_large_shared_memory(device: torch.device) -> bool:
    """These GPUs give a program 227 KB, and others as little as 99 KB."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) in ((9, 0), (10, 0), (10, 3))
