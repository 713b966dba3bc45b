"""Which values a graph derives from its weights alone, and so could compute again at any time."""

from distfuse.compile.ir import Graph, Value


def is_weight(value: Value) -> bool:
    """What is dequantized counts as one, though a library may keep its scales in plain tensors."""
    if value.op in ("pack", "cat"):
        return all(map(is_weight, value.args))
    return value.op == "dequantize" or value.attrs.get("role") in ("weight", "parameter")


def from_weights(graph: Graph) -> set[Value]:
    """Constants and given scalars may have a part in them."""
    found = set[Value]()
    for value in graph.values:
        if value.op == "input":
            derived = (value.attrs["role"], value.rank) == ("data", 0)
        else:
            derived = found.issuperset(value.args) and not value.attrs.get("ordered")
        found.update([value] * (derived or is_weight(value)))
    return found
