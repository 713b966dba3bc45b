"""Lays a model out on a mesh, in place."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from distfuse.hf.structure import blocks_of, is_called
from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import storage_identity
from distfuse.mesh import axes, replicas
from distfuse.mesh.collectives import AxisGroup

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from distfuse.hf.sharding.checkpoint import Reader

Model = TypeVar("Model", bound=nn.Module)
Slot = tuple[nn.Module, str]


def axes_of(model: object) -> dict[str, int] | None:
    """The sizes above 1 of the mesh that `shard` laid a model out on. None for any other model."""
    return getattr(model, "__dict__", {}).get("_distfuse_axes")


def is_split(model: object) -> bool:
    return bool({"fsdp", "ep", "tp"} & set(axes_of(model) or ()))


def lay_out(
    model: Model,
    mesh: DeviceMesh,
    patterns: Mapping[str, str] | None,
    open_reader: Callable[[], Reader],
    inspect_values: bool,
    quantization: Any = None,
) -> Model:
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    from distfuse.hf.sharding import cp_plan, ep_plan, four_bits, tp_plan
    from distfuse.hf.steps import outside_steps
    from distfuse.mesh import placement

    sizes = _check_arguments(model, mesh)
    _check_memory(model)
    groups = {axis: mesh.get_group(axis) for axis in sizes}
    device = torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else torch.device("cpu")
    plan = tp_plan.resolve(model, patterns, sizes["tp"]) if "tp" in sizes else tp_plan.TensorParallelPlan([], {})
    experts = ep_plan.resolve(model, sizes["ep"]) if "ep" in sizes else ep_plan.ExpertParallelPlan([], {})
    decoders = cp_plan.resolve(model, structure_of(model)[1]) if "cp" in sizes else {}
    along = {axis: AxisGroup(group.group_name, group.rank(), group.size()) for axis, group in groups.items()}
    tp, layouts, splitting = along.get("tp"), plan.layouts | experts.layouts, _among(sizes, "ep", "tp")
    formats = four_bits.resolve(model, quantization, splits=bool(splitting) or "fsdp" in sizes)
    column_parts = {x: sizes["tp"] for x in formats if layouts.get((x, "weight"), tp_plan.WHOLE).axis == 1}
    for name, layer in model.named_modules():
        if layer in column_parts:
            four_bits.check_columns(name, layer, formats[layer], column_parts[layer])
    read = open_reader()
    summary = _summary(model, [(layer.name, layer.style) for layer in plan.layers], sizes)
    for group in groups.values():
        axes.agree(summary, group, device)

    # From here on the model changes.
    if formats:
        read = four_bits.install(model, formats, column_parts, read, groups.values(), device)
        split = ((x, layouts[x, "weight"]) for x in formats if (x, "weight") in layouts)
        layouts |= {(layer, name): layout for layer, layout in split for name in ("scales", "steps")}
    blocks, stacks, others = structure_of(model)
    if splitting or decoders:
        from distfuse.hf.regions import make_adapters_traceable  # It imports Dynamo.

        make_adapters_traceable(model)  # A split layer's class is built on the one that it has now.
    if tp:
        tp_plan.install(plan, tp)
    if experts.modules:
        ep_plan.install(experts, along["ep"])
    placed: dict[nn.Parameter, nn.Parameter] = {}
    owners = _owners(model)
    shared = {slot for slots in owners.values() if len(slots) > 1 for slot in slots}
    del owners

    def place(slot: Slot) -> None:
        module, name = slot
        old = api.parameter_slots(module)[name]
        if (new := placed.get(old)) is None:
            layout = layouts.get(slot, tp_plan.WHOLE)
            if old.is_meta and layout.axis is not None and layout.runs == 1:
                start, length = along[layout.over].span(old.shape[layout.axis])
                local = read(slot, (*[slice(None)] * layout.axis, slice(start, start + length)))
            else:
                local = read(slot, ()) if old.is_meta else replicas.copy_from_first(old.to(device), groups.values())
                if layout.axis is not None:
                    local = layout.part(local, along[layout.over]).clone(memory_format=torch.contiguous_format)
            local = local.to(device, old.dtype).contiguous()
            if splitting:
                new = placement.distributed(local, old, layout, mesh[splitting])
            elif old.is_meta:
                new = nn.Parameter(local, old.requires_grad)
            else:
                new, old.data = old, local
            if slot in shared:  # Only these are remembered: the others' memory is freed as we go.
                placed[old] = new
        api.parameter_slots(module)[name] = new

    def place_unit(unit: nn.Module, slots: list[Slot]) -> None:
        for slot in slots:
            place(slot)
        if splitting and slots:
            own = {slot: layouts.get(slot, tp_plan.WHOLE) for slot in slots}
            local = placement.LocalParameters(own, along)
            # Before FSDP's hooks, which must be the outer ones.
            before = outside_steps(local.before_forward, local.lasting)
            unit.register_forward_pre_hook(before if local.can_last() else torch.compiler.disable(local.before_forward))
            unit.register_forward_hook(outside_steps(local.after_forward), always_call=True)

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            value = read((module, name), ()).to(buffer.dtype) if buffer.is_meta else buffer
            setattr(module, name, replicas.copy_from_first(value.to(device), groups.values()))
    for unit, slots in others:
        place_unit(unit, slots)
    data_mesh = mesh[_among(sizes, "dp", "fsdp")] if "fsdp" in sizes else None
    for name, block in blocks.items():
        slots = _slots(block)
        place_unit(block, slots)
        if data_mesh is not None:
            # A parameter that other modules share goes to the root's group.
            fully_shard(block, mesh=data_mesh, ignored_params={getattr(*slot) for slot in slots if slot in shared})
        if sizes.keys() - {"dp"}:
            _label_collectives(block, name)
    if data_mesh is not None:
        # A frozen head is in use when memory peaks, so splitting it would save nothing. Lazy logits read it late.
        head = tp_plan.head_of(model)
        frozen_head = {p for p in head.parameters() if not p.requires_grad} if head is not None else set()
        fully_shard(model, mesh=data_mesh, ignored_params=frozen_head)
        if hasattr(model, "generate"):
            register_fsdp_forward_method(model, "generate")
        _reshard_after_inference(model)
        _guard_parameters(model, stacks, must_stay_frozen=frozen_head)
    elif sizes:
        _guard_parameters(model, stacks, must_stay_frozen=set())
    if decoders:
        cp_plan.install(model, decoders, along["cp"], [tp.group] if tp else [], proves=inspect_values)
    # FSDP averages over dp too. An expert has no copies along ep.
    copying = _among(sizes, "dp", "ep", "cp") if data_mesh is None else _among(sizes, "ep", "cp")
    copies: dict[tuple[str, ...], list[nn.Parameter]] = {}
    routed = {getattr(*slot) for slot in experts.layouts}
    for parameter in model.parameters():
        copies.setdefault(tuple(x for x in copying if x != "ep" or parameter not in routed), []).append(parameter)
    averages = [
        _average_gradients(model, parameters, axes.joined(mesh, over), overlaps=data_mesh is None)
        for over, parameters in copies.items()
        if over
    ]
    if splitting:
        _refuse_unwrapping(stacks, tp_plan.without_peft(model))
    if tp and inspect_values:
        _refuse_split_dropout(stacks, tp_plan.split_dropouts(plan))
    if (sharing := _among(sizes, "cp", "tp")) and inspect_values:
        _keep_in_step(stacks, tp_plan.has_dropout(model), axes.joined(mesh, sharing), device)
    model.__dict__["no_sync"] = _NoSync(model if data_mesh is not None else None, averages)
    model.__dict__["_distfuse_axes"] = sizes
    return model


def _among(sizes: Mapping[str, int], *names: str) -> tuple[str, ...]:
    return tuple(axis for axis in sizes if axis in names)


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
    for name, module in model.named_modules() if _among(sizes, "ep", "cp", "tp") else ():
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


def _slots(module: nn.Module, recurse: bool = True) -> list[Slot]:
    inside = module.modules() if recurse else [module]
    return [(owner, name) for owner in inside for name, p in api.parameter_slots(owner).items() if p is not None]


def _owners(model: nn.Module) -> dict[int, list[Slot]]:
    owners: dict[int, list[Slot]] = {}
    for slot in _slots(model):
        owners.setdefault(id(getattr(*slot)), []).append(slot)
    return owners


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
            others.append((module, _slots(module)))
            return
        found = blocks_of(module, single_layers=True)
        blocks.update({f"{prefix}{name}": block for name, block in found.items()})
        stacks.extend([caller] * (bool(found) and caller not in stacks))
        others.append((caller, _slots(module, recurse=False)))
        for name, child in module.named_children():
            if name not in found:
                visit(f"{prefix}{name}.", child, caller)

    visit("", model, model)
    return blocks, stacks or [model], others


def _label_collectives(block: nn.Module, name: str) -> None:
    """Blocks' collectives have equal shapes: without a name, ranks that run different blocks would not be noticed."""
    from distfuse.hf.steps import outside_steps  # It imports Dynamo.

    def enter(module: nn.Module, args: Any) -> None:
        api.set_label(name)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        api.set_label("")

    block.register_forward_pre_hook(outside_steps(enter), prepend=True)
    block.register_forward_hook(outside_steps(leave), always_call=True)


def _reshard_after_inference(model: Any) -> None:
    """FSDP keeps its root gathered for a backward. Without one, that copy would go stale at the next optimizer step."""

    def reshard(module: Any, args: Any, output: Any) -> None:
        if not torch.is_grad_enabled():
            module.reshard()

    model.register_forward_hook(torch.compiler.disable(reshard))


def _guard_parameters(model: nn.Module, stacks: list[nn.Module], must_stay_frozen: set[nn.Parameter]) -> None:
    """A parameter that arrives later would silently train differently on each rank."""
    from distfuse.hf.steps import as_pre_hook  # It imports Dynamo.

    known = set(_slots(model))
    children = [api.child_slots(module) for module in model.modules() if api.child_slots(module) or not _slots(module)]
    seen = [list(slots.values()) for slots in children]

    def check() -> None:
        if any(parameter.requires_grad for parameter in must_stay_frozen):
            raise RuntimeError("The output layer was unfrozen after distfuse.shard. Unfreeze it before.")
        if seen == [list(slots.values()) for slots in children]:
            return
        for name, owner in model.named_modules():
            if any(slot not in known for slot in _slots(owner, recurse=False)):
                raise RuntimeError(f"{name} was added after distfuse.shard. Add all adapters first, then shard.")

    for stack in stacks:
        stack.register_forward_pre_hook(as_pre_hook(check))


def _refuse_unwrapping(stacks: list[nn.Module], model: nn.Module) -> None:
    """A wrapper holds the collectives of the layer inside it. Without it, each rank would go on with its own part."""
    wrappers = [
        (f"{prefix}.{name}".lstrip("."), slots, name, weakref.ref(child))
        for prefix, module in model.named_modules()
        for slots in [api.child_slots(module)]
        for name, child in slots.items()
        if (hasattr(child, "tp_share") or hasattr(child, "ep_share")) and api.child_slots(child)
    ]

    def check(module: nn.Module, args: Any) -> None:
        for path, slots, name, wrapper in wrappers:
            if slots.get(name) is not wrapper():
                raise RuntimeError(
                    f"{path} was replaced after distfuse.shard had split it, as by merge_and_unload(). Such a model "
                    "can be saved, but not run: to run merged adapters, call merge_adapter()."
                )

    for stack in stacks if wrappers else ():
        stack.register_forward_pre_hook(torch.compiler.disable(check), prepend=True)


def _average_gradients(
    model: nn.Module, parameters: list[nn.Parameter], group: Any, overlaps: bool
) -> replicas.GradientAverage:
    average = replicas.GradientAverage(parameters, group, overlaps)

    def watch_outputs(module: nn.Module, args: Any, output: Any) -> None:
        if outputs := [tensor for tensor in api.tensors_in(output) if tensor.requires_grad]:
            average.prepare()
            for tensor in outputs:
                tensor.register_hook(average.begin)

    model.register_forward_hook(torch.compiler.disable(watch_outputs))
    return average


def _refuse_split_dropout(stacks: list[nn.Module], rates: list[tuple[str, Any, str]]) -> None:
    """The ranks of tp draw the same random numbers, so each would drop the same places of its own part."""

    def check(module: nn.Module, args: Any) -> None:
        for name, holder, attribute in rates:
            if holder.training and (rate := getattr(holder, attribute)) > 0:
                raise ValueError(
                    f"{name} is {rate}, on an activation that tp splits: every rank would draw the same mask. "
                    "Set it to 0, as in from_pretrained(..., attention_dropout=0.0), or use the dp and fsdp axes."
                )

    for stack in stacks if rates else ():
        stack.register_forward_pre_hook(torch.compiler.disable(check))


def _keep_in_step(stacks: list[nn.Module], drops: bool, group: Any, device: torch.device) -> None:
    """The ranks of cp and tp must see one batch and draw the same random numbers."""
    replicas.share_random_state(group, device)
    checked = False

    def before(module: nn.Module, args: Any, kwargs: Any) -> None:
        nonlocal checked
        if not checked:
            replicas.require_same_inputs((args, kwargs), group, device)
            checked = True
        if module.training and drops:
            replicas.share_random_state(group, device)

    for stack in stacks:
        stack.register_forward_pre_hook(torch.compiler.disable(before), with_kwargs=True)


class _NoSync:
    """`with model.no_sync():` accumulates gradients on each rank. The next backward outside it averages them all."""

    def __init__(self, fsdp_root: Any, averages: list[replicas.GradientAverage]) -> None:
        self.fsdp_root, self.averages, self.enabled = fsdp_root, averages, True

    @contextlib.contextmanager
    def __call__(self) -> Iterator[None]:
        before = self.enabled
        self._enable(False)
        try:
            yield
        finally:
            self._enable(before)

    def _enable(self, enabled: bool) -> None:
        self.enabled = enabled
        if self.fsdp_root is not None:
            self.fsdp_root.set_requires_gradient_sync(enabled)
        for average in self.averages:
            average.enabled = enabled
