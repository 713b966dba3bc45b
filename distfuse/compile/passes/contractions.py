"""A sum of matrix products is one product, over the batch and the inner dimension together."""

from collections.abc import Mapping

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import hint, product
from distfuse.compile.ir import Graph, Value, rebuild


def merge_contractions(graph: Graph, notes: list[str]) -> Graph:
    """Runs before `simplify`, which turns a product over one element into a multiplication."""
    users = graph.users()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op != "reduce" or value.attrs["how"] != "sum":
            return None
        terms, chain = value.args[0], [value.args[0]]
        while chain[-1].op in ("cast", "reshape"):
            chain.append(chain[-1].args[0])
        if (source := chain[-1]).op != "matmul" or source.rank != 3 or terms.shape[-2:] != source.shape[1:]:
            return None
        batch, summed = terms.shape[:-2], [dim for dim in value.attrs["dims"] if dim < terms.rank - 2]
        (m, k), n = source.args[0].shape[1:], source.shape[2]
        count = product(batch[dim] for dim in summed)
        if hint(count) < 2:
            return None
        if reason := _obstacle(chain, users):
            notes.append(f"products that are summed stay apart, as {reason} ({value.origin})")
            return None
        kept = [dim for dim in range(len(batch)) if dim not in summed]
        lead = [product(batch[dim] for dim in kept)] * bool(kept)
        # The whole sum can overflow float16 where no term does.
        dtype = value.dtype if source.dtype == torch.float16 else source.dtype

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


def _obstacle(chain: list[Value], users: Mapping[Value, list[Value]]) -> str | None:
    """`chain` leads from the terms back to the batched product."""
    source = chain[-1]
    (m, k), n = source.args[0].shape[1:], source.shape[2]
    if any(len(users[link]) > 1 for link in chain):
        return "they are used elsewhere too"
    if any(link.op == "cast" and not _widens(link.args[0].dtype, link.dtype) for link in chain):
        return "each is first cast to a dtype that may change it"
    if source.dtype == torch.float16 and k != 1:
        return "their sum could overflow float16"
    # The operands may have to be copied: that must cost less than writing the terms and reading them back.
    return "their operands are larger than they are" if hint(k * (m + n)) > 2 * hint(m * n) else None


def _widens(narrow: torch.dtype, wide: torch.dtype) -> bool:
    return narrow.is_floating_point and wide.is_floating_point and narrow.itemsize < wide.itemsize
