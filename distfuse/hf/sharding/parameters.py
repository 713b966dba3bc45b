"""Finds a model's parameters by the module whose call uses them, and gives each rank its part of them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from distfuse.hf.sharding import tp_plan
from distfuse.hf.sharding.checkpoint import Reader
from distfuse.hf.steps import outside_steps
from distfuse.hf.structure import blocks_of, is_called
from distfuse.internals import distributed_api as api
from distfuse.mesh import placement, replicas
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.layers import LOCAL_PARAMETERS
from distfuse.mesh.placement import Layout, Slot

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def slots_of(module: nn.Module, recurse: bool = True) -> list[Slot]:
    inside = module.modules() if recurse else [module]
    return [(owner, name) for owner in inside for name, p in api.parameter_slots(owner).items() if p is not None]


def structure_of(model: nn.Module) -> tuple[dict[str, nn.Module], list[nn.Module], list[tuple[nn.Module, list[Slot]]]]:
    """The repeated blocks, the modules that run them, and the other parameters by the module whose call uses them."""
    blocks: dict[str, nn.Module] = {}
    stacks: list[nn.Module] = []
    others: list[tuple[nn.Module, list[Slot]]] = []
    visited: set[nn.Module] = set()

    def visit(prefix: str, module: nn.Module, caller: nn.Module) -> None:
        if module in visited:  # PEFT's prompt learning gives the embedding a second name.
            return
        visited.add(module)
        caller = module if is_called(module) else caller
        if is_called(module) and not any(blocks_of(part, single_layers=True) for part in module.modules()):
            others.append((module, slots_of(module)))
            return
        found = blocks_of(module, single_layers=True)
        blocks.update({f"{prefix}{name}": block for name, block in found.items()})
        stacks.extend([caller] * (bool(found) and caller not in stacks))
        others.append((caller, slots_of(module, recurse=False)))
        for name, child in module.named_children():
            if name not in found:
                visit(f"{prefix}{name}.", child, caller)

    visit("", model, model)
    return blocks, stacks or [model], others


class Ranks:
    """The axes of a mesh that have more than one rank, as this rank sees them."""

    def __init__(self, mesh: DeviceMesh, sizes: dict[str, int]) -> None:
        self.mesh, self.sizes = mesh, sizes
        self.groups = {axis: mesh.get_group(axis) for axis in sizes}
        self.along = {axis: AxisGroup(x.group_name, x.rank(), x.size()) for axis, x in self.groups.items()}
        on_gpu = mesh.device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")

    def among(self, *names: str) -> tuple[str, ...]:
        return tuple(axis for axis in self.sizes if axis in names)

    def from_the_first(self, value: Tensor) -> Tensor:
        return replicas.copy_from_first(value.to(self.device), self.groups.values())


class Placer:
    """Replaces a model's tensors, one at a time. Those on the meta device are `read`."""

    def __init__(self, model: nn.Module, ranks: Ranks, layouts: Mapping[Slot, Layout], read: Reader) -> None:
        self._model, self._ranks, self._layouts, self._read = model, ranks, layouts, read
        self._splitting = ranks.among("ep", "tp")
        owners = Counter(id(getattr(*slot)) for slot in slots_of(model))
        self._shared = {slot for slot in slots_of(model) if owners[id(getattr(*slot))] > 1}
        self._placed: dict[nn.Parameter, nn.Parameter] = {}  # Only shared ones: the others' memory is freed as we go.

    def place_buffers(self) -> None:
        for module in self._model.modules():
            for name, buffer in module.named_buffers(recurse=False):
                value = self._read((module, name), ()).to(buffer.dtype) if buffer.is_meta else buffer
                setattr(module, name, self._ranks.from_the_first(value))

    def place(self, unit: nn.Module, slots: list[Slot], is_block: bool = False) -> None:
        """The parameters that a call of `unit` uses. Call it before FSDP's hooks come, which must be the outer ones."""
        layouts = {slot: self._layouts.get(slot, tp_plan.WHOLE) for slot in slots}
        for slot, layout in layouts.items():
            api.parameter_slots(slot[0])[slot[1]] = self._parameter(slot, layout)
        if self._splitting and slots:
            local = placement.LocalParameters(unit, layouts, self._ranks.along)
            if is_block:
                LOCAL_PARAMETERS[unit] = local
            before = outside_steps(local.before_forward, local.ready if is_block else local.lasting)
            unit.register_forward_pre_hook(before if local.can_last() else torch.compiler.disable(local.before_forward))
            unit.register_forward_hook(outside_steps(local.after_forward), always_call=True)

    def shared_with_others(self, unit: nn.Module) -> set[nn.Parameter]:
        return {getattr(*slot) for slot in slots_of(unit) if slot in self._shared}

    def _parameter(self, slot: Slot, layout: Layout) -> nn.Parameter:
        old = api.parameter_slots(slot[0])[slot[1]]
        if (new := self._placed.get(old)) is not None:
            return new
        local = self._own_part(slot, old, layout).to(self._ranks.device, old.dtype).contiguous()
        if self._splitting:
            new = placement.distributed(local, old, layout, self._ranks.mesh[self._splitting])
        elif old.is_meta:
            new = nn.Parameter(local, old.requires_grad)
        else:
            new, old.data = old, local
        if slot in self._shared:
            self._placed[old] = new
        return new

    def _own_part(self, slot: Slot, old: nn.Parameter, layout: Layout) -> Tensor:
        if old.is_meta and layout.axis is not None and layout.runs == 1:
            start, length = self._ranks.along[layout.over].span(old.shape[layout.axis])
            return self._read(slot, (*[slice(None)] * layout.axis, slice(start, start + length)))
        whole = self._read(slot, ()) if old.is_meta else self._ranks.from_the_first(old)
        if layout.axis is None:
            return whole
        return layout.part(whole, self._ranks.along[layout.over]).clone(memory_format=torch.contiguous_format)


def shard_root(model: nn.Module, mesh: DeviceMesh) -> set[nn.Parameter]:
    """Under fsdp, after its blocks. Gives the parameters that stay whole."""
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    # A frozen head is in use when memory peaks, so splitting it would save nothing. Lazy logits read it late.
    head = tp_plan.head_of(model)
    frozen_head = {p for p in head.parameters() if not p.requires_grad} if head is not None else set()
    fully_shard(model, mesh=mesh, ignored_params=frozen_head)
    if hasattr(model, "generate"):
        register_fsdp_forward_method(model, "generate")
    _reshard_after_inference(model)
    return frozen_head


def _reshard_after_inference(model: Any) -> None:
    """FSDP keeps its root gathered for a backward. Without one, that copy would go stale at the next optimizer step."""

    def reshard(module: Any, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            module.reshard()

    model.register_forward_hook(torch.compiler.disable(reshard))
