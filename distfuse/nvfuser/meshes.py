"""Meshes, and what a tensor's annotations say about where its elements lie."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from distfuse.compile.extents import Extent, Shape, hint, product
from distfuse.mesh.spmd.placements import Mesh, Placement, Shard
from distfuse.nvfuser.definition import Annotation, Ref, Step
from distfuse.nvfuser.sizes import Misfit, Sizes


class ParallelType(enum.Enum):
    """`mesh_x` is a mesh's last dimension, `mesh_y` the one before, and `mesh_z` the one before that."""

    serial = 0
    mesh_x = -1
    mesh_y = -2
    mesh_z = -3
    grid_x, grid_y, grid_z, block_x, block_y, block_z, mma, tma, unroll, unswitch, vectorize, stream = range(1, 13)

    def __repr__(self) -> str:
        return f"ParallelType.{self.name}"


def refuse_scheduling(what: str) -> NoReturn:
    raise NotImplementedError(
        f"distfuse leaves out hand scheduling of CUDA threads, such as {what}: its own scheduler tiles each fusion. "
        "Remove the call. Only ParallelType.mesh_x, mesh_y and mesh_z can be set"
    )


class DeviceMesh(Mesh):
    """Ranks, in a list or a tensor of one to three dimensions."""

    def __init__(self, devices: Any) -> None:
        grid = devices if isinstance(devices, torch.Tensor) else torch.tensor(list(devices), device="cpu")
        ranks = tuple(grid.flatten().tolist())
        valid = all(type(rank) is int and rank >= 0 for rank in ranks) and len(set(ranks)) == len(ranks) > 0
        if not (valid and 1 <= grid.dim() <= 3):
            raise Misfit(f"a mesh must hold distinct ranks, in one to three dimensions, not {grid.tolist()}")
        super().__init__(tuple(grid.shape), ranks)

    @property
    def size(self) -> int:
        return len(self.ranks)

    def shard_tensor(self, tensor: torch.Tensor, axis: int, device_id: int) -> torch.Tensor:
        """The part that this rank holds of a tensor split over the mesh's last dimension."""
        parts = self.shape[-1]
        if tensor.shape[axis] % parts:
            raise Misfit(f"dimension {axis} of {list(tensor.shape)} does not divide among {parts} ranks")
        place = self.coordinates(device_id)[-1] if device_id in self.ranks else 0
        return tensor.narrow(axis, place * (tensor.shape[axis] // parts), tensor.shape[axis] // parts).contiguous()

    def __repr__(self) -> str:
        nested: Any = list(self.ranks)
        for size in self.shape[:0:-1]:
            nested = [nested[start : start + size] for start in range(0, len(nested), size)]
        return f"DeviceMesh({nested})"


@dataclass(frozen=True)
class Sharding:
    """Where an output lies. Its `mesh` is None if it is whole on every rank."""

    mesh: Any
    shards: tuple[Shard | None, ...]

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """-1 where it is replicated."""
        shard = self.shards[parallel_type.value] if -len(self.shards) <= parallel_type.value < 0 else None
        return -1 if shard is None else shard.dim


@dataclass(frozen=True)
class Loop:
    """An axis after splits. `dim` is None for one that was summed over, and `extent` None for a dimension's rest."""

    dim: int | None
    extent: int | None = None
    parallel: ParallelType = ParallelType.serial


@dataclass(frozen=True)
class Loops:
    name: str
    mesh: DeviceMesh | None
    axes: tuple[Loop, ...]

    def parts(self, dim: int) -> int:
        """Among how many ranks a dimension is divided."""
        return math.prod(self._ranks(loop) for loop in self.axes if loop.dim == dim and loop.parallel.value)

    def _ranks(self, loop: Loop) -> int:
        if self.mesh is None or -loop.parallel.value > len(self.mesh.shape):
            cure = f"a mesh of {-loop.parallel.value} dimensions or more, with set_device_mesh"
            raise Misfit(
                f"{self.name} is parallelized on {loop.parallel!r}, but its mesh is {self.mesh}: give it {cure}"
            )
        return self.mesh.shape[loop.parallel.value]

    def placement(self, shape: Shape, sizes: Sizes) -> Placement | None:
        shards: dict[int, Shard] = {}
        for dim, size in enumerate(shape):
            loops = [loop for loop in self.axes if loop.dim == dim]
            if not any(loop.parallel.value for loop in loops):
                continue
            fit = [parts for parts in range(1, min(hint(size), 1024) + 1) if hint(size) % parts == 0]
            what = f"dimension {dim} of {self.name} divides among {', '.join(map(str, fit))} ranks only"
            rest = sizes.divided(size, product(loop.extent or 1 for loop in loops), what)
            outer: Extent = 1
            for loop in loops:
                if loop.parallel.value:
                    ranks = self._ranks(loop)
                    what = f"the size of {self.name}'s sharded axis (outer_split can make one) and that of its mesh"
                    sizes.same(loop.extent or rest, ranks, what)
                    shards[loop.parallel.value] = Shard(dim, outer)
                outer = outer * (loop.extent or rest)
        if self.mesh is None:
            return None
        return Placement(self.mesh, tuple(shards.get(axis) for axis in range(-len(self.mesh.shape), 0)))


def _first_axes(ref: Ref, step: Step) -> list[Loop]:
    """As in nvFuser, the axes that an op sums over count among those of its result."""
    op, args, _ = step
    axes = [Loop(dim) for dim in range(ref.rank)]
    if op in ("matmul", "linear", "grouped_mm"):
        return [*axes, Loop(None)]
    if op in ("sum", "prod", "max", "min") and ref.rank < args[0].rank:
        for dim in sorted(dim % args[0].rank for dim in args[1] or range(args[0].rank)):
            axes.insert(dim, Loop(None))
    return axes


def loops_of(ref: Ref, steps: Sequence[Step], annotations: Sequence[Annotation]) -> Loops:
    mesh, axes = None, _first_axes(ref, steps[ref.step])
    for method, args in ((method, args) for annotated, method, args in annotations if annotated is ref):
        if method == "set_device_mesh":
            (mesh,) = args
            continue
        if not -len(axes) <= args[0] < len(axes):
            raise Misfit(f"{method}: the axis must lie in [{-len(axes)}, {len(axes)}) for {ref}, but is {args[0]}")
        loop = axes[position := args[0] % len(axes)]
        if method == "split":
            _, factor, inner = args
            if factor < 1 or (loop.extent or factor) % factor or loop.parallel.value:
                raise Misfit(
                    f"split: the factor {factor} must divide axis {args[0]} of {ref}, before it is parallelized"
                )
            halves = [Loop(loop.dim, factor), Loop(loop.dim, loop.extent and loop.extent // factor)]
            axes[position : position + 1] = halves[::-1] if inner else halves
            continue
        if args[1].value > 0:
            refuse_scheduling(repr(args[1]))
        axes[position] = replace(loop, parallel=args[1])
        if args[1].value and sum(other.parallel is args[1] for other in axes if other.dim is not None) > 1:
            raise Misfit(f"parallelize: {ref} already has another axis on {args[1]!r}")
    return Loops(ref.name, mesh, tuple(axes))
