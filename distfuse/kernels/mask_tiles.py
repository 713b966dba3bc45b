"""Summarises an attention mask, on the device, as the tiles that are full or partial. The others are empty."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from distfuse.kernels.launch import launch

WORD = tl.constexpr(32)

# The mask of a packed row is int32 [1, 1, SPAN_ROWS, tokens]. Query i sees key j if `start[j] <= i < end[j]` and
# `column[i] < limit[j]`. A token neither sees, nor is seen by, any outside `range(low, high)`.
START, END, LIMIT, COLUMN, LOW, HIGH = map(tl.constexpr, range(6))
SPAN_ROWS = 6


@dataclass(frozen=True)
class TileList:
    """The tiles that are not empty, for each strip of rows of each of a mask's matrices.

    No list is empty: a strip that is wholly hidden lists one tile as partial.
    """

    # [batch, heads, strips, 1 + tiles]: how many there are, then for each, twice its index plus one if it is partial.
    entries: torch.Tensor
    # [batch, heads, strips, tiles, words, rows]: a bool mask's partial tiles, a bit for each column. Else None.
    bits: torch.Tensor | None


@triton.jit
def _sees(spans: tl.tensor, tokens: tl.int32, queries: tl.tensor, keys: tl.tensor) -> tl.tensor:
    start = tl.load(spans + START * tokens + keys, keys < tokens, 0)
    end = tl.load(spans + END * tokens + keys, keys < tokens, 0)
    limit = tl.load(spans + LIMIT * tokens + keys, keys < tokens, 0)
    column = tl.load(spans + COLUMN * tokens + queries, queries < tokens, 0)
    return (start <= queries) & (queries < end) & (column < limit)


@triton.jit
def list_tiles(
    mask: tl.tensor,
    entries: tl.tensor,
    bits: tl.tensor,
    offset: tl.int64,
    batch_stride: tl.int64,
    head_stride: tl.int64,
    row_stride: tl.int64,
    column_stride: tl.int64,
    heads: tl.int32,
    row_count: tl.int32,
    column_count: tl.int32,
    order: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    """`order` is 1 to also hide what lies above the diagonal, -1 for what lies below, else 0.

    `SPANS` is 1 for the mask of a packed row, -1 for that with keys as the rows, else 0.
    """
    strip = tl.program_id(0)
    strips, tiles = tl.cdiv(row_count, ROWS), tl.cdiv(column_count, COLUMNS)
    matrix = strip // strips
    rows = strip % strips * ROWS + tl.arange(0, ROWS)[:, None]
    if SPANS:
        mask += offset
        first = tl.min(tl.load(mask + LOW * row_count + rows, rows < row_count, row_count)) // COLUMNS
        last = tl.cdiv(tl.max(tl.load(mask + HIGH * row_count + rows, rows < row_count, 0)), COLUMNS)
    else:
        mask += offset + matrix // heads * batch_stride + matrix % heads * head_stride + rows * row_stride
        first, last = 0, tiles
    entries += strip.to(tl.int64) * (1 + tiles)
    lanes = tl.arange(0, WORD)[None, :]
    count = 0
    for tile in range(first, last):
        flags = tl.zeros((ROWS, WORD), tl.int32)
        for word in tl.static_range(COLUMNS // WORD):
            columns = tile * COLUMNS + word * WORD + lanes
            inside = (rows < row_count) & (columns < column_count) & ((rows - columns) * order >= 0)
            if SPANS == 1:
                values = inside & _sees(mask, row_count, rows, columns)
            elif SPANS == -1:
                values = inside & _sees(mask, row_count, columns, rows)
            else:
                values = tl.load(mask + columns * column_stride, inside, 0)
            if bits is None:
                visible = inside & (values.to(tl.float32) != float("-inf"))
                plain = inside & (values.to(tl.float32) == 0)
            else:
                visible = values != 0
                plain = visible
                slot = (strip.to(tl.int64) * tiles + tile) * (COLUMNS // WORD) + word
                tl.store(bits + slot * ROWS + tl.arange(0, ROWS), tl.sum(visible.to(tl.int32) << lanes, 1))
            # Rows past the end are never stored, so they do not make a tile partial. Columns past the end do.
            flags |= tl.where(visible, 1, 0) | tl.where(plain | (rows >= row_count), 0, 1 << 16)
        totals = tl.sum(tl.sum(flags, 1), 0)
        if totals & 0xFFFF:
            count += 1
            tl.store(entries + count, 2 * tile + (totals >> 16 != 0).to(tl.int32))
    if count == 0:
        tl.store(entries + 1, 2 * first + 1)
    tl.store(entries, tl.maximum(count, 1))


def is_spans(mask: torch.Tensor | None) -> bool:
    return mask is not None and mask.dtype == torch.int32


def as_matrices(mask: torch.Tensor) -> torch.Tensor:
    """Spans as a bool mask, and any other mask as it is."""
    if not is_spans(mask):
        return mask
    start, end, limit, column, _, _ = mask[0, 0]
    queries = torch.arange(len(start), dtype=mask.dtype, device=mask.device)[:, None]
    return ((start <= queries) & (queries < end) & (column[:, None] < limit))[None, None]


def summarise(mask: torch.Tensor, rows: int, columns: int, *, causal: bool, transposed: bool) -> TileList:
    """List the tiles of `rows` by `columns` of a bool or additive [batch, heads, queries, keys] mask of any strides.

    The mask may also be contiguous spans. Rows are queries, or keys if `transposed`. The host does not wait.
    """
    spans = (-1 if transposed else 1) * is_spans(mask)
    if transposed and not spans:
        mask = mask.mT
    batch, heads, row_count, column_count = mask.shape
    row_count = column_count if spans else row_count
    strips, tiles = -(-row_count // rows), -(-column_count // columns)
    entries = mask.new_empty((batch, heads, strips, 1 + tiles), dtype=torch.int32)
    bits = None
    if not mask.is_floating_point():
        bits = entries.new_empty((batch, heads, strips, tiles, columns // WORD.value, rows))
    # A view may start anywhere, so the kernel gets the storage's start, which is aligned, and an offset.
    start = mask.as_strided((1,), (1,), 0)
    order = 0 if not causal else -1 if transposed else 1
    launch(
        list_tiles,
        batch * heads * strips,
        *(start, entries, bits, mask.storage_offset(), *mask.stride(), heads, row_count, column_count, order),
        warps=8,
        stages=1,
        ROWS=rows,
        COLUMNS=columns,
        SPANS=spans,
    )
    return TileList(entries, bits)
