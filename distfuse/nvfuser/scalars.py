"""Ops on scalars alone. They run on the host, before any kernel, so that their results can be sizes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from distfuse.compile import tensors
from distfuse.compile.extents import Extent
from distfuse.nvfuser.dtypes import category, python_type
from distfuse.nvfuser.eager import number_of
from distfuse.nvfuser.sizes import Knowledge, Misfit, Scalar, Sizes
from distfuse.nvfuser.table import ROWS, Context

_FORMULAS: dict[str, Callable[..., Extent]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "set": lambda x: x,
    "cast": lambda x: x,
}


def scalar_op(sizes: Sizes, name: str, args: Sequence[Any], dtype: torch.dtype) -> Scalar:
    row, convert = ROWS[name], python_type(dtype)
    operands = tuple(arg for arg in args if isinstance(arg, Scalar))
    slots = [arg.dtype if isinstance(arg, Scalar) else None for arg in args]
    others = [None if slot else arg for slot, arg in zip(slots, args)]

    def function(*numbers: Any) -> Any:
        given = iter(numbers)
        filled = [next(given) if slot else other for slot, other in zip(slots, others)]
        if row.on_host:
            with contextlib.suppress(ArithmeticError, TypeError, ValueError):  # Torch gives infinity or NaN there.
                return convert(row.on_host(*filled))
        at = Context(Sizes(Knowledge()), torch.device("cpu"), dtype=dtype)
        result = row.lower(at, *(Scalar(x, slot) if slot else x for slot, x in zip(slots, filled)))
        return convert(number_of(tensors.to(result, dtype)))

    try:
        value = function(*(operand.value for operand in operands))
    except RuntimeError as error:
        raise Misfit(f"it has no value for {[operand.value for operand in operands]}: {error}") from None
    if all(operand.constant for operand in operands):
        return Scalar(value, dtype)
    result = Scalar(value, dtype, function=function, operands=operands)
    if name in _FORMULAS and all(category(x.dtype) == 1 for x in (result, *operands)):
        return replace(result, formula=lambda: _FORMULAS[name](*map(sizes.extent, operands)))
    return result
