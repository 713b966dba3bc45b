"""A plan's run as a CUDA graph.

A recording holds addresses, so it is used only for the inputs' addresses that it was made with, and only while no
tensor from its last run is alive. Results therefore stay valid for as long as anyone has them, and need no copy.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from distfuse.compile.runtime.executable import Executable
from distfuse.compile.runtime.memory import release_cached_blocks, whole_span
from distfuse.compile.runtime.pool import Pool
from distfuse.internals.python_api import uses_reader
from distfuse.internals.torch_api import alias, copy_all

_dropped = [False]  # The allocator keeps a dropped recording's memory, but never uses it again.
STATIC_ADDRESSES: set[int] = set()  # Inputs at these addresses will come again, and so need no copy.


class CudaGraph:
    """The `copied` inputs have no lasting address, so they are read from buffers of its own."""

    def __init__(
        self,
        executable: Executable,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        copied: list[int],
        pool: Pool | None,
    ) -> None:
        self.copied, self.pool = copied, pool
        # One launch for all is quicker on the host and slower on the GPU, which is the limit where layers share a pool.
        self._copy = _copy_each if pool else copy_all
        self._dense = all(inputs[n].is_contiguous() for n in copied)
        self._buffers = [whole_span(inputs[n]).clone() for n in copied]
        self.copies = [
            buffer.as_strided(inputs[n].shape, inputs[n].stride()) for n, buffer in zip(copied, self._buffers)
        ]
        own = dict(zip(copied, self.copies))
        inputs = [own.get(n, x) for n, x in enumerate(inputs)]
        self._input_addresses = list(map(Tensor.data_ptr, inputs))
        self._launch, self.outputs = _capture(executable, inputs, sizes, pool)
        self._scalars = [n for n, output in enumerate(self.outputs) if not output.dim()]
        # Whoever needs outputs that were not handed out as tensors of their own holds an alias of this.
        self.lease = torch.empty(1)
        self._uses = uses_reader((self.lease, *self.copies, *self.outputs))
        self._idle_uses = self._uses()
        self.output_addresses = list(map(Tensor.data_ptr, self.outputs))
        addresses = [*map(Tensor.data_ptr, self.copies), *self.output_addresses]
        STATIC_ADDRESSES.update(addresses)
        weakref.finalize(self, _note_dropped, addresses)

    def fits(self, addresses: list[int]) -> bool:
        """An input that has come to lie in another recording is better read there, by a new one, than copied."""
        if self.copied:
            if not self.pool and any(addresses[n] in STATIC_ADDRESSES for n in self.copied):
                return False
            addresses = addresses.copy()
            for n in self.copied:
                addresses[n] = self._input_addresses[n]
        return addresses == self._input_addresses

    def aliases(self, count: int) -> list[Tensor]:
        """Of the first outputs, and of the lease. Scalars are copied: programs keep their losses."""
        aliases = list(map(alias, (*self.outputs[:count], self.lease)))
        for n in self._scalars:
            if n < count:
                aliases[n] = aliases[n].clone()
        return aliases

    def is_idle(self) -> bool:
        return self._uses() == self._idle_uses

    def replay(self, inputs: Sequence[Tensor]) -> None:
        if self.copied:
            sources = [inputs[n] if self._dense else whole_span(inputs[n]) for n in self.copied]
            self._copy(self.copies if self._dense else self._buffers, sources)
        self._launch()


def _copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        target.copy_(source)


def _note_dropped(addresses: list[int]) -> None:
    STATIC_ADDRESSES.difference_update(addresses)
    _dropped[0] = True


def release_dropped() -> None:
    if _dropped[0]:
        _dropped[0] = False
        release_cached_blocks()


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """It might find a dropped model, and CUDA ends a capture with an error if another graph is destroyed in it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _capture(
    executable: Executable, inputs: list[Tensor], sizes: Sequence[int], pool: Pool | None
) -> tuple[Callable[[], None], list[Tensor]]:
    """Without `torch.cuda.graph`, which collects garbage and empties the allocator's cache each time."""
    graph = torch.cuda.CUDAGraph()
    stream, lasting = _capture_stream(executable.device)
    # What runs before the capture begins writes to memory that replays use: cuBLAS's workspace, the generator's offset.
    current = torch.cuda.current_stream(executable.device)
    stream.wait_stream(current)
    with torch.cuda.stream(stream):
        # Every recording keeps the address of cuBLAS's workspace, so it must not lie in the memory of one of them.
        with torch.cuda.use_mem_pool(lasting):
            matrix = torch.zeros(16, 16, dtype=torch.float16, device=executable.device)
            torch.addmm(matrix[0], matrix @ matrix, matrix)
        graph.capture_begin(pool.handle if pool else None, capture_error_mode="thread_local")
        try:
            outputs = executable.run(inputs, sizes)
        finally:
            graph.capture_end()
            current.wait_stream(stream)
    return graph.replay, outputs


@functools.cache
def _capture_stream(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """The stream, and a pool whose memory is never given back."""
    return torch.cuda.Stream(device), torch.cuda.MemPool()
