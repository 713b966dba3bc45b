"""Calls a compiled program as one node of autograd."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.convention import Computed, Convention, Geometry, Viewed
from distfuse.capture.threads import backward_on_this_thread
from distfuse.compile.extents import Polynomial, evaluate
from distfuse.compile.partition import without_tangents
from distfuse.compile.passes.simplify import simplify
from distfuse.compile.pipeline import Program, plan
from distfuse.compile.runtime.cuda_graph import CudaGraph
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.runtime.replay import Replayer, can_replay
from distfuse.compile.runtime.tuning import tuned
from distfuse.internals.torch_api import (
    alias,
    apply_function,
    carries_tangents,
    is_batched,
    on_device,
    reinterpret,
    release_saved_tensors,
    saved_tensors_are_hooked,
    view_base,
    without_autocast,
)
from distfuse.kernels.masks import enter_layer

_address = Tensor.data_ptr


@dataclass(slots=True)
class Pending:
    """What backward needs beside the saved tensors. After a replay, most of those stay in the `recording`."""

    sizes: Sequence[int]
    caller: int = 0
    recording: CudaGraph | None = None
    thread: object = None


@dataclass(slots=True)
class _Direction:
    """Forward, or backward from the results at `tangents`, which gives the gradients at `slots`."""

    executable: Executable
    tangents: Sequence[int] = ()
    slots: Sequence[int] = ()
    settled: bool = False
    replayer: Replayer | None = None

    def settle(self, inputs: list[Tensor], sizes: Sequence[int], saves: bool = False) -> None:
        """Before the first run."""
        if not self.executable.plan.target.verifies:  # Its checks wait for the GPU, which no recording or clock can do.
            with without_autocast(), on_device(self.executable.device):
                self.executable = tuned(self.executable, inputs, sizes)
            self.replayer = Replayer(self.executable, saves) if can_replay(self.executable.plan) else None
        self.settled = True

    def launch(self, inputs: list[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        with without_autocast(), on_device(self.executable.device):
            return self.executable.run(inputs, sizes)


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
        # A result that backward reads must be saved as such, for autograd to notice a write to it.
        outputs = program.forward.schedule.graph.outputs
        self._saved_results = [n for n in range(self._results) if outputs[n] in outputs[self._results :]]
        roles = [value.attrs["role"] for value in program.forward.schedule.graph.inputs]
        self._first_parameter = next((n for n, role in enumerate(roles) if role != "data"), None)
        self._callers: set[int] = set()
        values = program.forward.schedule.graph.values
        self._reads_masks = any(value.op == "attention" and value.attrs["slots"][-1] for value in values)
        self._sizes, self._tensors = _picker(convention.sizes), _picker(convention.tensors)
        self._needing_gradients = _picker(convention.needing_gradients)
        self._saved_inputs = _picker(program.saved_inputs)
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

    def run_forward(self, args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], Pending]:
        """The node's results, and what backward needs."""
        pending, inputs = Pending(self._sizes(args)), [*self._tensors(args), *self.convention.constants]
        saved = [*self._saved_inputs(inputs)]
        if self._reads_masks:
            enter_layer(self._caller(inputs))
        if not self._forward.settled:
            self._forward.settle(inputs, pending.sizes, self._whole is not None)
        replayer, replayed = self._forward.replayer, None
        if replayer and not saved_tensors_are_hooked() and not torch.is_inference_mode_enabled():
            pending.caller = self._caller(inputs)
            replayed = replayer.run(pending.caller, inputs, [*map(_address, inputs)], pending.sizes, self._results)
        if replayed:
            pending.recording, outputs = replayed
            pending.thread = backward_on_this_thread() if self._whole else None
            saved.append(outputs[-1])
            saved += map(outputs.__getitem__, self._saved_results)
        else:
            outputs = self._forward.launch(inputs, pending.sizes)
            saved += outputs[self._results :]
        if self._outputs_as_they_are:
            return outputs[: self._results], saved, pending
        computed = []
        for result in self.computed:
            tensor = (args if result.of_argument else outputs)[result.position]
            if result.geometry:
                tensor = reinterpret(tensor, *self._concrete(result.geometry, pending.sizes))
            computed.append(tensor)
        return computed, saved, pending

    def run_backward(self, saved: list[Tensor], incoming: Sequence[Any], pending: Pending) -> list[Any]:
        """The gradients of the arguments that need one. Empties `saved`."""
        gradients: list[Any] = [None] * len(self.convention.needing_gradients)
        if self._whole is None:
            return gradients
        count = len(self.program.saved_inputs)
        if recording := pending.recording:
            _lease = saved[count]
            saved[count:] = recording.outputs[self._results :]
            if recording.copied:
                copies = dict(zip(recording.copied, recording.copies))
                saved[:count] = map(copies.get, self.program.saved_inputs, saved)
        missing = tuple([tangent is None for tangent in incoming])
        backward = self._backwards.get(missing) or self._backward_without(missing, len(saved))
        saved += (tangents := [incoming[n] for n in backward.tangents])
        if not backward.settled:
            backward.settle(saved, pending.sizes)
        slots, replayed = backward.slots, None
        if recording and backward.replayer:
            # Asking a tensor for its address takes several cache misses.
            addresses = [
                *map(_address, saved[:count]),
                *recording.output_addresses[self._results :],
                *map(_address, tangents),
            ]
            replayed = backward.replayer.run(pending.caller, saved, addresses, pending.sizes, len(slots))
        if recording and not replayed:  # A replay changes no version, so its tensors must not pass for the last ones.
            saved[:] = map(alias, saved)
        outputs = replayed[1] if replayed else backward.launch(saved, pending.sizes)
        if len(slots) == len(gradients):
            return outputs[: len(slots)]
        for slot, gradient in zip(slots, outputs):
            gradients[slot] = gradient
        return gradients

    def copies_behind(self, result: Tensor) -> dict[int, Tensor]:
        """If a replay made `result`: its copies of arguments, by position. Other recordings can read those in place.

        Not those of a pool, which has only one recording for a layer: that must also fit the arguments themselves.
        """
        node: Any = result.grad_fn
        recording = node.pending.recording if getattr(node, "graph", None) is self else None
        copies = dict(zip(recording.copied, recording.copies)) if recording and not recording.pool else {}
        return {position: alias(copies[n]) for n, position in enumerate(self.convention.tensors) if n in copies}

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

    def _caller(self, inputs: Sequence[Tensor]) -> int:
        """Tells apart the layers that share this graph. A layer's recordings go when its parameters do."""
        if self._first_parameter is None:
            return 0
        parameter = inputs[self._first_parameter]
        if id(parameter) not in self._callers:
            self._callers.add(id(parameter))
            weakref.finalize(parameter, _forget, weakref.ref(self), id(parameter))
        return id(parameter)

    def owns(self, executable: Executable) -> bool:
        return any(direction.executable is executable for direction in self._directions())

    def forget(self, caller: int) -> None:
        self._callers.discard(caller)
        for direction in self._directions():
            if direction.replayer:
                direction.replayer.forget(caller)

    def _directions(self) -> list[_Direction]:
        return list(filter(None, (self._forward, self._whole, *self._backwards.values())))

    def _bound(self, sizes: Sequence[int]) -> dict[str, int]:
        return dict(zip(self.program.forward.schedule.graph.symbols, sizes))

    def _concrete(self, geometry: Geometry, sizes: Sequence[int]) -> tuple[list[int], list[int], int]:
        bound = self._bound(sizes)
        shape, strides = ([evaluate(x, bound) for x in extents] for extents in (geometry.shape, geometry.strides))
        return shape, strides, evaluate(geometry.offset, bound)

    def _finish(self, args: Sequence[Any], computed: dict[Computed, Tensor]) -> list[Any]:
        """Write to the arguments, and then take the views."""
        convention, sizes = self.convention, [args[n] for n in self.convention.sizes]
        for (position, tracked), result in zip(convention.mutated.items(), convention.results):
            # A leaf that needs a gradient can only have been written to through `detach()`, unseen by autograd.
            base = view_base(args[position])
            with torch.set_grad_enabled(tracked and not (base.is_leaf and base.requires_grad)):
                args[position].copy_(computed[result])

        def finished(result: Any) -> Any:
            if isinstance(result, Viewed):
                base = (
                    args[result.alias.base]
                    if result.alias.of_argument
                    else finished(convention.results[result.alias.base])
                )
                return self._view(base, result, sizes)
            if isinstance(result, Computed):
                return computed[result]
            return evaluate(result, self._bound(sizes)) if isinstance(result, Polynomial) else result

        return [finished(result) for result in convention.results[convention.returned]]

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


def _picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda things: [things[n] for n in positions]


def _forget(reference: weakref.ref[CompiledGraph], caller: int) -> None:
    if graph := reference():
        graph.forget(caller)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: CompiledGraph, args: Sequence[Any], *_differentiable: Tensor) -> tuple[Tensor, ...]:
        computed, saved, ctx.pending = graph.run_forward(args)
        ctx.graph = graph
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if graph.constant:
            ctx.mark_non_differentiable(*[computed[n] for n in graph.constant])
        return tuple(computed)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "distfuse cannot differentiate a gradient (create_graph=True): leave that part of the model uncompiled"
            )
        saved, pending = list(ctx.saved_tensors), ctx.pending
        if release_saved_tensors(ctx):
            ctx.pending = Pending((), thread=pending.thread)  # The node lives as long as the loss does.
        try:
            return None, None, *ctx.graph.run_backward(saved, incoming, pending)
        except RuntimeError as error:
            if not any(map(is_batched, incoming)):
                raise
            raise RuntimeError(
                "distfuse cannot take a batch of gradients (is_grads_batched=True, vectorize=True, vmap): "
                "ask for them one by one"
            ) from error
