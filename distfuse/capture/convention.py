"""How a traced function's arguments and results map to a graph's inputs and outputs.

Whatever is no tensor of the graph lives here: sizes, None, aliases, and writes to arguments.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.compile import ops
from distfuse.compile.errors import Unsupported
from distfuse.compile.extents import Extent, Polynomial, Shape, symbol
from distfuse.compile.ir import Graph, Origin, TensorType, Value, located
from distfuse.compile.layout import own_strides, repeats, same_layout
from distfuse.compile.lowering.fx import Lowerer, storage_root
from distfuse.internals.dynamo_api import hint
from distfuse.internals.tracing_api import Alias, Joint


@dataclass(frozen=True)
class Geometry:
    """A view's place in its base's memory."""

    shape: Shape
    strides: Shape
    offset: Extent


@dataclass(frozen=True)
class Computed:
    """A tensor that the autograd node returns: a plan's output or an argument, perhaps seen through a geometry."""

    position: int
    of_argument: bool = False
    geometry: Geometry | None = None


@dataclass(frozen=True)
class Viewed:
    """A view that is taken after the node has run, so that autograd knows it as one."""

    alias: Alias
    geometry: Geometry
    dtype: torch.dtype


@dataclass(frozen=True)
class Convention:
    """Positions count among the function's arguments, except in `differentiable`, where they count among `results`."""

    tensors: tuple[int, ...]
    constants: tuple[Tensor, ...]
    sizes: tuple[int, ...]
    results: tuple[Any, ...]  # Computed, Viewed, an extent or a Python constant, in the order of `Joint.outputs`.
    returned: slice
    mutated: Mapping[int, bool]
    differentiable: tuple[int, ...]
    needing_gradients: tuple[int, ...]
    getting_gradients: tuple[int, ...]
    at_storage_start: tuple[int, ...]
    grad_mode_after: bool | None


@dataclass(frozen=True)
class Lowered:
    """The first `forward_outputs` of the graph's outputs are forward's."""

    graph: Graph
    forward_outputs: int
    convention: Convention
    unknown_ops: Mapping[str, Origin | None]


def lower_joint(
    joint: Joint, fakes: Sequence[Any], real: Sequence[Any], roles: Sequence[str], device: torch.device
) -> Lowered:
    placeholders = list(joint.module.graph.find_nodes(op="placeholder"))
    arguments, tangent_nodes = placeholders[: len(fakes)], placeholders[len(fakes) :]
    assert len(tangent_nodes) == len(joint.differentiable), "the outputs that need a gradient were miscounted"
    symbols: dict[Any, Polynomial] = {}
    sizes = []
    for position, fake in enumerate(fakes):
        if isinstance(fake, torch.SymInt) and fake.node.expr.is_Symbol and fake.node.expr not in symbols:
            signed = fake.node.shape_env.var_to_range[fake.node.expr].lower < 0
            name = f"{'z' if signed else 's'}{len(symbols)}"  # The cache knows a symbol by its name alone.
            symbols[fake.node.expr] = symbol(name, hint(real[position]), bool(signed))
            sizes.append(position)

    lowerer = Lowerer(joint.module, device, symbols)
    tensors: dict[int, Value] = {}
    for position, (node, fake, role) in enumerate(zip(arguments, fakes, roles)):
        if isinstance(fake, Tensor):
            tensors[position] = ops.input_(lowerer.type_of(fake), lowerer.extents(fake.stride()), role)
            lowerer.known[node] = tensors[position]
        elif isinstance(fake, torch.SymFloat):
            tensors[position] = ops.input_(TensorType((), torch.float64, host=True), ())
            lowerer.known[node] = ops.from_host(tensors[position])
        else:
            lowerer.known[node] = lowerer.extent(fake) if isinstance(fake, torch.SymInt) else fake
    for node, number in zip(tangent_nodes, joint.differentiable):
        # A gradient mostly comes in its output's layout. torch 2.11 traces it as contiguous, which would cost a copy.
        strides = lowerer.dense_strides(joint.outputs[number].meta["val"])
        lowerer.known[node] = ops.input_(lowerer.type_of(node.meta["val"]), strides, "tangent")
    lowerer.run()

    outputs: dict[fx.Node, Value] = {}
    results = _results(joint, lowerer, arguments, outputs)
    getting = [position for position, node in enumerate(joint.gradients) if node is not None]
    gradients = [_in_own_memory(lowerer, joint.gradients[n], fakes[n]) for n in getting]  # type: ignore[arg-type]
    # If no gradient reaches an argument, the graph is all forward, and is run without tangents.
    inputs = [*tensors.values(), *lowerer.constants, *map(lowerer.known.get, tangent_nodes if getting else ())]
    forward = [*outputs.values(), *lowerer.effects]
    convention = Convention(
        tuple(tensors),
        tuple(lowerer.constants.values()),
        tuple(sizes),
        results,
        slice(len(joint.mutated), len(joint.mutated) + joint.returned),
        joint.mutated,
        tuple(joint.differentiable),
        tuple(n for n in tensors if getattr(fakes[n], "requires_grad", False) and joint.differentiable),
        tuple(getting),
        tuple(arguments.index(node) for node in lowerer.read_as_storage if node in arguments),
        joint.grad_mode_after,
    )
    graph = Graph.of(inputs, [*forward, *gradients], map(str, symbols.values()))  # type: ignore[arg-type]
    return Lowered(graph, len(forward), convention, lowerer.unknown_ops)


def _in_own_memory(lowerer: Lowerer, node: fx.Node, like: Tensor) -> Value:
    value = lowerer.known[node]
    if value.type.host or value.dtype not in ops.KERNEL_DTYPES:
        return (
            value
            if value.op == "item" and not value.args[0].attrs["aliases"]
            else _copied_by_torch(lowerer, value, like)
        )
    with located(value.origin):
        return ops.store(value, strides=lowerer.dense_strides(like))


def _copied_by_torch(lowerer: Lowerer, value: Value, like: Tensor) -> Value:
    strides = (lowerer.dense_strides(like),)
    options: dict[str, Any] = {
        "results": (value.type,),
        "strides": strides,
        "operand_strides": (own_strides(value),),
        "ordered": True,
    }
    return ops.item(ops.call(value, target="aten.clone.default", arguments=(ops.Operand(0),), **options), index=0)


def _results(
    joint: Joint, lowerer: Lowerer, arguments: list[fx.Node], outputs: dict[fx.Node, Value]
) -> tuple[Any, ...]:
    def is_tensor(output: Any) -> bool:
        return isinstance(output, fx.Node) and isinstance(output.meta.get("val"), Tensor)

    def geometry(example: Tensor) -> Geometry:
        return Geometry(
            lowerer.extents(example.shape), lowerer.extents(example.stride()), lowerer.extent(example.storage_offset())
        )

    def stored(node: fx.Node) -> int:
        if node not in outputs:
            outputs[node] = _in_own_memory(lowerer, node, node.meta["val"])
        return list(outputs).index(node)

    plain = {n: node for n, node in enumerate(joint.outputs) if is_tensor(node) and n not in joint.aliases}
    roots = {n: storage_root(node) for n, node in plain.items() if n >= len(joint.mutated)}

    def result(number: int, output: Any) -> Any:
        if not is_tensor(output):
            known = lowerer.known[output] if isinstance(output, fx.Node) else output
            return float(output.meta["val"]) if isinstance(known, Value) else known
        example = output.meta["val"]
        if alias := joint.aliases.get(number):
            if alias.example is not None and alias.requires_grad:
                base = geometry(arguments[alias.base].meta["val"])
                if repeats(base.shape, base.strides):  # A view by strides would spread its gradient over the repeats.
                    raise Unsupported("it returns a view, with sizes that vary, of an argument that is expanded")
            place = geometry(example if alias.example is None else alias.example)
            return Viewed(replace(alias, example=None), place, example.dtype)
        # Without gradients to route, tracing does not report which outputs share memory. Their storages tell.
        root = roots.get(number, output)
        whole = geometry(root.meta["val"])
        same_dtype = root.meta["val"].dtype == example.dtype
        if root in arguments and number in roots and same_dtype:
            return Computed(arguments.index(root), True, geometry(example))
        shared = len({plain[n] for n in roots if roots[n] is root}) > 1 and root is not output and same_dtype
        if (
            shared
            and whole.offset == 0
            and same_layout(whole.shape, whole.strides, lowerer.dense_strides(root.meta["val"]))
        ):
            return Computed(stored(root), False, geometry(example))
        return Computed(stored(output))

    if any(
        isinstance(output, fx.Node) and isinstance(output.meta.get("val"), list | tuple) for output in joint.outputs
    ):
        raise Unsupported("the graph returns a list")
    return tuple(result(number, output) for number, output in enumerate(joint.outputs))
