"""Segmentation: stored values that run over the same space and share memory traffic become one fusion."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from distfuse.compile.ir import Graph, Value
from distfuse.compile.layout import in_memory, natural_strides
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.schedule.spaces import Mapped, Space, awkwardness, lay_over, spaces_for

MOST_MEMBERS = 24
MOST_BUFFERS = 48
MOST_PARTIAL_PRODUCTS = 6
NEAREST_READERS = 12


@dataclass(frozen=True)
class Group:
    space: Space
    members: tuple[Mapped, ...]


def sources_of(graph: Graph) -> dict[Value, dict[Value, None]]:
    """For each value, the values in memory that it is computed from directly."""
    sources: dict[Value, dict[Value, None]] = {}
    for value in graph.values:
        sources[value] = {}
        for arg in value.args:
            sources[value].update({arg: None} if in_memory(arg) else sources[arg])
    return sources


def unplaceable_products(graph: Graph) -> set[Value]:
    """The thin products whose tiles do not line up with any space of a value that needs them."""
    if not any(value.op == "thin_matmul" for value in graph.values):
        return set()
    natural, inside = natural_strides(graph), dict[Value, set[Value]]()
    stuck: set[Value] = set()
    for value in graph.values:
        inside[value] = {value} if value.op == "thin_matmul" else set()
        inside[value].update(*(inside[arg] for arg in value.args if not in_memory(arg)))
        is_task = kind_of(value) is Kind.STORED and inside[value]
        if is_task and not any(lay_over(value, space, natural) for space in spaces_for(value, natural)):
            stuck |= inside[value]
    return stuck


def group(graph: Graph) -> list[Group]:
    """Greedy: of all pairs that share a buffer, those that share the most bytes merge first."""
    natural, sources = natural_strides(graph), sources_of(graph)
    tasks = [value for value in graph.values if kind_of(value) is Kind.STORED]

    @functools.cache
    def mapped(value: Value, space: Space) -> Mapped | None:
        return lay_over(value, space, natural)

    def best(values: Sequence[Value], spaces: Iterable[Space]) -> Group | None:
        laid = ((space, [mapped(value, space) for value in values]) for space in dict.fromkeys(spaces))
        fitting = [Group(space, tuple(filter(None, members))) for space, members in laid if all(members)]
        return min(filter(_is_legal, fitting), key=lambda g: awkwardness(g.members, g.space), default=None)

    groups: dict[Value, Group] = {}
    for task in tasks:
        alone = best([task], spaces_for(task, natural))
        assert alone is not None, f"{task} fits no space"
        groups[task] = alone
    order = _Order(graph, sources)

    def merge(a: Value, b: Value) -> bool:
        if groups[a] is groups[b] or "scatter" in (a.op, b.op):
            return False
        left, right = ([member.value for member in groups[task].members] for task in (a, b))
        values = sorted(left + right, key=lambda value: value.serial)
        if len(values) > MOST_MEMBERS or not order.can_merge(left, right):
            return False
        deciding = [value for value in values if value.op != "store"][:1] or values
        merged = best(values, (space for value in deciding for space in spaces_for(value, natural)))
        if not merged or not _saves_traffic(merged, set(left)):
            return False
        groups.update(dict.fromkeys(values, merged))
        order.merge(values)
        return True

    # A merge can remove what stood between an earlier pair, so go round until none happens.
    pairs = _pairs(tasks, sources)
    while sum(merge(a, b) for a, b in pairs):
        pass
    return list({id(found): found for found in groups.values()}.values())


def _pairs(tasks: Sequence[Value], sources: Mapping[Value, Mapping[Value, None]]) -> list[tuple[Value, Value]]:
    readers: dict[Value, list[Value]] = {}
    for task in tasks:
        for source in sources[task]:
            readers.setdefault(source, []).append(task)
    shared: dict[tuple[Value, Value], int] = {}
    for buffer, found in readers.items():
        pairs = [(a, b) for n, a in enumerate(found) for b in found[n + 1 : n + 1 + NEAREST_READERS]]
        if kind_of(buffer) is Kind.STORED:
            pairs += [(buffer, reader) for reader in found] * 2  # Saves the write as well as the read.
        for pair in pairs:
            shared[pair] = shared.get(pair, 0) + buffer.nbytes
    return sorted(shared, key=lambda pair: (-shared[pair], pair[1].serial - pair[0].serial))


def _is_legal(candidate: Group) -> bool:
    """Within a kernel, a value is there only at the point that computes it; and a partial result never is."""
    own = {member.value: member for member in candidate.members}
    reads = [read for member in candidate.members for read in member.reads]
    if any(value in own and (index != own[value].outer or value.op.startswith("partial")) for value, index in reads):
        return False
    products = sum(value.op == "partial_matmul" for value in own)
    return len(own) == 1 or (len({value for value, _ in reads}) <= MOST_BUFFERS and products <= MOST_PARTIAL_PRODUCTS)


def _saves_traffic(merged: Group, left: set[Value]) -> bool:
    """Whether the two sides touch the same element at the same point, and not just a small operand."""
    touched: dict[bool, set[tuple[Value, object]]] = {True: set(), False: set()}
    largest = max(member.operand.nbytes for member in merged.members)
    for member in merged.members:
        reads = [read for read in member.reads if read[1] is not None]
        touched[member.value in left].update(reads, [(member.value, member.outer)])
    own = {member.value for member in merged.members}
    return any(value in own or 16 * value.nbytes >= largest for value, _ in touched[True] & touched[False])


class _Order:
    """Which values in memory come before which, as bit sets, kept true as groups merge."""

    def __init__(self, graph: Graph, sources: Mapping[Value, Mapping[Value, None]]) -> None:
        self.steps = steps = [value for value in graph.values if in_memory(value)]
        self.bit = {value: 1 << number for number, value in enumerate(steps)}
        self.before = dict.fromkeys(steps, 0)
        self.after = dict.fromkeys(steps, 0)
        ordered = [value for value in steps if value.attrs.get("ordered")]
        follows = {later: [earlier] for earlier, later in itertools.pairwise(ordered)}
        edges = [(source, value) for value in steps for source in (*sources[value], *follows.get(value, ()))]
        for source, value in edges:
            self.before[value] |= self.before[source] | self.bit[source]
        for source, value in reversed(edges):
            self.after[source] |= self.after[value] | self.bit[value]

    def _union(self, table: Mapping[Value, int], values: Iterable[Value]) -> int:
        return functools.reduce(int.__or__, (table[value] for value in values))

    def can_merge(self, left: Sequence[Value], right: Sequence[Value]) -> bool:
        """Nothing else may have to run between them."""
        both = [*left, *right]
        return not self._union(self.before, both) & self._union(self.after, both) & ~self._union(self.bit, both)

    def merge(self, values: Sequence[Value]) -> None:
        own = self._union(self.bit, values)
        before, after = self._union(self.before, values) | own, self._union(self.after, values) | own
        # What already came after all of them, or before all of them, learns nothing.
        later, earlier = (
            bits & ~functools.reduce(int.__and__, (table[value] for value in values))
            for bits, table in ((after, self.after), (before, self.before))
        )
        for bits, table, gained in ((later, self.before, before), (earlier, self.after, after)):
            while bits:
                value = self.steps[bits.bit_length() - 1]
                table[value] |= gained
                bits ^= self.bit[value]
