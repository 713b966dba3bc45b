"""The private parts of torch.distributed that we use."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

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
_FUNCTIONAL = {"all_reduce": "all_reduce", "all_gather_into_tensor": "all_gather", "all_to_all_single": "all_to_all"}
_UNEVEN = ("all_to_all", "barrier")  # Ranks may rightly differ in what they pass.


@dataclass(frozen=True)
class CollectiveCall:
    op: str
    group: str
    members: tuple[int, ...]
    dtype: torch.dtype
    numel: int
    detail: str
    mark: str = ""

    def describe(self) -> str:
        """Equal on all the ranks that take part."""
        payload = "" if self.op in _UNEVEN else f" of {self.numel} {str(self.dtype).removeprefix('torch.')}"
        return f"{self.op}{payload}{self.detail}"


class _Label(threading.local):
    text = ""
    mark = ""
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


@contextlib.contextmanager
def marked(text: str) -> Iterator[None]:
    """A plan's label for one of its collectives. A rank that runs eagerly has none, and then none is compared."""
    before, _label.mark = _label.mark, text
    try:
        yield
    finally:
        _label.mark = before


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
        if tensors and (members := _members(group)) and not tensors[0].is_meta:
            detail = f" ({_reduction(given['reduce_op'])})" if "reduce_op" in given else ""
            detail += f" with root {members[given['root_rank']]}" if "root_rank" in given else ""
            detail += f" for {_label.text}" if _label.text else ""
            # Disjoint groups may share a name.
            key = f"{group.group_name}@{members[0]}"
            numel = sum(tensor.numel() for tensor in tensors)
            call = CollectiveCall(name, key, members, tensors[0].dtype, numel, detail, _label.mark)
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


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def set_group_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def all_reduce(tensor: torch.Tensor, group: str) -> torch.Tensor:
    """The sum over a group, in a form that Dynamo traces."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(tensor.contiguous(), "sum", group))


def all_reduce_together(tensors: list[torch.Tensor], group: Any) -> list[torch.Tensor]:
    """Their sums, in their widest dtype, by one collective and no Python for each."""
    flat = torch._C._nn.flatten_dense_tensors(tensors)
    flat = flat.clone() if len(tensors) == 1 else flat  # Only one is not copied.
    dist.distributed_c10d._resolve_process_group(group).allreduce([flat]).wait()
    return torch._C._nn.unflatten_dense_tensors(flat, tensors)


def start_all_reduce(tensor: torch.Tensor, how: str, group: str) -> None:
    """In place."""
    torch.ops._c10d_functional.all_reduce_(tensor, how, group)


def start_all_gather(result: torch.Tensor, part: torch.Tensor, _size: int, group: Any) -> None:
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.13 renamed it.
    work = gather(result, part, dist.distributed_c10d._resolve_process_group(group), async_op=True)
    torch._C._distributed_c10d._register_work(result, work)


def start_all_to_all(
    result: torch.Tensor, rows: torch.Tensor, received: list[int], sent: list[int], group: Any
) -> None:
    ranks = dist.distributed_c10d._resolve_process_group(group)
    work = dist.all_to_all_single(result, rows, received, sent, ranks, async_op=True)
    torch._C._distributed_c10d._register_work(result, work)


def wait_for(result: torch.Tensor) -> torch.Tensor:
    """Awaits the collective that was started with this very tensor, if any."""
    return torch.ops._c10d_functional.wait_tensor(result)


def current_mark() -> str:
    return _label.mark


def all_gather(tensor: torch.Tensor, size: int, group: str) -> torch.Tensor:
    """The ranks' tensors, stacked on a new first axis, in a form that Dynamo traces."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_gather_into_tensor(tensor.unsqueeze(0).contiguous(), size, group))


def all_to_all(tensor: torch.Tensor, received: list[int], sent: list[int], group: str) -> torch.Tensor:
    """Sends each rank so many rows, and gives the rows that they send here, in a form that Dynamo traces."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_to_all_single(tensor.contiguous(), received, sent, group))


def flattened(mesh: Any) -> Any:
    """Its ranks as a mesh of one axis, which its root remembers."""
    return mesh._flatten()


def strided_shard(dim: int, runs: int) -> Any:
    """The placement of a dimension that consists of `runs` equal runs, each of which is split."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=runs)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The very tensor that a DTensor wraps, outside autograd. Any other tensor is its own."""
    return getattr(tensor, "_local_tensor", tensor)


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """Makes a tensor an instance of nn.Parameter and leaves it where it is in autograd."""
    tensor._is_param = True  # type: ignore[attr-defined]
    return tensor


def managed_by_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP frees and refills the module's parameters, which look like any others while it runs."""
    return getattr(module, "_is_fsdp_managed_module", False)


def is_fsdp_hook(hook: Any) -> bool:
    """Whether it is the hook that FSDP puts on a module's outputs. It passes the gradient on as it is."""
    return getattr(hook, "__qualname__", "") == "FSDPState._pre_backward"


def dtensor_handlers() -> dict[Any, Any]:
    """For each op that DTensor does not dispatch by its rules, the function that gets the op and its arguments."""
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher._custom_op_handlers


def placed_like(local: torch.Tensor, like: Any) -> torch.Tensor:
    """`DTensor.from_local` without its checks, nor the `__init__` that serves only tracing. Each outlasts a kernel."""
    return like.__new__(type(like), local, like._spec, requires_grad=False)


def after_backward(callback: Callable[[], None]) -> None:
    """Call from inside a backward pass."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_instances(kind: type, function: Callable[[Any], Any], tree: Any) -> Any:
    return tree_map_only(kind, function, tree)


def parameter_slots(module: torch.nn.Module) -> dict[str, Any]:
    """Unlike setattr, this takes tensors that are not leaves."""
    return module._parameters


def child_slots(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


@contextlib.contextmanager
def imagined_job(rank: int, size: int) -> Iterator[None]:
    """A process group whose collectives do nothing, so that one process can play any rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    hook = sys.excepthook
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    try:
        yield
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def imagined_tensors() -> contextlib.AbstractContextManager[Any]:
    """New tensors are meta tensors that claim a real device, which FSDP insists on."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(allow_non_fake_inputs=True)


class Spy(TorchDispatchMode):
    """Sees the result of each op on local tensors, and each collective, also where tensors are imagined."""

    def __init__(self, on_result: Callable[[torch.Tensor], None], on_collective: Callable[[CollectiveCall], None]):
        super().__init__()
        self.on_result, self.on_collective = on_result, on_collective

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # DTensor runs it on local tensors, which come back here.
        result, name = func(*args, **(kwargs or {})), func._opname
        if func.namespace == "c10d" and name in _COLLECTIVES:
            given = dict(zip((argument.name for argument in func._schema.arguments), args))
            group = dist.ProcessGroup.unbox(given["process_group"])
            self._report(_COLLECTIVES[name][0], group, _flat(given[_COLLECTIVES[name][1]]))
        elif func.namespace == "_c10d_functional" and name in _FUNCTIONAL:
            group = dist.distributed_c10d._resolve_process_group(args[-1])
            self._report(_FUNCTIONAL[name], group, [result])
        if name != "wait_tensor":
            for tensor in tensors_in(result):
                if type(tensor).__name__ in ("Tensor", "FakeTensor", "Parameter") and tensor.device.type != "meta":
                    self.on_result(tensor)
            return result
        return args[0]  # As the real op does; the imagined one makes a new tensor.

    def _report(self, op: str, group: dist.ProcessGroup, payload: list[torch.Tensor]) -> None:
        numel = sum(tensor.numel() for tensor in payload)
        self.on_collective(CollectiveCall(op, group.group_name, _members(group), payload[0].dtype, numel, ""))
