"""`DISTFUSE_VERIFY=1`: each kernel's results against the same ops in float64, on the data that it really got."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.ir import Value
from distfuse.compile.pointwise import POINTWISE
from distfuse.compile.runtime.reference import MEANINGS, reference_results
from distfuse.compile.schedule.steps import Launch

# Of an element's size plus the tensor's typical one: a few roundings, or for float32 a long sum in another order.
TOLERANCE = {torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-15, torch.float64: 2**-36}
SLACK = 8  # How many times torch's own error a kernel may have on top, which is what counts where terms cancel.
MOST_FLIPPED = 1e-4  # The share of elements that a last bit may send the other way at a comparison.


def verifier(launch: Launch, name: str, symbols: Sequence[str], device: torch.device) -> Callable[..., Any]:
    """Takes the sizes and what the launch reads, before it runs. What that gives takes what it wrote."""
    values = [value for fusion in launch for value in fusion.values]
    written = [value for fusion in launch for value in fusion.written]
    kept = {fusion: [TOLERANCE.get(value.dtype, 0) for value in fusion.values] for fusion in launch}
    tolerance = {value: max(kept[fusion]) for fusion in launch for value in fusion.written}
    flips = MOST_FLIPPED * any(map(_can_flip, values))
    plain, precise = (reference_results(launch, symbols, device, precise) for precise in (False, True))

    def expect(sizes: Sequence[int], *reads: Any) -> Callable[..., None]:
        # Copies, since a scatter writes over what it reads.
        usual, exact = ({value: x.clone() for value, x in results(sizes, reads)} for results in (plain, precise))

        def compare(*tensors: Tensor) -> None:
            for value, got in zip(written, tensors):
                if _races(value):
                    continue
                if "parts" in value.attrs:
                    got = MEANINGS["reduce"](got, value.attrs.get("how", "sum"), (0,))
                off = _off(got, usual[value], exact[value], tolerance[value])
                if (count := int(off.sum())) > flips * off.numel():
                    raise ArithmeticError(_report(name, value, values, got, exact[value], off, count))

        return compare

    return expect


def _can_flip(value: Value) -> bool:
    jumps = POINTWISE[value.op].jumps if value.op in POINTWISE else not value.dtype.is_floating_point
    return jumps and any(arg.dtype.is_floating_point for arg in value.args)


def _races(value: Value) -> bool:
    """Where indices repeat, any of the elements written may be the one that stays."""
    return value.op == "scatter" and not value.attrs["accumulate"]


def _off(got: Tensor, usual: Tensor, exact: Tensor, tolerance: float) -> Tensor:
    usual = usual.to(got.dtype)
    agrees = (got == usual) | (got == exact.to(got.dtype))
    if not got.is_floating_point():
        return ~agrees
    size, noise = (x.abs().nan_to_num(0, 0, 0) for x in (exact, usual - exact))
    allowed = tolerance * (size + size.mean()) + SLACK * (noise + noise.mean()) + torch.finfo(got.dtype).tiny
    return ~(agrees | ((got - exact).abs() <= allowed) | (got.isnan() & (usual.isnan() | exact.isnan())))


def _report(
    name: str, value: Value, values: Sequence[Value], got: Tensor, exact: Tensor, off: Tensor, count: int
) -> str:
    first = tuple(off.nonzero()[0].tolist())
    lines = dict.fromkeys(str(x.origin) for x in (value, *values) if x.origin and x.origin.file)
    return "\n  ".join(
        [
            f"DISTFUSE_VERIFY: the kernel {name} is off in {count} of {off.numel()} elements of a {got.dtype} result. "
            f"At {list(first)} it gave {got[first].item()}, and the reference {exact[first].item()}. This is a fault "
            "in distfuse, and DISTFUSE_EXECUTOR=reference avoids it. The result's line, then the kernel's others:",
            *lines,
        ]
    )
