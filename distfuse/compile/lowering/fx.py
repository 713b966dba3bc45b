"""Walks a traced graph and builds the IR, through the table or as calls to torch."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.compile import ops, tensors
from distfuse.compile.errors import Unsupported
from distfuse.compile.extents import Extent, Polynomial, Shape, ceil_divide, maximum, minimum, product
from distfuse.compile.ir import Origin, TensorType, Value, located
from distfuse.compile.layout import densely, order_of, own_strides, same_layout
from distfuse.compile.lowering.indexing import scattered
from distfuse.compile.lowering.movement import strided, strided_positions
from distfuse.compile.lowering.table import is_collective, is_library_call, lowering_for
from distfuse.internals.torch_api import OpOverload, schema_of, storage_identity, tree_leaves, tree_map

_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n\s*(.*)')
_LIBRARIES = f"{Path(torch.__file__).parent}/", f"{Path(__file__).parents[2]}/"
# Guards have settled these before the graph runs.
_SETTLED = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range", "_record_function")
_SIZE_FUNCTIONS: dict[str, Callable[..., Extent]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: product(factors),
    "Pow": lambda base, exponent: product([base] * exponent),
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": ceil_divide,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": lambda *sizes: functools.reduce(maximum, sizes),
    "Min": lambda *sizes: functools.reduce(minimum, sizes),
    "Identity": lambda size: size,
}
_FLOAT_FUNCTIONS = {
    **{"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "pow": "pow", "neg": "neg", "abs": "abs"},
    **{"sym_max": "maximum", "sym_min": "minimum", "sym_sqrt": "sqrt", "_sym_sqrt": "sqrt", "sqrt": "sqrt"},
}


class Lowerer:
    """`symbols` has an extent for each of torch's size symbols, and `known` a value for each input node."""

    def __init__(self, module: fx.GraphModule, device: torch.device, symbols: Mapping[Any, Polynomial]) -> None:
        self.module, self.device, self.symbols = module, device, symbols
        self.known: dict[fx.Node, Any] = {}
        self.constants: dict[Value, Tensor] = {}
        self.effects: list[Value] = []
        self.unknown_ops: dict[str, Origin | None] = {}
        self.read_as_storage: list[fx.Node] = []
        self._checkpoints: dict[object, int] = {}

    def extent(self, size: int | torch.SymInt) -> Extent:
        def convert(expression: Any) -> Extent:
            if expression.is_Integer:
                return int(expression)
            if expression in self.symbols:
                return self.symbols[expression]
            if (function := _SIZE_FUNCTIONS.get(type(expression).__name__)) is None:
                raise Unsupported(f"the size {expression} is not integer arithmetic on the arguments' sizes")
            return function(*map(convert, expression.args))

        if isinstance(size, int):
            return size
        try:
            return convert(size.node.expr)
        except Unsupported:
            if size.node.hint is None:
                raise
            return int(size)  # Adds a guard, so that another size gets another graph.

    def extents(self, sizes: Sequence[int | torch.SymInt]) -> Shape:
        return tuple(map(self.extent, sizes))

    def type_of(self, example: Tensor) -> TensorType:
        if example.layout != torch.strided or example.device not in (self.device, torch.device("cpu")):
            raise Unsupported(
                f"a {example.layout} tensor on {example.device} is in a graph of dense ones on {self.device}"
            )
        # Only the number 1 broadcasts in the IR, while torch also broadcasts a size like `n // 2` under a guard.
        shape = [int(n) if isinstance(n, torch.SymInt) and n.node.hint == 1 else n for n in example.shape]
        return TensorType(self.extents(shape), example.dtype, example.device != self.device)

    def dense_strides(self, example: Tensor) -> Shape:
        return densely(self.extents(example.shape), self.extents(example.stride()))

    def run(self) -> None:
        for node in self.module.graph.nodes:
            with located(self._origin(node)):
                if node.op == "get_attr":
                    self.known[node] = self._attribute(operator.attrgetter(node.target)(self.module))
                elif node.op == "call_function":
                    self.known[node] = self._call(node)

    def _origin(self, node: fx.Node) -> Origin:
        file, line, code = (_FRAME.findall(node.meta.get("stack_trace") or "") or [("", 0, "")])[-1]
        modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {"": ("",)}
        path = ".".join(re.findall(r"\w+", list(modules.values())[-1][0])).replace("_modules.", "").partition(".self")
        recomputed = "RECOMPUTE" in str(node.meta.get("recompute"))
        number = recomputed and self._checkpoints.setdefault(node.meta.get("ac_graph_id"), len(self._checkpoints) + 1)
        return Origin(file, int(line), code.strip(), path[2].lstrip("."), int(number))

    def _label(self, node: fx.Node) -> str:
        """The user's statement, and a split layer's own name: no size, path or graph break on one rank changes them."""
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        code = next((code for file, _, code in reversed(frames) if not file.startswith(_LIBRARIES)), "").strip()
        ours = frames and frames[-1][0].startswith(_LIBRARIES[1])
        return f"`{code}`" + (f" in {self._origin(node).module.rpartition('.')[2]}" if ours else "")

    def _attribute(self, attribute: Any) -> Any:
        if not isinstance(attribute, Tensor):
            return ops.Foreign(attribute)
        value = ops.input_(self.type_of(attribute), attribute.stride(), "parameter")
        self.constants[value] = attribute
        return value

    def _call(self, node: fx.Node) -> Any:
        target, example = node.target, node.meta.get("val")
        args: Any = fx.node.map_arg(node.args, self.known.__getitem__)
        kwargs: Any = fx.node.map_arg(node.kwargs, self.known.__getitem__)
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, torch.SymInt):
            return self.extent(example)
        if isinstance(example, torch.SymFloat):
            return self._float(node, args)
        if isinstance(example, torch.SymBool):
            return bool(example)
        if isinstance(example, int | float):
            return example
        name = (
            f"{schema_of(target).name}.{schema_of(target).overload_name or 'default'}"
            if isinstance(target, OpOverload)
            else ""
        )
        if any(word in name for word in _SETTLED):
            return None
        results = [leaf for leaf in tree_leaves(example) if isinstance(leaf, Tensor)]
        lowered = (
            self._through_table(node, name, args, kwargs)
            if self._computable(results, (args, kwargs))
            else NotImplemented
        )
        if lowered is not NotImplemented:
            return lowered
        if not is_library_call(name):
            self.unknown_ops.setdefault(
                name.replace("::", ".") or getattr(target, "__name__", str(target)), self._origin(node)
            )
        return self._through_torch(node, name)

    def _float(self, node: fx.Node, args: Sequence[Any]) -> Value | float:
        """A Python float that varies is a float64 scalar, which kernels get by value or compute."""
        name = getattr(node.target, "__name__", "").partition(".")[0]
        if name in ("_local_scalar_dense", "item") and args[0].rank == 0 and node.args[0].meta["val"].is_cpu:  # type: ignore[union-attr]
            return tensors.to(self._on_device(args[0]), torch.float64)
        if name == "sym_float":
            return args[0] if isinstance(args[0], Value) else tensors.full((), args[0], torch.float64)
        if name in _FLOAT_FUNCTIONS:
            return tensors.apply(_FLOAT_FUNCTIONS[name], *args, dtype=torch.float64)
        return float(node.meta["val"])

    def _computable(self, results: Sequence[Tensor], arguments: Any) -> bool:
        operands = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]
        dtypes = [x.dtype for x in results] + [x.dtype for x in operands]
        if not results or any(result.device != self.device or result.is_neg() for result in results):
            return False
        return all(dtype in ops.KERNEL_DTYPES for dtype in dtypes) and not any(x.type.host and x.rank for x in operands)

    def _on_device(self, argument: Any) -> Any:
        return ops.from_host(argument) if isinstance(argument, Value) and argument.type.host else argument

    def _through_table(self, node: fx.Node, name: str, args: Any, kwargs: Any) -> Any:
        example = node.meta["val"]
        types = tree_map(lambda leaf: self.type_of(leaf) if isinstance(leaf, Tensor) else None, example)
        if name.endswith(("::as_strided.default", "::as_strided_scatter.default")):
            lowered = self._as_strided(node, "scatter" in name)
        elif (lowering := lowering_for(name)) is None:
            return NotImplemented
        elif isinstance(types, TensorType) and product(types.shape) == 0:
            return tensors.full(types.shape, 0, types.dtype)
        else:
            if "dropout" in name:
                args = fx.node.map_arg(node.args, self._specialized)
            args, kwargs = tree_map(self._on_device, (args, kwargs))
            lowered = lowering(types, *args, **kwargs)

        def as_traced(value: Value, traced: TensorType) -> Value:
            return tensors.view(tensors.to(value, traced.dtype), traced.shape)

        if lowered is NotImplemented:
            return lowered
        return as_traced(lowered, types) if isinstance(lowered, Value) else list(map(as_traced, lowered, types))

    def _as_strided(self, node: fx.Node, writes: bool) -> Value:
        """These address the operand's storage, so they start from the tensor that fills it."""
        source, *rest = node.args
        assert isinstance(source, fx.Node)
        geometry: Any = fx.node.map_arg(rest[writes:], self.known.__getitem__)
        shape, strides = geometry[:2]
        offset = geometry[2] if len(geometry) > 2 else None
        root = storage_root(source)
        whole, layout = self.known[root], self.extents(root.meta["val"].stride())
        if not same_layout(whole.shape, layout, densely(whole.shape, layout)) or root.meta["val"].storage_offset() != 0:
            raise Unsupported("as_strided reads the storage of a tensor that has gaps")
        if offset is None:
            offset = self.extent(source.meta["val"].storage_offset())
        elif root.op == "placeholder":
            self.read_as_storage.append(root)
        flat = ops.reshape(ops.permute(whole, order=order_of(whole.shape, layout)), shape=[whole.numel])
        if not writes:
            return strided(flat, shape, strides, offset)
        flat = scattered(flat, self.known[rest[0]], [strided_positions(shape, strides, offset)], accumulate=False)  # type: ignore[index]
        own = source.meta["val"]
        return strided(flat, self.extents(own.shape), self.extents(own.stride()), self.extent(own.storage_offset()))

    def _specialized(self, node: fx.Node) -> Any:
        """For an argument that must be a Python float: this adds a guard on its value."""
        example = node.meta.get("val")
        return float(example) if isinstance(example, torch.SymFloat) else self.known[node]

    def _strides_for_torch(self, operand: fx.Node) -> Shape:
        """No kernel could copy a complex tensor, or one on the host, to another layout: it goes as it lies."""
        value = self.known[operand]
        if value.type.host or value.dtype not in ops.KERNEL_DTYPES:
            return own_strides(value)
        return self.dense_strides(operand.meta["val"])

    def _through_torch(self, node: fx.Node, name: str) -> Any:
        operands: dict[fx.Node, ops.Operand] = {}

        def template(argument: Any) -> Any:
            if isinstance(argument, fx.Node):
                if isinstance(argument.meta.get("val"), Tensor) and isinstance(self.known[argument], Value):
                    return operands.setdefault(argument, ops.Operand(len(operands)))
                return self._specialized(argument)
            if isinstance(argument, dict):
                raise Unsupported(f"{node.target} takes a dictionary of arguments")
            if isinstance(argument, list | tuple):
                return tuple(map(template, argument))
            return (
                ops.PlanDevice()
                if isinstance(argument, torch.device) and _same_device(argument, self.device)
                else argument
            )

        arguments, keywords = template(node.args), tuple((key, template(x)) for key, x in node.kwargs.items())
        example, target = node.meta.get("val"), node.target
        leaves = [leaf if isinstance(leaf, Tensor) else None for leaf in tree_leaves(example)]
        has_effect = example is None or node.meta.get("has_effect", False)
        seeded = torch.Tag.nondeterministic_seeded in getattr(target, "tags", ())
        shared = {storage_identity(operand.meta["val"]) for operand in operands}
        call = ops.call(
            *(self.known[operand] for operand in operands),
            target=name.replace("::", ".") if name else ops.Foreign(target),  # type: ignore[arg-type]
            arguments=arguments,
            keywords=keywords,
            results=tuple(None if leaf is None else self.type_of(leaf) for leaf in leaves)
            if example is not None
            else (),
            strides=tuple(() if leaf is None else self.dense_strides(leaf) for leaf in leaves),
            operand_strides=tuple(map(self._strides_for_torch, operands)),
            ordered=seeded or has_effect or not name or (is_collective(name) and "wait_tensor" not in name),
            label=self._label(node) if is_collective(name) and "wait_tensor" not in name else "",
            aliases=any(leaf is not None and storage_identity(leaf) in shared for leaf in leaves),
        )
        if has_effect:
            self.effects.append(call)
        numbers = iter(range(len(leaves)))

        def result(leaf: Any) -> Any:
            index = next(numbers)
            return (
                ops.item(call, index=index)
                if isinstance(leaf, Tensor)
                else self.extent(leaf)
                if isinstance(leaf, torch.SymInt)
                else leaf
            )

        return tree_map(result, example)


def _same_device(a: torch.device, b: torch.device) -> bool:
    return a.type == b.type and a.index in (None, b.index)


def storage_root(node: fx.Node) -> fx.Node:
    """The node that made the storage of which this one is a view."""
    identity, root = storage_identity(node.meta["val"]), node
    while node.all_input_nodes:
        node = node.all_input_nodes[0]
        example = node.meta.get("val")
        if isinstance(example, Tensor):
            if storage_identity(example) != identity:
                break
            root = node
    return root
