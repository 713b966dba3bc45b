"""Finds a model's repeated blocks and its heads, for `jit` and for `shard`."""

from __future__ import annotations

from typing import Any

from torch import nn


def is_called(module: nn.Module) -> bool:
    """Containers such as ModuleDict and ParameterList are not, so hooks on them would never run."""
    return type(module).forward is not nn.Module.forward


def _has_layers(module: nn.Module) -> bool:
    """An adapter around one layer does not count."""
    weighted = any(next(child.parameters(), None) is not None for child in module.children())
    return weighted and not hasattr(module, "base_layer")


def blocks_of(stack: nn.Module, single_layers: bool = False) -> dict[str, nn.Module]:
    """The blocks that a ModuleList, or a Sequential of one kind, holds. A block has layers of its own, unless
    `single_layers` count too: those are worth gathering one by one, but not compiling one by one."""
    children = dict(stack.named_children())
    if isinstance(stack, nn.ModuleList):
        return {name: x for name, x in children.items() if is_called(x) and (single_layers or _has_layers(x))}
    alike = isinstance(stack, nn.Sequential) and len(stack) > 1 and len(set(map(type, stack))) == 1
    return children if alike and all(map(_has_layers, stack.children())) else {}


def heads_of(model: nn.Module) -> set[nn.Module]:
    """Output layers, by the convention of transformers. PEFT's `modules_to_save` only picks one of its copies."""
    owners = (module for module in model.modules() if hasattr(type(module), "get_output_embeddings"))
    heads = {head for owner in owners if (head := owner.get_output_embeddings()) is not None}  # type: ignore[operator]
    for wrapper in [head for head in heads if isinstance(getattr(head, "modules_to_save", None), nn.ModuleDict)]:
        heads ^= {wrapper, wrapper.original_module, *wrapper.modules_to_save.values()}
    return heads


def linears_of(head: Any) -> list[nn.Module]:
    """The layers whose products add up to a head's logits, if it is a linear layer with plain LoRA. Or else itself."""
    base, factors = getattr(head, "base_layer", None), getattr(head, "lora_B", None)
    if not isinstance(factors, nn.ModuleDict) or getattr(head, "lora_variant", None) or "forward" in vars(head):
        return [head]
    layers: list[Any] = [base, *factors.values()]
    return layers if all(getattr(type(x), "forward", None) is nn.Linear.forward for x in layers) else [head]


def step_roots(model: nn.Module) -> list[nn.Module]:
    """The modules whose forward may be a whole step: the model inside PEFT's wrappers, and each that loops over blocks.

    The latter serve where the former cannot be captured, or is not what a trainer calls.
    """
    whole = model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[operator]
    roots, pending = [whole], [whole]
    while pending:
        module = pending.pop()
        stacks = {child: blocks_of(child) for child in module.children()}
        roots += [module] * any(blocks and not is_called(stack) for stack, blocks in stacks.items())
        roots += [stack for stack, blocks in stacks.items() if blocks and is_called(stack)]
        pending += [child for child in stacks if child not in blocks_of(module).values()]
    return [root for root in dict.fromkeys(roots) if is_called(root)]


def axes_of(model: object) -> dict[str, int] | None:
    """The sizes above 1 of the mesh that `shard` laid a model out on. None for any other model."""
    return getattr(model, "__dict__", {}).get("_distfuse_axes")


def set_axes(model: nn.Module, sizes: dict[str, int]) -> None:
    vars(model)["_distfuse_axes"] = sizes


def is_split(model: object) -> bool:
    return bool({"fsdp", "ep", "tp"} & set(axes_of(model) or ()))
