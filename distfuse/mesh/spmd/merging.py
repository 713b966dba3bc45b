"""Independent all-reduces that follow each other become one call, which sends the small ones as one message.

Ranks must not disagree on what is merged, so this looks at no size: those may be numbers on one rank and symbols on
another. The call looks at the real ones, which are equal. Captured graphs are not merged, as a graph break on one
rank alone would split a group.
"""

from __future__ import annotations

from collections.abc import Sequence

from distfuse.compile import ops, tensors
from distfuse.compile.ir import Graph, Value, located, with_args
from distfuse.mesh.spmd import exchange

ALL_REDUCE, TOGETHER = ops.Foreign(exchange.all_reduce), ops.Foreign(exchange.all_reduce_together)


def merge_all_reduces(graph: Graph) -> Graph:
    """For a graph in which every rank has the same collectives, depending on each other in the same way."""
    groups = [group for group in _groups(graph) if len(group) > 1]
    if not groups:
        return graph
    group_of = {call: group for group in groups for call in group}
    new = {value: value for value in graph.inputs}
    results: dict[Value, Value] = {}
    held: dict[Value, None] = {}  # What needs a result of a group whose last operand is still to come.

    def copy(value: Value) -> None:
        merged = results.get(value.args[0]) if value.op == "item" else None
        new[value] = merged or with_args(value, [new[arg] for arg in value.args])

    for value in graph.values[len(graph.inputs) :]:
        if (group := group_of.get(value)) and value is group[-1]:
            results.update(zip(group, _together(group, [new[call.args[0]] for call in group])))
            for waiting in held:
                if waiting not in group_of:
                    copy(waiting)
            held.clear()
        elif group or any(arg in held for arg in value.args):
            held[value] = None
        else:
            copy(value)
    return Graph.of(graph.inputs, (new[output] for output in graph.outputs), graph.symbols)


def _groups(graph: Graph) -> list[list[Value]]:
    groups: list[list[Value]] = [[]]
    following: set[Value] = set()  # The last group, and all that is computed from it.
    for value in graph.values:
        depends = not following.isdisjoint(value.args)
        if not value.attrs.get("ordered"):
            following.update([value] * depends)
            continue
        # A product's terms are as a rule large, and would lose more by starting late than they gain.
        mergeable = value.attrs["target"] is ALL_REDUCE and value.args[0].op == "reduce"
        if not (mergeable and groups[-1] and not depends and _kind(value) == _kind(groups[-1][0])):
            groups.append([])
            following.clear()
        if mergeable:
            groups[-1].append(value)
            following.add(value)
    return groups


def _kind(call: Value) -> tuple[object, ...]:
    return call.dtype, *call.attrs["arguments"][1:]


def _together(group: Sequence[Value], operands: Sequence[Value]) -> list[Value]:
    arguments, label = [operands, *group[0].attrs["arguments"][1:]], " and ".join(c.attrs["label"] for c in group)
    with located(group[-1].origin):
        return tensors.call(TOGETHER, arguments, [c.type for c in group], ordered=True, label=label)  # type: ignore[arg-type]
