"""A generated kernel's results against the same ops in float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.evaluator import reduce
from distfuse.compile.ir import FP8, Value
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.pointwise import POINTWISE
from distfuse.compile.runtime.reference import reference_results
from distfuse.compile.schedule.steps import Fusion, Launch
from distfuse.compile.verifying.comparing import TOLERANCE, fault, off

MOST_FLIPPED = 1e-4  # The share of elements that a last bit may send the other way at a comparison.


def verifier(launch: Launch, name: str, symbols: Sequence[str], device: torch.device) -> Callable[..., Any]:
    """Takes the sizes and what the launch reads, before it runs. What that gives takes what it wrote."""
    values = [value for fusion in launch for value in fusion.values]
    written = [value for fusion in launch for value in fusion.written]
    kept = {
        fusion: [TOLERANCE.get(value.dtype, 0) for value in fusion.values if value.dtype != FP8] for fusion in launch
    }
    tolerance = {
        value: max(TOLERANCE.get(value.dtype, 0), *kept[fusion], 0) for fusion in launch for value in fusion.written
    }
    unchecked = {value for fusion in launch if _finds_a_stored_float(fusion) for value in fusion.written}
    flips = MOST_FLIPPED * any(map(_can_flip, values))
    plain, precise = (reference_results(launch, symbols, device, floats) for floats in (None, torch.float64))

    def expect(sizes: Sequence[int], *reads: Any) -> Callable[..., None]:
        # Copies, since a scatter writes over what it reads.
        usual, exact = ({value: x.clone() for value, x in results(sizes, reads)} for results in (plain, precise))

        def compare(*tensors: Tensor) -> None:
            for value, got in zip(written, tensors):
                if _races(value) or value in unchecked:
                    continue
                if "parts" in value.attrs:
                    got = reduce(got, value.attrs.get("how", "sum"), (0,))
                wrong = off(got, usual[value], exact[value], tolerance[value])
                if int(wrong.sum()) > flips * wrong.numel():
                    what, result, cure = f"the kernel {name}", f"a {got.dtype} result", "DISTFUSE_EXECUTOR=reference"
                    raise fault(what, result, got, exact[value], wrong, cure, (x.origin for x in (value, *values)))

        return compare

    return expect


def _can_flip(value: Value) -> bool:
    jumps = POINTWISE[value.op].jumps if value.op in POINTWISE else not value.dtype.is_floating_point
    return jumps and any(arg.dtype.is_floating_point for arg in value.args)


def _finds_a_stored_float(fusion: Fusion) -> bool:
    """As the backward of a maximum does. Only the kernels' own arithmetic gives that float again to the last bit."""

    def source(x: Value) -> str:
        while x not in fusion.reads and (x.op == "cast" or kind_of(x) is Kind.VIEW):
            x = x.args[0]
        return "memory" if x in fusion.reads else "arithmetic" if x.op in POINTWISE else ""

    tests = (x for x in fusion.values if x.op == "eq" and x.args[0].dtype.is_floating_point)
    return any(set(map(source, test.args)) == {"memory", "arithmetic"} for test in tests)


def _races(value: Value) -> bool:
    """Where indices repeat, any of the elements written may be the one that stays."""
    return value.op == "scatter" and not value.attrs["accumulate"]
