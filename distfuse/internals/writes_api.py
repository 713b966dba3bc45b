"""Writes that torch traces wrongly.

It carries a write through `expand` back as `base + (written - base)`, summed over the repeats. That loses digits, makes
NaN of infinities, and counts a write to all repeats several times. And where an op writes to a list of tensors, it
computes them all from the old values, though eager's later ones read what the earlier ones wrote.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from distfuse.internals.torch_api import storage_identity

_EXPANDS = (Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to)
_WRITING = re.compile(r"(?!(and|or|not)_$).*[^_]_|setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)")
REFUSAL = "it writes through `expand` or a broadcast: write to the original tensor, or to a clone"
_LIST_REFUSAL = "one op writes to a list of tensors that share memory with its other operands: write them one by one"


class Untraceable(Exception):
    """torch would trace it wrongly."""


class CheckedWrites(TorchFunctionMode):
    """Refuses those writes. An expansion that repeats nothing becomes a plain view."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("out", args[0] if args else None)
        targets = [x.elem for x in (target if isinstance(target, list | tuple) else [target]) if _is_traced(x)]
        before = list(map(_writes_to, targets))
        result = function(*args, **kwargs)
        written = [x for x, count in zip(targets, before) if _writes_to(x) != count]
        if any(map(_is_expanded, written)):
            raise Untraceable(REFUSAL)
        if len(written) > 1 and _cross(target, [*args, *kwargs.values()]):
            raise Untraceable(_LIST_REFUSAL)
        if function in _EXPANDS and args and statically_known_true(result.numel() == args[0].numel()):
            return args[0].view(result.shape) if statically_known_true(result.numel() > 0) else result
        return result


def writes_through_expand_in_nested_graph(module: fx.GraphModule) -> bool:
    """A custom function's backward is traced out of the mode's sight, so this reads Dynamo's nested graphs."""
    nested = (part for part in module.modules() if part is not module and isinstance(part, fx.GraphModule))
    expanded: set[fx.Node] = set()
    for node in (node for part in nested for node in part.graph.nodes if node.op.startswith("call_")):
        name = getattr(node.target, "__name__", str(node.target)).partition(".")[0]
        target = node.kwargs.get("out", node.args[0] if node.args else None)
        writes = _WRITING.fullmatch(name) or "out" in node.kwargs or node.kwargs.get("inplace")
        if writes and isinstance(target, fx.Node) and target in expanded:
            return True
        sources = set().union(*(_storages(x) for x in node.all_input_nodes if x in expanded))
        if name.startswith(("expand", "broadcast_", "meshgrid")) or (sources and sources & _storages(node)):
            expanded.add(node)
    return False


def _cross(targets: Sequence[Tensor], operands: Sequence[Any]) -> bool:
    """Whether a target's memory is also that of a single operand, or of one at another place in a list."""
    places = {storage_identity(x): place for place, x in enumerate(targets) if _is_traced(x)}
    for operand in operands:
        for place, x in enumerate(operand) if isinstance(operand, list | tuple) else [(-1, operand)]:
            if _is_traced(x) and places.get(storage_identity(x), place) != place:
                return True
    return False


def _storages(node: fx.Node) -> set[int]:
    example = node.meta.get("example_value")
    tensors = example if isinstance(example, list | tuple) else [example]
    return {storage_identity(x) for x in tensors if isinstance(x, Tensor) and x.layout == torch.strided}


def _is_traced(thing: Any) -> bool:
    return isinstance(thing, FunctionalTensor)


def _writes_to(tensor: Tensor) -> int:
    """Unlike a version, this counts in inference mode too."""
    return torch._functionalize_mutation_counter(tensor)  # type: ignore[attr-defined]


def _is_expanded(tensor: Tensor) -> bool:
    views = torch._C._functionalization.get_view_meta_sequence(tensor)
    return any(type(view).__name__.startswith("expand") for view in views)
