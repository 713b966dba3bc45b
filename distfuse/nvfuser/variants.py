"""A definition's compiled variants. Each has a generated function that checks the inputs and then runs its plan."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from distfuse.compile.errors import stage
from distfuse.compile.ir import Value
from distfuse.compile.pipeline import Program, compile_graph
from distfuse.compile.runtime.executable import Executable, Run
from distfuse.compile.target import target_for
from distfuse.internals.torch_api import current_gpu, reinterpret, without_autocast
from distfuse.kernels.masks import forget_masks
from distfuse.mesh.spmd.exchange import join_meshes
from distfuse.nvfuser.definition import Definition
from distfuse.nvfuser.eager import through_torch
from distfuse.nvfuser.lowering import Lowered, lower
from distfuse.nvfuser.sizes import Misfit

MOST_DEFINITIONS = 512
MOST_VARIANTS = 64


class Runnable(Protocol):
    @property
    def run(self) -> Run: ...


@dataclass(frozen=True)
class WithoutAutograd:
    """Runs a plan that calls torch, where autograd and autocast would otherwise join in."""

    plan: Runnable

    def run(self, inputs: list[Any], sizes: Sequence[int]) -> list[Any]:
        forget_masks()  # Nothing tells one step's calls from the next one's.
        with torch.no_grad(), without_autocast():
            return self.plan.run(inputs, sizes)


@dataclass(frozen=True, eq=False)
class Variant:
    """`call(inputs, device, plan, last)` gives the outputs, or None if the inputs need another variant.

    It leaves each input's shape and strides, or its value, in `last[0]`. `devices` are the inputs' own.
    """

    call: Callable[[Any, torch.device | None, Runnable | None, list[Any]], Any]
    plan: Runnable
    forward: Executable
    program: Program
    lowered: Lowered
    source: str
    devices: tuple[torch.device | None, ...]
    cached: bool
    backward = None  # `distfuse.explain` reads a variant as it does a captured graph.


class Compiled:
    """All that equal definitions share. `variants` is replaced, never changed, so a call needs no lock."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.variants: tuple[Variant, ...] = ()
        self._lock = threading.Lock()

    def variant_for(self, inputs: Sequence[Any], device: torch.device) -> Variant:
        """For checked inputs, with their device current."""
        with self._lock:
            found = next((v for v in self.variants if v.call(inputs, device, None, [None])), None)
            if found is None:
                found = _compile(self.definition, inputs, device)
                self.variants = (found, *self.variants[: MOST_VARIANTS - 1])
            return found


compiled_for = functools.lru_cache(MOST_DEFINITIONS)(Compiled)


def current(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def _compile(definition: Definition, inputs: Sequence[Any], device: torch.device) -> Variant:
    target = target_for(device)
    rank = join_meshes([args[0] for _, method, args in definition.annotations if method == "set_device_mesh"])
    misfit = None
    with stage("lowered"):
        try:
            lowered = lower(definition, inputs, device, rank)
        except Misfit as error:  # The caller's fault, and not the compiler's.
            misfit = error
    if misfit:
        raise misfit from None
    program, cached = compile_graph(through_torch(lowered.graph), target)
    executable = Executable(program.forward, device)
    executable.binaries()
    kernels_only = target.executor == "triton" and not any(isinstance(x, Value) for x in program.forward.schedule.steps)
    source = _source(lowered, inputs, device)
    names = {"view": reinterpret, "no_grad": torch.no_grad, "current_gpu": current_gpu, "environ": os.environ}
    names |= {"deterministic": torch.are_deterministic_algorithms_enabled, "strided": torch.strided}
    exec(compile(source, "<distfuse definition>", "exec"), scope := names | lowered.sizes.constants)
    devices = tuple(x.device if isinstance(x, Tensor) else None for x in inputs)
    plan = executable if kernels_only else WithoutAutograd(executable)
    return Variant(scope["call"], plan, executable, program, lowered, source, devices, cached)  # type: ignore[arg-type]


def _source(lowered: Lowered, inputs: Sequence[Any], device: torch.device) -> str:
    """Whatever came from the user is an integer here, or is looked up among the constants."""
    sizes, constant = lowered.sizes, lowered.sizes.constant
    tensors = {n: x for n, x in enumerate(inputs) if isinstance(x, Tensor)}
    implied = (
        any(x.device == device and (x.dim() or x.is_cuda) for x in tensors.values()) or not torch.cuda.is_available()
    )
    kinds = [
        f"({'device is None or ' * implied}device == {constant(device)})",
        f"environ.get('DISTFUSE_EXECUTOR') == {constant(os.environ.get('DISTFUSE_EXECUTOR'))}",
        f"deterministic() is {torch.are_deterministic_algorithms_enabled()}",
        *[f"current_gpu() == {device.index}"] * (device.type == "cuda"),
    ]
    for n, x in enumerate(inputs):
        kinds.append(f"type(x{n}) is {constant(type(x))}")
        if n in tensors:
            kinds += [f"x{n}.dtype is {constant(x.dtype)}", f"x{n}.device == {constant(x.device)}"]
            kinds += [f"x{n}.layout is strided", f"not x{n}.is_neg()", *[f"not x{n}.is_conj()"] * x.is_complex()]
        elif type(x) is int:
            kinds.append(f"{-(2**63)} <= x{n} < {2**63}")
    checks = [
        f"[{', '.join(f'x{n}' for n in range(len(inputs)))}] = inputs",
        f"if not ({' and '.join(kinds)}): return None",
        *(f"z{n} = x{n}.shape; t{n} = x{n}.stride()" for n in tensors),
        f"if {' or '.join(f'len(z{n}) != {x.dim()}' for n, x in tensors.items()) or False}: return None",
        *sizes.reads,
        *sizes.derivations,
        f"if not ({' and '.join(sizes.conditions) or True}): return None",
    ]
    body = [
        "try:",
        *(f"    {line}" for line in checks),
        "except (ArithmeticError, RuntimeError, ValueError): return None",
        "if plan is None: return True",
        f"last[0] = [{', '.join(f'(z{n}, t{n})' if n in tensors else f'x{n}' for n in range(len(inputs)))}]",
        f"r = plan.run([{', '.join(lowered.arguments)}], [{', '.join(lowered.graph.symbols)}])",
        *(f"with no_grad(): x{position}.copy_(r[{result}])" for position, result in lowered.updates.items()),
        f"return [{', '.join(lowered.results)}]",
    ]
    return "\n".join(["def call(inputs, device, plan, last):", *(f"    {line}" for line in body), ""])
