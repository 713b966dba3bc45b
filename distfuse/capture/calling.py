"""Calls a compiled program as one node of autograd."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.convention import Computed, Convention, Geometry, Viewed
from distfuse.compile.extents import Polynomial, evaluate
from distfuse.compile.partition import without_tangents
from distfuse.compile.pipeline import Program, plan
from distfuse.compile.rewrites.simplify import simplify
from distfuse.compile.runtime.executable import Executable
from distfuse.internals.torch_api import current_gpu, reinterpret, release_saved_tensors, without_autocast


class CompiledGraph:
    def __init__(self, program: Program, convention: Convention, device: torch.device) -> None:
        self.program, self.convention, self.device = program, convention, device
        self.forward = Executable(program.forward, device)
        self.backward = Executable(program.backward, device) if program.backward else None
        self._partial_backwards: dict[tuple[int, ...], tuple[Executable, list[bool]]] = {}
        # The node returns each tensor once, however often the function does.
        self.computed = list(dict.fromkeys(result for result in convention.results if isinstance(result, Computed)))
        self.tangents = [self.computed.index(convention.results[n]) for n in convention.differentiable]
        self.constant = [n for n in range(len(self.computed)) if n not in self.tangents]
        self.gradient_slots = [convention.needing_gradients.index(n) for n in convention.getting_gradients]
        self._plain = not convention.mutated and list(convention.results) == self.computed

    def __call__(self, *args: Any) -> Sequence[Any]:
        convention = self.convention
        if convention.differentiable:
            computed = _Node.apply(self, args, *[args[n] for n in convention.needing_gradients])
        else:
            with torch.no_grad():
                computed = self.run_forward(args)[0]
        if convention.grad_mode_after is not None:
            torch.set_grad_enabled(convention.grad_mode_after)
        return computed[convention.returned] if self._plain else self._finish(args, dict(zip(self.computed, computed)))

    def run_forward(self, args: Sequence[Any]) -> tuple[list[Tensor], list[Tensor], list[int]]:
        """The node's results, what backward needs, and the sizes."""
        convention, program = self.convention, self.program
        sizes = [args[n] for n in convention.sizes]
        inputs = [*[args[n] for n in convention.tensors], *convention.constants]
        saved = [inputs[n] for n in program.saved_inputs]
        outputs = self.run(self.forward, inputs, sizes)
        saved += outputs[len(outputs) - program.saved :]
        computed = []
        for result in self.computed:
            tensor = (args if result.of_argument else outputs)[result.position]
            computed.append(reinterpret(tensor, *self._concrete(result.geometry, sizes)) if result.geometry else tensor)
        return computed, saved, sizes

    def run_backward(self, saved: list[Tensor], incoming: Sequence[Tensor | None], sizes: Sequence[int]) -> list[Any]:
        """The gradients of the arguments that need one. Empties `saved`."""
        gradients: list[Any] = [None] * len(self.convention.needing_gradients)
        if self.backward is None or self.program.backward_graph is None:
            return gradients
        # An output that is returned twice has two tangents, and autograd has already added them up.
        tangents = [incoming[n] if n not in self.tangents[:k] else None for k, n in enumerate(self.tangents)]
        absent = tuple(len(saved) + k for k, tangent in enumerate(tangents) if tangent is None)
        executable, slots = self.backward, self.gradient_slots
        if absent:
            if absent not in self._partial_backwards:
                graph, present = without_tangents(self.program.backward_graph, absent)
                partial = plan(simplify(graph), self.program.forward.target, [])
                self._partial_backwards[absent] = Executable(partial, self.device), present
            executable, present = self._partial_backwards[absent]
            slots = [slot for slot, has in zip(slots, present) if has]
        saved += [tangent for tangent in tangents if tangent is not None]
        for slot, gradient in zip(slots, self.run(executable, saved, sizes)):
            gradients[slot] = gradient
        return gradients

    def run(self, executable: Executable, inputs: list[Any], sizes: Sequence[int]) -> list[Any]:
        elsewhere = self.device.type == "cuda" and current_gpu() != self.device.index
        with without_autocast(), torch.cuda.device(self.device) if elsewhere else _NOTHING:
            return executable.run(inputs, sizes)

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
            with torch.set_grad_enabled(tracked):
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


_NOTHING = contextlib.nullcontext()


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: CompiledGraph, args: Sequence[Any], *_differentiable: Tensor) -> tuple[Tensor, ...]:
        computed, saved, ctx.sizes = graph.run_forward(args)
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
        saved = list(ctx.saved_tensors)
        release_saved_tensors(ctx)
        return None, None, *ctx.graph.run_backward(saved, incoming, ctx.sizes)
