"""bitsandbytes' ops on 4-bit weights, lowered to `dequantize` and a plain product, with the same roundings."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Extent, product
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.lowering.table import lowers
from distfuse.hf.patches import while_traced
from distfuse.internals.torch_api import autocast_dtype

_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * level / 12 for sign in (1, -1) for level in (0.0, 0.0625, 8, 12, 4, 6, 2, 3))
_LEVELS = {"nf4": _NF4, "fp4": _FP4}
SCALES_IN_A_BLOCK = 256  # Of double quantization.


def nf4(dtype: torch.dtype) -> Any:
    """QLoRA's usual settings, for products in `dtype`."""
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )


def _flat(x: Value) -> Value:
    return tensors.view(x, [x.numel])


def _table(levels: Sequence[float]) -> Value:
    table, places = tensors.full([len(levels)], levels[0], torch.float32), ops.iota(size=len(levels))
    for place, level in list(enumerate(levels))[1:]:
        table = tensors.where(tensors.apply("eq", places, place), level, table)
    return table


def _dequantize_4bit(
    _: object, codes: Value, scales: Value, block: int, kind: str, shape: Sequence[Extent], dtype: torch.dtype
) -> Value:
    if (codes := _flat(codes)).dtype != torch.uint8:  # FSDP wants them stored as floats.
        as_bytes = TensorType((codes.numel * codes.dtype.itemsize,), torch.uint8)
        (codes,) = tensors.call("aten.view.dtype", [codes, torch.uint8], [as_bytes], aliases=True)
    return ops.dequantize(codes, _flat(scales), _table(_LEVELS[kind]), shape=shape, block=block, dtype=dtype)


def _dequantize_8bit(_: object, codes: Value, scales: Value, table: Value, block: int, dtype: torch.dtype) -> Value:
    return ops.dequantize(_flat(codes), _flat(scales), table, shape=codes.shape, block=block, dtype=dtype)


def _linear_4bit(
    _: object,
    x: Value,
    codes: Value,
    shape: Sequence[Extent],
    scales: Value,
    block: int,
    kind: str,
    bias: Value | None = None,
    absmax_8bit: Value | None = None,
    absmax_code: Value | None = None,
    absmax_offset: Value | None = None,
) -> Value:
    if absmax_8bit and absmax_code and absmax_offset:
        centred = _dequantize_8bit(None, absmax_8bit, scales, absmax_code, SCALES_IN_A_BLOCK, torch.float32)
        scales = tensors.add(centred, absmax_offset)
    weight = _dequantize_4bit(None, codes, scales, block, kind, shape, x.dtype)
    result = ops.matmul(tensors.view(x, [product(x.shape[:-1]), shape[1]]), tensors.transpose(weight))
    return tensors.add(result, bias) if bias else result


def lower_bitsandbytes() -> None:
    lowers("bitsandbytes::dequantize_4bit.default")(_dequantize_4bit)
    lowers("bitsandbytes::dequantize_blockwise.default")(_dequantize_8bit)
    lowers("bitsandbytes::gemm_4bit.default")(_linear_4bit)


def _forward(self: Any, x: torch.Tensor) -> torch.Tensor:
    """`Linear4bit`'s own casts its bias in place, which Dynamo cannot follow, and hides its product from autocast."""
    import bitsandbytes as bnb

    bnb.nn.modules.fix_4bit_weight_quant_state_from_module(self)
    dtype = autocast_dtype(x) or self.compute_dtype or x.dtype
    bias = None if self.bias is None else self.bias.to(dtype)
    return bnb.matmul_4bit(x.to(dtype), self.weight, self.weight.quant_state, bias=bias).to(x.dtype)


def make_four_bits_traceable() -> None:
    if layers := sys.modules.get("bitsandbytes.nn"):
        _trace_as_ours(layers.Linear4bit)


@functools.cache
def _trace_as_ours(kind: type) -> None:
    while_traced(kind, "forward", _forward)
