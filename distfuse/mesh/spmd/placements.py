"""Where a value's elements lie: on which ranks, and how divided among them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from distfuse.compile.extents import Extent, Shape, divide_exactly


@dataclass(frozen=True)
class Mesh:
    """`ranks` are listed row by row."""

    shape: tuple[int, ...]
    ranks: tuple[int, ...]

    def coordinates(self, rank: int) -> list[int]:
        place = self.ranks.index(rank)
        return [place // math.prod(self.shape[axis + 1 :]) % size for axis, size in enumerate(self.shape)]

    def line(self, rank: int, axis: int) -> tuple[int, ...]:
        """The ranks that differ from this one along `axis` alone, in their order on it."""
        step = math.prod(self.shape[axis + 1 :])
        first = self.ranks.index(rank) - self.coordinates(rank)[axis] * step
        return self.ranks[first : first + step * self.shape[axis] : step]


@dataclass(frozen=True)
class Shard:
    """Dimension `dim`, seen as [outer, ranks, rest], is divided along the middle.

    An `outer` above 1 is what a reshape leaves, as when a sharded sequence is merged with the batch before it.
    """

    dim: int
    outer: Extent = 1


Shards = tuple[Shard | None, ...]


@dataclass(frozen=True)
class Placement:
    """For each axis of the mesh, a shard or None for copies. Without a mesh, every rank of the job has the whole."""

    mesh: Mesh | None = None
    shards: Shards = ()

    def includes(self, rank: int) -> bool:
        return self.mesh is None or rank in self.mesh.ranks

    def local_shape(self, shape: Shape) -> Shape:
        local = list(shape)
        for shard, ranks in zip(self.shards, self.mesh.shape if self.mesh else ()):
            if shard:
                local[shard.dim] = local[shard.dim] // ranks
        return tuple(local)


def quotient(a: Extent, b: Extent) -> Extent | None:
    return None if b == 0 else divide_exactly(a, b)


def fits(shard: Shard, ranks: int, shape: Shape) -> bool:
    return shape[shard.dim] != 0 and quotient(shape[shard.dim], shard.outer * ranks) is not None


def disjoint(shards: Sequence[Shard | None], sizes: Sequence[int]) -> bool:
    """Whether those that divide the same dimension divide different factors of it."""
    given = [(shard, size) for shard, size in zip(shards, sizes) if shard]
    return all(
        a.dim != b.dim or quotient(b.outer, a.outer * m) is not None or quotient(a.outer, b.outer * n) is not None
        for position, (a, m) in enumerate(given)
        for b, n in given[:position]
    )
