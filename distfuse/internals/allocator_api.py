"""The private names of torch's CUDA allocator."""

import contextlib
import functools
import os
from collections.abc import Callable

import torch


@functools.cache
def on_out_of_memory(observer: Callable[..., None]) -> None:
    """Have the allocator call `observer` before it raises, on any GPU and for good. Asking again changes nothing."""
    with contextlib.suppress(RuntimeError):  # cudaMallocAsync and pluggable allocators take no observers.
        torch._C._cuda_attach_out_of_memory_observer(observer)  # type: ignore[attr-defined]


def grow_segments() -> None:
    """Turns on `expandable_segments`, unless the user has settings of their own, which this would replace."""
    if not (os.environ.get("PYTORCH_ALLOC_CONF") or os.environ.get("PYTORCH_CUDA_ALLOC_CONF")):
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
