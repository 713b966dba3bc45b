"""Calls a compiled program as one node of autograd."""

from __future__ import annotations

import contextlib
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.convention import Computed, Convention, Geometry, Viewed
from distfuse.compile.extents import Polynomial, evaluate
from distfuse.compile.library import LIBRARY
from distfuse.compile.partition import without_tangents
from distfuse.compile.passes.simplify import simplify
from distfuse.compile.pipeline import Program, plan
from distfuse.compile.runtime.cuda_graph import can_capture, note_run
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.runtime.memory import release_cached_blocks
from distfuse.compile.runtime.tuning import tuned
from distfuse.internals.torch_api import (
    alias,
    apply_function,
    borrowed,
    carries_tangents,
    is_batched,
    on_device,
    reinterpret,
    release_saved_tensors,
    view_base,
    without_autocast,
    without_subclass_functions,
)
from distfuse.kernels.masks import enter_layer


@dataclass(slots=True)
class _Direction:
    """Forward, or backward from the results at `tangents`, which gives the gradients at `slots`."""

    executable: Executable
    tangents: Sequence[int] = ()
    slots: Sequence[int] = ()
    settled: bool = False

    def launch(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        with without_autocast(), without_subclass_functions(), on_device(self.executable.device):
            if not self.settled:
                if self.tangents:  # Or the workspace that cuBLAS takes for this thread would pin a larger block.
                    release_cached_blocks()
                self.executable, self.settled = tuned(self.executable, inputs, sizes), True
            note_run(self.executable, sizes)
            try:
                return self.executable.run(inputs, sizes)
            except torch.OutOfMemoryError as error:
                error.args = (f"{error} distfuse.jit(model, memory='auto') recomputes what does not fit.",)
                raise


class CompiledGraph:
    def __init__(self, program: Program, convention: Convention, device: torch.device) -> None:
        self.program, self.convention, self.device = program, convention, device
        # The node returns each tensor once, however often the function does.
        self.computed = list(dict.fromkeys(result for result in convention.results if isinstance(result, Computed)))
        self.tangents = [self.computed.index(convention.results[n]) for n in convention.differentiable]
        self.constant = [n for n in range(len(self.computed)) if n not in self.tangents]
        self._forward = _Direction(Executable(program.forward, device))
        slots = [convention.needing_gradients.index(n) for n in convention.getting_gradients]
        self._whole = (
            _Direction(Executable(program.backward, device), self.tangents, slots) if program.backward else None
        )
        self._backwards: dict[tuple[bool, ...], _Direction] = {}  # By which results get no gradient.
        self._plain = not convention.mutated and list(convention.results) == self.computed
        self._results = len(program.forward.schedule.graph.outputs) - program.saved
        roles = [value.attrs["role"] for value in program.forward.schedule.graph.inputs]
        self._first_parameter = next((n for n, role in enumerate(roles) if role != "data"), None)
        values = program.forward.schedule.graph.values
        self._reads_masks = any(
            x.op in LIBRARY and LIBRARY[x.op].remembers_operands and x.attrs["slots"][-1] for x in values
        )
        self.sizes, self._tensors = picker(convention.sizes), picker(convention.tensors)
        self._needing_gradients = picker(convention.needing_gradients)
        self._saved_inputs = picker(program.saved_inputs)
        self._outputs_as_they_are = self.computed == [Computed(n) for n in range(self._results)]

    @property
    def forward(self) -> Executable:
        return self._forward.executable

    @property
    def backward(self) -> Executable | None:
        """The first that ran, which may be one for a part of the results."""
        direction = next(iter(self._backwards.values()), self._whole)
        return direction.executable if direction else None

    def __call__(self, *args: Any) -> Sequence[Any]:
        convention = self.convention
        if carries_tangents(args):
            raise RuntimeError("distfuse has no forward-mode autodiff: leave that part of the model uncompiled")
        if convention.differentiable:
            computed = apply_function(_Node, self, args, *self._needing_gradients(args))
        else:
            with torch.no_grad():
                computed = self.run_forward(args)[0]
        if convention.grad_mode_after is not None:
            torch.set_grad_enabled(convention.grad_mode_after)
        return computed[convention.returned] if self._plain else self._finish(args, dict(zip(self.computed, computed)))

    def wait_for_kernels(self) -> None:
        """Raises what their compiler raised."""
        for executable in filter(None, (self.forward, self.backward)):
            executable.binaries()

    def has_run(self) -> bool:
        return self._forward.settled

    def is_warm(self) -> bool:
        """Whether forward and backward have run, and so are tuned."""
        return self._forward.settled and (self._whole is None or self._whole.settled)

    def can_be_captured(self) -> bool:
        plans = filter(None, (self.program.forward, self.program.backward))
        return not self.convention.mutated and all(map(can_capture, plans))

    def returns_new_tensors(self) -> bool:
        """Each in memory of its own, so that a copy can stand for it."""
        return self._plain and self._outputs_as_they_are

    def run_forward(self, args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], Sequence[int]]:
        """The node's results, and what backward needs."""
        sizes, inputs = self.sizes(args), [*self._tensors(args), *self.convention.constants]
        saved = [*self._saved_inputs(inputs)]
        if self._reads_masks:  # Its first parameter tells apart the layers that share this graph.
            enter_layer(0 if self._first_parameter is None else id(inputs[self._first_parameter]))
        outputs = self._forward.launch(inputs, sizes)
        saved += outputs[self._results :]
        if self._outputs_as_they_are:
            return outputs[: self._results], saved, sizes
        computed = []
        for result in self.computed:
            tensor = (args if result.of_argument else outputs)[result.position]
            if result.geometry:
                tensor = reinterpret(tensor, *self._concrete(result.geometry, sizes))
            computed.append(tensor)
        return computed, saved, sizes

    def run_backward(self, saved: list[Tensor], incoming: Sequence[Any], sizes: Sequence[int]) -> list[Any]:
        """The gradients of the arguments that need one. Empties `saved`."""
        gradients: list[Any] = [None] * len(self.convention.needing_gradients)
        if self._whole is None:
            return gradients
        missing = tuple([tangent is None for tangent in incoming])
        backward = self._backwards.get(missing) or self._backward_without(missing, len(saved))
        saved += [incoming[n] for n in backward.tangents]
        slots, outputs = backward.slots, backward.launch(saved, sizes)
        if len(slots) == len(gradients):
            return outputs[: len(slots)]
        for slot, gradient in zip(slots, outputs):
            gradients[slot] = gradient
        return gradients

    def _backward_without(self, missing: tuple[bool, ...], saved: int) -> _Direction:
        assert self._whole is not None and self.program.backward_graph is not None
        # An output that is returned twice has two tangents, and autograd has already added them up.
        absent = [k for k, n in enumerate(self.tangents) if missing[n] or n in self.tangents[:k]]
        if not absent:
            return self._backwards.setdefault(missing, self._whole)
        graph, present = without_tangents(self.program.backward_graph, [saved + k for k in absent])
        executable = Executable(plan(simplify(graph), self.program.forward.target, []), self.device)
        tangents = [n for k, n in enumerate(self.tangents) if k not in absent]
        slots = [slot for slot, has in zip(self._whole.slots, present) if has]
        return self._backwards.setdefault(missing, _Direction(executable, tangents, slots))

    def owns(self, executable: Executable) -> bool:
        directions = filter(None, (self._forward, self._whole, *self._backwards.values()))
        return any(executable in (x.executable, *x.executable.loops.values()) for x in directions)

    def _bound(self, sizes: Sequence[int]) -> dict[str, int]:
        return dict(zip(self.program.forward.schedule.graph.symbols, sizes))

    def _concrete(self, geometry: Geometry, sizes: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...], int]:
        bound = self._bound(sizes)
        shape, strides = ([evaluate(x, bound) for x in extents] for extents in (geometry.shape, geometry.strides))
        return tuple(shape), tuple(strides), evaluate(geometry.offset, bound)

    def _finish(self, args: Sequence[Any], computed: dict[Computed, Tensor]) -> list[Any]:
        """Write to the arguments, and then take the views."""
        convention, sizes = self.convention, [args[n] for n in self.convention.sizes]
        for (position, tracked), result in zip(convention.mutated.items(), convention.results):
            # A leaf that needs a gradient can only have been written to through `detach()`, unseen by autograd.
            base = view_base(args[position])
            with torch.set_grad_enabled(tracked and not (base.is_leaf and base.requires_grad)):
                args[position].copy_(computed[result])
        return [self._finished(result, args, computed, sizes) for result in convention.results[convention.returned]]

    def _finished(self, result: Any, args: Sequence[Any], computed: dict[Computed, Tensor], sizes: list[int]) -> Any:
        if isinstance(result, Viewed):
            if result.alias.of_argument:
                return self._view(args[result.alias.base], result, sizes)
            base = self._finished(self.convention.results[result.alias.base], args, computed, sizes)
            return self._view(base, result, sizes)
        if isinstance(result, Computed):
            return computed[result]
        return evaluate(result, self._bound(sizes)) if isinstance(result, Polynomial) else result

    def _view(self, base: Tensor, viewed: Viewed, sizes: Sequence[int]) -> Tensor:
        if viewed.alias.replay:
            view = viewed.alias.replay(base)
        else:
            if base.is_complex() != viewed.dtype.is_complex:
                base = torch.view_as_real(base) if base.is_complex() else torch.view_as_complex(base)
            base = base if base.dtype == viewed.dtype else base.view(viewed.dtype)
            shape, strides, offset = self._concrete(viewed.geometry, sizes)
            view = base.as_strided(shape, strides, base.storage_offset() + offset)
        if view.requires_grad != viewed.alias.requires_grad:
            view = view.detach().requires_grad_(viewed.alias.requires_grad)
        return view


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda things: [things[n] for n in positions]


class _Local(threading.local):
    kept: Kept | None = None


_local = _Local()


class Kept:
    """Keeps what the nodes of a CUDA graph's capture save. `weights` are the tensors behind its own, by their ids."""

    def __init__(self, weights: dict[int, Tensor]) -> None:
        self._weights, self._releases = weights, False
        self.saved_weights: set[int] = set()

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        _local.kept = self
        try:
            yield
        finally:
            _local.kept = None

    @contextlib.contextmanager
    def releasing(self) -> Iterator[None]:
        """While backward is captured: it may reuse the memory of what it has read, and the nodes still know where."""
        self._releases = True
        try:
            yield
        finally:
            self._releases = False

    def keep(self, saved: list[Tensor], results: list[Tensor]) -> list[Tensor]:
        self.saved_weights.update(id(self._weights[id(x)]) for x in saved if id(x) in self._weights)
        own = set(map(id, results))  # These will hold the node.
        return [alias(x) if id(x) in own else self._weights.get(id(x), x) for x in saved]

    def take(self, kept: list[Tensor]) -> list[Tensor]:
        if not self._releases:  # A replay changes no version, so its tensors must not pass for the last ones.
            return [x if id(x) in self.saved_weights else alias(x) for x in kept]
        saved = kept.copy()
        kept[:] = [x if id(x) in self.saved_weights else borrowed(x) for x in kept]
        return saved


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "distfuse cannot differentiate a gradient (create_graph=True): leave that part of the model uncompiled"
        )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: CompiledGraph, args: Sequence[Any], *_differentiable: Tensor) -> tuple[Tensor, ...]:
        computed, saved, ctx.sizes = graph.run_forward(args)
        ctx.graph, ctx.kept = graph, _local.kept
        if ctx.kept:
            ctx.tensors = ctx.kept.keep(saved, computed)
        else:
            ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if graph.constant:
            ctx.mark_non_differentiable(*[computed[n] for n in graph.constant])
        return tuple(computed)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        refuse_second_derivative()
        saved = ctx.kept.take(ctx.tensors) if ctx.kept else list(ctx.saved_tensors)
        release_saved_tensors(ctx)
        try:
            return None, None, *ctx.graph.run_backward(saved, incoming, ctx.sizes)
        except RuntimeError as error:
            if not any(map(is_batched, incoming)):
                raise
            raise RuntimeError(
                "distfuse cannot take a batch of gradients (is_grads_batched=True, vectorize=True, vmap): "
                "ask for them one by one"
            ) from error
