"""The schedule: fusions, joined into launches, and library calls, in the order in which they run."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from distfuse.compile import ops
from distfuse.compile.extents import Extent, substitute
from distfuse.compile.ir import Graph, Value, rebuild
from distfuse.compile.layout import Layout, in_memory, own_strides
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.passes.dequantizing import expand_dequantization
from distfuse.compile.schedule.grouping import Group, group, sources_of, unplaceable_products
from distfuse.compile.schedule.spaces import Mapped, Space
from distfuse.compile.schedule.stores import assemble_operands, place_stores, split_reductions
from distfuse.compile.schedule.tiling import Tiling, choose_tiling
from distfuse.compile.target import Target

SMALL_BYTES = 2**22  # Moving this much takes about as long as a launch.
MOST_JOINED = 16


@dataclass(frozen=True, eq=False)
class Fusion:
    """Values computed together. Only the `written` ones reach memory."""

    space: Space
    members: tuple[Mapped, ...]
    written: tuple[Value, ...]
    tiling: Tiling

    @property
    def reads(self) -> list[Value]:
        own = {member.value for member in self.members}
        return list({value: None for member in self.members for value, _ in member.reads if value not in own})

    @property
    def values(self) -> list[Value]:
        """All that it computes, in program order."""
        found, pending = set[Value](), [member.value for member in self.members]
        while pending:  # Not by `reads`, which leave out the pieces of a concatenation that no index reaches.
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += [arg for arg in value.args if not in_memory(arg)]
        return sorted(found, key=lambda value: value.serial)


Launch = tuple[Fusion, ...]  # Independent fusions that share one kernel, each with programs of its own.


@dataclass(frozen=True, eq=False)
class Schedule:
    """`homes` has, for each value in memory, its buffer and its place there. `derived` are sizes that tiling chose."""

    graph: Graph
    steps: tuple[Launch | Value, ...]
    homes: Mapping[Value, tuple[Value, Layout]]
    derived: Mapping[str, Extent]
    groups: Sequence[Group]

    def resolve(self, extent: Extent) -> Extent:
        return substitute(extent, lambda atom: self.derived.get(atom.text))


def schedule(graph: Graph, target: Target, notes: list[str]) -> Schedule:
    graph = split_reductions(assemble_operands(expand_dequantization(graph)), target)
    placed = place_stores(graph)
    while stuck := unplaceable_products(placed):
        notes.append("a thin product stays a library call, as its users do not read it tile by tile")
        graph = _as_library_calls(graph, {value.origin for value in stuck})
        placed = place_stores(graph)
    graph = ops.check(placed)
    return _arrange(graph, group(graph), target, {})


def retile(scheduled: Schedule, target: Target, chosen: Mapping[Value, Tiling]) -> Schedule:
    """The same fusions. Those whose first member is in `chosen` get that tiling."""
    return _arrange(scheduled.graph, scheduled.groups, target, chosen)


def _arrange(graph: Graph, groups: Sequence[Group], target: Target, chosen: Mapping[Value, Tiling]) -> Schedule:
    sources = sources_of(graph)
    owner = {member.value: found for found in groups for member in found.members}
    read_outside = {
        source for output in graph.outputs for source in ([output] if in_memory(output) else sources[output])
    }
    for value in filter(in_memory, graph.values):
        read_outside.update(source for source in sources[value] if owner.get(source, source) is not owner.get(value))

    derived: dict[str, Extent] = {}
    fusions = []
    # A partial result's length is decided with the fusion that makes it, before the one that finishes it is tiled.
    for found in sorted(groups, key=lambda g: g.space.axis is not None):
        rows, cols = (substitute(extent, lambda atom: derived.get(atom.text)) for extent in found.space.extents)
        space = Space(rows, cols, found.space.axis)
        written = tuple(member.value for member in found.members if member.value in read_outside)
        tiling = chosen.get(found.members[0].value) or choose_tiling(space, found.members, target)
        fusion = Fusion(space, found.members, written, tiling)
        for member in fusion.members:
            if "parts" in member.value.attrs and member.contracts is not None:
                derived[str(member.value.attrs["parts"])] = fusion.tiling.parts(member, fusion.space)
        fusions.append(fusion)
    return Schedule(graph, _in_order(graph, fusions, sources), _homes(graph), derived, groups)


def _as_library_calls(graph: Graph, origins: set[object]) -> Graph:
    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        stuck = value.op == "thin_matmul" and value.origin in origins
        return ops.matmul(*(new[arg] for arg in value.args)) if stuck else None

    return rebuild(graph, replace)


def _homes(graph: Graph) -> dict[Value, tuple[Value, Layout]]:
    homes: dict[Value, tuple[Value, Layout]] = {}
    for value in graph.values:
        if value.op == "scatter":
            homes[value] = homes[value.args[0]]
        elif in_memory(value) and "operand_strides" not in value.attrs:
            homes[value] = value, Layout(own_strides(value))
        if value.op == "assemble":
            dim, strides = value.attrs["dim"], own_strides(value)
            starts = itertools.accumulate((piece.shape[dim] for piece in value.args), initial=0)
            homes |= {piece: (value, Layout(strides, start * strides[dim])) for piece, start in zip(value.args, starts)}
    return homes


def _is_small(step: Fusion | Value) -> bool:
    if not isinstance(step, Fusion):
        return False
    finishes = any(value.op.startswith("partial") for value in step.reads)
    return finishes or sum(value.nbytes for value in (*step.reads, *step.written)) <= SMALL_BYTES


def _is_wait(step: object) -> bool:
    return isinstance(step, Value) and "wait_tensor" in str(step.attrs.get("target"))


def _in_order(
    graph: Graph, fusions: Sequence[Fusion], sources: Mapping[Value, Mapping[Value, None]]
) -> tuple[Launch | Value, ...]:
    """Program order, except that small fusions and waits run only when needed, and small fusions then run together.

    Work that a collective does not need goes between its start and its wait.
    """
    owner: dict[Value, Fusion | Value] = {value: value for value in graph.values if in_memory(value)}
    owner |= {member.value: fusion for fusion in fusions for member in fusion.members}
    steps = list(dict.fromkeys(owner.values()))
    position = {step: number for number, step in enumerate(steps)}
    needs: dict[Fusion | Value, dict[Fusion | Value, None]] = {step: {} for step in steps}
    for value, step in owner.items():
        needs[step].update({owner[source]: None for source in sources[value] if owner[source] is not step})
    for earlier, later in itertools.pairwise(value for value in graph.values if value.attrs.get("ordered")):
        needs[later][earlier] = None
    users: dict[Fusion | Value, list[Fusion | Value]] = {step: [] for step in steps}
    for step, needed in needs.items():
        for other in needed:
            users[other].append(step)

    due = _deadlines(steps, position, users)
    waiting = {step: len(needed) for step, needed in needs.items()}
    ready = [(due[step], position[step]) for step in steps if not waiting[step]]
    heapq.heapify(ready)
    ordered: list[Launch | Value] = []
    while ready:
        entry = ready[0]
        if _is_wait(steps[entry[1]]) and ordered and isinstance(ordered[-1], Value) and ordered[-1].is_collective:
            # Nothing has run since a collective started. Only one step moves up, as each holds memory for longer.
            entry = min((other for other in ready if not _is_wait(steps[other[1]])), default=entry)
        if entry is ready[0]:
            heapq.heappop(ready)
        else:
            ready = sorted(set(ready) - {entry})
        first = steps[entry[1]]
        batch = [first]
        if isinstance(first, Fusion):
            joining = [entry for entry in sorted(ready) if _may_join(first, steps[entry[1]], users)][: MOST_JOINED - 1]
            ready = sorted(set(ready) - set(joining))
            batch += [steps[number] for _, number in joining]
            ordered.append(tuple(step for step in batch if isinstance(step, Fusion)))
        elif kind_of(first) is Kind.LIBRARY:
            ordered.append(first)
        for user in (user for step in batch for user in users[step]):
            waiting[user] -= 1
            if not waiting[user]:
                heapq.heappush(ready, (due[user], position[user]))
    assert not any(waiting.values()), "the fusions depend on each other in a circle"
    return tuple(ordered)


def _deadlines(
    steps: Sequence[Fusion | Value],
    position: Mapping[Fusion | Value, int],
    users: Mapping[Fusion | Value, Sequence[Fusion | Value]],
) -> dict[Fusion | Value, float]:
    due: dict[Fusion | Value, float] = {}
    start = None  # The position of the next collective.
    for step in reversed(steps):
        free = isinstance(step, Value) and kind_of(step) is Kind.GIVEN
        if free or _is_small(step) or _is_wait(step):
            due[step] = min((due.get(user, position[user]) for user in users[step]), default=len(steps)) - 0.001
            due[step] = max(due[step], position[step]) if _is_wait(step) else due[step]
        elif isinstance(step, Value) and step.is_collective:
            due[step] = start = position[step]
        elif start is not None and all(due.get(user, position[user]) > start for user in users[step]):
            due[step] = start + 0.5  # The collective does not need it, so it runs while that is under way.
        else:
            due[step] = position[step]
    return {step: -1 if isinstance(step, Value) and kind_of(step) is Kind.GIVEN else due[step] for step in steps}


def _may_join(first: Fusion, other: Fusion | Value, users: Mapping[Fusion | Value, Sequence[Fusion | Value]]) -> bool:
    """Small fusions share a launch; so do large ones that are tiled alike and feed the same step."""
    if not isinstance(other, Fusion) or other.tiling.warps != first.tiling.warps:
        return False
    if (first.tiling.stages, first.tiling.block) == (other.tiling.stages, other.tiling.block):
        return (_is_small(first) and _is_small(other)) or not set(users[first]).isdisjoint(users[other])
    return first.tiling.stages == other.tiling.stages and _is_small(first) and _is_small(other)
