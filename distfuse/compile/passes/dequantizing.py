"""Spells `dequantize` in the ops that kernels are made of, once no rewrite needs to know it as a weight."""

from collections.abc import Mapping

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.ir import Graph, Value, rebuild
from distfuse.compile.layout import in_memory, views_of


def expand_dequantization(graph: Graph) -> Graph:
    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op != "dequantize":
            return None
        (codes, scales, table), count = (new[arg] for arg in value.args), value.numel

        def repeated(x: Value, times: int) -> Value:
            rows = ops.broadcast(x, shape=(x.numel, times), dims=[0])
            return tensors.view(tensors.narrow(tensors.view(rows, [rows.numel]), 0, 0, count), value.shape)

        if table.shape == (16,):
            half = tensors.to(tensors.view(ops.iota(size=count), value.shape), torch.int32)
            shift = tensors.mul(tensors.sub(1, tensors.apply("and", half, 1)), 4)
            pairs = tensors.to(repeated(codes, 2), torch.int32)
            codes = tensors.apply("and", tensors.apply("shift_right", pairs, shift), 15)
        levels = ops.gather(table, tensors.to(tensors.view(codes, value.shape), torch.int64))
        scales = scales if in_memory(views_of(scales)[0]) else ops.store(scales, strides=(1,))
        factors = repeated(scales, value.attrs["block"])
        return tensors.to(ops.pointwise("mul", levels, factors, exact=True), value.dtype)

    return rebuild(graph, replace)
