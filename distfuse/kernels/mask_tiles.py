"""Summarises an attention mask, on the device, as the tiles that are full or partial. The others are empty."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from distfuse.kernels.launch import launch

WORD = tl.constexpr(32)


@dataclass(frozen=True)
class TileList:
    """The tiles that are not empty, for each strip of rows of each of a mask's matrices.

    No list is empty: a strip that is wholly hidden lists its first tile as partial.
    """

    # [batch, heads, strips, 1 + tiles]: how many there are, then for each, twice its index plus one if it is partial.
    entries: torch.Tensor
    # [batch, heads, strips, tiles, words, rows]: a bool mask's partial tiles, a bit for each column. Else None.
    bits: torch.Tensor | None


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
) -> None:
    """`order` is 1 to also hide what lies above the diagonal, -1 for what lies below, else 0."""
    strip = tl.program_id(0)
    strips, tiles = tl.cdiv(row_count, ROWS), tl.cdiv(column_count, COLUMNS)
    matrix = strip // strips
    rows = strip % strips * ROWS + tl.arange(0, ROWS)[:, None]
    mask += offset + matrix // heads * batch_stride + matrix % heads * head_stride + rows * row_stride
    entries += strip.to(tl.int64) * (1 + tiles)
    lanes = tl.arange(0, WORD)[None, :]
    count = 0
    for tile in range(tiles):
        flags = tl.zeros((ROWS, WORD), tl.int32)
        for word in tl.static_range(COLUMNS // WORD):
            columns = tile * COLUMNS + word * WORD + lanes
            inside = (rows < row_count) & (columns < column_count) & ((rows - columns) * order >= 0)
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
        tl.store(entries + 1, 1)
    tl.store(entries, tl.maximum(count, 1))


def summarise(mask: torch.Tensor, rows: int, columns: int, *, causal: bool, transposed: bool) -> TileList:
    """List the tiles of `rows` by `columns` of a bool or additive [batch, heads, queries, keys] mask of any strides.

    Rows are queries, or keys if `transposed`. The host does not wait for the device.
    """
    if transposed:
        mask = mask.mT
    batch, heads, row_count, column_count = mask.shape
    strips, tiles = -(-row_count // rows), -(-column_count // columns)
    entries = mask.new_empty((batch, heads, strips, 1 + tiles), dtype=torch.int32)
    bits = None
    if mask.dtype == torch.bool:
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
    )
    return TileList(entries, bits)
