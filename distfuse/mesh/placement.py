"""Parameters under tensor parallelism: DTensors to optimizers and checkpoints, plain local tensors to a forward."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from distfuse.internals import distributed_api as api
from distfuse.mesh.collectives import TensorParallelGroup

Slot = tuple[nn.Module, str]


@dataclass(frozen=True)
class Layout:
    axis: int | None = None  # The one that is split.
    partial_gradient: bool = False  # Whole on every rank, but each uses it for its own part of the work.
    summed: bool = False  # A bias added before an all-reduce: each rank adds its fraction.


def distributed(local: Tensor, like: nn.Parameter, layout: Layout, mesh: DeviceMesh) -> nn.Parameter:
    api.check_each_placement_for_inf()
    placement = Replicate() if layout.axis is None else Shard(layout.axis)
    strides = torch.empty(like.shape, device="meta").stride()
    tensor = DTensor.from_local(local, mesh, [placement], shape=like.shape, stride=strides)
    return nn.Parameter(tensor, like.requires_grad)


class _ToLocal(torch.autograd.Function):
    """One node for all of a block's trainable parameters, so that their partial gradients share one all-reduce."""

    @staticmethod
    def forward(ctx: Any, partial: Sequence[bool], tp: TensorParallelGroup, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.partial, ctx.tp, ctx.parameters = partial, tp, parameters
        return tuple(api.local_tensor(parameter).detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        gradients = list(given)
        if terms := [i for i, gradient in enumerate(given) if gradient is not None and ctx.partial[i]]:
            total = api.all_reduce(torch.cat([given[i].flatten() for i in terms]), ctx.tp.group)
            for i, part in zip(terms, total.split([given[i].numel() for i in terms])):
                gradients[i] = part.view_as(given[i]).to(given[i].dtype)
        placed = (g if g is None else api.placed_like(g.contiguous(), p) for g, p in zip(gradients, ctx.parameters))
        return None, None, *placed


def run_on_local_tensors(unit: nn.Module, layouts: Mapping[Slot, Layout], tp: TensorParallelGroup) -> None:
    """While `unit` runs, these parameters are local tensors. Call before FSDP, whose hooks must be the outer ones."""
    slots = [(api.parameter_slots(module), name, layout) for (module, name), layout in layouts.items()]
    swapped: list[tuple[dict[str, Any], str, Tensor, Tensor]] = []

    def swap_in(tensors: list[Tensor]) -> None:
        swap_out()
        for (owner, name, _), tensor in zip(slots, tensors):
            swapped.append((owner, name, owner[name], tensor))
            owner[name] = tensor

    def swap_out() -> None:
        for owner, name, parameter, tensor in swapped:
            if owner[name] is tensor:  # Otherwise FSDP has put its own back.
                owner[name] = parameter
        swapped.clear()

    def undo(tensors: list[Tensor]) -> None:
        if all(ours is tensor for (*_, ours), tensor in zip(swapped, tensors)):
            swap_out()

    def before_forward(module: nn.Module, args: Any) -> None:
        swap_out()
        parameters = [owner[name] for owner, name, _ in slots]
        tensors = [api.local_tensor(parameter) for parameter in parameters]
        if trained := [i for i, parameter in enumerate(parameters) if parameter.requires_grad]:
            partial = [slots[i][2].partial_gradient for i in trained]
            for i, tensor in zip(trained, _ToLocal.apply(partial, tp, *(parameters[i] for i in trained))):
                tensors[i] = tensor
        tensors = [tensor / tp.size if layout.summed else tensor for (*_, layout), tensor in zip(slots, tensors)]
        swap_in(list(map(api.as_parameter, tensors)))  # The compiler's rewrites of linear layers look for parameters.

    def after_forward(module: nn.Module, args: Any, output: Any) -> None:
        tensors = [tensor for *_, tensor in swapped]
        swap_out()

        def before_backward(gradients: Any) -> None:
            """A checkpoint inside the unit runs its code again, without these hooks."""
            swap_in(tensors)
            done = functools.partial(undo, tensors)
            weakref.finalize(done, undo, tensors)  # A backward that raises drops its callbacks without calling them.
            api.after_backward(done)

        for node in {tensor.grad_fn for tensor in api.tensors_in(output)}:
            if node is not None:
                node.register_prehook(before_backward)

    unit.register_forward_pre_hook(torch.compiler.disable(before_forward))
    unit.register_forward_hook(torch.compiler.disable(after_forward), always_call=True)


def whole(tensor: Tensor) -> Tensor:
    """All of a DTensor, on every rank. Unlike `full_tensor`, right for any mix of uneven splits."""
    if not isinstance(tensor, DTensor):
        return tensor
    mesh, part = tensor.device_mesh, api.local_tensor(tensor).detach()
    # FSDP splits what tp has split, and its axis comes first in the mesh: undo it first.
    for axis, placement in enumerate(tensor.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            size, group = mesh.size(axis), mesh.get_group(axis).group_name
            part = part.movedim(dim, 0)
            lengths = api.all_gather(torch.tensor(len(part), device=part.device), size, group).tolist()
            padded = torch.cat([part, part.new_zeros(max(lengths) - len(part), *part.shape[1:])])
            part = torch.cat([p[:n] for p, n in zip(api.all_gather(padded, size, group), lengths)]).movedim(0, dim)
    return part.contiguous()


def part_of(tensor: Tensor, like: Tensor) -> Tensor:
    """Undoes `whole`: this rank's part, placed as `like` is. A tensor of another shape stays as it is."""
    if not isinstance(like, DTensor) or isinstance(tensor, DTensor) or tensor.shape != like.shape:
        return tensor
    mesh = like.device_mesh
    for axis, placement in reversed(list(enumerate(like.placements))):
        if (dim := getattr(placement, "dim", None)) is not None:
            tp = TensorParallelGroup("", mesh.get_local_rank(axis), mesh.size(axis))
            tensor = tensor.narrow(dim, *tp.span(tensor.shape[dim]))
    return api.placed_like(tensor.to(like.device, like.dtype, copy=True).contiguous(), like)
