"""DTensors are unwrapped at a graph's edge, so that it holds this rank's plain tensors and explicit collectives."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

Function = Callable[..., Sequence[Any]]


def with_local_tensors(
    function: Function,
    arguments: Sequence[Any],
    examples: Sequence[Any],
    compile_locally: Callable[[Function, Sequence[Any], Sequence[Any]], Function],
) -> Function:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    sharded = {n: _wrapper(example) for n, example in enumerate(examples) if dtensor and isinstance(example, dtensor)}
    if dtensor is None or not sharded:
        return compile_locally(function, arguments, examples)
    wrappers: dict[int, Callable[[Any], Any]] = {}

    def local(values: Sequence[Any]) -> list[Any]:
        return [value.to_local() if isinstance(value, dtensor) else value for value in values]

    def on_local_tensors(*args: Any) -> Sequence[Any]:
        outputs = function(*(sharded[n](arg) if n in sharded else arg for n, arg in enumerate(args)))
        wrappers.update({n: _wrapper(output) for n, output in enumerate(outputs) if isinstance(output, dtensor)})
        return local(outputs)

    compiled = compile_locally(on_local_tensors, local(arguments), local(examples))

    def call(*args: Any) -> Sequence[Any]:
        return [wrappers[n](output) if n in wrappers else output for n, output in enumerate(compiled(*local(args)))]

    return call


def _wrapper(like: Any) -> Callable[[Any], Any]:
    kind, mesh, placements = type(like), like.device_mesh, like.placements
    # `int` adds a guard: a DTensor's sizes are fixed in its graph.
    shape, strides = tuple(map(int, like.shape)), tuple(map(int, like.stride()))
    return lambda local: kind.from_local(local, mesh, placements, run_check=False, shape=shape, stride=strides)
