"""Binds a plan to a device."""

from __future__ import annotations

import functools
import hashlib
import linecache
import operator
import re
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile import ops
from distfuse.compile.codegen.kernels import Kernel
from distfuse.compile.library import LIBRARY
from distfuse.compile.loops import run_loop
from distfuse.compile.pipeline import Plan, generate
from distfuse.compile.runtime.building import start_building, wait_for
from distfuse.compile.runtime.collectives import REPLAYABLE
from distfuse.compile.runtime.memory import SizeClassAllocator, check_shape, conform, is_donated, pack, realign
from distfuse.compile.runtime.reference import reference_kernel
from distfuse.compile.verifying.kernels import verifier
from distfuse.compile.verifying.library import verified
from distfuse.compile.verifying.rewrites import verify_rewrites
from distfuse.internals.distributed_api import marked
from distfuse.internals.torch_api import empty_on_current_gpu, raw_stream, reinterpret, tree_leaves
from distfuse.kernels import driver
from distfuse.kernels.binary import Binary, function_from_source
from distfuse.kernels.interpreter import interpret

Run = Callable[[list[Any], Sequence[int]], list[Any]]

# For a profiler: the executables that there are, and whom to tell of new ones.
LIVING: weakref.WeakSet[Executable] = weakref.WeakSet()
OBSERVERS: list[Callable[[Executable], None]] = []


class Executable:
    """`run(inputs, sizes)` gives the outputs, and empties `inputs` so that they can be freed early.

    The caller turns off autograd and autocast, and makes the device current. Kernels start compiling at once, in
    the background, and the first run waits for them.
    """

    def __init__(self, plan: Plan, device: torch.device) -> None:
        self.plan, self.device = plan, device
        self.errors: dict[str, float] = {}  # Of approximate calls, if it verifies.
        compiles = plan.target.executor == "triton"
        self._building = start_building(list(plan.kernels.values()), plan.target) if compiles else []
        loops = (value for value in plan.schedule.graph.values if value.op == "loop")
        self.loops = {value: Executable(value.attrs["body"].plan, device) for value in loops}
        self.run: Run = self._first_run
        LIVING.add(self)
        for observer in OBSERVERS:
            observer(self)

    def binaries(self) -> list[Binary]:
        """Waits for the compiler, and raises what it raised."""
        for body in self.loops.values():
            body.binaries()
        return wait_for(self._building)

    def _first_run(self, inputs: list[Any], sizes: Sequence[int]) -> list[Any]:
        self.run = self.bind(self.kernels())
        return self.run(inputs, sizes)

    def kernels(self) -> list[Callable[..., None]]:
        plan = self.plan
        if plan.target.executor == "triton":
            return [driver.load(binary, self.device.index) for binary in self.binaries()]
        if plan.target.executor == "interpreter":
            return list(map(_interpreted, plan.kernels.values()))
        return [reference_kernel(launch, plan.schedule.graph.symbols, self.device) for launch in plan.kernels]

    def bind(self, kernels: Sequence[Callable[..., None]], mark: Callable[[int], None] | None = None) -> Run:
        """The launcher, calling these in place of its kernels, and `mark` with each step's number before that step."""
        plan, device = self.plan, self.device

        def empty_anywhere(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
            return torch.empty_strided(shape, strides, dtype=dtype, device=device)

        empty = empty_on_current_gpu if device.type == "cuda" else empty_anywhere
        wide = functools.cache(lambda: Executable(generate(plan.schedule, plan.target, wide=True), device))
        names: dict[str, Any] = {
            **{name: op.run for name, op in LIBRARY.items()},
            **{function.__name__: function for function in (check_shape, conform, is_donated, pack, realign)},
            **{f"kernel{number}": kernel for number, kernel in enumerate(kernels)},
            "torch": torch,
            "marked": marked,
            "device": device,
            "mm": torch.mm,
            "bmm": torch.bmm,
            "view": reinterpret,
            "empty": empty,
            "empty_rounded": SizeClassAllocator(empty),
            "leaves": lambda result: (result,) if isinstance(result, Tensor) else tree_leaves(result),
            "constants": plan.constants,
            "loops": {x.attrs["body"]: functools.partial(run_loop, x, body) for x, body in self.loops.items()},
            "callees": _Callees(plan.constants),
            "current_stream": functools.partial(raw_stream, device.index),
            "run_wide": lambda inputs, sizes: wide().run(inputs, sizes),
        }
        if plan.target.verifies:
            symbols = plan.schedule.graph.symbols
            names["verifiers"] = [verifier(x, kernel.name, symbols, device) for x, kernel in plan.kernels.items()]
            names["verified"] = functools.partial(verified, self.errors)
        path = f"<distfuse launcher {hashlib.sha256(plan.launcher.encode()).hexdigest()[:16]}>"
        linecache.cache[path] = (len(plan.launcher), None, plan.launcher.splitlines(keepends=True), path)
        source = re.sub(r"(?m)^    # step (\d+)$", r"    mark(\1)", plan.launcher) if mark else plan.launcher
        names["mark"] = mark
        exec(compile(source, path, "exec"), names)

        def verify_and_run(inputs: list[Any], sizes: Sequence[int]) -> list[Any]:
            verify_rewrites(plan.history, plan.results, inputs, sizes, device)
            return names["run"](inputs, sizes)

        return verify_and_run if plan.history else names["run"]


class _Callees(dict[int, Callable[..., Any]]):
    """The targets of calls, looked up by name when first needed."""

    def __init__(self, constants: Sequence[Any]) -> None:
        self.constants = constants

    def __missing__(self, position: int) -> Callable[..., Any]:
        target: Any = self.constants[position]
        foreign = isinstance(target, ops.Foreign)
        self[position] = target.function if foreign else operator.attrgetter(target)(torch.ops)
        if not foreign and target in REPLAYABLE:
            self[position] = functools.partial(REPLAYABLE[target], self[position])
        return self[position]


def _interpreted(kernel: Kernel) -> Callable[..., None]:
    function = function_from_source(kernel.source, kernel.name)
    return lambda programs, *arguments: interpret(function, (programs,), *arguments)
