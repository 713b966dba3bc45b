"""Moves what blocks save to pinned host memory and back, behind the work of the neighbouring block."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.runtime.memory import whole_span
from distfuse.internals.torch_api import alias


class _Parked:
    """A saved tensor. It is also `near`, on its own device, while it is on its way out and again when it is fetched."""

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
            if self.near.is_cuda:  # Backward may end before it gets here.
                self.near.record_stream(_side_stream(self.device))

    def take(self) -> Tensor:
        self.fetch()
        near = self.near
        self.leave()
        assert near is not None
        return near.as_strided(*self.geometry)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        self._done: Any = None
        if self.device.type != "cuda":
            target.copy_(source)
            return
        stream = _side_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)
            self._done = stream.record_event()

    def _wait(self) -> None:
        if self._done:
            torch.cuda.current_stream(self.device).wait_event(self._done)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Offloader:
    """For one forward pass. The device holds what one block has saved beside what the running one does."""

    def __init__(self) -> None:
        self._last: list[weakref.ref[_Parked]] = []

    @contextlib.contextmanager
    def block(self, staying: Collection[int]) -> Iterator[None]:
        """Offloads all that is saved inside, but for the tensors with these ids."""
        before, own = self._last, list[weakref.ref[_Parked]]()

        def pack(tensor: Tensor) -> Any:
            if id(tensor) in staying:
                return tensor
            own.append(weakref.ref(parked := _Parked(tensor)))
            return parked

        def unpack(saved: Any) -> Tensor:
            if not isinstance(saved, _Parked):
                return saved
            tensor = saved.take()
            for parked in _living(before):
                parked.fetch()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
        self.release()
        self._last = own

    def release(self) -> None:
        """Frees the device's copies of what the last block saved, once they have reached the host."""
        for parked in _living(self._last):
            parked.leave()


def _living(references: list[weakref.ref[_Parked]]) -> list[_Parked]:
    return [parked for reference in references if (parked := reference()) is not None]
