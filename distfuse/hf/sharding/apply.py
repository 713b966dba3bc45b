"""Lays a model out on a mesh, in place."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from torch.distributed.fsdp import fully_shard

from distfuse.hf.regions import make_adapters_traceable
from distfuse.hf.sharding import checks, cp_plan, ep_plan, four_bits, optimizers, tp_plan
from distfuse.hf.sharding.checkpoint import Reader
from distfuse.hf.sharding.gradients import average_gradients
from distfuse.hf.sharding.parameters import Placer, Ranks, shard_root, slots_of, structure_of
from distfuse.hf.structure import axes_of, blocks_of, set_axes
from distfuse.internals.torch_api import storage_identity
from distfuse.mesh import axes
from distfuse.mesh.placement import Layout, Slot

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class _Plan:
    """What each axis does to a model, and which of its layers hold 4-bit weights."""

    tp: tp_plan.TensorParallelPlan
    ep: ep_plan.ExpertParallelPlan
    cp: cp_plan.Stacks
    formats: dict[nn.Module, four_bits.Format]
    column_parts: dict[nn.Module, int]  # Of the 4-bit layers whose input features tp splits.

    @property
    def layouts(self) -> dict[Slot, Layout]:
        """A 4-bit layer's scales are split as its weight is."""
        layouts = self.tp.layouts | self.ep.layouts
        split = [x for x in self.formats if (x, "weight") in layouts]
        return layouts | {(x, name): layouts[x, "weight"] for x in split for name in ("scales", "steps")}


def lay_out(
    model: Model,
    mesh: DeviceMesh,
    patterns: Mapping[str, str] | None,
    open_reader: Callable[[], Reader],
    inspect_values: bool,
    quantization: Any = None,
) -> Model:
    ranks = Ranks(mesh, _check_arguments(model, mesh))
    _check_memory(model)
    plan = _resolve(model, ranks, patterns, quantization)
    read = open_reader()
    summary = _summary(model, [(layer.name, layer.style) for layer in plan.tp.layers], ranks.sizes)
    for group in ranks.groups.values():
        axes.agree(summary, group, ranks.device)

    # From here on the model changes.
    if ranks.among("fsdp", "ep", "tp"):
        optimizers.install_handlers()
    if plan.formats:
        read = four_bits.install(model, plan.formats, plan.column_parts, read, ranks.groups.values(), ranks.device)
    blocks, stacks, others = structure_of(model)
    _split_layers(model, ranks, plan)
    whole = _place(model, ranks, Placer(model, ranks, plan.layouts, read), blocks, others)
    if ranks.sizes:
        checks.guard_parameters(model, stacks, must_stay_frozen=whole)
    if plan.cp:
        sharing = [ranks.along[axis].group for axis in ranks.among("tp")]
        cp_plan.install(model, plan.cp, ranks.along["cp"], sharing, proves=inspect_values)
    average_gradients(model, ranks, experts={getattr(*slot) for slot in plan.ep.layouts})
    _check_calls(model, ranks, plan, stacks, inspect_values)
    set_axes(model, ranks.sizes)
    return model


def _resolve(model: nn.Module, ranks: Ranks, patterns: Mapping[str, str] | None, quantization: Any) -> _Plan:
    """Refuses what cannot be laid out, and changes nothing."""
    sizes = ranks.sizes
    tp = tp_plan.resolve(model, patterns, sizes["tp"]) if "tp" in sizes else tp_plan.TensorParallelPlan([], {})
    ep = ep_plan.resolve(model, sizes["ep"]) if "ep" in sizes else ep_plan.ExpertParallelPlan([], {})
    cp = cp_plan.resolve(model, structure_of(model)[1]) if "cp" in sizes else {}
    formats = four_bits.resolve(model, quantization, splits=bool(ranks.among("fsdp", "ep", "tp")))
    layouts = tp.layouts | ep.layouts
    column_parts = {x: sizes["tp"] for x in formats if layouts.get((x, "weight"), tp_plan.WHOLE).axis == 1}
    for name, layer in model.named_modules():
        if layer in column_parts:
            four_bits.check_columns(name, layer, formats[layer], column_parts[layer])
    return _Plan(tp, ep, cp, formats, column_parts)


def _split_layers(model: nn.Module, ranks: Ranks, plan: _Plan) -> None:
    if ranks.among("ep", "cp", "tp"):
        make_adapters_traceable(model)  # A split layer's class is built on the one that it has now.
    if "tp" in ranks.sizes:
        tp_plan.install(plan.tp, ranks.along["tp"])
    if "ep" in ranks.sizes:
        ep_plan.install(plan.ep, ranks.along["ep"])


def _place(
    model: nn.Module,
    ranks: Ranks,
    placer: Placer,
    blocks: Mapping[str, nn.Module],
    others: list[tuple[nn.Module, list[Slot]]],
) -> set[nn.Parameter]:
    """A block at a time, so that no rank holds them all. Gives the parameters that fsdp leaves whole."""
    data_mesh = ranks.mesh[ranks.among("dp", "fsdp")] if "fsdp" in ranks.sizes else None
    placer.place_buffers()
    for unit, slots in others:
        placer.place(unit, slots)
    for name, block in blocks.items():
        placer.place(block, slots_of(block), is_block=True)
        if data_mesh is not None:  # A parameter that other modules share goes to the root's group.
            fully_shard(block, mesh=data_mesh, ignored_params=placer.shared_with_others(block))
        if ranks.sizes.keys() - {"dp"}:
            checks.label_collectives(block, name)
    return set() if data_mesh is None else shard_root(model, data_mesh)


def _check_calls(model: nn.Module, ranks: Ranks, plan: _Plan, stacks: list[nn.Module], inspect_values: bool) -> None:
    if ranks.among("fsdp", "ep", "tp"):
        checks.warn_of_new_adapters(model)
    if ranks.among("ep", "tp"):
        checks.refuse_unwrapping(stacks, tp_plan.without_peft(model))
    if "tp" in ranks.sizes and inspect_values:
        checks.refuse_split_dropout(stacks, tp_plan.split_dropouts(plan.tp))
    if (sharing := ranks.among("cp", "tp")) and inspect_values:
        checks.keep_in_step(stacks, tp_plan.has_dropout(model), axes.joined(ranks.mesh, sharing), ranks.device)


def _check_arguments(model: nn.Module, mesh: DeviceMesh) -> dict[str, int]:
    """Returns the axes that have more than one rank."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"shard takes a torch.nn.Module, not a {type(model).__name__}.")
    names = getattr(mesh, "mesh_dim_names", None)
    if not names or list(names) != [axis for axis in axes.AXES if axis in names]:
        raise ValueError(f"shard needs a mesh with axes from {axes.AXES}, in that order. Use distfuse.device_mesh().")
    if axes_of(model) is not None or any(hasattr(p, "to_local") for p in model.parameters()):
        raise ValueError("This model is sharded already. Call shard once, on a model with plain parameters.")
    sizes = {axis: size for axis, size in zip(names, mesh.shape) if size > 1}
    for name, module in model.named_modules() if sizes.keys() & {"ep", "cp", "tp"} else ():
        # A forward around the blocks, such as the one that trl sets, stays in effect.
        if "forward" in vars(module) and (hasattr(module, "_hf_hook") or not any(map(blocks_of, module.modules()))):
            raise ValueError(
                f"The forward of {name or 'the model'} has been replaced, by jit or a device map. "
                "Shard first: distfuse.jit(distfuse.shard(model, mesh))."
            )
    return sizes


def _check_memory(model: nn.Module) -> None:
    """Each parameter gets memory of its own, so two that train the same memory would silently come apart."""
    first: dict[tuple[int, int], str] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.numel():
            other = first.setdefault((storage_identity(parameter), int(parameter.storage_offset())), name)
            if other != name:
                raise ValueError(
                    f"{other} and {name} are two parameters in the same memory, which shard cannot keep tied. Make "
                    "them one parameter. With PEFT's ensure_weight_tying, put the embedding in modules_to_save, not "
                    "in target_modules."
                )


def _summary(model: nn.Module, styles: list[tuple[str, str]], sizes: Mapping[str, int]) -> str:
    parameters = [(name, tuple(p.shape), p.dtype, p.requires_grad) for name, p in model.named_parameters()]
    digest = hashlib.sha256(repr((parameters, sorted(styles))).encode()).hexdigest()[:8]
    return f"shard({axes.spell(sizes)}) of {len(parameters)} parameters and {len(styles)} split layers, plan {digest}"
