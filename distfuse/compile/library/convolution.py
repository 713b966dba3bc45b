"""The short causal convolution of recurrent layers.

x is [batch, length, channels] and `taps` is [width, channels], whose last row weighs the token itself and the others
those before it. `reverse` takes those after it instead, which gives the gradient. If `segments`, [batch, length], is
given, only tokens with equal numbers there see each other.
"""

import torch
from torch import Tensor

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.library.table import LibraryOp, aligned, widened
from distfuse.compile.ops import same_shape
from distfuse.kernels import convolution


def causal_convolution(
    x: Tensor, taps: Tensor, segments: Tensor | None, *, reverse: bool, kernels: bool
) -> list[Tensor]:
    if not kernels or x.dtype == torch.float64 or not x.numel():
        return _reference(x, taps, segments, reverse=reverse)
    return [convolution.convolve(aligned(x), aligned(taps), None if segments is None else aligned(segments), reverse)]


def _reference(x: Tensor, taps: Tensor, segments: Tensor | None, *, reverse: bool) -> list[Tensor]:
    out, length = widened(x.new_zeros(x.shape)), x.shape[1]
    for distance, tap in zip(range(length), widened(taps).flip(0)):
        early, late = slice(length - distance), slice(distance, None)
        source, target = (late, early) if reverse else (early, late)
        term = x[:, source] * tap
        out[:, target] += (
            term if segments is None else term.where((segments[:, early] == segments[:, late])[..., None], 0)
        )
    return [out.to(x.dtype)]


def _check(x: Value, taps: Value, segments: Value | None, **_options: bool) -> None:
    fit = x.rank == 3 and same_shape(taps.shape[1:], x.shape[2:])
    if not fit or (segments and not same_shape(segments.shape, x.shape[:2])):
        raise InvalidGraph(f"{x} are not rows of tokens for the taps {taps}, in the segments {segments}")


CAUSAL_CONVOLUTION = LibraryOp(
    "Tensor x, Tensor taps, Tensor? segments, *, bool reverse",
    run=causal_convolution,
    reference=_reference,
    results=lambda x, *_, **__: [TensorType(x.shape, x.dtype)],
    check=_check,
    sharding=lambda x, taps, segments, **_: [
        ["b", None, "c"],
        [None, "c"],
        *[["b"]] * bool(segments),
        ["b", None, "c"],
    ],
).register()
