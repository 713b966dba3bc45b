"""Times a few other launch settings for a plan's heaviest fusions, once, on its first real inputs."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from distfuse.compile.cache import cached
from distfuse.compile.errors import Unsupported
from distfuse.compile.ir import Value
from distfuse.compile.pipeline import Plan, generate
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.schedule.steps import Fusion, retile
from distfuse.compile.schedule.tiling import Tiling, alternatives
from distfuse.internals.torch_api import keep_gpu_busy

FEWEST_BYTES = 96 * 2**20  # Below this, the best and the usual settings differ by a few microseconds.
MOST_FUSIONS = 2
RUNS = 3
WORTHWHILE = 0.97

# Gives the milliseconds of each of a plan's kernels.
Timer = Callable[[Executable, Sequence[Any], Sequence[int]], Sequence[float]]


def tuned(
    executable: Executable, inputs: Sequence[Any], sizes: Sequence[int], timer: Timer | None = None
) -> Executable:
    """An executable of the same graph that is at least as fast. The choice is cached for this model of GPU."""
    plan, device = executable.plan, executable.device
    budget = _budget()
    fusions = _worth_tuning(plan)
    # Running the plan again must change nothing, and a choice by the clock would make runs differ in their last bits.
    repeatable = not any(value.attrs.get("ordered") for value in plan.schedule.graph.values)
    if not (fusions and budget and repeatable) or plan.target.deterministic or not (timer or device.type == "cuda"):
        return executable
    if timer is None and (plan.target.executor != "triton" or torch.cuda.is_current_stream_capturing()):
        return executable
    options = [alternatives(fusion.space, fusion.members, fusion.tiling, plan.target) for fusion in fusions]

    def variant(picks: Sequence[int | None]) -> Executable:
        chosen = {_key(f): found[pick] for f, found, pick in zip(fusions, options, picks) if pick is not None}
        return Executable(_retiled(plan, chosen), device) if chosen else executable

    def search() -> list[int | None]:
        deadline = time.monotonic() + budget
        rounds: list[list[int | None]] = [[None] * len(fusions)]
        rounds += [[n if n < len(found) else None for found in options] for n in range(max(map(len, options)))]
        candidates = [(picks, variant(picks)) for picks in rounds]  # All compile at once.
        best: list[tuple[float, int | None]] = [(float("inf"), None)] * len(fusions)
        for picks, candidate in candidates:
            if candidate is not executable and time.monotonic() > deadline:
                break
            try:
                candidate.binaries()
            except Unsupported:  # This setting asks for more than the GPU has.
                continue
            times = dict(zip(candidate.plan.kernels, (timer or _kernel_times)(candidate, inputs, sizes)))
            for n, (fusion, pick) in enumerate(zip(fusions, picks)):
                spent = sum(ms for launch, ms in times.items() if any(_involves(f, fusion) for f in launch))
                best[n] = (spent, pick) if spent < WORTHWHILE * best[n][0] else best[n]
        return [pick for _, pick in best]

    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    sources = [kernel.source for kernel in plan.kernels.values()]
    # One text of code serves all sizes, while they decide which fusions are tuned and which setting wins.
    values = plan.schedule.graph.values
    choice = [(values.index(_key(f)), _moved(f).bit_length(), found) for f, found in zip(fusions, options)]
    try:
        return variant(cached(repr(("tuning", gpu, budget, plan.target, plan.launcher, sources, choice)), search)[0])
    except torch.OutOfMemoryError:  # Timing keeps the inputs that a real run frees early, so that run may still fit.
        warnings.warn("distfuse ran out of memory while tuning kernels, and keeps their usual settings", stacklevel=1)
        return executable


def _budget() -> float:
    setting = os.environ.get("DISTFUSE_TUNING_SECONDS", "3")
    try:
        return max(float(setting), 0)
    except ValueError:
        raise ValueError(f"DISTFUSE_TUNING_SECONDS is {setting!r}: set it to a number, or 0 for no tuning") from None


def _moved(fusion: Fusion) -> int:
    return sum(value.nbytes for value in (*fusion.reads, *fusion.written))


def _worth_tuning(plan: Plan) -> list[Fusion]:
    fusions = [fusion for launch in plan.kernels for fusion in launch if _moved(fusion) >= FEWEST_BYTES]
    open_to_doubt = [f for f in fusions if alternatives(f.space, f.members, f.tiling, plan.target)]
    return sorted(open_to_doubt, key=_moved, reverse=True)[:MOST_FUSIONS]


def _key(fusion: Fusion) -> Value:
    return fusion.members[0].value


def _involves(fusion: Fusion, tuned_one: Fusion) -> bool:
    """A setting also decides how many partial results are left for another fusion to add up."""
    return _key(fusion) is _key(tuned_one) or any("parts" in x.attrs and x in tuned_one.written for x in fusion.reads)


def _retiled(plan: Plan, chosen: Mapping[Value, Tiling]) -> Plan:
    return generate(retile(plan.schedule, plan.target, chosen), plan.target)


def _kernel_times(executable: Executable, inputs: Sequence[Any], sizes: Sequence[int]) -> list[float]:
    spans: list[list[tuple[Any, Any]]] = [[] for _ in executable.plan.kernels]

    def timed(kernel: Callable[..., None], found: list[tuple[Any, Any]]) -> Callable[..., None]:
        def launch(*arguments: Any) -> None:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            kernel(*arguments)
            end.record()
            found.append((start, end))

        return launch

    run = executable.bind(list(map(timed, executable.kernels(), spans)))
    for _ in range(RUNS):
        keep_gpu_busy()  # So that the host is ahead, and its time is not counted.
        run(list(inputs), sizes)
    torch.cuda.current_stream().synchronize()
    return [min((start.elapsed_time(end) for start, end in found), default=0) for found in spans]
