"""Replays a function of compiled graphs, and its backward pass, as CUDA graphs.

Nothing of a CUDA graph's memory is handed out: results and gradients are copies. So it is free for the next call as
soon as its backward pass is over, or can no longer come.
"""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.calling import CompiledGraph, Kept, picker, refuse_second_derivative
from distfuse.compile.runtime import cuda_graph
from distfuse.compile.runtime.cuda_graph import CudaGraph, Pool
from distfuse.compile.runtime.memory import release_cached_blocks, whole_span
from distfuse.internals.torch_api import (
    alias,
    apply_function,
    borrowed,
    carries_tangents,
    counted_version,
    is_batched,
    is_in_backward,
    keeps_graph,
    saved_tensors_are_hooked,
)

WARMUP_RUNS = 2
RUNS_AFTER_A_SHORTAGE = 4
MOST_IN_FLIGHT = 8
# Backward hands gradients over in buckets of about this size: DDP can send one while the next is computed, and
# accumulation never holds two copies of them all.
BUCKET_BYTES = 32 * 2**20

Function = Callable[..., Sequence[Any]]
# The graphs that a function runs for these arguments, each with its sizes.
Calls = Callable[[Sequence[Any]], Sequence[tuple[CompiledGraph, Sequence[int]]]]

_NOT_AGAIN = -(2**62)  # A count of runs that stops capturing until the sizes change.
_address = Tensor.data_ptr


class Replayer:
    """Calls `function`, which only runs compiled graphs and takes views, from CUDA graphs where that pays.

    The arguments at `sizes` are numbers. Those in `weights` are read in place, and come in groups in the order of their
    first use. All other tensors are copied in. If `warm`, this thread has just run those graphs.
    """

    def __init__(
        self,
        function: Function,
        calls: Calls,
        device: torch.device,
        sizes: Sequence[int],
        weights: Sequence[list[int]],
        warm: bool = False,
    ) -> None:
        self.function, self._calls, self.device, self.groups = function, calls, device, weights
        self.lasting = {n for group in weights for n in group}
        self._sizes, self._weights = picker(sizes), picker(sorted(self.lasting))
        self._lock = threading.RLock()
        self._state: object = None
        self._runs, self._threads = (WARMUP_RUNS, {threading.get_native_id()}) if warm else (0, set())
        self._captures: list[Capture] = []

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._is_special() or carries_tangents(args):
            return self.function(*args)
        state = self.state_of(args)
        with self._lock:
            if self._state not in (None, state):
                self.drop()
            self._state, self._runs = state, self._runs + 1
            if capture := self._choose(args):
                return capture.replay(args, _Run(self, capture, args, state))
            self._threads.add(threading.get_native_id())
        return self.function(*args)

    def state_of(self, args: Sequence[Any]) -> object:
        return self._sizes(args), [*map(_address, self._weights(args))]

    def has_captures(self) -> bool:
        return bool(self._captures)

    def drop(self) -> None:
        held, self._captures, self._runs = bool(self._captures), [], 0
        if held:
            release_cached_blocks()  # The allocator would keep their memory, but never use it again.

    def copied(self, args: Sequence[Any]) -> list[int]:
        return [n for n, x in enumerate(args) if isinstance(x, Tensor) and n not in self.lasting]

    def _choose(self, args: Sequence[Any]) -> Capture | None:
        if idle := next(filter(Capture.is_idle, self._captures), None):
            return idle
        has_room = len(self._captures) < MOST_IN_FLIGHT
        added = has_room and self._is_warm() and self._add(args, lambda pool: [Capture(self, args, pool)])
        return self._captures[-1] if added else None

    def _is_special(self) -> bool:
        special = saved_tensors_are_hooked() or torch.is_inference_mode_enabled() or is_in_backward()
        return special or not cuda_graph.is_on_default_stream(self.device)

    def _is_warm(self) -> bool:
        """Libraries prepare for each thread, and cannot in a capture."""
        return self._runs > WARMUP_RUNS and threading.get_native_id() in self._threads

    def _add(self, args: Sequence[Any], capture: Callable[[Pool], list[Capture]]) -> bool:
        """Captures, if that pays for such arguments and there is the memory."""
        if not self._pays(args):
            self._runs = _NOT_AGAIN
        elif not cuda_graph.has_memory_to_spare(self.device):
            self._runs = -RUNS_AFTER_A_SHORTAGE
        else:
            try:
                self._captures += capture(Pool(self.device))
                return True
            except torch.OutOfMemoryError:  # The activations of a call in flight cannot serve a capture.
                self._runs = _NOT_AGAIN
        return False

    def _pays(self, args: Sequence[Any]) -> bool:
        calls, copied = self._calls(args), self.copied(args)
        graphs = {graph for graph, _ in calls}
        if not all(graph.device == self.device and graph.can_be_captured() for graph in graphs):
            return False
        runs = [(graph.forward, sizes) for graph, sizes in calls]
        on_device = all(args[n].device == self.device for n in copied)
        copied_bytes = sum(whole_span(args[n]).nbytes for n in copied)
        return on_device and cuda_graph.is_worth_capturing(runs, copied_bytes)


@dataclass(eq=False)
class _Run:
    """One replayed call, as its nodes of autograd know it."""

    replayer: Replayer
    capture: Capture
    args: Sequence[Any]
    state: object
    versions: list[int] = field(default_factory=list)
    launched: dict[int, Tensor | None] | None = None  # The gradients, if backward did not replay.
    finished: bool = False


class Capture:
    """The CUDA graphs of one call in flight, and the autograd graph that they were captured from.

    The tensors that this autograd graph saved are filled by each replay. So it also serves the backward passes that
    cannot replay: the first, which prepares libraries and tunes, one that is retained, one from other results.
    """

    def __init__(self, replayer: Replayer, args: Sequence[Any], pool: Pool) -> None:
        self._pool = pool
        copied = self._copied = replayer.copied(args)
        own = list(args)
        for n in copied:
            own[n] = pool.buffer_like(("argument", n), args[n])
        self._buffers = [_without_repeats(own[n]) for n in copied]
        self._copy_in(args)
        needing = [n for n, x in enumerate(args) if getattr(x, "requires_grad", False) and torch.is_grad_enabled()]
        # Hooks on the arguments must not fire while backward is captured.
        self._leaves = {n: alias(own[n]).requires_grad_() for n in needing}
        own = [self._leaves.get(n, x) for n, x in enumerate(own)]
        self._kept = Kept({id(own[n]): args[n] for n in replayer.lasting})
        with self._kept.collecting(), self._pool.capturing() as graphs:
            self._outputs = list(replayer.function(*own))
        (self._forward,) = graphs
        for leaf in self._leaves.values():
            leaf.data = borrowed(leaf)  # A parameter may get other memory, and must then be able to free this.
        self._roots = [n for n, x in enumerate(self._outputs) if getattr(x, "requires_grad", False)]
        self._saved = picker([n for n in replayer.lasting if id(args[n]) in self._kept.saved_weights])
        self.buckets = _buckets(args, [copied, *replayer.groups], self._leaves) if self._roots else []
        self._pickers = list(map(picker, self.buckets))
        self._link = torch.empty(0, device=replayer.device)
        self._run: weakref.ref[_Run] | None = None
        self._warm: object = None
        self._backward: _Backward | None = None

    def capture_backward(self) -> None:
        """Ahead of need, and from all results, which frees all its memory for the pool's next capture."""
        if self._roots:
            self._backward = _Backward(self, {n: self._outputs[n] for n in self._roots})
        for output in (x for x in self._outputs if isinstance(x, Tensor)):
            output.data = borrowed(output)

    def is_idle(self) -> bool:
        run = self._run() if self._run else None
        return run is None or run.finished

    def _copy_in(self, args: Sequence[Any]) -> None:
        for n, buffer in zip(self._copied, self._buffers):
            buffer.copy_(_without_repeats(alias(args[n])))

    def replay(self, args: Sequence[Any], run: _Run) -> Sequence[Any]:
        self._copy_in(args)
        self._forward.replay()
        copies = {id(x): alias(x).clone() for x in self._outputs if isinstance(x, Tensor)}
        results = [copies.get(id(x), x) for x in self._outputs]
        if self._roots:
            self._run, run.versions = weakref.ref(run), [*map(counted_version, self._saved(args))]
            made: Sequence[Tensor] = ()
            for number in reversed(range(len(self.buckets))):
                outputs = [alias(self._link)] if number else [results[n] for n in self._roots]
                made = apply_function(_Bucket, run, number, outputs, *made, *self._pickers[number](args))
        return results

    def gradients(self, run: _Run, number: int, tangents: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Of a bucket's node: first that of its link to the next one, if there is one."""
        if number == 0:
            self._start_backward(run, tangents)
        if run.launched is not None:
            found = [run.launched.pop(n) for n in self.buckets[number]]
        else:
            assert self._backward is not None
            found = self._backward.replay(number, self.buckets[number])
        last = number == len(self.buckets) - 1
        run.finished = (last or run.launched is not None) and not keeps_graph()
        return found if last else [self._link, *found]

    def _start_backward(self, run: _Run, tangents: Sequence[Tensor | None]) -> None:
        if run.versions != [*map(counted_version, self._saved(run.args))]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                "a weight was written to between forward and backward. Write to it after backward."
            )
        given = {n: x for n, x in zip(self._roots, tangents) if x is not None}
        unusual = keeps_graph() or any(map(is_batched, tangents)) or run.replayer.state_of(run.args) != run.state
        if not unusual and self._backward is None and self._warm == (warm := (threading.get_native_id(), *given)):
            try:
                self._backward = _Backward(self, given)
            except torch.OutOfMemoryError:
                self._warm = False
        elif not unusual and self._backward is None and self._warm is not False:
            self._warm = warm
        if not unusual and self._backward and self._backward.tangents.keys() == given.keys():
            run.launched = None
            for n, tangent in given.items():
                self._backward.tangents[n].copy_(tangent)
            return
        roots, leaves = [self._outputs[n] for n in given], list(self._leaves.values())
        with self._pool.on_its_stream():
            found = torch.autograd.grad(roots, leaves, list(given.values()), retain_graph=True, allow_unused=True)
        run.launched = dict(zip(self._leaves, found))


class _Backward:
    """A backward pass, cut into one CUDA graph for each bucket. A bucket's gradients last until the next replays."""

    def __init__(self, capture: Capture, given: dict[int, Tensor]) -> None:
        self.tangents = {
            n: capture._pool.buffer_like(("tangent", n), torch.empty_like(capture._outputs[n])) for n in given
        }
        self._graphs: dict[int, CudaGraph] = {}
        self._parts: list[list[dict[int, Tensor]]] = []  # Each bucket's gradients by position, in groups of one type.
        leaves, buckets = capture._leaves, capture.buckets
        waiting, starts = list(map(set, buckets)), [0]

        def collect() -> None:
            alike: dict[object, dict[int, Tensor]] = defaultdict(dict)
            for n in buckets[len(self._parts)]:
                if (gradient := leaves[n].grad) is not None:
                    alike[gradient.dtype, gradient.shape][n] = borrowed(gradient)
            self._parts.append(list(alike.values()))

        def arrived(position: int) -> None:
            first = len(self._parts)
            for each in waiting:
                each.discard(position)
            while len(self._parts) < len(buckets) - 1 and not waiting[len(self._parts)]:
                collect()
            if len(self._parts) > first:
                capture._pool.cut()
                starts.append(len(self._parts))
                for n in (n for bucket in buckets[first : len(self._parts)] for n in bucket):
                    leaves[n].grad = None

        hooks = [x.register_post_accumulate_grad_hook(lambda _, n=n: arrived(n)) for n, x in leaves.items()]  # type: ignore[misc]
        try:
            with (
                torch.autograd.set_multithreading_enabled(False),
                capture._kept.releasing(),
                capture._pool.capturing() as graphs,
            ):
                roots = [capture._outputs[n] for n in given]
                torch.autograd.backward(roots, list(self.tangents.values()), retain_graph=True)
                while len(self._parts) < len(buckets):
                    collect()
        finally:
            for hook, leaf in zip(hooks, leaves.values()):
                hook.remove()
                leaf.grad = None
        self._graphs = dict(zip(starts, graphs))

    def replay(self, number: int, bucket: list[int]) -> list[Tensor | None]:
        if graph := self._graphs.get(number):
            graph.replay()
        found: dict[int, Tensor] = {}
        for alike in self._parts[number]:
            found.update(zip(alike, torch.stack([*alike.values()]).unbind()))
        return [*map(found.get, bucket)]


def _without_repeats(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else whole_span(tensor)


def _buckets(args: Sequence[Any], groups: Sequence[list[int]], leaves: dict[int, Tensor]) -> list[list[int]]:
    """The arguments that need gradients, in the order in which backward finishes them."""
    buckets: list[list[int]] = []
    room = 0
    for group in reversed(groups):
        if needing := [n for n in group if n in leaves]:
            if room <= 0:
                buckets.append([])
                room = BUCKET_BYTES
            buckets[-1] += needing
            room -= sum(args[n].nbytes for n in needing)
    return buckets


_WITNESS = torch.empty(0, device="cpu")  # Saved, so that a second backward pass raises autograd's own error.


class _Bucket(torch.autograd.Function):
    """The nodes of a replayed call form a chain. The first that backward reaches has the results."""

    @staticmethod
    def forward(ctx: Any, run: _Run, number: int, outputs: list[Tensor], *_inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.run, ctx.number = run, number
        ctx.save_for_backward(_WITNESS)
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *tangents: Tensor | None) -> tuple[Any, ...]:
        refuse_second_derivative()
        _, run = ctx.saved_tensors, ctx.run
        if not keeps_graph():
            ctx.run = None  # The node lives as long as the loss does.
        return None, None, None, *run.capture.gradients(run, ctx.number, tangents)
