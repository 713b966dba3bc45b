"""Arguments that share memory with one that the function writes to.

Dynamo has no guard on this, so it is checked at each call. Each way of overlapping gets a graph of its own, which
takes the shared memory as one argument and views it inside.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from distfuse.compile.runtime.memory import whole_span
from distfuse.internals.torch_api import view_base

Function = Callable[..., Sequence[Any]]
MOST_VARIANTS = 32


def guard_against_overlap(
    graph: Any,
    eager: Function,
    compile_on_bases: Callable[[Function, Sequence[Any]], Function],
    give_up: Callable[[str], None],
) -> Function:
    convention = graph.convention
    if not convention.mutated and not convention.at_storage_start:
        return graph
    variants: OrderedDict[object, Function] = OrderedDict()

    def call(*args: Any) -> Sequence[Any]:
        groups = _groups(args, list(convention.mutated), convention.at_storage_start)
        if not groups:
            return graph(*args)
        bases = [_base([args[n] for n in group]) for group in groups]
        if any(base is None for base in bases):
            does = "writes to, or reads with as_strided," if convention.at_storage_start else "writes to"
            give_up(f"it {does} memory that is shared by tensors with different dtypes or histories")
            return eager(*args)
        layouts = {
            n: (g, args[n].shape, args[n].stride(), args[n].storage_offset(), args[n].requires_grad)
            for g, group in enumerate(groups)
            for n in group
        }
        others = [arg for n, arg in enumerate(args) if n not in layouts]
        key = repr(
            (
                layouts,
                [(x.shape, x.stride(), x.requires_grad) if isinstance(x, Tensor) else x for x in (*bases, *others)],
            )
        )
        if key not in variants:
            if len(variants) == MOST_VARIANTS:
                give_up(f"its arguments have shared memory in more than {MOST_VARIANTS} ways")
                return eager(*args)
            variants[key] = compile_on_bases(_on_bases(eager, layouts, len(bases), len(args)), [*bases, *others])
        return variants[key](*bases, *others)

    return call


def _on_bases(function: Function, layouts: dict[int, tuple[Any, ...]], bases: int, count: int) -> Function:
    def viewed(base: Tensor, shape: Any, strides: Any, offset: int, requires_grad: bool) -> Tensor:
        return _carved(base.detach() if base.requires_grad and not requires_grad else base, shape, strides, offset)

    def on_bases(*args: Any) -> Sequence[Any]:
        others = iter(args[bases:])
        return function(
            *(viewed(args[layouts[n][0]], *layouts[n][1:]) if n in layouts else next(others) for n in range(count))
        )

    return on_bases


def _carved(base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    """`as_strided`, by slices where they will do: torch cannot trace a write through a view of its result."""
    dims = sorted((dim for dim, size in enumerate(shape) if size != 1), key=lambda dim: -strides[dim])
    if not base.is_contiguous() or any(strides[dim] == 0 for dim in dims):
        return base.as_strided(shape, strides, offset)
    view, skip = base.view(-1), offset
    for number, dim in enumerate(dims):
        inner = 1 + sum((shape[d] - 1) * strides[d] for d in dims[number + 1 :])
        length = shape[dim] * strides[dim]
        start = min(skip, view.shape[-1] - length)
        if start < 0 or skip - start + inner > strides[dim]:
            return base.as_strided(shape, strides, offset)
        view, skip = view.narrow(-1, start, length).unflatten(-1, (shape[dim], strides[dim])), skip - start
    return view.select(-1, skip).permute([dims.index(dim) for dim in sorted(dims)]).view(shape)


def _span(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + whole_span(tensor).nbytes


def _groups(args: Sequence[Any], mutated: Sequence[int], at_storage_start: Sequence[int]) -> list[list[int]]:
    """The positions of all arguments in each storage that the plain graph would get wrong."""
    spans = {n: _span(arg) for n, arg in enumerate(args) if isinstance(arg, Tensor) and arg.numel()}
    troubled = [n for n in at_storage_start if args[n].storage_offset()]
    for n in (n for n in mutated if n in spans):
        start, end = spans[n]
        troubled += [
            m for m, (a, b) in spans.items() if m != n and a < end and start < b and args[m].device == args[n].device
        ]
    storages = dict.fromkeys(args[n].untyped_storage().data_ptr() for n in troubled)
    return [[n for n in spans if args[n].untyped_storage().data_ptr() == storage] for storage in storages]


def _base(views: Sequence[Tensor]) -> Tensor | None:
    """A tensor that starts where the storage does and covers the views, with their history if they have any."""
    first = views[0]
    if (len(views) == 1 and not first.storage_offset()) or any(view.dtype != first.dtype for view in views):
        return None
    tracked = [view_base(view) for view in views if view.requires_grad]
    if tracked:
        whole = tracked[0].requires_grad and not tracked[0].storage_offset() and tracked[0].dtype == first.dtype
        return tracked[0] if whole and all(base is tracked[0] for base in tracked) else None
    # Through a view of the first, so that the write counts as a new version of it.
    return first.detach().as_strided((first.untyped_storage().nbytes() // first.element_size(),), (1,), 0)
