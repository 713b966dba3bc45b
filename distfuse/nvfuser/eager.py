"""Ops as calls to torch: for dtypes that kernels lack, and for the unfused run that `validate` compares with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile import ops
from distfuse.compile.evaluator import meaning
from distfuse.compile.ir import Graph, Value, rebuild
from distfuse.compile.layout import own_strides
from distfuse.compile.tensors import dense_strides


def evaluate(op: str, dtype: torch.dtype, device: Any, attrs: Sequence[Sequence[Any]], *operands: Any) -> Tensor:
    """One op of the IR, rounded to its dtype."""
    if op == "from_host":  # Its operand may be a Python number.
        return torch.full((), operands[0], dtype=dtype, device=device)
    return meaning(op, operands, {name: attr for name, attr in attrs}, device).to(dtype, copy=op == "store")


_EVALUATE = ops.Foreign(evaluate)


def _as_call(value: Value, operands: Sequence[Value], layouts: Sequence[Any]) -> Value:
    templates = (value.op, value.dtype, ops.PlanDevice(), tuple(value.attrs.items()))
    call = ops.call(
        *operands,
        target=_EVALUATE,
        arguments=(*templates, *map(ops.Operand, range(len(operands)))),
        results=value.types,
        strides=(value.attrs.get("strides", dense_strides(value.shape)),),
        operand_strides=tuple(layouts),
        ordered=value.op == "store",  # Two outputs must not be merged into one tensor.
        aliases=value.op != "store",
    )
    return ops.item(call, index=0)


def _lacks_kernel(value: Value) -> bool:
    return any(t and t.dtype not in ops.KERNEL_DTYPES for t in value.types)


def through_torch(graph: Graph, everything: bool = False) -> Graph:
    def layout(x: Value) -> Any:
        return own_strides(x) if x.op in ("input", "item") else dense_strides(x.shape)

    def copied(x: Value, strides: Any) -> Value:
        """The scheduler would lay it out anew with a kernel."""
        if not _lacks_kernel(x) or layout(x) == strides:
            return x
        return _as_call(ops.store(x, strides=strides), [x], [layout(x)])

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        operands = [new[arg] for arg in value.args]
        if value.op == "call":
            return ops.call(*map(copied, operands, value.attrs["operand_strides"]), **value.attrs)
        if value.op == "item" or "operand_strides" in value.attrs:
            return None
        if everything or any(map(_lacks_kernel, (value, *operands))):
            return _as_call(value, operands, list(map(layout, operands)))
        return None

    return rebuild(graph, replace) if everything or any(map(_lacks_kernel, graph.values)) else graph


def number_of(value: Value) -> Any:
    """For a scalar that is computed from constants."""

    def tensor(value: Value) -> Any:
        if value.op == "item":
            call = value.args[0]
            return getattr(torch.ops.aten, call.attrs["target"].split(".")[1])(*map(tensor, call.args))
        return evaluate(value.op, value.dtype, "cpu", list(value.attrs.items()), *map(tensor, value.args))

    return tensor(value).item()
