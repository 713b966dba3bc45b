"""The private parts of torch.distributed that we use."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

# c10d's op -> its usual name, and the argument that holds its whole payload.
# Every collective passes through one of these, whether Python, DDP, FSDP or a functional collective starts it.
_COLLECTIVES = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "output_tensors"),
    "_allgather_base_": ("all_gather", "output_tensor"),
    "allgather_coalesced_": ("all_gather", "output_lists"),
    "allgather_into_tensor_coalesced_": ("all_gather", "outputs"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "scatter_": ("scatter", "output_tensors"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", "tensor"),
}
_UNEVEN = ("all_to_all", "barrier")  # Ranks may rightly differ in what they pass.


@dataclass(frozen=True)
class CollectiveCall:
    op: str
    group: str
    members: tuple[int, ...]
    dtype: torch.dtype
    numel: int
    detail: str

    def describe(self) -> str:
        """Equal on all the ranks that take part."""
        payload = "" if self.op in _UNEVEN else f" of {self.numel} {str(self.dtype).removeprefix('torch.')}"
        return f"{self.op}{payload}{self.detail}"


class _Label(threading.local):
    text = ""
    nested = False


_label = _Label()
_observers: list[Callable[[CollectiveCall], None]] = []


def set_label(text: str) -> str:
    """Says what this thread's next collectives are for, and returns the label before.

    Ranks must agree on it, which tells apart collectives of one shape that run in different orders.
    """
    before, _label.text = _label.text, text
    return before


@contextlib.contextmanager
def labelled(text: str) -> Iterator[None]:
    before = set_label(text)
    try:
        yield
    finally:
        set_label(before)


def observe_collectives(observer: Callable[[CollectiveCall], None]) -> Callable[[], None]:
    """Calls `observer` before each collective of this process starts. Returns the function that stops it."""
    _intercept()
    _observers.append(observer)
    return lambda: _observers.remove(observer)


@functools.cache
def _intercept() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, (usual_name, payload) in _COLLECTIVES.items():
        op = getattr(torch.ops.c10d, name).default
        # Every call passes BackendSelect, below autograd and tracing and just above the backend.
        library.impl(name, _observed(op, usual_name, payload), "BackendSelect", with_keyset=True)
    return library


def _observed(op: Any, name: str, payload: str) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if _label.nested:  # gloo builds some collectives from others.
            return op.redispatch(keys & below, *args, **kwargs)
        given = dict(zip(names, args), **kwargs)
        tensors = _flat(given[payload])
        group = dist.ProcessGroup.unbox(given["process_group"])
        if tensors and (members := _members(group)) and (not tensors[0].is_meta or _is_imagined(group)):
            detail = f" ({_reduction(given['reduce_op'])})" if "reduce_op" in given else ""
            detail += f" with root {members[given['root_rank']]}" if "root_rank" in given else ""
            detail += f" for {_label.text}" if _label.text else ""
            # Disjoint groups may share a name.
            key = f"{group.group_name}@{members[0]}"
            call = CollectiveCall(name, key, members, tensors[0].dtype, sum(t.numel() for t in tensors), detail)
            for observer in _observers:
                observer(call)
        _label.nested = True
        try:
            return op.redispatch(keys & below, *args, **kwargs)
        finally:
            _label.nested = False

    return kernel


def _flat(tensors: Any) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else [t for part in tensors for t in _flat(part)]


def _reduction(boxed: Any) -> str:
    return dist.ReduceOp.RedOpType(boxed.op()).name.lower()


def _members(group: dist.ProcessGroup) -> tuple[int, ...]:
    """Empty for a group of one, and for a group made behind torch.distributed's back."""
    ranks = dist.distributed_c10d._world.pg_group_ranks.get(group, ())
    return tuple(ranks) if len(ranks) > 1 else ()


def _is_imagined(group: dist.ProcessGroup) -> bool:
    return dist.get_backend(group) == "fake"


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()
