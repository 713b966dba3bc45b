"""Looking inside a variant: its code, its time kernel by kernel, and its results beside an unfused run's."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.pipeline import compile_graph
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.runtime.memory import realign
from distfuse.compile.target import Target
from distfuse.nvfuser.eager import through_torch
from distfuse.nvfuser.variants import Variant, WithoutAutograd
from distfuse.profiling.recorder import Recorder

# By the narrowest float that the fusion rounds to.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
EIGHT_BIT_TOLERANCE = 0.25


@dataclass(frozen=True)
class KernelProfile:
    name: str
    time_ms: float


@dataclass(frozen=True)
class Profile:
    """`time_ms` is the whole call's, with the host's time, until the device has finished."""

    time_ms: float
    kernel_profiles: list[KernelProfile]

    @property
    def segments(self) -> int:
        return len(self.kernel_profiles)

    @property
    def kernel_time_ms(self) -> float:
        return sum(kernel.time_ms for kernel in self.kernel_profiles)


def kernel_source(variant: Variant) -> str:
    return "\n\n".join(kernel.source for kernel in variant.program.forward.kernels.values())


def debug_output(variant: Variant) -> str:
    code = {"checks": variant.source, "launcher": variant.program.forward.launcher, "kernels": kernel_source(variant)}
    return "\n".join(f"# {name}\n{text}\n" for name, text in {**variant.program.stages, **code}.items())


def profiled(variant: Variant, inputs: Sequence[Any], last: list[Any]) -> tuple[list[Tensor], Profile]:
    recorder = Recorder()
    recorder.start()
    try:
        outputs = variant.call(inputs, variant.forward.device, variant.plan, last)
    finally:
        recorder.stop()
    found = recorder.result()
    for note in found.notes:
        warnings.warn(f"distfuse: {note}", stacklevel=3)
    rows = [row for row in found.rows if row.subject.kind in ("fusion", "library")]
    kernels = [KernelProfile(row.subject.name, found.time_us(row) / 1e3) for row in rows]
    return outputs, Profile(found.step_ends[-1] / 1e3, kernels)


def unfused(variant: Variant, inputs: Sequence[Any]) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs and the updated inputs, with each op run by torch. Neither the inputs nor the generators change."""
    device, updates = variant.forward.device, variant.lowered.updates
    program, _ = compile_graph(through_torch(variant.lowered.graph, everything=True), Target("reference"))
    copies = [realign(x.detach()) if n in updates else x for n, x in enumerate(inputs)]
    for n in updates:
        copies[n] = copies[n].as_subclass(type(inputs[n]))
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        outputs = variant.call(copies, device, WithoutAutograd(Executable(program.forward, device)), [None])
    return outputs, [copies[n] for n in updates]


def compare(variant: Variant, got: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """An element may be off by the tolerance, times its own size plus that of its tensor's typical element."""
    if len(got) != len(expected):
        raise AssertionError(f"the fusion has {len(got)} outputs, but there are {len(expected)} references")
    rounded = {t.dtype.to_real() for v in variant.lowered.graph.values if v.op != "input" for t in v.types if t}
    floats = [TOLERANCES.get(dtype, EIGHT_BIT_TOLERANCE) for dtype in rounded if dtype.is_floating_point]
    for number, (a, b) in enumerate(zip(got, expected)):
        if a.dtype != b.dtype:
            raise AssertionError(f"output {number} has the dtype {a.dtype}, but its reference has {b.dtype}")
        rtol = atol = 0.0
        a, b = a.detach(), b.detach().to(a.device)
        if a.is_floating_point() or a.is_complex():
            a, b = (x.float() if x.itemsize < 4 else x for x in (a, b))
            rtol = max(floats, default=0.0)
            atol = rtol * float(b.abs().nan_to_num(0, 0).mean().nan_to_num(0, 0))
        torch.testing.assert_close(a, b, rtol=rtol, atol=atol, equal_nan=True, msg=f"output {number}: {{}}".format)
