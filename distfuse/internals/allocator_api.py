"""The private names of torch's CUDA allocator."""

import contextlib
import functools
from collections.abc import Callable

import torch


@functools.cache
def on_out_of_memory(observer: Callable[..., None]) -> None:
    """Have the allocator call `observer` before it raises, on any GPU and for good. Asking again changes nothing."""
    with contextlib.suppress(RuntimeError):  # cudaMallocAsync and pluggable allocators take no observers.
        torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]
