"""What Triton's interpreter lacks or gets wrong: bf16, FP8, libdevice, fast custom reductions and bounds checks."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl

from distfuse.internals.triton_api import (
    BUILDER,
    VECTORISED_COMBINERS,
    Handle,
    Patch,
    numpy_dtype,
    stock_reduce,
)
from distfuse.kernels import prelude

_Stock = type(BUILDER)


def _numbers(handle: Handle) -> np.ndarray:
    """The handle's values. bf16 and FP8 are held as their bits."""
    if handle.dtype.scalar.is_fp8():
        return torch.from_numpy(handle.data.copy()).view(torch.float8_e4m3fn).float().numpy()
    if handle.dtype.scalar.name == "bf16":
        return (handle.data.astype(np.uint32) << 16).view(np.float32)
    return handle.data


def _handle(numbers: np.ndarray, dtype: tl.dtype) -> Handle:
    """`numbers` as `dtype`, rounded to nearest even."""
    if dtype.is_fp8():  # A GPU saturates, where torch would give NaN.
        saturated = torch.from_numpy(np.clip(numbers, -448, 448))
        return Handle(saturated.to(torch.float8_e4m3fn).view(torch.uint8).numpy(), dtype)
    if dtype.name != "bf16":
        return Handle(numbers.astype(numpy_dtype(dtype), copy=False), dtype)
    bits = numbers.astype(np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return Handle(np.where(np.isnan(numbers), 0x7FFF, rounded).astype(np.uint16), dtype)


def _binary(left: Handle, right: Handle, op: np.ufunc) -> Handle:
    result = op(_numbers(left), _numbers(right))
    return _handle(result, tl.int1 if result.dtype == np.bool_ else left.dtype.scalar)


def _dot(a: Handle, b: Handle, accumulator: Handle, *_: object) -> Handle:
    wide = accumulator.data.dtype
    return Handle(_numbers(a).astype(wide) @ _numbers(b).astype(wide) + accumulator.data, accumulator.dtype.scalar)


def _through_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[np.ndarray], np.ndarray]:
    def apply(x: np.ndarray) -> np.ndarray:
        return function(torch.from_numpy(x.copy())).numpy()

    return apply


_LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "copysign", "fmod")},
    **{"a" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: _through_torch(getattr(torch, name)) for name in ("erf", "erfc", "erfinv", "lgamma")},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "pow": np.power,
    "fmul_rn": np.multiply,
    "dmul_rn": np.multiply,
    "fast_fdivide": np.divide,
}


def _libdevice(_library: str, _path: str, symbol: str, operands: list[Handle], dtype: tl.dtype, _pure: bool) -> Handle:
    name = symbol.removeprefix("__nv_")
    function = _LIBDEVICE.get(name) or _LIBDEVICE.get(name.removesuffix("f"))
    if function is None:
        raise NotImplementedError(f"the interpreter does not know libdevice's {name}: add it to {__name__}")
    return _handle(function(*(operand.data for operand in operands)), dtype.scalar)


def block(numbers: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    """An interpreter's tensor of `numbers`; a scalar if they have no dimensions."""
    if numbers.ndim == 0:
        return tl.tensor(_handle(numbers.reshape(1), dtype), dtype)
    return tl.tensor(_handle(numbers, dtype), tl.block_type(dtype, list(numbers.shape)))


_UFUNCS = {prelude.maximum.fn: np.maximum, prelude.minimum.fn: np.minimum, prelude.multiply.fn: np.multiply}


def _reduce(input: Any, axis: Any, combine_fn: Any, keep_dims: Any = False) -> Any:
    axis, keep_dims = getattr(axis, "value", axis), bool(keep_dims)
    single = isinstance(input, tl.tensor)
    if axis is None or (combine_fn.fn in VECTORISED_COMBINERS and not (single and input.dtype.is_bf16())):
        return stock_reduce(input, axis, combine_fn, keep_dims)
    if single and combine_fn.fn in _UFUNCS:
        reduced = _UFUNCS[combine_fn.fn].reduce(_numbers(input.handle), axis, keepdims=keep_dims)
        return block(np.asarray(reduced), input.dtype)
    # Any other combiner runs on whole blocks of neighbours: blocks are powers of two long.
    values = [input] if single else list(input)
    while (length := values[0].handle.data.shape[axis]) > 1:
        pairs = [
            block(_numbers(value.handle).take(range(first, length, 2), axis), value.dtype)
            for first in (0, 1)
            for value in values
        ]
        combined = combine_fn(*pairs)
        values = [combined] if isinstance(combined, tl.tensor) else list(combined)
    if not keep_dims:
        values = [block(_numbers(value.handle).squeeze(axis), value.dtype) for value in values]
    return values[0] if single else tuple(values)


def _device_assert(condition: tl.tensor, message: str = "") -> None:
    if not condition.handle.data.all():
        raise IndexError(message)


def corrections() -> list[Patch]:
    """Patches to apply over the stock interpreter's."""
    return [
        (BUILDER, "cast_impl", lambda source, dtype: _handle(_numbers(source), dtype.scalar)),
        (BUILDER, "create_fp_to_fp", lambda source, dtype, _rounding: _handle(_numbers(source), dtype.scalar)),
        (BUILDER, "get_bf16", lambda value: _handle(np.array([value], np.float32), tl.bfloat16)),
        (BUILDER, "binary_op", _binary),
        (BUILDER, "unary_op", lambda x, op: _handle(op(_numbers(x)), x.dtype.scalar)),
        (BUILDER, "create_dot", _dot),
        (BUILDER, "create_extern_elementwise", _libdevice),
        (tl, "device_assert", _device_assert),
        (tl, "reduce", _reduce),
        (tl.core, "reduce", _reduce),
        (tl.tensor, "__index__", lambda self: int(self.handle.data.item())),
    ]


def bounds_checks(spans: list[tuple[int, int]]) -> list[Patch]:
    """Patches that turn an access outside the address ranges `spans` into an error, where it would corrupt memory."""

    def check(verb: str, pointers: Handle, mask: Handle) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if not addresses.size:
            return
        low, high = int(addresses.min()), int(addresses.max())
        if any(start <= low and high < end for start, end in spans):
            return
        if not np.any([(addresses >= start) & (addresses < end) for start, end in spans], axis=0).all():
            raise IndexError(f"the kernel {verb} outside the storage of its arguments: check its offsets and masks")

    def load(pointers: Handle, mask: Handle, *rest: Any) -> Handle:
        check("reads", pointers, mask)
        return _Stock.create_masked_load(BUILDER, pointers, mask, *rest)

    def store(pointers: Handle, value: Handle, mask: Handle, *rest: Any) -> None:
        check("writes", pointers, mask)
        _Stock.create_masked_store(BUILDER, pointers, value, mask, *rest)

    def atomic(op: object, pointers: Handle, value: Handle, mask: Handle, *rest: Any) -> Handle:
        check("writes", pointers, mask)
        # The stock one ignores strides, and so reads past an operand that repeats a single element.
        dense = (Handle(np.ascontiguousarray(x.data), x.dtype) for x in (pointers, value, mask))
        return _Stock.create_atomic_rmw(BUILDER, op, *dense, *rest)

    return [
        (BUILDER, "create_masked_load", load),
        (BUILDER, "create_masked_store", store),
        (BUILDER, "create_atomic_rmw", atomic),
    ]
