"""A sum of matrix products is one product, over the batch and the inner dimension together."""

from collections.abc import Mapping

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import hint, product
from distfuse.compile.ir import Graph, Value, rebuild


def merge_contractions(graph: Graph) -> Graph:
    """Runs before `simplify`, which turns a product over one element into a multiplication."""
    users = graph.users()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op != "reduce" or value.attrs["how"] != "sum":
            return None
        terms = source = value.args[0]
        while source.op in ("cast", "reshape") and len(users[source]) == 1:
            # A narrowing cast rounds each term, which one product would not.
            if source.dtype.itemsize < source.args[0].dtype.itemsize or not source.dtype.is_floating_point:
                return None
            source = source.args[0]
        if source.op != "matmul" or source.rank != 3 or len(users[source]) > 1 or terms.shape[-2:] != source.shape[1:]:
            return None
        batch, summed = terms.shape[:-2], [dim for dim in value.attrs["dims"] if dim < terms.rank - 2]
        (m, k), n = source.args[0].shape[1:], source.shape[2]
        count = product(batch[dim] for dim in summed)
        # The operands may have to be copied: that must cost less than writing the terms and reading them back.
        if hint(count) < 2 or hint(k * (m + n)) > 2 * hint(m * n):
            return None
        kept = [dim for dim in range(len(batch)) if dim not in summed]
        lead = [product(batch[dim] for dim in kept)] * bool(kept)
        # The whole sum can overflow float16 where no term does.
        dtype = value.dtype if source.dtype == torch.float16 else source.dtype
        if dtype != source.dtype and k != 1:
            return None

        def stacked(x: Value) -> Value:
            """[..., k, size] with the summed dimensions joined to k."""
            x = tensors.view(tensors.to(x, dtype), (*batch, *x.shape[1:]))
            x = ops.permute(x, order=[*kept, *summed, x.rank - 2, x.rank - 1])
            return ops.reshape(x, shape=(*lead, count * k, x.shape[-1]))

        a, b = (new[operand] for operand in source.args)
        total = tensors.to(ops.matmul(tensors.transpose(stacked(tensors.transpose(a))), stacked(b)), value.dtype)
        total = tensors.view(total, (*(batch[dim] for dim in kept), m, n))
        return tensors.reduce(total, "sum", [dim - terms.rank for dim in value.attrs["dims"] if dim not in summed])

    return rebuild(graph, replace)
