"""Products of rows that are sorted into groups, where `ends` holds the row at which each group ends.

The grids have room for any split of the rows, so the host never reads `ends`.
"""

import torch
import triton
import triton.language as tl

from distfuse.kernels import prelude as P
from distfuse.kernels.launch import cdiv, has_large_shared_memory, launch, next_power_of_2


@triton.jit
def _add_product(
    total: tl.tensor,
    x: tl.tensor,
    matrices: tl.tensor,
    group: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """Rows `m` and columns `n` must exist."""
    k = tl.arange(0, TILE_K)
    left = x + m[:, None] * K + k[None, :]
    at = k[:, None] + n[None, :] * K if TRANSPOSED else k[:, None] * N + n[None, :]
    right = matrices + group.to(tl.int64) * (K * N) + at
    for first in range(0, K, TILE_K):
        if K % TILE_K:
            inside = first + k < K
            total = P.dot(tl.load(left, inside[None, :], other=0), tl.load(right, inside[:, None], other=0), total)
        else:
            total = P.dot(tl.load(left), tl.load(right), total)
        left, right = left + TILE_K, right + (TILE_K if TRANSPOSED else TILE_K * N)
    return total


@triton.jit
def multiply_groups(
    x: tl.tensor,
    matrices: tl.tensor,
    thin: tl.tensor,
    factors: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RANK: tl.constexpr,
    FACTORS_TRANSPOSED: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_RANK: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    tile, n = tl.program_id(0) // across, tl.program_id(0) % across * TILE_N + tl.arange(0, TILE_N)
    # The rows behind the last group are one more, whose results are zeros.
    lanes = tl.arange(0, LANES)
    stops = tl.minimum(tl.load(ends + lanes, lanes < GROUPS, other=rows), rows)
    starts = tl.load(ends + lanes - 1, (lanes > 0) & (lanes <= GROUPS), other=rows)
    starts = tl.where(lanes == 0, 0, tl.maximum(starts, 0))
    tiles = (tl.maximum(stops - starts, 0) + TILE_M - 1) // TILE_M
    before = tl.cumsum(tiles, 0) - tiles
    mine = (before <= tile) & (tile < before + tiles)
    group, stop = tl.sum(tl.where(mine, lanes, 0), 0), tl.sum(tl.where(mine, stops, 0), 0)
    start = tl.sum(tl.where(mine, starts + (tile - before) * TILE_M, 0), 0)
    if start < stop:
        m = (start + tl.arange(0, TILE_M)).to(tl.int64)
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        if group < GROUPS:  # Lanes beyond the edges read other elements, which spares the loop its masks.
            rows_read, columns_read = tl.minimum(m, stop - 1), n % N if N % TILE_N else n
            total = _add_product(total, x, matrices, group, rows_read, columns_read, K, N, TRANSPOSED, TILE_K)
            if RANK:
                total = _add_product(
                    total, thin, factors, group, rows_read, columns_read, RANK, N, FACTORS_TRANSPOSED, TILE_RANK
                )
        inside = (m[:, None] < stop) & (n[None, :] < N)
        tl.store(out + m[:, None] * N + n[None, :], P.narrow(total, out.dtype.element_ty), inside)


@triton.jit
def sum_outer_products(
    x: tl.tensor,
    y: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    K: tl.constexpr,
    N: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_K: tl.constexpr,
    TILE_N: tl.constexpr,
) -> None:
    across: tl.constexpr = (N + TILE_N - 1) // TILE_N
    tiles: tl.constexpr = (K + TILE_K - 1) // TILE_K * across
    group, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    k, n = tile // across * TILE_K + tl.arange(0, TILE_K), tile % across * TILE_N + tl.arange(0, TILE_N)
    start = tl.maximum(tl.load(ends + group - 1, group > 0, other=0), 0)
    stop = tl.minimum(tl.load(ends + group), rows)
    total = tl.zeros((TILE_K, TILE_N), tl.float32)
    for first in range(start, stop, TILE_M):
        m = (first + tl.arange(0, TILE_M)).to(tl.int64)
        left = tl.load(x + m[None, :] * K + k[:, None], (m[None, :] < stop) & (k[:, None] < K), other=0)
        right = tl.load(y + m[:, None] * N + n[None, :], (m[:, None] < stop) & (n[None, :] < N), other=0)
        total = P.dot(left, right, total)
    matrix, inside = out + group.to(tl.int64) * (K * N), (k[:, None] < K) & (n[None, :] < N)
    tl.store(matrix + k[:, None] * N + n[None, :], P.narrow(total, out.dtype.element_ty), inside)


def _tile(size: int, most: int) -> int:
    return min(max(next_power_of_2(size), 16), most)


def _tiles(x: torch.Tensor, groups: int, columns: int) -> dict[str, int]:
    """Two heights only, as each is a kernel to compile."""
    most = 128 if x.element_size() == 2 else 64
    height = 16 if len(x) <= 16 * groups or most == 64 else 64
    return {"TILE_M": height, "TILE_K": _tile(x.shape[1], most), "TILE_N": _tile(columns, most)}


def _settings(x: torch.Tensor, groups: int, columns: int) -> dict[str, int]:
    tiles = _tiles(x, groups, columns)
    if min(x.shape[1], columns) < 256 or len(x) < 64 * groups or x.element_size() > 2:
        return tiles | {"warps": 4, "stages": 3}
    if not has_large_shared_memory(x.device):
        return {"TILE_M": 128, "TILE_K": 64, "TILE_N": 128, "warps": 4, "stages": 3}
    return {"TILE_M": 128, "TILE_K": 64, "TILE_N": 256, "warps": 8, "stages": 4}


def multiply(
    x: torch.Tensor,
    matrices: torch.Tensor,
    ends: torch.Tensor,
    transposed: bool,
    thin: torch.Tensor | None = None,
    factors: torch.Tensor | None = None,
    factors_transposed: bool = False,
) -> torch.Tensor:
    """Each row of `x` times its group's matrix, or its transpose, plus the same of `thin`. All are contiguous."""
    (rows, inner), groups, columns = x.shape, len(matrices), matrices.shape[1 if transposed else 2]
    out, settings, rank = (
        x.new_empty(rows, columns),
        _settings(x, groups, columns),
        0 if thin is None else thin.shape[1],
    )
    programs = (rows // settings["TILE_M"] + min(groups + 1, rows)) * cdiv(columns, settings["TILE_N"])
    settings |= {"GROUPS": groups, "LANES": next_power_of_2(groups + 1), "K": inner, "N": columns, "RANK": rank}
    settings |= {"TRANSPOSED": transposed, "FACTORS_TRANSPOSED": factors_transposed, "TILE_RANK": _tile(rank, 64)}
    launch(multiply_groups, programs, x, matrices, thin, factors, ends, out, rows, **settings)
    return out


def outer(x: torch.Tensor, y: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """For each group, its rows of `x` transposed times its rows of `y`. All are contiguous."""
    (rows, height), groups, width = x.shape, len(ends), y.shape[1]
    out, tiles = x.new_empty(groups, height, width), _tiles(x, groups, width)
    programs = groups * cdiv(height, tiles["TILE_K"]) * cdiv(width, tiles["TILE_N"])
    warps = 8 if tiles["TILE_K"] * tiles["TILE_N"] > 2**13 else 4
    launch(sum_outer_products, programs, x, y, ends, out, rows, warps=warps, stages=2, K=height, N=width, **tiles)
    return out
