"""Dynamo passes a Python float that varies as a tensor, and reads it with `.item()`. We trace it as the float."""

import copy
from typing import Any

import torch
from torch import fx


def unwrap_floats(module: fx.GraphModule) -> list[Any]:
    """Drop those reads from the graph and from its subgraphs, and give each argument's example."""
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    floats: dict[int, torch.SymFloat] = {}
    _drop_reads(module, set(map(id, examples)), floats)
    return [floats.get(id(example), example) for example in examples]


def fixed(number: Any) -> Any:
    """The present value of a node that is a Python number, on which Dynamo then guards. Anything else as it is."""
    example = number.meta.get("example_value") if isinstance(number, fx.Node) else None
    known = isinstance(example, torch.SymFloat | torch.SymInt) and example.node.hint is not None
    return float(example) if known or isinstance(example, int | float) else number  # type: ignore[arg-type]


def _drop_reads(module: fx.GraphModule, arguments: set[int], floats: dict[int, torch.SymFloat]) -> None:
    for node in module.graph.find_nodes(op="call_method", target="item"):
        source, number = node.args[0], node.meta.get("example_value")
        wrapper = id(source.meta.get("example_value"))
        if isinstance(number, torch.SymFloat) and number.node.hint is not None and wrapper in arguments:
            floats[wrapper] = number
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)
    for name, child in list(module.named_children()):
        if isinstance(child, fx.GraphModule):
            own = fx.GraphModule(child, copy.deepcopy(child.graph))  # The original stays fit to run eagerly.
            _drop_reads(own, arguments, floats)
            own.recompile()
            setattr(module, name, own)
