"""The collectives that annotated fusions call at run time. A group is named by its ranks, in the mesh's order.

A collective only starts: its result holds nothing until it has passed through `wait_tensor`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfuse.internals.distributed_api import set_group_timeout
from distfuse.mesh.spmd.placements import Mesh
from distfuse.mesh.world import BACKEND_MARGIN, init

_REDUCTIONS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}
SMALL_BYTES = 2**18  # Below this, a message's latency costs more than copying it twice.
# By the address of each result that is under way, what completes it.
_pending: dict[int, Callable[[], object]] = {}


def join_meshes(meshes: Sequence[Mesh]) -> int:
    """This process's rank. Only the first sight of a mesh talks to other ranks, so one may recompile alone."""
    if not meshes:
        return 0
    world = init()
    for mesh in meshes:
        if max(mesh.ranks) >= world.size:
            raise ValueError(
                f"{mesh} needs {max(mesh.ranks) + 1} ranks, but the job has {world.size}. Start it with "
                f"`mpirun -np {max(mesh.ranks) + 1}`, or use a mesh of the ranks 0 to {world.size - 1}."
            )
    for mesh in dict.fromkeys(meshes):
        for axis in range(len(mesh.shape)):
            for line in dict.fromkeys(mesh.line(rank, axis) for rank in mesh.ranks):
                if len(line) > 1:
                    _group(line)
    return world.rank


def _group(ranks: Sequence[int]) -> Any:
    return _group_in(dist.group.WORLD, tuple(sorted(ranks)))


@functools.cache  # Every rank of the job must take part in making a group, and its connections are never closed.
def _group_in(everyone: Any, ranks: tuple[int, ...]) -> Any:
    if len(ranks) == dist.get_world_size():
        return everyone
    group = dist.new_group(list(ranks))
    if dist.get_rank() in ranks:
        set_group_timeout(group, init().timeout + BACKEND_MARGIN)
    return group


def _bytes(x: Tensor) -> Tensor:
    """Backends move fewer dtypes than torch has."""
    flat = x.view(-1) if x.numel() > 1 else x.as_strided((x.numel(),), (1,))  # A lone element may have any stride.
    return flat if x.dtype in (torch.float32, torch.bfloat16, torch.float16) else flat.view(torch.uint8)


def _in_group_order(parts: Tensor, ranks: Sequence[int]) -> Tensor:
    """A process group lists its ranks in rising order, whatever the mesh does."""
    return parts if list(ranks) == sorted(ranks) else parts[[ranks.index(rank) for rank in sorted(ranks)]]


def _in_mesh_order(parts: Tensor, ranks: Sequence[int]) -> Tensor:
    return parts if list(ranks) == sorted(ranks) else wait_tensor(parts)[[sorted(ranks).index(rank) for rank in ranks]]


def _summable(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def _started(result: Tensor, work: Any) -> Tensor:
    if result.numel():
        _pending[result.data_ptr()] = lambda: (work.wait(), result)  # Holding it keeps its address from being reused.
    else:
        work.wait()
    return result


def wait_tensor(x: Tensor) -> Tensor:
    """Named as torch's, by which the scheduler knows to run it late."""
    if complete := _pending.pop(x.data_ptr(), None):
        complete()
    return x


def all_reduce(x: Tensor, ranks: Sequence[int], how: str) -> Tensor:
    if how in ("max", "min") and x.is_floating_point():  # The backends' own lose NaN.
        return getattr(wait_tensor(all_gather(x, ranks)), f"a{how}")(0)
    if how == "prod" and x.is_complex():
        return wait_tensor(all_gather(x, ranks)).prod(0)
    total, op = x.clone(memory_format=torch.contiguous_format), getattr(dist.ReduceOp, _REDUCTIONS[how])
    return _started(total, dist.all_reduce(_summable(total), op, _group(ranks), async_op=True))


def all_reduce_together(terms: Sequence[Tensor], ranks: Sequence[int], how: str) -> list[Tensor]:
    """The small ones travel as one message."""
    small = [n for n, x in enumerate(terms) if 0 < x.nbytes <= SMALL_BYTES]
    totals: dict[int, Tensor] = {}
    if len(small) > 1:
        flat = all_reduce(torch.cat([terms[n].view(-1) for n in small]), ranks, how)

        def fill(total: Tensor, piece: Tensor) -> None:
            wait_tensor(flat)
            total.view(-1).copy_(piece)

        for n, piece in zip(small, flat.split([terms[n].numel() for n in small])):
            totals[n] = terms[n].new_empty(terms[n].shape)
            _pending[totals[n].data_ptr()] = functools.partial(fill, totals[n], piece)
    return [totals[n] if n in totals else all_reduce(x, ranks, how) for n, x in enumerate(terms)]


def reduce_scatter(parts: Tensor, ranks: Sequence[int], how: str) -> Tensor:
    if how != "sum":
        return wait_tensor(all_reduce(parts, ranks, how))[ranks.index(dist.get_rank())]
    mine = parts.new_empty(parts.shape[1:])
    terms = list(map(_summable, _in_group_order(parts, ranks)))
    return _started(mine, dist.reduce_scatter(_summable(mine), terms, group=_group(ranks), async_op=True))


def all_gather(x: Tensor, ranks: Sequence[int]) -> Tensor:
    parts = x.new_empty((len(ranks), *x.shape))
    work = dist.all_gather(list(map(_bytes, parts)), _bytes(x), _group(ranks), async_op=True)
    return _in_mesh_order(_started(parts, work), ranks)


def all_to_all(parts: Tensor, ranks: Sequence[int]) -> Tensor:
    received = parts.new_empty(parts.shape)
    sent = _bytes(_in_group_order(parts, ranks))
    work = dist.all_to_all_single(_bytes(received), sent, group=_group(ranks), async_op=True)
    return _in_mesh_order(_started(received, work), ranks)


def broadcast(x: Tensor, root: int) -> Tensor:
    """To every rank of the job."""
    copy = x.clone(memory_format=torch.contiguous_format)
    return _started(copy, dist.broadcast(_bytes(copy), root, async_op=True)) if dist.get_world_size() > 1 else copy


def send(x: Tensor, ranks: Sequence[int]) -> list[Tensor]:
    for rank in ranks:
        dist.send(_bytes(x), rank)
    return []


def receive(shape: Sequence[int], dtype: torch.dtype, device: torch.device, rank: int) -> Tensor:
    x = torch.empty(shape, dtype=dtype, device=device)
    dist.recv(_bytes(x), rank)
    return x
