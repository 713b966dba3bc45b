"""The collectives that annotated fusions call at run time. A group is named by its ranks, in the mesh's order."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfuse.internals.distributed_api import set_group_timeout
from distfuse.mesh.annotations.placements import Mesh
from distfuse.mesh.world import BACKEND_MARGIN, init

_REDUCTIONS = {"sum": "SUM", "prod": "PRODUCT", "max": "MAX", "min": "MIN"}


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
    return x.view(-1).view(torch.uint8) if x.dtype not in (torch.float32, torch.bfloat16, torch.float16) else x.view(-1)


def _in_group_order(parts: Tensor, ranks: Sequence[int]) -> Tensor:
    """A process group lists its ranks in rising order, whatever the mesh does."""
    return parts if list(ranks) == sorted(ranks) else parts[[ranks.index(rank) for rank in sorted(ranks)]]


def _in_mesh_order(parts: Tensor, ranks: Sequence[int]) -> Tensor:
    return parts if list(ranks) == sorted(ranks) else parts[[sorted(ranks).index(rank) for rank in ranks]]


def _summable(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def all_reduce(x: Tensor, ranks: Sequence[int], how: str) -> Tensor:
    if how in ("max", "min") and x.is_floating_point():  # The backends' own lose NaN.
        return getattr(all_gather(x, ranks), f"a{how}")(0)
    if how == "prod" and x.is_complex():
        return all_gather(x, ranks).prod(0)
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(_summable(total), getattr(dist.ReduceOp, _REDUCTIONS[how]), _group(ranks))
    return total


def reduce_scatter(parts: Tensor, ranks: Sequence[int], how: str) -> Tensor:
    if how != "sum":
        return all_reduce(parts, ranks, how)[ranks.index(dist.get_rank())]
    mine = parts.new_empty(parts.shape[1:])
    dist.reduce_scatter(_summable(mine), list(map(_summable, _in_group_order(parts, ranks))), group=_group(ranks))
    return mine


def all_gather(x: Tensor, ranks: Sequence[int]) -> Tensor:
    parts = x.new_empty((len(ranks), *x.shape))
    dist.all_gather(list(map(_bytes, parts)), _bytes(x), _group(ranks))
    return _in_mesh_order(parts, ranks)


def all_to_all(parts: Tensor, ranks: Sequence[int]) -> Tensor:
    received = parts.new_empty(parts.shape)
    dist.all_to_all_single(_bytes(received), _bytes(_in_group_order(parts, ranks)), group=_group(ranks))
    return _in_mesh_order(received, ranks)


def broadcast(x: Tensor, root: int) -> Tensor:
    """To every rank of the job."""
    copy = x.clone(memory_format=torch.contiguous_format)
    if dist.get_world_size() > 1:
        dist.broadcast(_bytes(copy), root)
    return copy


def keep(_result: Tensor) -> list[Tensor]:
    """Keeps a collective in the plan of a rank that has no use for its result: the others wait for it there."""
    return []


def send(x: Tensor, ranks: Sequence[int]) -> list[Tensor]:
    for rank in ranks:
        dist.send(_bytes(x), rank)
    return []


def receive(shape: Sequence[int], dtype: torch.dtype, device: torch.device, rank: int) -> Tensor:
    x = torch.empty(shape, dtype=dtype, device=device)
    dist.recv(_bytes(x), rank)
    return x
