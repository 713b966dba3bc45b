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
from distfuse.kernels.launch import has_large_shared_memory, launch, next_power_of_2
from distfuse.kernels.mask_tiles import TileList
from distfuse.kernels.masks import Mask

LARGEST_HEAD = 256
# A program of `key_gradients` that meets fewer queries, over all heads, ends before parts could be added up.
FEWEST_QUERIES_TO_SPLIT = 4096


@dataclass(frozen=True)
class Modifiers:
    """What is done to the scaled scores, in this order. A `cap` or a `dropout` of 0 is none."""

    cap: float = 0.0  # They become `cap * tanh(scores / cap)`.
    added: Tensor | None = None  # Contiguous and 4-D, and it broadcasts to them.
    sinks: Tensor | None = None  # Float32 [batch, heads, queries]: one more score in each softmax, with no value.
    dropout: float = 0.0
    seed: Tensor | None = None  # For dropout: one int64.


_PLAIN = Modifiers()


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
    128: Tilings(Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 3)),
    256: Tilings(Tiling(128, 32, 8, 2), Tiling(128, 32, 8, 2), Tiling(128, 32, 8, 2)),
}

# For float32, and for wide heads on a GPU with little shared memory.
_FRUGAL = Tilings(*[Tiling(32, 32, 4, 1)] * 3)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Mask,
    scale: float,
    modifiers: Modifiers = _PLAIN,
    shares: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the rows' log-sum-exp, which is zero for a row that sees no key. `scale` must be positive.

    `shares`, like the latter, gets what each row's gradient must be scaled by.
    """
    batch, heads, queries, _ = q.shape
    out = _allocate(q, v.shape[3])
    lse = q.new_empty((batch, heads, queries), dtype=torch.float32)
    _launch(attend, _tilings(q, v).forward, (q, k, v), (out, lse, shares, modifiers.sinks), mask, scale, modifiers)
    return out, lse


def backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: Mask,
    scale: float,
    modifiers: Modifiers = _PLAIN,
    d_added: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. Those of a head of k or v may come in parts, as adjacent heads to be added up.

    That of `modifiers.added` is added to `d_added`, in float32 and in any order.
    """
    batch, heads, queries, size = q.shape
    tilings = _tilings(q, v)
    parts = _parts(q, k, mask, tilings.key)
    dq, dk, dv = _allocate(q, size), _allocate(k, size, parts), _allocate(v, v.shape[3], parts)
    statistics = lse.new_empty((batch, heads, -(-queries // PADDING.value) * PADDING.value, 2))
    _launch(query_gradient, tilings.query, (q, k, v, grad, out), (lse, statistics, dq, d_added), mask, scale, modifiers)
    for results in [(dk, dv)] if max(size, v.shape[3]) <= 128 else [(dk, None), (None, dv)]:
        _launch(key_gradients, tilings.key, (q, k, v, grad), (statistics, *results), mask, scale, modifiers, parts)
    return dq, dk, dv


def _sharing(q: Tensor, k: Tensor, tiles: TileList) -> int:
    """How many heads of queries in a row have the same keys and the same mask."""
    return q.shape[1] // k.shape[1] if tiles.entries.shape[1] == 1 else 1


def _parts(q: Tensor, k: Tensor, mask: Mask, tiling: Tiling) -> int:
    """Few heads of keys make too few programs to fill the GPU, unless several share each one's heads of queries."""
    batch, groups, keys, _ = k.shape
    tiles = mask.tiles(tiling.rows, tiling.columns, transposed=True)
    sharing, programs = _sharing(q, k, tiles), batch * groups * -(-keys // tiling.rows)
    if sharing * q.shape[2] < FEWEST_QUERIES_TO_SPLIT:
        return 1
    enough = (n for n in range(1, sharing) if sharing % n == 0 and n * programs >= _processors(q.device))
    return next(enough, sharing)


def _launch(
    kernel: triton.JITFunction,
    tiling: Tiling,
    strided: tuple[Tensor, ...],
    dense: tuple[Tensor | None, ...],
    mask: Mask,
    scale: float,
    modifiers: Modifiers,
    parts: int = 1,
) -> None:
    batch, heads, queries, size = strided[0].shape
    _, groups, keys, size_v = strided[2].shape
    transposed = kernel is key_gradients
    tiles = mask.tiles(tiling.rows, tiling.columns, transposed=transposed)
    mask_batches, mask_heads, strips, _ = tiles.entries.shape
    bias = None
    if mask.additive:
        bias = mask.bias(mask.tensor.dtype).transposed if transposed else mask.bias(mask.tensor.dtype).padded
    unit, added = STRIDE_UNIT.value, modifiers.added
    steps = [0] * 4 if added is None else [stride * (size > 1) for size, stride in zip(added.shape, added.stride())]
    constants: dict[str, Any] = {"SHARING": _sharing(strided[0], strided[1], tiles)} if transposed else {}
    launch(
        kernel,
        batch * (groups * parts if transposed else heads) * strips,
        *(*strided, *dense, tiles.entries, tiles.bits, bias, added, modifiers.seed),
        *[stride // unit for tensor in strided for stride in tensor.stride()[:3]],
        *(*steps, batch, heads, queries, keys, mask_batches, mask_heads, scale, *[parts] * transposed),
        warps=tiling.warps,
        stages=tiling.stages,
        GROUP=heads // groups,
        D=size,
        DV=size_v,
        WIDTH=_width(size),
        WIDTH_V=_width(size_v),
        ROWS=tiling.rows,
        COLUMNS=tiling.columns,
        CAP=modifiers.cap,
        DROPOUT=modifiers.dropout,
        BY_KEY=steps[2] == 0,
        **constants,
    )


def _allocate(like: Tensor, size: int, parts: int = 1) -> Tensor:
    batch, heads, length = len(like), like.shape[1] * parts, like.shape[2]
    return like.new_empty_strided((batch, heads, length, size), (length * heads * size, size, heads * size, 1))


def _tilings(q: Tensor, v: Tensor) -> Tilings:
    width = _width(max(64, q.shape[3], v.shape[3]))
    fits = (width == 64 or has_large_shared_memory(q.device)) and (q.itemsize == 2 or not q.is_cuda)
    return TILINGS[width] if fits else _FRUGAL


def _width(size: int) -> int:
    return max(16, next_power_of_2(size))


@functools.cache
def _processors(device: torch.device) -> int:
    """A CPU does as an H100 would."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 132
