"""Keeps a whole step from building a mask where transformers, running eagerly, would build none.

It looks at the data to decide, and gives up on that while it is traced. So the model's arguments are looked at before
the call, as eagerly, and the traced code is told the answers. For any other tensor, a mask is built.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import example, name_of
from distfuse.capture.step import is_tracing_step
from distfuse.hf.patches import trace_instead
from distfuse.internals.comptime_api import argument_of, is_traced_and
from distfuse.internals.torch_api import version_of

_MODULE = "transformers.masking_utils"
_KEEPING_VALUES = ("to", "bool", "long", "expand", "unsqueeze", "contiguous")


# Whether `attention_mask` is `unpadded`, whether `position_ids` are `unpacked`, and the ids of those two tensors.
_known = threading.local()  # Of a subclass, Dynamo 2.11 would read the defaults.


def look_at(model: Any, arguments: Mapping[str, Any]) -> None:
    """Before each call."""
    mask, positions = arguments.get("attention_mask"), arguments.get("position_ids")
    implementation = getattr(getattr(model, "config", None), "_attn_implementation", None)
    _known.mask, _known.positions = id(mask), id(positions)
    _known.unpadded = implementation == "sdpa" and _has_rows(mask) and bool(mask.all())  # type: ignore[union-attr]
    _known.unpacked = mask is None and _has_rows(positions) and bool((positions.diff() == 1).all())  # type: ignore[union-attr]


def _has_rows(thing: Any) -> bool:
    return isinstance(thing, Tensor) and thing.dim() == 2 and not thing.is_meta and not thing.is_floating_point()


def _origin(node: fx.Node) -> fx.Node:
    """The node whose values this one has, in the same rows."""

    def keeps(x: fx.Node) -> bool:
        rows = name_of(x) != "unsqueeze" or x.args[1:] == (0,)
        return name_of(x) in _KEEPING_VALUES and rows and not _is_written(x)

    while keeps(node):
        node = node.args[0]  # type: ignore[assignment]
    return node


def _is_written(node: fx.Node) -> bool:
    return isinstance(example(node), Tensor) and version_of(example(node)) > 0


def _is_argument(node: fx.Node, identity: int) -> bool:
    return node.op == "placeholder" and not _is_written(node) and id(argument_of(node)) == identity


def _is_the_mask(node: fx.Node) -> bool:
    return _is_argument(_origin(node), _known.mask)


def _are_the_positions(node: fx.Node) -> bool:
    return _is_argument(_origin(node), _known.positions)


def _counts_up(node: fx.Node) -> bool:
    """Whether it is an `arange` with a step of one, perhaps plus a number."""
    node = _origin(node)
    while name_of(node) == "add" and not node.kwargs and isinstance(example(node.args[1]), int | torch.SymInt):
        node = _origin(node.args[0])  # type: ignore[arg-type]
    plain = name_of(node) == "arange" and len(node.args) <= 2 and "step" not in node.kwargs
    return plain and not _is_written(node) and example(node).dtype == torch.int64


def _is_unpadded(padding: Tensor | None) -> bool:
    return padding is None or (is_traced_and(_is_the_mask, padding) and _known.unpadded)


def _find_packed(original: Callable[..., Any], position_ids: Tensor) -> Tensor | None:
    if is_tracing_step() and (
        is_traced_and(_counts_up, position_ids) or (is_traced_and(_are_the_positions, position_ids) and _known.unpacked)
    ):
        return None
    return original(position_ids)


def _ignore_causal(
    original: Callable[..., Any],
    padding: Any,
    queries: int,
    keys: int,
    q_offset: Any,
    kv_offset: Any,
    window: Any = None,
) -> bool:
    if not is_tracing_step():
        return original(padding, queries, keys, q_offset, kv_offset, window)
    return queries == keys and _is_unpadded(padding) and (window is None or keys < window)


def _ignore_bidirectional(original: Callable[..., Any], padding: Any, keys: int, window: Any = None) -> bool:
    if not is_tracing_step():
        return original(padding, keys, window)
    return _is_unpadded(padding) and (window is None or keys < window)


@functools.cache
def make_traceable() -> None:
    trace_instead(f"{_MODULE}:find_packed_sequence_indices", _find_packed)
    trace_instead(f"{_MODULE}:_ignore_causal_mask_sdpa", _ignore_causal)
    trace_instead(f"{_MODULE}:_ignore_bidirectional_mask_sdpa", _ignore_bidirectional)
