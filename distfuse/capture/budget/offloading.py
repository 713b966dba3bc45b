"""Moves what blocks save to pinned host memory and back, behind the work of other blocks."""

from __future__ import annotations

import collections
import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfuse.compile.runtime.memory import whole_span
from distfuse.internals.torch_api import alias

_speeds: dict[torch.device, float] = {}


class _Parked:
    """A saved tensor. It is also `near`, on its own device, while it is on its way out and again when it is fetched."""

    _pending: tuple[torch.cuda.Stream, torch.cuda.Event] | None = None  # The stream that must wait for a copy.

    def __init__(self, tensor: Tensor) -> None:
        self.geometry, self.device = (tensor.shape, tensor.stride()), tensor.device
        self.near: Tensor | None = whole_span(alias(tensor))
        self.far = torch.empty_like(self.near, device="cpu", pin_memory=tensor.is_cuda)
        self._copy(self.far, self.near)

    def leave(self) -> None:
        self._wait()
        self.near = None

    def fetch(self) -> None:
        if self.near is None:
            self.near = torch.empty_like(self.far, device=self.device)
            self._copy(self.near, self.far)

    def take(self) -> Tensor:
        self.fetch()
        near = self.near
        self.leave()
        assert near is not None
        return near.as_strided(*self.geometry)

    def __del__(self) -> None:
        """Backward may end before it gets here. `record_stream` would hold the memory while the host is ahead."""
        if not sys.is_finalizing():
            self._wait()

    def _copy(self, target: Tensor, source: Tensor) -> None:
        if self.device.type != "cuda":
            target.copy_(source)
            return
        stream, current = _side_stream(self.device), torch.cuda.current_stream(self.device)
        stream.wait_stream(current)
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
            self._pending = current, stream.record_event()

    def _wait(self) -> None:
        if self._pending:
            (stream, copied), self._pending = self._pending, None
            stream.wait_event(copied)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def link_speed(tensor: Tensor) -> float:
    """Bytes a second from its GPU to the host, timed once. Zero on a CPU, and where ranks may share the link."""
    if not tensor.is_cuda or (dist.is_initialized() and dist.get_world_size() > 1):
        return 0
    if tensor.device not in _speeds:
        near, stream = whole_span(alias(tensor))[: 2**24], torch.cuda.current_stream(tensor.device)
        far = torch.empty_like(near, device="cpu", pin_memory=True).copy_(near)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        stream.record_event(start)
        far.copy_(near, non_blocking=True)
        stream.record_event(end).synchronize()
        _speeds[tensor.device] = 1e3 * near.nbytes / start.elapsed_time(end)
    return _speeds[tensor.device]


class Offloader:
    """For one forward pass. What has been copied stays on the device too, until its memory is needed."""

    def __init__(self) -> None:
        self._near = collections.deque[tuple[weakref.ref[_Parked], int]]()  # With their sizes, the oldest first.

    def saving(self, staying: Callable[[Tensor], bool]) -> contextlib.AbstractContextManager[None]:
        """Offloads all that is saved inside, but for what is `staying`."""

        def pack(tensor: Tensor) -> Any:
            if staying(tensor):
                return tensor
            parked = _Parked(tensor)
            self._near.append((weakref.ref(parked), parked.far.nbytes))
            return parked

        return torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x.take() if isinstance(x, _Parked) else x)

    def make_room(self, spare: float, hidden: Tensor) -> None:
        """Frees all but `spare` bytes, before the block that takes `hidden`. They return after its backward pass."""
        leaving, excess = list[weakref.ref[_Parked]](), sum(size for _, size in self._near) - spare
        while self._near and excess > 0:
            reference, size = self._near.popleft()
            leaving, excess = [reference, *leaving], excess - size
        for parked in _living(leaving):
            parked.leave()

        def fetch(_gradient: Tensor) -> None:
            for parked in _living(leaving):
                parked.fetch()

        if leaving and hidden.requires_grad:
            hidden.register_hook(fetch)


def _living(references: list[weakref.ref[_Parked]]) -> list[_Parked]:
    return [parked for reference in references if (parked := reference()) is not None]
