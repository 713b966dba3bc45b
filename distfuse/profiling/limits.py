"""Measures what a device can do: the roof that rows are held against."""

import contextlib
import functools
import itertools
import time
from collections.abc import Callable

import torch

from distfuse.internals.torch_api import keep_gpu_busy

RUNS = 8


@functools.cache
def bandwidth(device: torch.device) -> float:
    """Bytes read and written a second, in a copy too large for the caches."""
    source = torch.ones(2**26 if device.type == "cuda" else 2**24, dtype=torch.float32, device=device)
    target = torch.zeros_like(source)
    return 2 * source.nbytes / _best_seconds(lambda: target.copy_(source), device)


@functools.cache
def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs a second. The operands are random, since a GPU multiplies zeros faster."""
    # Many CPUs emulate 16-bit products, a hundred times slower.
    size = 4096 if device.type == "cuda" else 512 if dtype.itemsize > 2 else 256
    generator = torch.Generator(device).manual_seed(0)
    a, b, out = (torch.randn(size, size, generator=generator, dtype=dtype, device=device) for _ in range(3))
    with torch.autocast(device.type, enabled=False):
        return 2 * size**3 / _best_seconds(lambda: torch.mm(a, b.T, out=out), device)


def measure(device: torch.device, dtypes: set[str]) -> tuple[float, dict[str, float]]:
    """As much as the free memory allows: the training must go on."""
    speed, rates = 0.0, {}
    with contextlib.suppress(torch.OutOfMemoryError):
        speed = bandwidth(device)
        for name in sorted(dtypes & {"float16", "bfloat16", "float32", "float64"}):
            rates[name] = matrix_rate(device, getattr(torch, name))
    return speed, rates


def _best_seconds(work: Callable[[], object], device: torch.device) -> float:
    if device.type != "cuda":
        times = []
        for _ in range(RUNS):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return min(times)
    work()
    keep_gpu_busy()  # So that the host is ahead, and its time is not counted.
    events = [torch.cuda.Event(enable_timing=True) for _ in range(RUNS + 1)]
    events[0].record()
    for event in events[1:]:
        work()
        event.record()
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in itertools.pairwise(events)) / 1e3
