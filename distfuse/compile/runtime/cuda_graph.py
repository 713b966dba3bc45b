"""Which plans are worth replaying as a CUDA graph, and the capture of their launches."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import operator
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.compile import ops
from distfuse.compile.extents import Extent, evaluate, product
from distfuse.compile.ir import Value
from distfuse.compile.library.loss import WORTH_A_SYNC
from distfuse.compile.pipeline import Plan
from distfuse.compile.runtime import collectives
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.runtime.memory import release_cached_blocks, whole_span
from distfuse.internals.torch_api import borrowed, on_device, raw_stream, without_autocast

REPLAYED_EXECUTORS = ("triton",)
FEWEST_STEPS = 6
STEPS_IN_A_COLLECTIVE = 8  # The host takes as long for these as to start one and wait for it.
# Either takes an H100 about as long as a slow host takes for two launches, which leaves the host a lead for its other
# work. A CUDA graph keeps all that it allocates.
MOST_BYTES_PER_STEP, MOST_FLOPS_PER_STEP = 40 * 2**20, 32 * 10**9
# Beside views and pointwise ops, the calls that neither wait for the GPU nor talk to other ranks.
CAPTURABLE_CALLS = frozenset(
    [
        *("randint", "rand", "randn", "rand_like", "sort", "topk", "cumsum", "searchsorted", "histc"),
        *("embedding_dense_backward", "convolution", "convolution_backward", "polar", "_to_copy"),
    ]
)

Run = tuple[Executable, Sequence[int]]  # With its sizes.
# A profiler's, which is handed each replay to run.
WRAPPERS: list[Callable[[Sequence[Run], Callable[[], None]], None]] = []


def can_capture(plan: Plan) -> bool:
    setting = os.environ.get("DISTFUSE_CUDA_GRAPHS", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"DISTFUSE_CUDA_GRAPHS is {setting!r}: set it to 0 or 1, or unset it")
    values = plan.schedule.graph.values
    # Only what runs between CUDA graphs may use the host's memory.
    captured = [
        x for x in values if x.op not in ("input", "item") and x.attrs.get("target") not in collectives.REPLAYABLE
    ]
    on_host = any(kind and kind.host for x in captured for value in (x, *x.args) for kind in value.types)
    # Verifying waits for the GPU.
    wanted = setting == "1" and plan.target.executor in REPLAYED_EXECUTORS and not plan.target.verifies
    calls = [x for x in values if x.op == "call"]
    # A collective that another plan awaits would still be under way when its CUDA graph ends.
    started = sum(x.op == "item" and x.attrs["index"] == 0 and x.args[0].is_collective for x in values)
    awaited = started == sum(x.attrs["target"] == ops.WAIT for x in calls)
    return wanted and not on_host and awaited and all(_is_capturable(x.attrs["target"]) for x in calls)


def _is_capturable(target: object) -> bool:
    if not isinstance(target, str) or not target.startswith("aten."):
        return isinstance(target, str) and target in collectives.REPLAYABLE
    op = operator.attrgetter(target)(torch.ops)
    return op.is_view or torch.Tag.pointwise in op.tags or target.split(".")[1] in CAPTURABLE_CALLS


def is_worth_capturing(runs: Sequence[Run], copied_bytes: int) -> bool:
    """Whether the GPU may have to wait for the host."""
    plans = [(executable.plan, sizes) for executable, sizes in runs]
    steps = sum(len(plan.schedule.steps) for plan, _ in plans)
    allocated, flops = map(sum, zip(*(work_of(plan, tuple(sizes)) for plan, sizes in plans)))
    # A head with its loss is one step, but several launches.
    enough = steps >= FEWEST_STEPS or any(_heads(plan) for plan, _ in plans)
    steps += STEPS_IN_A_COLLECTIVE * sum(_collectives_in(plan) for plan, _ in plans)
    small = max(allocated, copied_bytes) <= MOST_BYTES_PER_STEP * steps and flops <= MOST_FLOPS_PER_STEP * steps
    return enough and small and not any(waits_for_labels(*each) for each in plans)


def _collectives_in(plan: Plan) -> int:
    return sum(x.is_collective for x in plan.schedule.graph.values)


def waits_for_labels(plan: Plan, sizes: Sequence[int]) -> bool:
    """A large head skips ignored tokens, which a CUDA graph cannot."""
    shapes = ((hidden.shape[0], *weight.shape) for hidden, weight, *_ in _heads(plan))
    return any(_count(plan, sizes, shape) >= WORTH_A_SYNC for shape in shapes)


def _heads(plan: Plan) -> list[Sequence[Value]]:
    return [value.args for value in plan.schedule.graph.values if value.op == "linear_cross_entropy"]


def _count(plan: Plan, sizes: Sequence[int], shape: Sequence[Extent]) -> int:
    return evaluate(plan.schedule.resolve(product(shape)), dict(zip(plan.schedule.graph.symbols, sizes)))


@functools.lru_cache(16)
def work_of(plan: Plan, sizes: tuple[int, ...]) -> tuple[int, int]:
    """The bytes that it allocates, and the FLOPs of its matrix products."""
    steps, values = plan.schedule.steps, plan.schedule.graph.values
    written = [value for step in steps if isinstance(step, tuple) for fusion in step for value in fusion.written]
    written += [value for value in values if value.op in ("matmul", "item")]
    products = [(*value.shape, value.args[0].shape[-1]) for value in values if value.op == "matmul"]
    allocated = sum(_count(plan, sizes, value.shape) * value.dtype.itemsize for value in written)
    return allocated, sum(2 * _count(plan, sizes, shape) for shape in products)


def has_memory_to_spare(device: torch.device) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return 4 * free > total


def is_on_default_stream(device: torch.device) -> bool:
    """Side streams, and others' captures, keep their own order."""
    return device.type == "cuda" and not raw_stream(device.index)


@dataclass(frozen=True)
class CudaGraph:
    launch: Callable[[], None]
    runs: Sequence[Run]

    def replay(self) -> None:
        if WRAPPERS:
            WRAPPERS[0](self.runs, self.launch)
        else:
            self.launch()


class _Local(threading.local):
    runs: list[Run] | None = None


_local = _Local()


def note_run(executable: Executable, sizes: Sequence[int]) -> None:
    if _local.runs is not None:
        _local.runs.append((executable, sizes))


class Pool:
    """Captures CUDA graphs that share their memory, and so must replay in the order of their capture."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._handle: Any = None
        self._open: Any = None
        self._pieces: list[Callable[[], object]] = []
        self._buffers: dict[object, list[torch.Tensor]] = collections.defaultdict(list)

    def buffer_like(self, role: object, tensor: torch.Tensor) -> torch.Tensor:
        """Memory that lasts as long as the pool, outside its graphs' own. Its captures share that of one role."""
        buffers, size = self._buffers[role, tensor.dtype], len(whole_span(tensor.detach()))
        if not buffers or len(buffers[-1]) < size:
            buffers.append(torch.empty(size, dtype=tensor.dtype, device=self.device))
        return borrowed(buffers[-1].as_strided(tensor.shape, tensor.stride()))

    @contextlib.contextmanager
    def capturing(self) -> Iterator[list[CudaGraph]]:
        """The list gets a graph at each `cut`, and one at the end."""
        release_cached_blocks()  # A capture cannot use them.
        self._graphs: list[CudaGraph] = []
        with _without_garbage_collection(), without_autocast(), on_device(self.device), self.on_its_stream():
            self._prepare()
            self._begin()
            _local.runs = []
            try:
                with collectives.postponed(self._between):
                    yield self._graphs
            finally:
                runs, _local.runs = _local.runs, None
                self._graphs.append(CudaGraph(self._finish(), runs))
                del self._graphs

    def cut(self) -> None:
        self._graphs.append(CudaGraph(self._finish(), _local.runs or []))
        self._begin()
        _local.runs = []

    def _between(self, action: Callable[[], object]) -> None:
        self._pieces += [self._end(), action]
        self._begin()

    def _finish(self) -> Callable[[], None]:
        pieces, self._pieces = [*self._pieces, self._end()], []

        def launch() -> None:
            for piece in pieces:
                piece()

        return launch

    @contextlib.contextmanager
    def on_its_stream(self) -> Iterator[None]:
        """Autograd runs a node's backward on the stream of its forward."""
        stream, current = _capture_stream(self.device)[0], torch.cuda.current_stream(self.device)
        stream.wait_stream(current)
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            current.wait_stream(stream)

    def _prepare(self) -> None:
        """Every graph keeps the address of cuBLAS's workspace, so it must not lie in the memory of one of them."""
        with torch.cuda.use_mem_pool(_capture_stream(self.device)[1]):
            matrix = torch.zeros(16, 16, dtype=torch.float16, device=self.device)
            torch.addmm(matrix[0], matrix @ matrix, matrix)

    def _begin(self) -> None:
        """Without `torch.cuda.graph`, which collects garbage each time."""
        self._handle = self._handle or torch.cuda.graph_pool_handle()
        self._open = torch.cuda.CUDAGraph()
        self._open.capture_begin(self._handle, capture_error_mode="thread_local")

    def _end(self) -> Callable[[], None]:
        graph, self._open = self._open, None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            graph.capture_end()
        return graph.replay


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """It might find a dropped model, and CUDA ends a capture with an error if another graph is destroyed in it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def _capture_stream(device: torch.device) -> tuple[torch.cuda.Stream, torch.cuda.MemPool]:
    """The stream, and a pool whose memory is never given back."""
    return torch.cuda.Stream(device), torch.cuda.MemPool()
