"""Compiles kernels in the background, several at a time, and shows progress while someone waits."""

import concurrent.futures
import functools
import os
import sys
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

from distfuse.compile.codegen.kernels import Kernel
from distfuse.compile.errors import Unsupported, stage
from distfuse.compile.target import Target
from distfuse.kernels.binary import Binary, compile_kernel, function_from_source

_under_way: weakref.WeakValueDictionary[object, Future[Binary]] = weakref.WeakValueDictionary()


@functools.cache
def _pool(_process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One for each process, as threads do not survive a fork."""
    return concurrent.futures.ThreadPoolExecutor(min(16, len(os.sched_getaffinity(0))), "distfuse-compile")


def build(kernel: Kernel, target: Target) -> Binary:
    with stage(f"compiling {kernel.name}"):
        signature = {parameter.name: parameter.type for parameter in kernel.parameters}
        for stages in range(kernel.stages, 0, -1):
            source = kernel.source.replace(f"num_stages={kernel.stages}", f"num_stages={stages}")
            function = function_from_source(source, kernel.name)
            binary = compile_kernel(function, signature, {}, arch=target.arch, warps=kernel.warps, stages=stages)
            if binary.shared <= target.shared_memory:
                return binary
        raise Unsupported(
            f"{kernel.name} needs {binary.shared} bytes of shared memory, and the GPU has {target.shared_memory}"
        )


def _start(kernel: Kernel, target: Target) -> Future[Binary]:
    """Tuning's candidates have most of their kernels in common."""
    key = os.getpid(), kernel.source, kernel.warps, kernel.stages, target
    future = _under_way.get(key)
    if future is None or future.done():
        future = _under_way[key] = _pool(os.getpid()).submit(build, kernel, target)
    return future


def start_building(kernels: Sequence[Kernel], target: Target) -> list[Future[Binary]]:
    distinct = {kernel.source: kernel for kernel in kernels}
    started = {source: _start(kernel, target) for source, kernel in distinct.items()}
    return [started[kernel.source] for kernel in kernels]


def wait_for(building: Sequence[Future[Binary]]) -> list[Binary]:
    pending = set(building)
    total, shown = len(pending), False
    while pending := concurrent.futures.wait(pending, timeout=0.25).not_done:
        if sys.stderr is not None and sys.stderr.isatty():
            print(
                f"\rdistfuse: compiled {total - len(pending)} of {total} kernels", end="", file=sys.stderr, flush=True
            )
            shown = True
    if shown:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    return [future.result() for future in building]
