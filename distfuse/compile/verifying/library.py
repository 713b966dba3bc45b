"""A library call's results against its reference in float64."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from distfuse.compile.ir import FP8, Origin
from distfuse.compile.library import LIBRARY
from distfuse.compile.verifying.comparing import TOLERANCE, fault, if_memory_allows, off


def verified(errors: dict[str, float], name: str, origin: Origin | None) -> Callable[..., Sequence[Tensor | None]]:
    """`errors` gets the worst that each approximate call has been off by."""

    def call(*operands: Tensor | None, kernels: bool, **options: Any) -> Sequence[Tensor | None]:
        results = LIBRARY[name].run(*operands, kernels=kernels, **options)
        with if_memory_allows(f"the library call {name}"):
            _check(name, operands, options, results, origin)
            if measure := LIBRARY[name].intended_error:
                sizes = " by ".join(str(size) for size in (operands[0].shape[-1], results[0].shape[-1]))  # type: ignore[union-attr]
                what, error = (
                    f"{name} of {sizes} in {origin and (origin.module or origin)}",
                    measure(results, *operands),
                )
                errors[what] = max(error, errors.get(what, 0))
        return results

    return call


def _check(
    name: str, operands: Sequence[Any], options: dict[str, Any], results: Sequence[Tensor | None], origin: Origin | None
) -> None:
    floats = [x is not None and x.is_floating_point() for x in operands]
    tolerance = max(TOLERANCE[x.dtype] for x, is_float in zip(operands, floats) if is_float and x.dtype != FP8)
    op = LIBRARY[name]
    usuals = op.reference(*operands, **options)
    exacts = op.reference(*(x.double() if is_float else x for x, is_float in zip(operands, floats)), **options)
    doubts: Sequence[Any] = op.doubt(*operands, **options) if op.doubt else [0] * len(results)
    undefined = op.undefined(*operands, **options) if op.undefined else {}
    for number, (got, usual, exact, doubt) in enumerate(zip(results, usuals, exacts, doubts)):
        if got is None or usual is None or exact is None:
            continue
        wrong = off(got, usual, exact, max(tolerance, TOLERANCE[got.dtype]), by_rows=True, doubt=doubt)
        wrong[undefined.get(number, slice(0))] = False
        if wrong.any():
            cure = "leaving that part of the model uncompiled"
            raise fault(f"the library call {name}", f"its result {number}", got, exact, wrong, cure, [origin])
