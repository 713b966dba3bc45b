"""The bookkeeping before the experts, in fewer launches: sorting the tokens' choices, and counting them."""

from collections.abc import Mapping

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.ir import Graph, TensorType, Value, rebuild
from distfuse.compile.passes.tokenwise import call_behind

MOST_GROUPS = 1024
_NARROW = (torch.uint8, torch.int8, torch.int16, torch.int32)


def narrow_sorts(graph: Graph) -> Graph:
    """A radix sort makes one pass for each byte of its keys, so integers are sorted before they are widened."""
    calls = (x for x in graph.values if x.attrs.get("target") == "aten.sort.default")
    dtypes, sorts = {x: dtype for x in calls if (dtype := _narrow(x.args[0]))}, dict[Value, list[Value]]()

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value.op != "item" or (sort := value.args[0]) not in dtypes:
            return None
        if sort not in sorts:
            keys, options = tensors.to(new[sort.args[0]], dtypes[sort]), sort.attrs["arguments"][1:]
            results = [keys.type, TensorType(keys.shape, torch.int64)]
            sorts[sort] = tensors.call(sort.attrs["target"], [keys, *options], results, sort.attrs["keywords"])
        return tensors.to(sorts[sort][value.attrs["index"]], value.dtype)

    return rebuild(graph, replace) if dtypes else graph


def _narrow(keys: Value) -> torch.dtype | None:
    source = keys
    while source.op in ("reshape", "store"):
        source = source.args[0]
    widened = source.op == "cast" and keys.dtype == torch.int64 and source.args[0].dtype in _NARROW
    return source.args[0].dtype if widened else None


def count_by_comparing(graph: Graph) -> Graph:
    """Where each group ends is how many keys are at most its number: one fusion, for a histogram and a scan."""

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        total = call_behind(value, "cumsum") if value.op == "item" and value.rank == 1 else None
        counts = call_behind(total.args[0], "histc") if total and value.dtype in ops.KERNEL_DTYPES else None
        if not counts or not isinstance(groups := value.shape[0], int) or not 1 < groups <= MOST_GROUPS:
            return None
        keys = counts.args[0]
        source = keys.args[0] if keys.op == "cast" and keys.dtype == torch.float32 else keys  # A CPU counts floats.
        if counts.attrs["arguments"][1:] != (groups, 0, groups - 1) or keys.rank != 1 or source.dtype.is_floating_point:
            return None
        shape = groups, *keys.shape
        each = ops.broadcast(tensors.to(new[source], torch.int64), shape=shape, dims=[1])
        at_most = tensors.apply("le", each, tensors.positions(shape, 0))
        counted = tensors.apply("and", at_most, tensors.apply("ge", each, 0))
        return tensors.to(tensors.reduce(tensors.to(counted, torch.int32), "sum", [1]), value.dtype)

    return rebuild(graph, replace) if any("histc" in str(x.attrs.get("target")) for x in graph.values) else graph
