"""A library call's results against its definition in float64."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from distfuse.compile.ir import Origin
from distfuse.compile.verifying.comparing import TOLERANCE, fault, if_memory_allows, off
from distfuse.compile.verifying.definitions import DEFINITIONS, attention_backward_doubt

Function = Callable[..., Sequence[Tensor | None]]


def verified(name: str, function: Function, origin: Origin | None) -> Function:
    def call(*operands: Tensor | None, kernels: bool, **options: Any) -> Sequence[Tensor | None]:
        results = function(*operands, kernels=kernels, **options)
        with if_memory_allows(f"the library call {name}"):
            _check(name, operands, options, results, origin)
        return results

    return call


def _check(
    name: str, operands: Sequence[Any], options: dict[str, Any], results: Sequence[Tensor | None], origin: Origin | None
) -> None:
    floats = [x is not None and x.is_floating_point() for x in operands]
    tolerance = max(TOLERANCE[x.dtype] for x, is_float in zip(operands, floats) if is_float)
    usuals = DEFINITIONS[name](*operands, **options)
    exacts = DEFINITIONS[name](*(x.double() if is_float else x for x, is_float in zip(operands, floats)), **options)
    doubts: Sequence[Any] = (
        attention_backward_doubt(*operands, **options) if name == "attention_backward" else [0] * len(results)
    )
    for number, (got, usual, exact, doubt) in enumerate(zip(results, usuals, exacts, doubts)):
        if got is None or usual is None or exact is None or (name, number) == ("attention", 1):
            continue  # Backends differ in the log-sum-exp of a hidden row. A wrong one shows in backward.
        wrong = off(got, usual, exact, max(tolerance, TOLERANCE[got.dtype]), by_rows=True, doubt=doubt)
        if name == "grouped_matmul" and len(ends := operands[2]):
            wrong[int(ends[-1]) :] = False
        if wrong.any():
            cure = "leaving that part of the model uncompiled"
            raise fault(f"the library call {name}", f"its result {number}", got, exact, wrong, cure, [origin])
