"""From a definition and one call's inputs to a graph, with the conditions under which it serves other calls."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Shape, is_nonnegative
from distfuse.compile.ir import Graph, Origin, TensorType, Value, located
from distfuse.compile.layout import Layout, natural_strides, order_of, own_strides, repeats, through, views_of
from distfuse.mesh.spmd.placements import Placement
from distfuse.mesh.spmd.splitting import for_rank
from distfuse.nvfuser.arguments import input_value
from distfuse.nvfuser.definition import Definition, Ref, Step
from distfuse.nvfuser.descriptors import memory_order
from distfuse.nvfuser.dtypes import PYTHON_DTYPES, python_type
from distfuse.nvfuser.meshes import Sharding, loops_of
from distfuse.nvfuser.rules.reductions import Updating
from distfuse.nvfuser.scalars import scalar_op
from distfuse.nvfuser.scripts import statement
from distfuse.nvfuser.sizes import Knowledge, Misfit, Scalar, Sizes
from distfuse.nvfuser.table import ROWS, Context, alias, need, shown


@dataclass(frozen=True)
class Lowered:
    """`arguments` and `results` are Python, in which the inputs are `x0`, `x1`, ... and the graph's outputs `r`.

    `updates` tell, for each input that is written to, the output that it gets.
    """

    graph: Graph
    sizes: Sizes
    arguments: list[str]
    results: list[str]
    updates: dict[int, int]
    shardings: list[Sharding]


def lower(definition: Definition, inputs: Sequence[Any], device: torch.device, rank: int) -> Lowered:
    """Each round knows the equalities that those before it have solved."""
    knowledge = Knowledge()
    while True:
        known = len(knowledge)
        lowerer = _Lowerer(definition, Context(Sizes(knowledge), device, bool(definition.annotations)))
        lowerer.run(inputs)
        if len(knowledge) == known:
            return lowerer.finish(rank)


def _labels(definition: Definition) -> list[str]:
    """For each step's collectives: its op, and a digest of the ops that lead to it from the inputs.

    Sizes and other numbers are left out, so that a rank may define the same fusion again with symbolic ones.
    """
    digests: dict[Ref, int] = {ref: position for position, ref in enumerate(definition.inputs)}

    def sources(arg: Any) -> list[int]:
        if isinstance(arg, tuple):
            return [digest for element in arg for digest in sources(element)]
        return [digests[arg]] if isinstance(arg, Ref) and arg.rank is not None else []

    labels = []
    for name, args, refs in definition.steps:
        digest = zlib.crc32(repr((name, sources(args))).encode())
        digests |= {ref: digest + n for n, ref in enumerate(refs) if ref not in digests}
        labels.append(f"`{name}` {digest:08x}")
    return labels


class _Lowerer:
    def __init__(self, definition: Definition, at: Context) -> None:
        self.definition, self.at = definition, at
        self.annotated = {ref for ref, _, _ in definition.annotations}
        self.known: dict[Ref, Any] = {}
        self.positions: dict[Value, int] = {}
        self.parts: dict[Value, Value] = {}
        self.placements: dict[Value, Placement] = {}
        self.updates: dict[Ref, Value] = {}

    def run(self, inputs: Sequence[Any]) -> None:
        for position, (ref, x) in enumerate(zip(self.definition.inputs, inputs)):
            self.known[ref] = self._input(position, ref, x)
        for number, step in enumerate(self.definition.steps, 1):
            if step[2][0] not in self.known:
                code = statement(step)
                try:
                    with located(Origin("fusion", number, code)):
                        self._step(step)
                except Misfit as error:
                    raise Misfit(f"{error}, in `{code}`") from None
        for value, target, _ in self.definition.outputs:
            if target is not None:
                self._update(target, self.known[value])

    def _input(self, position: int, ref: Ref, x: Any) -> Value | Scalar:
        if ref.rank is None:
            convert = python_type(ref.dtype)
            return Scalar(
                convert(x), ref.dtype, f"x{position}" if type(x) is convert else f"{convert.__name__}(x{position})"
            )
        if x.device != self.at.device:
            return self.at.value(Scalar(None, ref.dtype, f"x{position}.item()"), ref.dtype)
        definition, sizes = self.definition, self.at.sizes
        declared, loops = definition.steps[ref.step][1][0], loops_of(ref, definition.steps, definition.annotations)
        # An axis that does not divide is the deeper fault, so it is named before any size that differs.
        loops.placement(tuple(n if n >= 0 else x.shape[d] * loops.parts(d) for d, n in enumerate(declared)), sizes)
        whole = part = input_value(sizes, position, x, declared, loops)
        shape = tuple(size * loops.parts(dim) for dim, size in enumerate(part.shape))
        if placement := loops.placement(shape, sizes):
            order = order_of(part.shape, own_strides(part))
            whole = ops.input_(TensorType(shape, part.dtype), tensors.dense_strides(shape, order))
            self.placements[whole] = placement
        self.parts[whole], self.positions[part] = part, position
        return whole

    def _argument(self, kind: str, arg: Any) -> Any:
        if isinstance(arg, Ref):
            return self.known[arg]
        if isinstance(arg, tuple):
            return [self._argument(kind, element) for element in arg]
        numeric = arg is not None and kind.startswith(("Operand", "Scalar", "Vector"))
        return Scalar(arg, PYTHON_DTYPES[type(arg)]) if numeric else arg

    def _step(self, step: Step) -> None:
        name, given, refs = step
        if name == "define_scalar":
            self.known[refs[0]] = Scalar(given[0], refs[0].dtype)
            return
        row, at = ROWS[name], self.at
        args, at.dtype = list(map(self._argument, row.kinds, given)), refs[0].dtype
        if refs[0].rank is None:
            self.known[refs[0]] = row.lower(at, *args) if name == "size" else scalar_op(at.sizes, name, args, at.dtype)
            return
        results = row.lower(at, *args)
        for position, value in results.updates.items() if isinstance(results, Updating) else ():
            self._update(self._source(given[position]), value)
        for ref, value in zip(refs, [results] if isinstance(results, Value) else results, strict=True):
            assert value.rank == ref.rank, f"{name} gave {value} for a result of rank {ref.rank}"
            value = tensors.full(value.shape, 0, ref.dtype) if value.numel == 0 else tensors.to(value, ref.dtype)
            self.known[ref] = self._placed(ref, value) if ref in self.annotated else value

    def _source(self, ref: Ref) -> Ref:
        """The input that running statistics come from, perhaps through a cast."""
        op, args, _ = self.definition.steps[ref.step]
        need(op in ("define_tensor", "cast", "set"), f"{ref} is updated in place, so it must be an input of the fusion")
        return ref if op == "define_tensor" else self._source(args[0])

    def _placed(self, ref: Ref, value: Value) -> Value:
        loops = loops_of(ref, self.definition.steps, self.definition.annotations)
        if not (placement := loops.placement(value.shape, self.at.sizes)):
            return value
        self.placements[placed := alias(value)] = placement
        if value in self.at.layouts:
            self.at.layouts[placed] = self.at.layouts[value]
        return placed

    def _update(self, target: Ref, value: Value) -> None:
        old, name = self.known[target], f"input {self.definition.inputs.index(target)} ({target})"
        for a, b in zip(old.shape, value.shape):
            self.at.sizes.same(
                a, b, f"the shapes of {name}, {shown(old.shape)}, and of its update, {shown(value.shape)},"
            )
        part = self.parts.get(old)
        need(not (part and repeats(part.shape, own_strides(part))), f"{name} is written to, so it must not be expanded")
        self.updates[target] = alias(tensors.to(value, target.dtype))
        if self.at.sharded:
            self.placements[self.updates[target]] = self.placements.get(old, Placement())

    def finish(self, rank: int) -> Lowered:
        definition, at = self.definition, self.at
        returned = [output for output in definition.outputs if output.alias_input is None]
        # A value that is written to an input is returned as that input.
        homes = {target: target for target in self.updates}
        homes |= {
            value: target
            for value, target, _ in definition.outputs
            if target and value.dtype == target.dtype and value not in definition.inputs
        }
        values = [*(self.known[output.value] for output in returned), *self.updates.values()]
        graph = Graph.of([*self.parts, *at.hosts.values()], values, at.sizes.symbols)
        natural = natural_strides(
            Graph.of(graph.inputs, [*values, *(x for x in at.layouts.values() if isinstance(x, Value))])
        )
        local, placements = values, [Placement()] * len(values)
        effects: Sequence[Value] = ()
        if at.sharded:
            local, placements, effects = for_rank(graph, self.placements, self.parts, rank, _labels(definition))

        stores: list[Value] = []

        def stored(value: Value, strides: Shape) -> int:
            stores.append(ops.store(value, strides=strides))
            return len(stores) - 1

        results: dict[Any, str] = {}
        for output, whole, value in zip(returned, values, local):
            asked = memory_order(output.stride_order, whole.rank) if output.stride_order else at.layouts.get(whole)
            model = asked if isinstance(asked, Value) else whole
            order = asked if isinstance(asked, tuple) else order_of(model.shape, natural[model])
            if output in results:
                continue
            if output.value in homes and not isinstance(asked, tuple):
                results[output] = f"x{definition.inputs.index(homes[output.value])}"
            else:
                view = None if asked is not None else self._view_of_an_input(value)
                results[output] = view or f"r[{stored(value, tensors.dense_strides(value.shape, order))}]"
        updates = {
            definition.inputs.index(target): stored(value, tensors.dense_strides(value.shape))
            for target, value, placement in zip(self.updates, local[len(returned) :], placements[len(returned) :])
            if placement.includes(rank)
        }
        graph = Graph.of([*self.positions, *at.hosts.values()], [*stores, *effects], at.sizes.symbols)
        arguments = [*(f"x{position}" for position in self.positions.values()), *at.hosts]
        shardings = [Sharding(placement.mesh, placement.shards) for placement in placements[: len(returned)]]
        return Lowered(graph, at.sizes, arguments, [results[output] for output in returned], updates, shardings)

    def _view_of_an_input(self, value: Value) -> str | None:
        base, chain = views_of(value)
        if base not in self.positions or self.definition.inputs[self.positions[base]] in self.updates:
            return None
        layout = through(chain, Layout(own_strides(base)))
        if layout is None or not all(map(is_nonnegative, layout.strides)):
            return None
        return f"view(x{self.positions[base]}, {value.shape}, {layout.strides}, {layout.offset})"
