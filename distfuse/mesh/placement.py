"""Parameters under tp and ep: DTensors to optimizers and checkpoints, plain local tensors to a forward."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from distfuse.internals import distributed_api as api
from distfuse.mesh.collectives import AxisGroup

Slot = tuple[nn.Module, str]
Groups = Mapping[str, AxisGroup]

# Of one block's trained parameters: so many bytes, or so large a share of all its parameters.
MOST_LASTING_BYTES, MOST_LASTING_SHARE = 32 << 20, 1 / 8


@dataclass(frozen=True)
class Layout:
    axis: int | None = None  # The one that is split.
    partial_gradient: bool = False  # Whole on every rank, but each uses it for its own part of the work.
    summed: bool = False  # A bias added before an all-reduce: each rank adds its fraction.
    over: str = "tp"  # The mesh's axis that splits it.
    runs: int = 1  # The axis consists of so many equal runs, each of which is split.

    def part(self, tensor: Tensor, group: AxisGroup) -> Tensor:
        if self.axis is None:
            return tensor
        runs = tensor.unflatten(self.axis, (self.runs, tensor.shape[self.axis] // self.runs))
        return runs.narrow(self.axis + 1, *group.span(runs.shape[self.axis + 1])).flatten(self.axis, self.axis + 1)

    def placement(self, axis: str) -> Placement:
        if self.axis is None or axis != self.over:
            return Replicate()
        return Shard(self.axis) if self.runs == 1 else api.strided_shard(self.axis, self.runs)


def distributed(local: Tensor, like: nn.Parameter, layout: Layout, mesh: DeviceMesh) -> nn.Parameter:
    placements = [layout.placement(axis) for axis in mesh.mesh_dim_names or ()]
    strides = torch.empty(like.shape, device="meta").stride()
    tensor = DTensor.from_local(local, mesh, placements, shape=like.shape, stride=strides)
    return nn.Parameter(tensor, like.requires_grad)


class _ToLocal(torch.autograd.Function):
    """One node for all of a block's trainable parameters, so that their partial gradients share one all-reduce."""

    @staticmethod
    def forward(ctx: Any, layouts: Sequence[Layout], groups: Groups, *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.layouts, ctx.groups, ctx.parameters = layouts, groups, parameters
        return tuple(api.local_tensor(parameter).detach() for parameter in parameters)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Tensor | None, ...]:
        # An expert has seen the batches of all ranks of ep, whose losses are averaged.
        gradients = [
            g / ctx.groups["ep"].size if g is not None and layout.over == "ep" else g
            for g, layout in zip(given, ctx.layouts)
        ]
        if terms := [i for i, gradient in enumerate(given) if gradient is not None and ctx.layouts[i].partial_gradient]:
            for i, total in zip(terms, api.all_reduce_together([given[i] for i in terms], ctx.groups["tp"].group)):
                gradients[i] = total if total.dtype == given[i].dtype else total.to(given[i].dtype)
        placed = (g if g is None else api.placed_like(g.contiguous(), p) for g, p in zip(gradients, ctx.parameters))
        return None, None, *placed


class LocalParameters:
    """Puts local tensors in the place of these parameters while a module runs."""

    def __init__(self, unit: nn.Module, layouts: Mapping[Slot, Layout], groups: Groups) -> None:
        self._unit = weakref.ref(unit)
        self._slots = [(api.parameter_slots(module), name) for module, name in layouts]
        self._layouts, self._groups = list(layouts.values()), groups
        self._swapped: list[tuple[Tensor, Tensor]] = []  # Each slot's parameter, and its local tensor.
        self._lasting: dict[object, tuple[object, list[Tensor], tuple[Tensor, ...]]] = {}  # By mode.
        self.guarded: dict[str, tuple[Tensor, ...]] = {}  # Those of the running step, where its guard watches them.

    def can_last(self) -> bool:
        """Backward reaches a lasting node last, and holds its gradients until then. A summed bias is computed."""
        sizes = [(api.local_tensor(x).nbytes, x.requires_grad) for x in self._parameters_now()]
        most = max(MOST_LASTING_BYTES, MOST_LASTING_SHARE * sum(size for size, _ in sizes))
        trained = sum(size for size, trains in sizes if trains)
        return trained <= most and not any(layout.summed for layout in self._layouts)

    def _parameters_now(self) -> list[Tensor]:
        return [owner[name] for owner, name in self._slots]

    def _local_tensors(self, parameters: list[Tensor]) -> list[Tensor]:
        tensors = [api.local_tensor(parameter) for parameter in parameters]
        if trained := [i for i, parameter in enumerate(parameters) if parameter.requires_grad]:
            own = [self._layouts[i] for i in trained]
            for i, tensor in zip(trained, _ToLocal.apply(own, self._groups, *(parameters[i] for i in trained))):
                tensors[i] = tensor
        tensors = [x / self._groups["tp"].size if layout.summed else x for layout, x in zip(self._layouts, tensors)]
        return list(map(api.as_parameter, tensors))  # The compiler's rewrites of linear layers look for parameters.

    def _swap_in(self, tensors: Sequence[Tensor]) -> None:
        self._swap_out()
        for (owner, name), tensor in zip(self._slots, tensors):
            self._swapped.append((owner[name], tensor))
            owner[name] = tensor

    def _swap_out(self) -> None:
        for (owner, name), (parameter, tensor) in zip(self._slots, self._swapped):
            if owner[name] is tensor:  # Otherwise FSDP has put its own back.
                owner[name] = parameter
        self._swapped = []

    def _undo(self, tensors: list[Tensor]) -> None:
        if all(ours is tensor for (_, ours), tensor in zip(self._swapped, tensors)):
            self._swap_out()

    def before_forward(self, module: nn.Module, _args: Any) -> None:
        if module is not self._unit():
            raise RuntimeError("This is a copy of a model that tp or ep has split. Copy first, and shard each.")
        self._swap_out()
        self._swap_in(self._local_tensors(self._parameters_now()))

    def after_forward(self, _module: nn.Module, _args: Any, output: Any) -> None:
        tensors = [tensor for _, tensor in self._swapped]
        self._swap_out()

        def before_backward(gradients: Any) -> None:
            """A checkpoint inside the module runs its code again, without these hooks."""
            self._swap_in(tensors)
            done = functools.partial(self._undo, tensors)
            weakref.finalize(done, self._undo, tensors)  # A backward that raises drops its callbacks uncalled.
            api.after_backward(done)

        for node in {tensor.grad_fn for tensor in api.tensors_in(output)}:
            if node is not None:
                node.register_prehook(before_backward)

    @contextlib.contextmanager
    def ready(self, *_details: Any) -> Iterator[tuple[Tensor, ...]]:
        """The tensors for a step, which is bound to its tensors, and whose backward pass reads no module."""
        self._swap_out()
        parameters, mode = self._parameters_now(), (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
        # A trained parameter's local tensor is a second one, which would stay behind if the first got other memory.
        state = [(id(x), id(y := api.local_tensor(x)), x.requires_grad and y.data_ptr()) for x in parameters]
        if mode not in self._lasting or self._lasting[mode][0] != state:
            self._lasting[mode] = state, parameters, tuple(self._local_tensors(parameters))
        if self.guarded.get("tensors") is not (tensors := self._lasting[mode][2]):
            self.guarded["tensors"] = tensors
        yield tensors

    @contextlib.contextmanager
    def lasting(self, *_details: Any) -> Iterator[None]:
        with self.ready() as tensors:
            self._swap_in(tensors)
        try:
            yield
        finally:
            self._swap_out()


def _runs(mesh: DeviceMesh, axis: int, placement: Placement) -> int:
    """FSDP's placement has a `split_factor` too, which only says that it splits last."""
    return getattr(placement, "split_factor", 1) if (mesh.mesh_dim_names or ())[axis : axis + 1] == ("ep",) else 1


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
            runs, parts = _runs(mesh, axis, placement), zip(api.all_gather(padded, size, group), lengths)
            part = torch.cat([p[:n].unflatten(0, (runs, n // runs)) for p, n in parts], 1).flatten(0, 1).movedim(0, dim)
    return part.contiguous()


def part_of(tensor: Tensor, like: Tensor) -> Tensor:
    """Undoes `whole`: this rank's part, placed as `like` is. A tensor of another shape stays as it is."""
    if not isinstance(like, DTensor) or isinstance(tensor, DTensor) or tensor.shape != like.shape:
        return tensor
    mesh = like.device_mesh
    for axis, placement in reversed(list(enumerate(like.placements))):
        if (dim := getattr(placement, "dim", None)) is not None:
            group = AxisGroup("", mesh.get_local_rank(axis), mesh.size(axis))
            tensor = Layout(dim, runs=_runs(mesh, axis, placement)).part(tensor, group)
    return api.placed_like(tensor.to(like.device, like.dtype, copy=True).contiguous(), like)
