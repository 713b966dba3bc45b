"""Decides how every op runs, from the placements that are given.

Forwards, an op follows an operand that is already divided. Backwards, a value that would be whole, but of which all
users take the same part, is made in parts: that is what turns an all-reduce into a reduce-scatter.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from distfuse.compile.ir import Graph, Value
from distfuse.mesh.spmd.placements import Mesh, Placement, Shard, disjoint
from distfuse.mesh.spmd.rules import RESULT, Strategy, strategy_of


@dataclass
class Choice:
    """A `Strategy` for each mesh axis. Where one combines terms, `scattered` has the part that each rank keeps."""

    mesh: Mesh | None
    strategies: list[Strategy]
    scattered: dict[int, Shard]

    def operand(self, position: int) -> Placement:
        return Placement(self.mesh, tuple(strategy.operands[position] for strategy in self.strategies))

    def result(self) -> Placement:
        return Placement(
            self.mesh, tuple(self.scattered.get(axis, strategy.result) for axis, strategy in enumerate(self.strategies))
        )

    def take(self, axis: int, strategy: Strategy | None) -> bool:
        """Unless it divides what another axis already does."""
        assert self.mesh is not None
        if strategy is None:
            return False
        trial = Choice(self.mesh, [*self.strategies[:axis], strategy, *self.strategies[axis + 1 :]], self.scattered)
        placements = [trial.result(), *map(trial.operand, range(len(strategy.operands)))]
        if taken := all(disjoint(placement.shards, self.mesh.shape) for placement in placements):
            self.strategies = trial.strategies
        return taken


def choose(graph: Graph, given: Mapping[Value, Placement]) -> dict[Value, Choice]:
    """A given value other than an input is its one operand, moved to that placement."""
    choices: dict[Value, Choice] = {}
    for value in graph.values:
        if value in given:
            strategies = [Strategy((shard,), shard) for shard in given[value].shards]
            choices[value] = Choice(given[value].mesh, strategies, {})
        else:
            choices[value] = _follow_operands(value, [choices[arg].result() for arg in value.args])
    users = graph.users()
    for value in reversed(graph.values):
        if value not in given and value not in graph.outputs and value.args:
            wanted = {choices[user].operand(n) for user in users[value] for n, x in enumerate(user.args) if x is value}
            if len(wanted) == 1 and len(value.types) == 1 and value.op != "item":
                _follow_users(value, choices[value], wanted.pop())
    return choices


def _follow_operands(value: Value, operands: list[Placement]) -> Choice:
    mesh = next((placement.mesh for placement in operands if placement.mesh), None)
    choice = Choice(mesh, [Strategy((None,) * len(operands), None)] * len(mesh.shape) if mesh else [], {})
    # A product's second operand is usually a weight: it stays in place, and the activations move.
    order = [1, 0] if value.op == "matmul" else range(len(operands))
    for axis, ranks in enumerate(mesh.shape if mesh else ()):
        for position in order:
            shard = operands[position].shards[axis] if operands[position].mesh == mesh else None
            if shard and choice.take(axis, strategy_of(value, position, shard, ranks)):
                break
    return choice


def _follow_users(value: Value, choice: Choice, wanted: Placement) -> None:
    if wanted.mesh is None or choice.mesh not in (None, wanted.mesh):
        return
    if choice.mesh is None:
        choice.mesh, choice.strategies = wanted.mesh, [Strategy((None,) * len(value.args), None)] * len(wanted.shards)
    for axis, shard in enumerate(wanted.shards):
        shards = list(choice.result().shards)
        if shard is None or shards[axis] is not None:
            continue
        shards[axis] = shard
        if not choice.strategies[axis].combine:
            choice.take(axis, strategy_of(value, RESULT, shard, wanted.mesh.shape[axis]))
        elif disjoint(shards, wanted.mesh.shape):
            choice.scattered[axis] = shard
