"""Reading and editing Dynamo's graphs, where one op has many spellings."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from distfuse.internals.capture_api import is_transformed, schemas_of
from distfuse.internals.torch_api import storage_identity, tree_leaves

_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "mm": "matmul", "bmm": "matmul"}
_REPLACED = "distfuse_replaced"  # Marks the nodes that rewrites make, with whether they write in place.
_ALIASES = {"axis": "dim", "x": "input", "a": "input"}  # torch takes NumPy's keywords too.
_UPDATES = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor", "lshift", "rshift")
_WRITERS = frozenset(["setitem", *(f"i{name}" for name in _UPDATES)])
_OPERATORS = (*_UPDATES, *(f"r{name}" for name in _UPDATES), "eq", "ne", "lt", "le", "gt", "ge", "invert", "neg")
# These end in an underscore, and write nothing.
_READERS = frozenset(["and_", "or_", "not_", "is_", "__getitem__", *(f"__{name}__" for name in _OPERATORS)])
# Elsewhere, a function may have a familiar name and another meaning.
_HOMES = ("torch", "torch.functional", "torch.nn.functional", "torch._C._nn", "torch._ops.aten", "_operator")
CASTS = ("to", "float", "half", "bfloat16", "type_as", "type")


def name_of(node: Any) -> str:
    """One name for a function of torch or Python and the method that does the same; empty for anything else.

    A function from outside torch's core has its module before its name, as in "my_ops.rotate".
    """
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    home = "torch" if node.op == "call_method" else getattr(node.target, "__module__", None) or ""
    if home.partition(".")[0] not in ("torch", "_operator"):
        return ""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return _SYNONYMS.get(name, name) if home in _HOMES else f"{home.rpartition('.')[2]}.{name}"


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def bound(node: fx.Node, *names: str, **defaults: Any) -> dict[str, Any]:
    """The arguments by name. `names` and then `defaults` are the parameters in order."""
    keywords = {_ALIASES.get(key, key): argument for key, argument in node.kwargs.items()}
    return {**defaults, **dict(zip([*names, *defaults], node.args)), **keywords}


def is_plain(*tensors: Tensor) -> bool:
    """Whether none is a DTensor, or followed by `vmap`, `grad` or the like, for which our ops have no rules."""
    return not any(type(x).__name__ == "DTensor" or is_transformed(x) for x in tensors)


def is_float_cast(node: Any) -> bool:
    if name_of(node) not in CASTS or not node.args:
        return False
    before, after = example(node.args[0]), example(node)
    return (
        isinstance(before, Tensor)
        and isinstance(after, Tensor)
        and before.is_floating_point()
        and after.is_floating_point()
        and before.device == after.device
    )


def swaps_last_two(node: fx.Node) -> bool:
    if name_of(node) != "transpose":
        return node.target is getattr and node.args[1] == "mT"
    rank = example(node).dim()
    return {dim % rank for dim in node.args[1:] if isinstance(dim, int)} == {rank - 2, rank - 1}


def _written_by(node: fx.Node) -> list[Any]:
    """The arguments that a node may write to."""
    name, given = name_of(node), dict(node.kwargs)
    if name and inspect.isfunction(node.target):
        given |= zip(inspect.signature(node.target).parameters, node.args)
    everything = [*node.args, *node.kwargs.values()]
    if (
        (name.endswith("_") and name not in _READERS)
        or name in _WRITERS
        or given.get("inplace")
        or node.meta.get(_REPLACED)
    ):
        written = list(node.args[:1]) or everything
    elif given.get("max_norm") is not None or name.endswith(("batch_norm", "instance_norm")):
        written = everything  # A table's rows, or running statistics.
    else:
        schemas = [schema for schema in schemas_of(node.target) if "out" not in schema.overload_name]
        written = everything if any(schema.is_mutable for schema in schemas) else []
    outs = {"out", *(x.name for schema in schemas_of(node.target) for x in schema.arguments if x.is_out)}
    return [x for x in tree_leaves((written, [given.get(out) for out in outs])) if isinstance(x, fx.Node)]


def is_ever_written(nodes: Sequence[fx.Node]) -> bool:
    """Whether anything in the graph writes to the memory of one of these."""

    def memories(some: Iterable[Any]) -> set[int]:
        return {storage_identity(example(x)) for x in some if isinstance(example(x), Tensor)}

    return bool(memories(nodes) & memories(x for node in nodes[0].graph.nodes for x in _written_by(node)))


def reads_only_sizes(node: fx.Node) -> bool:
    return name_of(node) in ("size", "dim", "numel") or (node.target is getattr and node.args[1] in ("shape", "ndim"))


def is_used_elsewhere(chain: Sequence[fx.Node], user: fx.Node) -> bool:
    """Reading a size does not count: what is computed only for that is dropped after tracing."""
    users = (other for node in chain for other in node.users)
    return any(other is not user and other not in chain and not reads_only_sizes(other) for other in users)


def _switches_mode(name: str) -> bool:
    """Gradients, autocast, and the levels of `torch.func` and of forward-mode autodiff."""
    return any(word in name for word in ("set_", "_enter", "enter_", "_exit", "exit_", "_nesting"))


def is_pure_between(first: fx.Node, last: fx.Node, ignored: Sequence[fx.Node] = ()) -> bool:
    """Whether nothing from one node up to another writes in place or switches a mode, so that work may move down."""
    node = first
    while node is not last:
        name = name_of(node)
        known = name or node.op in ("placeholder", "get_attr") or node.target is getattr or _REPLACED in node.meta
        if node not in ignored and (_written_by(node) or not known or _switches_mode(name)):
            return False
        node = node.next
    return True


def is_pure_but_for_autocast(first: fx.Node, last: fx.Node, ignored: Sequence[fx.Node] = ()) -> bool:
    """For a rewrite that takes its dtypes from the examples, in which all that autocast decides shows."""
    switches = [x for x in last.graph.nodes if name_of(x).endswith(("_enter_autocast", "_exit_autocast"))]
    return is_pure_between(first, last, [*ignored, *switches])


def replace(
    node: fx.Node,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    absorbed: Sequence[fx.Node] = (),
    writes: bool = False,
) -> None:
    """Make `node` a call of `function`, and drop the `absorbed` nodes (listed last first) that then have no user.

    `writes` says that the function writes to its first argument.
    """
    node.op, node.target, node.args, node.kwargs = "call_function", function, tuple(arguments), {}
    node.meta[_REPLACED] = writes
    for old in absorbed:
        if not old.users:
            node.graph.erase_node(old)
