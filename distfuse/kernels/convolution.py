"""A short convolution along the tokens, with taps of its own for each channel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from distfuse.kernels import prelude as P
from distfuse.kernels.launch import cdiv, launch

ROWS, COLUMNS = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def convolve_tokens(
    x: tl.tensor,
    taps: tl.tensor,
    segments: tl.tensor,
    out: tl.tensor,
    tokens: tl.int32,
    length: tl.int32,
    direction: tl.int32,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    across: tl.constexpr = (CHANNELS + COLUMNS - 1) // COLUMNS
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    channels = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        shift = (TAPS - 1 - tap) * direction
        seen = (rows < tokens) & (rows % length + shift >= 0) & (rows % length + shift < length)
        if segments is not None:
            seen &= tl.load(segments + rows + shift, seen, 0) == tl.load(segments + rows, seen, 0)
        values = tl.load(x + (rows + shift).to(tl.int64) * CHANNELS + channels, seen & (channels < CHANNELS), 0.0)
        # As a whole tile, which then has the layout of the values.
        weights = tl.load(taps + tap * CHANNELS + tl.broadcast_to(channels, values.shape), channels < CHANNELS, 0.0)
        total += P.widen(values) * P.widen(weights)
    inside = (rows < tokens) & (channels < CHANNELS)
    tl.store(out + rows.to(tl.int64) * CHANNELS + channels, P.narrow(total, out.dtype.element_ty), inside)


def convolve(x: Tensor, taps: Tensor, segments: Tensor | None, reverse: bool) -> Tensor:
    """All are contiguous."""
    (batch, length, channels), out = x.shape, torch.empty_like(x)
    programs = cdiv(batch * length, ROWS.value) * cdiv(channels, COLUMNS.value)
    numbers = batch * length, length, 1 if reverse else -1
    launch(
        convolve_tokens,
        programs,
        x,
        taps,
        segments,
        out,
        *numbers,
        warps=4,
        stages=1,
        CHANNELS=channels,
        TAPS=len(taps),
    )
    return out
