"""Writes through `expand`, which torch traces wrongly.

It carries such a write back as `base + (written - base)`, summed over the repeats. That loses digits, makes NaN of
infinities, and counts a write to all repeats several times.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

_EXPANDS = (Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to)


class Untraceable(Exception):
    """torch would trace it wrongly."""


class ExpandedWrites(TorchFunctionMode):
    """An expansion that repeats nothing becomes a plain view. A write through any other is refused."""

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        target = kwargs.get("out", args[0] if args else None)
        targets = [x.elem for x in (target if isinstance(target, list | tuple) else [target]) if _is_traced(x)]
        before = list(map(_writes_to, targets))
        result = function(*args, **kwargs)
        if any(_writes_to(x) != count and _is_expanded(x) for x, count in zip(targets, before)):
            raise Untraceable("it writes through `expand` or a broadcast: write to the original tensor, or to a clone")
        if function in _EXPANDS and args and statically_known_true(result.numel() == args[0].numel()):
            return args[0].view(result.shape) if statically_known_true(result.numel() > 0) else result
        return result


def _is_traced(thing: Any) -> bool:
    return isinstance(thing, FunctionalTensor)


def _writes_to(tensor: Tensor) -> int:
    """Unlike a version, this counts in inference mode too."""
    return torch._functionalize_mutation_counter(tensor)  # type: ignore[attr-defined]


def _is_expanded(tensor: Tensor) -> bool:
    views = torch._C._functionalization.get_view_meta_sequence(tensor)
    return any(type(view).__name__.startswith("expand") for view in views)
