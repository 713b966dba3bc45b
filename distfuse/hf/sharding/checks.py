"""Hooks on a sharded model that catch what would make its ranks silently differ."""

from __future__ import annotations

import functools
import types
import warnings
import weakref
from typing import Any

import torch
from torch import nn

from distfuse.hf.sharding.parameters import slots_of
from distfuse.hf.steps import as_pre_hook, outside_steps
from distfuse.internals import distributed_api as api
from distfuse.internals.python_api import watch
from distfuse.mesh import replicas

ADAPTERS_FIRST = (
    "Add all adapters first, then shard. trl adds one as the reference for an adapter that is trained already: "
    "pass it a sharded ref_model, or let distfuse run do the sharding."
)


def label_collectives(block: nn.Module, name: str) -> None:
    """Blocks' collectives have equal shapes: without a name, ranks that run different blocks would not be noticed."""

    def enter(module: nn.Module, args: Any) -> None:
        api.set_label(name)

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        api.set_label("")

    block.register_forward_pre_hook(outside_steps(enter), prepend=True)
    block.register_forward_hook(outside_steps(leave), always_call=True)


def guard_parameters(model: nn.Module, stacks: list[nn.Module], must_stay_frozen: set[nn.Parameter]) -> None:
    """A parameter that arrives later would silently train differently on each rank."""

    known = set(slots_of(model))
    children = [
        api.child_slots(module) for module in model.modules() if api.child_slots(module) or not slots_of(module)
    ]
    written, doubtful = watch(children), set[int]()

    def check(_inputs: Any) -> None:
        if any(parameter.requires_grad for parameter in must_stay_frozen):
            raise RuntimeError("The output layer was unfrozen after distfuse.shard. Unfreeze it before.")
        doubtful.update(written())
        if not doubtful:
            return
        for name, owner in model.named_modules():
            if any(slot not in known for slot in slots_of(owner, recurse=False)):
                raise RuntimeError(f"{name} was added after distfuse.shard. {ADAPTERS_FIRST}")
        doubtful.clear()

    for stack in stacks:
        stack.register_forward_pre_hook(as_pre_hook(check))


def warn_of_new_adapters(model: nn.Module) -> None:
    """Announces that `guard_parameters` will: code that fills one from a split adapter fails sooner, inside DTensor."""
    if hasattr(model, "add_adapter"):
        vars(model)["add_adapter"] = types.MethodType(_add_adapter, model)


def _add_adapter(model: Any, *args: Any, **kwargs: Any) -> Any:
    warnings.warn(f"A model does not run with an adapter added after distfuse.shard. {ADAPTERS_FIRST}", stacklevel=2)
    return type(model).add_adapter(model, *args, **kwargs)


def refuse_unwrapping(stacks: list[nn.Module], model: nn.Module) -> None:
    """A wrapper holds the collectives of the layer inside it. Without it, each rank would go on with its own part."""
    wrappers = [
        (f"{prefix}.{name}".lstrip("."), slots, name, weakref.ref(child))
        for prefix, module in model.named_modules()
        for slots in [api.child_slots(module)]
        for name, child in slots.items()
        if (hasattr(child, "tp_share") or hasattr(child, "ep_share")) and api.child_slots(child)
    ]

    def check(_inputs: Any) -> None:
        for path, slots, name, wrapper in wrappers:
            if slots.get(name) is not wrapper():
                raise RuntimeError(
                    f"{path} was replaced after distfuse.shard had split it, as by merge_and_unload(). Such a model "
                    "can be saved, but not run: to run merged adapters, call merge_adapter()."
                )

    for stack in stacks if wrappers else ():
        stack.register_forward_pre_hook(as_pre_hook(check), prepend=True)


def refuse_split_dropout(stacks: list[nn.Module], rates: list[tuple[str, Any, str]]) -> None:
    """The ranks of tp draw the same random numbers, so each would drop the same places of its own part."""

    def check(_inputs: Any) -> None:
        for name, holder, attribute in rates:
            if holder.training and (rate := getattr(holder, attribute)) > 0:
                raise ValueError(
                    f"{name} is {rate}, on an activation that tp splits: every rank would draw the same mask. "
                    "Set it to 0, as in from_pretrained(..., attention_dropout=0.0), or use the dp and fsdp axes."
                )

    for stack in stacks if rates else ():
        stack.register_forward_pre_hook(as_pre_hook(check))


def keep_in_step(stacks: list[nn.Module], drops: bool, group: Any, device: torch.device) -> None:
    """The ranks of cp and tp must see one batch and draw the same random numbers."""
    replicas.share_random_state(group, device)
    checked = False

    def before(module: nn.Module, inputs: Any) -> None:
        nonlocal checked
        if not checked:
            replicas.require_same_inputs(inputs, group, device)
            checked = True
        if module.training and drops:
            replicas.share_random_state(group, device)

    for stack in stacks:
        stack.register_forward_pre_hook(as_pre_hook(functools.partial(before, stack)), with_kwargs=True)
