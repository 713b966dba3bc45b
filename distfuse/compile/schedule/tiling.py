"""Launch settings: how a fusion's space is cut into tiles, and tiles are dealt out to programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from distfuse.compile.extents import Extent, ceil_divide, hint, maximum, terms_of
from distfuse.compile.schedule.spaces import Mapped, Space, addresses, stores_its_factor
from distfuse.compile.target import Target

LONGEST_HELD_ROW = 8192


@dataclass(frozen=True)
class Tiling:
    """Each program takes one tile; or, with a `loop` axis, `span` elements of that axis (None: all), tile by tile.

    A sum across the loop has a part from each tile. With `atomic` the parts are added in memory, in no fixed order.
    """

    block: tuple[int, int]
    loop: int | None = None
    span: int | None = None
    warps: int = 4
    stages: int = 1
    atomic: bool = False

    def adds_in_memory(self, member: Mapped) -> bool:
        return self.atomic and member.value.op == "partial_matmul" and member.contracts != self.loop

    def parts(self, member: Mapped, space: Space) -> Extent:
        """How many partial results a member that combines elements leaves."""
        assert member.contracts is not None
        return 1 if self.adds_in_memory(member) else self.programs(space)[member.contracts]

    def programs(self, space: Space) -> tuple[Extent, Extent]:
        """How many programs lie along each axis."""

        def along(axis: int) -> Extent:
            if axis == space.axis:
                return 1
            if axis != self.loop:
                return ceil_divide(space.extents[axis], self.block[axis])
            return maximum(ceil_divide(space.extents[axis], self.span), 1) if self.span else 1

        return along(0), along(1)


def power_of_two(number: int) -> int:
    """The least one that is not below the number."""
    return 1 << max(number - 1, 0).bit_length()


def choose_tiling(space: Space, members: Sequence[Mapped], target: Target) -> Tiling:
    if any(member.products or member.value.op == "partial_matmul" for member in members):
        return _for_products(space, members, target)
    if space.axis is not None:
        return _for_reduction(space, space.axis, target)
    if contracted := [member.contracts for member in members if member.contracts is not None]:
        return _for_partial_reduction(space, contracted[0], target)
    if any(map(_runs_down_columns, addresses(members))):
        return Tiling((_fit(space.rows, 64), _fit(space.cols, 64)), warps=8)
    elements = 1024 if hint(space.rows * space.cols) < 4096 * target.processors else 2048
    cols = _fit(space.cols, elements)
    return Tiling((_fit(space.rows, elements // cols), cols))


def _fit(extent: Extent, most: int, least: int = 1) -> int:
    """A block of at most `most` elements that wastes few lanes."""
    if not isinstance(extent, int):
        return max(least, min(most, power_of_two(4 * hint(extent))))
    block = min(most, power_of_two(extent))
    while block > 128 and -extent % block > extent // 16:
        block //= 2
    return max(least, block)


def _runs_down_columns(address: Extent) -> bool:
    steps = {monomial[0].text: c for monomial, c in terms_of(address) if len(monomial) == 1}
    crosses = any(atom.text == "col" for monomial, _ in terms_of(address) for atom in monomial)
    return steps.get("row") == 1 and crosses and steps.get("col") != 1


def _for_reduction(space: Space, axis: int, target: Target) -> Tiling:
    length = space.extents[axis]
    if axis == 0:
        if isinstance(length, int) and 0 < length <= 16:
            rows = power_of_two(length)
            return Tiling((rows, _fit(space.cols, 512 if rows <= 8 else 256)))
        cols = _fit(space.cols, 128 if hint(space.cols) >= 128 * target.processors else 32)
        return Tiling((_fit(length, 2048 // cols), cols), loop=0)
    if isinstance(length, int) and 0 < length <= LONGEST_HELD_ROW:
        cols = power_of_two(length)
        rows = _fit(space.rows, max(1, 1024 // cols))
        return Tiling((rows, cols), warps=max(4, cols // 512))
    cols = _fit(length, 4096, least=16)
    return Tiling((_fit(space.rows, max(1, 1024 // cols)), cols), loop=1, warps=max(4, cols // 512))


def _for_partial_reduction(space: Space, axis: int, target: Target) -> Tiling:
    cols = _fit(space.cols, 2048 if axis else 128)
    block = (_fit(space.rows, 2048 // cols), cols)
    return Tiling(block, axis, _span(space, block, axis, 4 * target.processors, least=4))


def _span(space: Space, block: tuple[int, int], loop: int, programs: int, least: int) -> int:
    """The longest span that still makes about this many programs, and at least `least` steps."""
    across, steps = (max(1, -(-hint(space.extents[axis]) // block[axis])) for axis in (1 - loop, loop))
    cuts = max(1, min(programs // across, steps // least))
    span = -(-steps // cuts)
    return block[loop] * (span if isinstance(space.extents[loop], int) else max(span, least))


def _for_products(space: Space, members: Sequence[Mapped], target: Target) -> Tiling:
    """One warp group on 64 by 64 elements, so that several programs share a multiprocessor and hide its waits."""
    contracted = {member.contracts for member in members} - {None}
    products = len({product for member in members for product in member.products})
    block = (_fit(space.rows, 64, least=16), _fit(space.cols, 64, least=16))
    if not contracted:
        if products == 1:
            return Tiling((_fit(space.rows, 32, least=16), block[1]))
        # Four programs fit on a multiprocessor, unless they hold many tiles.
        tiles = {read for member in members for read in member.reads if read[1] is not None}
        waves = 4 if len(tiles) == 1 and isinstance(space.rows, int) else 8
        return Tiling(block, 0, _span(space, block, 0, waves * target.processors, least=1), stages=3)
    # Sums along the loop stay in registers. Those across it go to memory at every step.
    loop = 0 if 0 in contracted else 1
    both_ways = len(contracted) == 2
    if both_ways and not products and all(member.contracts is not None for member in members):
        block = (block[0], _fit(space.cols, 128, least=16))
    # Two programs fit on a multiprocessor even if they need many registers. A length that varies cannot be cut into
    # whole waves of them, so it gets many short ones.
    waves = 4 if (products and both_ways) or contracted == {0} else 3 if stores_its_factor(members) else 2
    waves = waves if isinstance(space.rows * space.cols, int) else 8 if products else 4
    span = _span(space, block, loop, waves * target.processors, least=1 if hint(space.rows * space.cols) < 2**22 else 2)
    return Tiling(block, loop, span, stages=3, atomic=both_ways and not target.deterministic)


def alternatives(space: Space, members: Sequence[Mapped], usual: Tiling, target: Target) -> list[Tiling]:
    """Settings that may beat the usual one. Only for kernels with products, whose registers are hard to foresee."""
    if usual.loop is None or not any(member.products for member in members):
        return []
    wide = (usual.block[0], _fit(space.cols, 128, least=16))
    both_ways = len({member.contracts for member in members} - {None}) == 2
    choices = [(usual.block, 8, 2), (usual.block, 2, 3) if both_ways else (wide, 4, 3)]
    found = [
        replace(usual, block=block, span=_span(space, block, usual.loop, waves * target.processors, 1), stages=stages)
        for block, waves, stages in choices
    ]
    return [tiling for tiling in dict.fromkeys(found) if tiling != usual]
