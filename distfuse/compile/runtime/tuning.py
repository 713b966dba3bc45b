"""Times a few other launch settings for a plan's heaviest fusions, once, on its first real inputs."""

from __future__ import annotations

import os
import time
import warnings
import weakref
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
            times = dict(zip(candidate.plan.kernels, (timer or _kernel_times)(candidate, inputs, sizes)))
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


def _options(plan: Plan) -> dict[Fusion, Sequence[Tiling]]:
    """The fusions that are worth tuning, with their other settings."""
    # Running the plan again must change nothing, and a choice by the clock would make runs differ in their last bits.
    repeatable = not any(value.attrs.get("ordered") for value in plan.schedule.graph.values)
    if not (_budget() and repeatable) or plan.target.deterministic or plan.target.verifies:
        return {}
    fusions = [fusion for launch in plan.kernels for fusion in launch if _moved(fusion) >= FEWEST_BYTES]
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
