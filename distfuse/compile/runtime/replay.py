"""Where launching takes longer than the kernels run, a plan is recorded as a CUDA graph and replayed."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distfuse.compile.extents import Extent, evaluate, product
from distfuse.compile.ir import Value
from distfuse.compile.library.loss import WORTH_A_SYNC
from distfuse.compile.pipeline import Plan
from distfuse.compile.runtime.cuda_graph import (
    STATIC_ADDRESSES,
    CudaGraph,
    release_dropped,
    without_garbage_collection,
)
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.runtime.memory import whole_span
from distfuse.compile.runtime.pool import POOLS, Pool
from distfuse.internals.torch_api import is_in_backward, on_device, raw_stream, without_autocast

REPLAYED_EXECUTORS = ("triton",)
FEWEST_STEPS = 6
MOST_BYTES_PER_STEP = 6 * 2**20  # A recording keeps all that it allocates, and large steps hide their launches.
MOST_POOLED_BYTES_PER_STEP = 20 * 2**20  # Forward passes have the shortest kernels, and share a pool up to this.
MOST_LOGIT_BYTES = 192 * 2**20  # A head's one recording keeps its logits' memory.
WARMUP_RUNS = 2
RUNS_AFTER_A_SHORTAGE = 4
MOST_CUDA_GRAPHS = 8
# Calls that neither wait for the GPU nor talk to other ranks.
CAPTURABLE_CALLS = frozenset(
    f"aten.{name}"
    for name in ("randint", "rand", "randn", "rand_like", "sort", "topk", "cumsum", "searchsorted", "clone", "histc")
)

# A profiler's, which is handed each replay to run.
WRAPPERS: list[Callable[[Executable, Sequence[int], Callable[[], None]], None]] = []

_NOT_AGAIN = -(2**62)  # A count of runs that stops recording until the sizes change.
_lock = threading.RLock()


def can_replay(plan: Plan) -> bool:
    setting = os.environ.get("DISTFUSE_CUDA_GRAPHS", "1")
    if setting not in ("0", "1"):
        raise ValueError(f"DISTFUSE_CUDA_GRAPHS is {setting!r}: set it to 0 or 1, or unset it")
    values = plan.schedule.graph.values
    calls = (str(value.attrs["target"]).rpartition(".")[0] for value in values if value.op == "call")
    on_host = any(kind is not None and kind.host for value in values for kind in value.types)
    # A head with its loss is one step, but several launches.
    enough = len(plan.schedule.steps) >= FEWEST_STEPS or bool(_heads(plan))
    wanted = setting == "1" and plan.target.executor in REPLAYED_EXECUTORS
    return wanted and enough and not on_host and CAPTURABLE_CALLS.issuperset(calls)


@dataclass(eq=False)
class _Caller:
    """One set of parameters that runs the plan, at one `state`: one layer among those that share it."""

    state: tuple[Any, ...] = ()
    runs: int = 0
    threads: set[int] = field(default_factory=set)  # Those that have launched it.
    recordings: dict[tuple[Any, ...], list[CudaGraph]] = field(default_factory=dict)
    last: CudaGraph | None = None
    last_forms: tuple[Any, ...] = ()
    pool: Pool | None = None

    def leave_pool(self) -> None:
        self.recordings, self.last, self.pool, self.runs = {}, None, None, 0


class Replayer:
    """Runs one executable from recordings, where it can. With `saves`, a backward pass reads its outputs."""

    def __init__(self, executable: Executable, saves: bool = False) -> None:
        self.executable, self._saves = executable, saves
        inputs = executable.plan.schedule.graph.inputs
        self._data = [n for n, value in enumerate(inputs) if value.attrs["role"] not in ("weight", "parameter")]
        self._parameters = [n for n in range(len(inputs)) if n not in self._data]
        self._tangents = [n for n, value in enumerate(inputs) if value.attrs["role"] == "tangent"]
        self._most = 1 if _heads(executable.plan) else MOST_CUDA_GRAPHS
        self._callers: dict[object, _Caller] = {}
        self._runs_before_pooling: dict[object, int] = {}

    def forget(self, caller: object) -> None:
        with _lock:
            self._runs_before_pooling.pop(caller, None)
            if (known := self._callers.pop(caller, None)) and known.pool:
                known.pool.end()

    def run(
        self, caller: object, inputs: Sequence[Tensor], addresses: list[int], sizes: Sequence[int], handed_out: int
    ) -> tuple[CudaGraph, list[Tensor]] | None:
        """The recording that ran, and aliases of its first `handed_out` outputs and of its lease. None if none ran."""
        if raw_stream(self.executable.device.index):  # Side streams, and others' recordings, keep their own order.
            return None
        layouts = [inputs[n].stride() for n in self._tangents]  # Those of other inputs are fixed by the plan.
        with _lock:
            known = self._callers.get(caller)
            recording = known.last if known and known.last_forms == (sizes, layouts) else None
            if not (known and recording and recording.fits(addresses) and recording.is_idle()):
                known = self._caller_at(caller, (*sizes, *[addresses[n] for n in self._parameters]))
                recording = self._find(caller, known, inputs, sizes, addresses, layouts)
            if recording is None or (recording.pool and not recording.pool.takes_turn(caller)):
                if known.pool:
                    known.pool.misses_turn(caller)
                return None
            if WRAPPERS:
                WRAPPERS[0](self.executable, sizes, functools.partial(recording.replay, inputs))
            else:
                recording.replay(inputs)
            return recording, recording.aliases(handed_out)

    def _caller_at(self, caller: object, state: tuple[Any, ...]) -> _Caller:
        known = self._callers.get(caller)
        if known is None or known.state != state:
            known = self._callers[caller] = _Caller(state)
        pool = POOLS.get(self.executable.device) if self._saves else None
        if pool and caller in pool.members and pool.members[caller].purpose is not known:
            pool.end()  # The layer now trains at other sizes, or through another plan.
        return known

    def _find(
        self,
        caller: object,
        known: _Caller,
        inputs: Sequence[Tensor],
        sizes: Sequence[int],
        addresses: list[int],
        layouts: list[Any],
    ) -> CudaGraph | None:
        """An idle recording for these inputs, made now if it is time to."""
        key = (*[addresses[n] if addresses[n] in STATIC_ADDRESSES else 0 for n in self._data], *layouts)
        known.runs += 1
        recording = next(filter(CudaGraph.is_idle, known.recordings.get(key, ())), None)
        if recording is None and self._is_due(known):
            recording = self._record(caller, known, inputs, sizes, key)
        if recording is None:
            known.threads.add(threading.get_native_id())
        if recording or not known.pool:
            known.last, known.last_forms = recording, (sizes, layouts)
        return recording

    def _is_due(self, known: _Caller) -> bool:
        if known.runs <= WARMUP_RUNS or known.pool:
            return False
        if self._saves and is_in_backward():  # A checkpoint's second run, whose results are not meant to last.
            return False
        # Libraries prepare for each thread, and cannot in a capture.
        return threading.get_native_id() in known.threads and sum(map(len, known.recordings.values())) < self._most

    def _record(
        self, caller: object, known: _Caller, inputs: Sequence[Tensor], sizes: Sequence[int], key: tuple[Any, ...]
    ) -> CudaGraph | None:
        plan, device = self.executable.plan, self.executable.device
        copied = [n for n, address in zip(self._data, key) if not address]
        copies = sum(whole_span(inputs[n]).nbytes for n in copied)
        per_step = max(_allocated_bytes(plan, tuple(sizes)), copies) / len(plan.schedule.steps)
        large = per_step > MOST_BYTES_PER_STEP
        is_layer = self._saves and self._parameters and len(plan.schedule.steps) >= FEWEST_STEPS
        if large and not (is_layer and per_step <= MOST_POOLED_BYTES_PER_STEP):
            known.runs = _NOT_AGAIN
            return None
        if large and (known.recordings or known.runs <= self._runs_before_pooling.get(caller, 0)):
            return None
        release_dropped()
        if not _has_memory_to_spare(device):
            known.runs = -RUNS_AFTER_A_SHORTAGE
            return None
        with without_garbage_collection(), without_autocast(), on_device(device):
            pool = POOLS.setdefault(device, Pool(device)) if large else None
            try:
                recording = CudaGraph(self.executable, inputs, sizes, copied, pool)
            except torch.OutOfMemoryError:  # A recording cannot use the allocator's cached blocks, and a launch can.
                if pool:
                    pool.end()
                known.runs = _NOT_AGAIN
                return None
            known.recordings.setdefault(key, []).append(recording)
            if pool:
                known.pool = pool
                pool.add(caller, known, recording.is_idle, known.leave_pool)
                # A replay wins little here, so sizes that change now and then must not be recorded again and again.
                self._runs_before_pooling[caller] = 8 * max(self._runs_before_pooling.get(caller, 0), 4)
        return recording


def _heads(plan: Plan) -> list[Sequence[Value]]:
    return [value.args for value in plan.schedule.graph.values if value.op == "linear_cross_entropy"]


def _allocated_bytes(plan: Plan, sizes: tuple[int, ...]) -> float:
    """Infinite with a head that has too many logits, or that skips ignored tokens, which a recording cannot."""
    schedule = plan.schedule
    bound = dict(zip(schedule.graph.symbols, sizes))

    def count(shape: Sequence[Extent]) -> int:
        return evaluate(schedule.resolve(product(shape)), bound)

    def nbytes(value: Value) -> int:
        return count(value.shape) * value.dtype.itemsize

    for hidden, weight, *_ in _heads(plan):
        logits = count((hidden.shape[0], weight.shape[0]))
        if logits * hidden.dtype.itemsize > MOST_LOGIT_BYTES or logits * count(weight.shape[1:]) >= WORTH_A_SYNC:
            return math.inf
    written = [
        value for step in schedule.steps if isinstance(step, tuple) for fusion in step for value in fusion.written
    ]
    called = [value for value in schedule.graph.values if value.op in ("matmul", "item")]
    return sum(map(nbytes, written + called))


def _has_memory_to_spare(device: torch.device) -> bool:
    free, total = torch.cuda.mem_get_info(device)
    return 4 * free > total
