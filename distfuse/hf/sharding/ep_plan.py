"""Expert parallelism for a transformers model: finds its routed experts, and splits them and their adapters."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.hf.sharding.tp_plan import innermost, role_of
from distfuse.mesh import layers
from distfuse.mesh.axes import divisors
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.experts import through_ranks
from distfuse.mesh.placement import Layout, Slot

_OTHER_AXES = "Use the dp and fsdp axes."


@dataclass(frozen=True)
class ExpertParallelPlan:
    modules: list[nn.Module]  # The outermost wrappers, if adapters wrap them.
    layouts: dict[Slot, Layout]


def _arguments(experts: nn.Module) -> list[str]:
    return list(inspect.signature(type(experts).forward).parameters)[1:]


def _holds_experts(module: nn.Module) -> bool:
    """By transformers' convention they are stacked, and take tokens, their choices and the choices' weights."""
    count, own = getattr(module, "num_experts", None), module.parameters(recurse=False)
    return any(x.dim() == 3 and len(x) == count for x in own) and len(_arguments(module)) == 3


def resolve(model: nn.Module, size: int) -> ExpertParallelPlan:
    """Checks all that can be checked, and changes nothing."""
    plan, seen = ExpertParallelPlan([], {}), set[nn.Module]()
    for name, module in model.named_modules():
        if module in seen or not _holds_experts(core := innermost(module)):
            continue
        if (count := core.num_experts) % size:
            fits = ", ".join(map(str, divisors(count)))
            raise ValueError(f"ep={size} does not divide the {count} experts of {name}. ep can be {fits}.")
        seen.update(module.modules())
        plan.modules.append(module)
        for path, parameter in module.named_parameters(remove_duplicate=False):
            owner, _, leaf = path.rpartition(".")
            if role_of(path) == "lora_B.weight":  # PEFT's columns are [rank, expert].
                layout = Layout(1, over="ep", runs=parameter.shape[1] // count)
            elif role_of(path) == "lora_A.weight" or (
                _holds_experts(module.get_submodule(owner)) and parameter.shape[:1] == (count,)
            ):
                layout = Layout(0, over="ep")
            else:
                raise ValueError(f"ep cannot split {name}.{path}, which is not stacked by expert. {_OTHER_AXES}")
            plan.layouts[module.get_submodule(owner), leaf] = layout
    if not plan.modules:
        raise ValueError(
            f"ep splits stacked routed experts that take each token's choices, and {type(model).__name__} has none. "
            + _OTHER_AXES
        )
    return plan


def install(plan: ExpertParallelPlan, ep: AxisGroup) -> None:
    for number, module in enumerate(plan.modules):
        core = innermost(module)
        module.register_buffer("ep_layer", torch.tensor([number], device="cpu"), persistent=False)
        share = vars(module)["ep_share"] = layers.ExpertShare(ep, core.num_experts, tuple(_arguments(core)))
        for inner in module.modules():
            if getattr(inner, "num_experts", None) == share.experts:
                vars(inner).update(num_experts=share.experts // ep.size, holds_part=True)
        layers.behave(module, _routed)


def _routed(module: Any, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    share = module.ep_share
    hidden, chosen, weights = (*args, *[kwargs[name] for name in share.arguments[len(args) :]])
    if chosen.is_floating_point() or chosen.shape != weights.shape:
        raise ValueError(f"ep needs experts that take tokens, each one's choices, and their weights. {_OTHER_AXES}")
    experts = functools.partial(forward, module)
    return through_ranks(experts, hidden, chosen, weights, module.ep_layer, share.experts, share.ep)


def in_place_of_routing(*args: Tensor, **kwargs: Tensor) -> Tensor:
    """As the experts' result, but without leaving this rank."""
    hidden, *choices = (*args, *kwargs.values())
    return hidden + sum(x.sum(-1) for x in choices).reshape(*hidden.shape[:-1], 1).to(hidden.dtype)  # type: ignore[union-attr]
