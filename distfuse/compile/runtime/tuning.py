"""Times a few other launch settings for a plan's heaviest fusions, once, at the sizes of its first run.

Only those fusions run, on scratch memory. So tuning draws no random number, joins no collective and has no effect.
"""

from __future__ import annotations

import functools
import os
import time
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from distfuse.compile.cache import cached
from distfuse.compile.codegen.expressions import Parameter
from distfuse.compile.codegen.kernels import NARROW_LIMIT, index_bounds
from distfuse.compile.errors import Unsupported
from distfuse.compile.extents import Extent, evaluate
from distfuse.compile.ir import Value
from distfuse.compile.layout import own_strides
from distfuse.compile.pipeline import Plan, generate
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.runtime.memory import ALIGNMENT, whole_span
from distfuse.compile.schedule.steps import Fusion, Launch, retile
from distfuse.compile.schedule.tiling import Tiling, alternatives
from distfuse.internals.torch_api import keep_gpu_busy, raw_stream

FEWEST_BYTES = 96 * 2**20  # Below this, the best and the usual settings differ by a few microseconds.
MOST_FUSIONS = 2
RUNS = 3
WORTHWHILE = 0.97

# Gives the milliseconds of each of these launches, given the plan's inputs and sizes.
Timer = Callable[[Executable, Sequence[Launch], Sequence[Any], Sequence[int]], Sequence[float]]
# For each tuned fusion, the number of one of its options, or None for the usual setting.
Picks = Sequence[int | None]

_started: weakref.WeakKeyDictionary[Executable, list[Executable]] = weakref.WeakKeyDictionary()


def start_tuning(executable: Executable) -> None:
    """Has the candidates compile beside the plan's own kernels, long before there are inputs to time them on."""
    if executable.plan.target.executor == "triton" and (options := _options(executable.plan)):
        _started[executable] = [_variant(executable, options, picks) for picks in _rounds(options)[1:]]


def tuned(
    executable: Executable, inputs: Sequence[Any], sizes: Sequence[int], timer: Timer | None = None
) -> Executable:
    """An executable of the same graph that is at least as fast. The choice is cached for this model of GPU."""
    plan, device = executable.plan, executable.device
    options, budget, started = _options(plan), _budget(), _started.pop(executable, None)
    if not options or not (
        timer or (plan.target.executor == "triton" and not torch.cuda.is_current_stream_capturing())
    ):
        return executable
    fusions = list(options)

    def search() -> list[int | None]:
        deadline, rounds = time.monotonic() + budget, _rounds(options)
        others = started or [_variant(executable, options, picks) for picks in rounds[1:]]  # All compile at once.
        candidates = zip(rounds, [executable, *others])
        best: list[tuple[float, int | None]] = [(float("inf"), None)] * len(fusions)
        for picks, candidate in candidates:
            if candidate is not executable and time.monotonic() > deadline:
                break
            try:
                candidate.binaries()
            except Unsupported:  # This setting asks for more than the GPU has.
                continue
            launches = [x for x in candidate.plan.kernels if any(_involves(a, b) for a in x for b in fusions)]
            if not all(_can_run_alone(candidate.plan, launch, sizes) for launch in launches):
                break
            times = dict(zip(launches, (timer or _kernel_times)(candidate, launches, inputs, sizes)))
            for n, (fusion, pick) in enumerate(zip(fusions, picks)):
                spent = sum(ms for launch, ms in times.items() if any(_involves(f, fusion) for f in launch))
                best[n] = (spent, pick) if spent < WORTHWHILE * best[n][0] else best[n]
        return [pick for _, pick in best]

    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    sources = [kernel.source for kernel in plan.kernels.values()]
    # One text of code serves all sizes, while they decide which fusions are tuned and which setting wins.
    values = plan.schedule.graph.values
    choice = [(values.index(_key(f)), _moved(f).bit_length(), found) for f, found in options.items()]
    try:
        picks, _ = cached(repr(("tuning", gpu, budget, plan.target, plan.launcher, sources, choice)), search)
        return _variant(executable, options, picks)
    except torch.OutOfMemoryError:  # A real run frees its inputs early, so it may still fit.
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


def _options(plan: Plan) -> dict[Fusion, Sequence[Tiling]]:
    """The fusions that are worth tuning, with their other settings."""
    # A choice by the clock would make runs differ in their last bits.
    if not _budget() or plan.target.deterministic or plan.target.verifies:
        return {}
    launches = (launch for launch in plan.kernels if not _indexes_by_data(plan, launch))
    fusions = [fusion for launch in launches for fusion in launch if _moved(fusion) >= FEWEST_BYTES]
    options = [
        (f, alternatives(f.space, f.members, f.tiling, plan.target)) for f in sorted(fusions, key=_moved, reverse=True)
    ]
    return dict([(fusion, found) for fusion, found in options if found][:MOST_FUSIONS])


def _rounds(options: Mapping[Fusion, Sequence[Tiling]]) -> list[Picks]:
    numbers = range(max(map(len, options.values())))
    return [[None] * len(options), *([n if n < len(found) else None for found in options.values()] for n in numbers)]


def _variant(executable: Executable, options: Mapping[Fusion, Sequence[Tiling]], picks: Picks) -> Executable:
    chosen = {_key(f): found[pick] for (f, found), pick in zip(options.items(), picks) if pick is not None}
    return Executable(_retiled(executable.plan, chosen), executable.device) if chosen else executable


def _key(fusion: Fusion) -> Value:
    return fusion.members[0].value


def _involves(fusion: Fusion, tuned_one: Fusion) -> bool:
    """A setting also decides how many partial results are left for another fusion to add up."""
    return _key(fusion) is _key(tuned_one) or any("parts" in x.attrs and x in tuned_one.written for x in fusion.reads)


def _retiled(plan: Plan, chosen: Mapping[Value, Tiling]) -> Plan:
    return generate(retile(plan.schedule, plan.target, chosen), plan.target)


def _indexes_by_data(plan: Plan, launch: Launch) -> bool:
    """Such a kernel would take scratch memory for indices, and an index out of range ends the process."""
    return "device_assert" in plan.kernels[launch].source


def _can_run_alone(plan: Plan, launch: Launch, sizes: Sequence[int]) -> bool:
    """At sizes that need 64-bit indices, the launcher turns to other kernels than these."""
    known = dict(zip(plan.schedule.graph.symbols, sizes))
    varying = (bound for bound in index_bounds(launch, plan.schedule) if not isinstance(bound, int))
    return all(evaluate(bound, known) < NARROW_LIMIT for bound in varying) and not _indexes_by_data(plan, launch)


def _alone(
    executable: Executable, launches: Sequence[Launch], inputs: Sequence[Any], sizes: Sequence[int]
) -> list[Callable[[], None]]:
    """A function for each launch. They read the plan's inputs, and zeros for whatever its other steps would make."""
    plan, device = executable.plan, executable.device
    known, given = dict(zip(plan.schedule.graph.symbols, sizes)), dict(zip(plan.schedule.graph.inputs, inputs))

    def size(extent: Extent) -> int:
        return evaluate(plan.schedule.resolve(extent), known)

    @functools.cache
    def buffer(value: Value) -> torch.Tensor:
        shape, strides = tuple(map(size, value.shape)), tuple(map(size, own_strides(value)))
        found = given.get(value)
        if type(found) is torch.Tensor and found.stride() == strides and not found.data_ptr() % ALIGNMENT:
            return found
        return whole_span(torch.empty_strided(shape, strides, dtype=value.dtype, device=device)).zero_()

    def run(kernel: Callable[..., None], programs: int, arguments: Sequence[Any]) -> None:
        if plan.target.executor == "triton":
            addresses = (x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments)
            kernel(programs, raw_stream(device.index), *addresses)
        else:
            kernel(programs, *arguments)

    def argument(parameter: Parameter) -> object:
        if not isinstance(parameter.source, Value):
            return size(parameter.source)
        return buffer(parameter.source) if parameter.type.startswith("*") else 1

    loaded = dict(zip(plan.kernels, executable.kernels()))
    chosen = [(loaded[launch], plan.kernels[launch]) for launch in launches]
    return [functools.partial(run, call, size(x.programs), list(map(argument, x.parameters))) for call, x in chosen]


def _kernel_times(
    executable: Executable, launches: Sequence[Launch], inputs: Sequence[Any], sizes: Sequence[int]
) -> list[float]:
    functions = _alone(executable, launches, inputs, sizes)
    rounds = [[torch.cuda.Event(enable_timing=True) for _ in range(len(launches) + 1)] for _ in range(RUNS)]
    keep_gpu_busy()  # So that the host is ahead, and its time is not counted.
    for start, *ends in rounds:
        start.record()
        for launch, end in zip(functions, ends):
            launch()
            end.record()
    torch.cuda.current_stream().synchronize()
    return [min(events[n].elapsed_time(events[n + 1]) for events in rounds) for n in range(len(launches))]
