"""Save or recompute: a minimum cut splits the joint graph into forward and backward."""

import dataclasses
import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations

from distfuse.compile import ops, tensors
from distfuse.compile.ir import FP8, Graph, Origin, Value, ancestors, rebuild, with_args
from distfuse.compile.layout import densely, in_memory, natural_strides, own_strides, views_of
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.schedule.stores import decide_stores
from distfuse.compile.weights import from_weights

CHECKPOINTED = 1000  # How much dearer it is to save what the user asked to have recomputed.


@dataclass(frozen=True)
class Split:
    """Backward's inputs are `saved_inputs` of forward's inputs, then forward's last `saved` outputs, then tangents."""

    forward: Graph
    backward: Graph
    saved_inputs: tuple[int, ...]
    saved: int


class Saving(enum.Enum):
    """What a graph saves for its backward pass."""

    ALL = "what is dear to recompute"
    ATTENTION = "its inputs, and attention's results, whose cost grows with the square of the length"
    INPUTS = "its inputs, and its collectives' results, as other ranks may save in other ways"
    ONLY_INPUTS = "its inputs, as all ranks do, so that its collectives can run again"
    CHUNKED_ATTENTION = "as ATTENTION, and its widest stretch runs in chunks of tokens"
    CHUNKED_INPUTS = "as INPUTS, and its widest stretch runs in chunks of tokens"

    @property
    def chunks(self) -> bool:
        return self in (Saving.CHUNKED_ATTENTION, Saving.CHUNKED_INPUTS)


def checkpointed(joint: Graph, saving: Saving) -> Graph:
    """The same graph, as if one checkpoint were around all of it, unless it saves all."""
    keeps_attention = saving in (Saving.ATTENTION, Saving.CHUNKED_ATTENTION)

    def marked(value: Value, new: Mapping[Value, Value]) -> Value:
        kept = keeps_attention and value.op in ("attention", "modified_attention")
        repeats = saving is Saving.ONLY_INPUTS and value.is_collective
        origin = dataclasses.replace(value.origin or Origin(), checkpoint=1, kept=kept, repeats=repeats)
        return Value(value.op, tuple(new[arg] for arg in value.args), value.attrs, value.types, origin)

    return joint if saving is Saving.ALL else rebuild(joint, marked)


def partition(joint: Graph, results: int, mutated: Sequence[int]) -> Split:
    """The first `results` outputs are forward's, and the rest gradients. `mutated` inputs change after forward."""
    primals = [value for value in joint.inputs if value.attrs["role"] != "tangent"]
    tangents = [value for value in joint.inputs if value.attrs["role"] == "tangent"]
    outputs, gradients = joint.outputs[:results], joint.outputs[results:]
    saved = _cut(joint, outputs, gradients)

    natural, users, in_forward = natural_strides(joint), joint.users(), ancestors(outputs)
    kept = [value for value in saved if value.op == "input" and primals.index(value) not in mutated]
    returned = {output.args[0]: output for output in outputs if output.op == "store"}

    def memory_for(value: Value) -> Value:
        # The caller may write to a result, unless eager PyTorch too would have needed it for the gradient.
        if value in returned and any(user not in in_forward for user in users[value]):
            return returned[value]
        if in_memory(value) and value.op != "input":
            return value
        return ops.store(value, strides=densely(value.shape, natural[value]))

    buffers = {value: memory_for(value) for value in saved if value not in kept}
    stand_ins = {value: value for value in kept}
    stand_ins |= {value: ops.input_(value.type, own_strides(buffer)) for value, buffer in buffers.items()}
    return Split(
        Graph.of(primals, [*outputs, *buffers.values()], joint.symbols),
        _backward(joint, stand_ins | {tangent: tangent for tangent in tangents}, gradients, in_forward),
        tuple(map(primals.index, kept)),
        len(buffers),
    )


def _backward(
    joint: Graph, given: Mapping[Value, Value], gradients: Sequence[Value], in_forward: Mapping[Value, None]
) -> Graph:
    """Recomputed values come as late as they can, so that they hold memory briefly."""
    new, needed = dict(given), ancestors(gradients, given)
    for value in joint.values:
        if value in needed and (value not in in_forward or value in gradients):
            for missing in sorted((v for v in ancestors([value], new) if v not in new), key=lambda v: v.serial):
                new[missing] = with_args(missing, [new[arg] for arg in missing.args])
    return Graph.of(given.values(), (new[gradient] for gradient in gradients), joint.symbols)


def _cut(joint: Graph, outputs: Sequence[Value], gradients: Sequence[Value]) -> list[Value]:
    import networkx  # Slow to import, and not needed when plans are cached.

    in_forward, in_backward, users = ancestors(outputs), ancestors(gradients), joint.users()
    in_forward.update({value: None for value in joint.inputs if value.attrs["role"] != "tangent"})
    # The forward pass makes every result of its calls, used there or not.
    in_forward.update({value: None for value in joint.values if value.op == "item" and value.args[0] in in_forward})
    shared = [value for value in joint.values if value in in_forward and value in in_backward]
    number = {value: 2 * position for position, value in enumerate(shared)}
    written = decide_stores(Graph.of(joint.inputs, outputs)).stored
    read_from_memory = {
        views_of(x)[0] for user in joint.values if user not in in_forward for x in _memory_operands(user)
    }
    second_copies = _second_copies(joint)

    # Value n is the edge from n to n + 1: cutting it saves the value. An edge without a capacity cannot be cut.
    source, sink = -1, -2
    network = networkx.DiGraph()
    network.add_nodes_from([source, sink])
    for value, n in number.items():
        checkpointed = _is_checkpointed(value, users[value], in_forward)
        network.add_edge(n, n + 1, **_saving_cost(value, in_memory(value) or value in written, checkpointed))
        network.add_edge(source, n, **_recomputing_cost(value, value in read_from_memory, value in second_copies))
        network.add_edges_from((number[arg] + 1, n) for arg in value.args)
        if value in gradients or any(user not in in_forward for user in users[value]):
            network.add_edge(n + 1, sink)
    _, (before, _) = networkx.minimum_cut(network, source, sink)
    cut = [value for value, n in number.items() if n in before and n + 1 not in before]
    needed = ancestors(gradients, cut)
    return [value for value in cut if value in needed]


def _memory_operands(value: Value) -> Sequence[Value]:
    if value.op == "partial_matmul":
        return [value.args[1 - value.attrs["tiled"]]]
    return value.args if kind_of(value) is Kind.LIBRARY or value.op == "thin_matmul" else ()


def _is_checkpointed(value: Value, users: Sequence[Value], in_forward: Mapping[Value, None]) -> bool:
    """A checkpointed call's results are not: they are what the next one starts from."""
    number = value.origin.checkpoint if value.origin else 0
    return bool(number) and all(u.origin and u.origin.checkpoint == number for u in users if u in in_forward)


def _saving_cost(value: Value, written: bool, checkpointed: bool) -> dict[str, int]:
    """Bytes held, twice over if they must be written just for this."""
    if "operand_strides" in value.attrs or value.op in ("pack", "partial_matmul"):
        return {}
    if value.op == "input":
        return {"capacity": 64 * value.nbytes if value.attrs["role"] == "data" else 0}
    return {"capacity": 64 * (value.nbytes + 64) * (1 if written else 2) * (CHECKPOINTED if checkpointed else 1)}


def _second_copies(joint: Graph) -> set[Value]:
    """Casting or dequantizing a weight again costs less than holding it in two forms. An adapter's is too small."""
    weights, found = from_weights(joint), set[Value]()
    for value in joint.values:
        if value in weights and kind_of(value) in (Kind.INLINE, Kind.VIEW):
            converted = value.op == "dequantize" or value.dtype == FP8 or not found.isdisjoint(value.args)
            found.update([value] * (converted or value.nbytes > 2**20))
        elif value in weights and value.attrs.get("aliases"):
            found.add(value)
    return found


def _recomputing_cost(value: Value, read_from_memory: bool, is_second_copy: bool) -> dict[str, int]:
    if is_second_copy or kind_of(value) is Kind.VIEW or value.op in ("pack", "constant", "iota", "item"):
        return {"capacity": 0}
    if kind_of(value) is Kind.INLINE:
        return {"capacity": value.nbytes * (80 if read_from_memory and not _repeats_rows(value) else 1)}
    once = value.attrs.get("ordered") and not (value.origin and value.origin.repeats)
    asked = value.origin is not None and value.origin.checkpoint and not (value.origin.kept or once)
    return {"capacity": 64 * value.nbytes} if asked and value.op != "input" else {}


def _repeats_rows(value: Value) -> bool:
    """As where each token goes to several experts. Holding it once is worth gathering it again."""
    if value.op == "where":
        return any(_repeats_rows(x) and views_of(y)[0].op == "constant" for x, y in permutations(value.args[1:]))
    return value.op == "gather" and value.rank == value.args[0].rank == 2 and value.nbytes >= 2 * value.args[0].nbytes


def without_tangents(backward: Graph, absent: Sequence[int]) -> tuple[Graph, list[bool]]:
    """Backward when these inputs, which are tangents, never came; and which gradients it still has.

    As in eager PyTorch, what is reached by no tangent is not computed, and is None rather than zero.
    """
    dead = {backward.inputs[position] for position in absent}
    live = {value for value in backward.inputs if value.attrs["role"] == "tangent"} - dead
    for value in backward.values:
        if live.intersection(value.args):
            live.add(value)
        elif dead.intersection(value.args):
            dead.add(value)

    def replace(value: Value, new: Mapping[Value, Value]) -> Value | None:
        if value not in live:
            return None
        return with_args(value, [tensors.full(x.shape, 0, x.dtype) if x in dead else new[x] for x in value.args])

    pruned, present = rebuild(backward, replace), [output not in dead for output in backward.outputs]
    outputs = [output for output, has in zip(pruned.outputs, present) if has]
    return Graph.of([value for value in pruned.inputs if value not in dead], outputs, pruned.symbols), present
