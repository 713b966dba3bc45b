"""Meshes with the axes dp, fsdp, ep, cp and tp."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from distfuse.internals import distributed_api
from distfuse.mesh.world import BACKEND_MARGIN, World, init

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

# tp talks most, so it is innermost: its ranks are neighbours, on one host where they fit.
AXES = ("dp", "fsdp", "ep", "cp", "tp")

TALLY = Counter[str]()  # For a profiler: this rank's share of the work so far.


def device_mesh(**sizes: int) -> DeviceMesh:
    """A torch DeviceMesh over all ranks, with any of the axes dp, fsdp, ep, cp and tp. One may be -1: the rest."""
    world = init()
    return _mesh(tuple(fit(sizes or {"dp": -1}, world.size).items()), world, dist.group.WORLD)


def sharing_a_batch(sizes: Mapping[str, int]) -> int:
    """How many neighbouring ranks are handed the same batch."""
    return sizes.get("cp", 1) * sizes.get("tp", 1)


def joined(mesh: DeviceMesh, axes: tuple[str, ...]) -> dist.ProcessGroup:
    """The ranks that differ from this one along these axes only. Every rank must call it."""
    if len(axes) == 1:
        return mesh.get_group(axes[0])
    group = distributed_api.flattened(mesh[axes]).get_group()
    if dist.get_backend() != "fake":
        distributed_api.set_group_timeout(group, init().timeout + BACKEND_MARGIN)
    return group


def divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]


def spell(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items())


def fit(sizes: Mapping[str, int], ranks: int) -> dict[str, int]:
    """The sizes in the order of AXES, with -1 worked out."""
    for axis, size in sizes.items():
        if axis not in AXES:
            raise ValueError(f"A mesh has no axis {axis!r}. Its axes are {', '.join(AXES)}.")
        if type(size) is not int or (size < 1 and size != -1):
            raise ValueError(f"{axis}={size!r} is no size. Pass a positive integer, or -1 for the rest of the ranks.")
    if list(sizes.values()).count(-1) > 1:
        raise ValueError(f"Only one axis can take the rest of the ranks, but {spell(sizes)} has several at -1.")
    given = math.prod(size for size in sizes.values() if size != -1)
    fitted = {axis: ranks // given if sizes[axis] == -1 else sizes[axis] for axis in AXES if axis in sizes}
    if math.prod(fitted.values()) != ranks:
        options = sorted(shapes(list(fitted), ranks), key=lambda shape: sum(shape[a] != sizes[a] for a in shape))
        need = f"a multiple of {given}" if -1 in sizes.values() else given
        raise ValueError(
            f"The mesh {spell(sizes)} needs {need} ranks, but the job has {ranks}. "
            f"Start it with `mpirun -np {given}`, or use sizes that fit: {'; '.join(map(spell, options[:8]))}."
        )
    return fitted


def shapes(axes: list[str], ranks: int) -> list[dict[str, int]]:
    if len(axes) == 1:
        return [{axes[0]: ranks}]
    return [{axes[0]: size} | rest for size in divisors(ranks) for rest in shapes(axes[1:], ranks // size)]


def agree(subject: str, group: dist.ProcessGroup | None, device: torch.device) -> None:
    """Ends the job, naming the ranks and what each holds, unless all of the group pass the same text."""
    with distributed_api.labelled(subject):
        dist.all_reduce(torch.zeros(1, device=device), group=group)


@functools.cache  # Each new mesh opens connections that are never closed.
def _mesh(sizes: tuple[tuple[str, int], ...], world: World, everyone: dist.ProcessGroup) -> DeviceMesh:
    from torch.distributed.device_mesh import init_device_mesh

    if world.size > 1:
        agree(f"device_mesh({spell(dict(sizes))})", everyone, world.device)
    names, shape = zip(*sizes)
    mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=names)
    for group in mesh.get_all_groups():
        distributed_api.set_group_timeout(group, world.timeout + BACKEND_MARGIN)
    return mesh
