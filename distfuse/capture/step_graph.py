"""The graph of a whole step, in which blocks are opaque calls, and its cutting into the parts that are compiled.

    embedding, mask, rotation | invoke(block) | invoke(block) | ... | norm | head and loss

What the caller may never read stays out of those parts: the logits, which are lazy, and the key-value cache.
So do the head and its loss if ranks share them.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from distfuse.capture.patterns.matching import CASTS, example, name_of
from distfuse.internals import dynamo_api
from distfuse.internals.torch_api import version_of

WRITES = "the code around its blocks writes in place to a weight, an argument or a block's tensor"
_LOSSES = ("cross_entropy", "nll_loss")
_REPEATABLE = (*CASTS, "add", "mul", "div", "tanh", "getitem", "view", "reshape", "contiguous")


class Declined(BaseException):
    """The step runs block by block, for this reason. No `Exception`, which a model's own code might catch."""

    lasting = True


@torch.compiler.allow_in_graph
def invoke(token: Tensor, args: Any, kwargs: Any, recompute: bool, cached: bool) -> tuple[Tensor, ...]:
    """Stands for a call of the block that `token` names. That must give a tensor like its first argument.

    If `cached`, it also gives keys and values. Only their length is right here, as only torch's own ops get them.
    """
    hidden = args[0]
    result = hidden.new_empty(hidden.shape).requires_grad_(torch.is_grad_enabled()).clone()
    return result, *(result.new_empty(result.shape[0], 1, result.shape[1], 1) for _ in range(2 * cached))


@torch.compiler.allow_in_graph
def head(token: Tensor, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, shared_classes: int) -> Tensor:
    """Stands for the output layer that `token` names. Without a weight, `hidden` are its logits already.

    If ranks share the work of its loss, which only lazy logits know how to do, it has `shared_classes` for a weight.
    """
    weight = hidden.new_empty(shared_classes, hidden.shape[-1]) if shared_classes else weight
    return hidden.clone() if weight is None else F.linear(hidden, weight, bias)


def _lazy_head(token: Any, hidden: Tensor, *_details: Any, scored: bool) -> Tensor:
    return token.owner().lazy_logits(hidden, scored)


@dataclass(frozen=True)
class Part:
    """The code between two blocks. Its placeholders stand for `inputs` of the captured graph."""

    module: fx.GraphModule
    inputs: Sequence[fx.Node]
    before_the_blocks: bool


@dataclass(frozen=True)
class Invoke:
    """A call of the block whose token is the argument at `token`. If it `is_read`, not only blocks get its result."""

    token: int
    recompute: bool
    cached: bool
    is_read: bool


@dataclass(frozen=True)
class StepGraph:
    """`body(run, *arguments)` calls `run(number, ...)` for each of `pieces` in turn, and `finish` makes the outputs.

    `shared_loss` takes the arguments and then the body's results, and gives further results, if ranks share a head.
    `finish` takes the arguments and all results. `first_use` has the piece that first reads each argument.
    `source` is the graph that was cut, and `results` are its nodes for all results.
    """

    body: fx.GraphModule
    shared_loss: fx.GraphModule
    finish: fx.GraphModule
    pieces: Sequence[Part | Invoke]
    first_use: dict[int, int]
    source: fx.GraphModule
    results: Sequence[fx.Node]

    def with_shared_loss(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        return [*results, *self.shared_loss.forward(*args, *results)]

    def cut_before_last_piece(self) -> tuple[fx.GraphModule, fx.GraphModule]:
        """The body in two. The second half takes the body's own arguments, and then the results of the first."""
        graph = self.body.graph
        given, code = graph.find_nodes(op="placeholder"), [x for x in graph.nodes if x.op.startswith("call_")]
        cut = code.index(graph.find_nodes(op="call_function", target=operator.call)[-1])
        results: Any = graph.output_node().args[0]
        back, crossing = extract(self.body, code[cut:], results, list(given))
        return extract(self.body, code[:cut], crossing[len(given) :], list(given))[0], back


def split(captured: fx.GraphModule) -> StepGraph:
    module = _with_checkpoints_inlined(captured)
    graph = module.graph
    arguments = list(graph.find_nodes(op="placeholder"))
    if not graph.find_nodes(op="call_function", target=invoke):
        raise Declined("it calls none of its blocks")
    lazy, late = _lazy_nodes(graph)
    returned: Any = graph.output_node().args[0]
    opaque = {node for node in graph.nodes if node.target in (invoke, head)}
    _refuse_switched_modes(graph, opaque | (late & lazy))
    inner = ancestors(source for node in opaque for source in node.all_input_nodes) & set(returned)
    if torch.is_grad_enabled() and any(x.op != "placeholder" and _is_float(x) for x in inner):
        raise Declined("it returns hidden states, whose gradients a CUDA graph would hide")
    last = [x for x in graph.nodes if x in late]
    read = extract(module, last, returned, arguments)[1][len(arguments) :]
    needed = ancestors(read)
    _refuse_what_cannot_wait(late, needed)
    code = [x for x in graph.nodes if x.op.startswith("call_") and (x in needed or x not in lazy | late)]
    code, tail = _cut_at_shared_head(code)
    losses, others = [x for x in read if x in tail], [x for x in read if x not in tail]
    shared_loss, given = _on_lazy_logits(module, tail, losses, [*arguments, *others], scored=False)
    results, scored = given[len(arguments) :], any(name_of(x) in _LOSSES for x in graph.nodes)
    finish = _on_lazy_logits(module, last, returned, [*given, *losses], scored)[0]
    body, pieces, first_use = _body(module, code, results)
    return StepGraph(body, shared_loss, finish, pieces, first_use, module, [*results, *losses])


def _cut_at_shared_head(code: list[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The code that needs no such head, and the rest."""
    tail = set[fx.Node]()
    for node in code:
        if tail and (node.target is invoke or writes(node)):
            raise Declined("it calls a block, or writes in place, after a head that ranks share")
        if (node.target is head and node.args[4]) or _reads(node, tail):
            tail.add(node)
    return [x for x in code if x not in tail], [x for x in code if x in tail]


def _on_lazy_logits(
    module: fx.GraphModule, nodes: list[fx.Node], outputs: Sequence[Any], first: list[fx.Node], scored: bool
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """As `extract`, for code that runs as it is."""
    function, inputs = extract(module, nodes, outputs, first)
    for node in function.graph.find_nodes(op="call_function", target=head):
        node.target, node.kwargs = _lazy_head, {"scored": scored}
    function.recompile()
    return function, inputs


def _body(
    module: fx.GraphModule, code: list[fx.Node], results: list[fx.Node]
) -> tuple[fx.GraphModule, list[Part | Invoke], dict[int, int]]:
    arguments = list(module.graph.find_nodes(op="placeholder"))
    body, pieces, first_use = fx.Graph(), list[Part | Invoke](), dict[int, int]()
    run = body.placeholder("run")
    known = {node: body.placeholder(node.name) for node in arguments}

    def call(piece: Part | Invoke, *args: Any) -> fx.Node:
        fx.map_arg(args, lambda x: x.op == "placeholder" and first_use.setdefault(arguments.index(x), len(pieces)))
        pieces.append(piece)
        return body.call_function(operator.call, (run, len(pieces) - 1, *fx.map_arg(args, known.__getitem__)))

    sizes = [node for node in arguments if isinstance(example(node), torch.SymInt)]
    for compiled, nodes in _stretches(code, results):
        if compiled:
            elsewhere = set(code) - set(nodes)
            outputs = [x for x in nodes if x in results or not elsewhere.isdisjoint(x.users)]
            part = _part(module, nodes, outputs, sizes, not pieces)
            made = call(part, *part.inputs)
            known |= {node: body.call_function(operator.getitem, (made, n)) for n, node in enumerate(outputs)}
        for node in () if compiled else nodes:
            if node.target is invoke:
                token, args, kwargs, recompute, cached = node.args
                readers = (user for x in node.users if x.args[1] == 0 for user in x.users)
                read = any(user.target is not invoke for user in readers)
                known[node] = call(Invoke(arguments.index(token), recompute, cached, read), args, kwargs)  # type: ignore[arg-type]
            elif writes(node):
                raise Declined(WRITES)
            else:
                known[node] = body.node_copy(node, known.__getitem__)
    body.output([known[node] for node in results])
    for node, copy in known.items():
        copy.meta["example_value"] = example(node)
    return fx.GraphModule(torch.nn.Module(), body), pieces, first_use


def _with_checkpoints_inlined(captured: fx.GraphModule) -> fx.GraphModule:
    """A copy in which a checkpoint around one block is that block's flag."""
    graph, known = fx.Graph(), dict[fx.Node, Any]()
    for node in captured.graph.nodes:
        inner = [getattr(captured, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr"]
        if node.target is operator.getitem and type(known.get(node.args[0])) is tuple:
            known[node] = known[node.args[0]][node.args[1]]
        elif not any(map(_invokes, inner)):
            known[node] = graph.node_copy(node, known.__getitem__)
        elif dynamo_api.is_plain_checkpoint(node) and _only_invokes(inner[0].graph):
            given = dict(zip(inner[0].graph.find_nodes(op="placeholder"), fx.map_arg(node.args[1:], known.get)))  # type: ignore[arg-type]
            known[node] = tuple(graph.graph_copy(inner[0].graph, given))  # type: ignore[arg-type]
            given[inner[0].graph.find_nodes(op="call_function", target=invoke)[0]].update_arg(3, True)
        else:
            raise Declined(f"a block is called inside {node.target}, and that is no plain checkpoint of it alone")
    for node in graph.find_nodes(op="get_attr"):
        if not node.users:
            graph.erase_node(node)
    return fx.GraphModule(captured, graph)


def _invokes(module: Any) -> bool:
    graphs = [x.graph for x in module.modules() if isinstance(x, fx.GraphModule)] if hasattr(module, "graph") else []
    return any(graph.find_nodes(op="call_function", target=invoke) for graph in graphs)


def _only_invokes(graph: fx.Graph) -> bool:
    return [x.target for x in graph.nodes if x.op.startswith("call_") and x.target is not operator.getitem] == [invoke]


def _refuse_switched_modes(graph: fx.Graph, outside_parts: set[fx.Node]) -> None:
    """Each part is traced alone, so a mode that it switches would end with it."""
    grad, autocasts = torch.is_grad_enabled(), 0
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target))
        if node in outside_parts and (autocasts or grad != torch.is_grad_enabled()):
            raise Declined("it switches gradients or autocast on or off around its blocks or its logits")
        if name == "_set_grad_enabled":
            grad = bool(node.args[0])
        elif name in ("_enter_autocast", "_exit_autocast"):
            autocasts += 1 if name == "_enter_autocast" else -1
        elif _is_made_of_nothing(node) and not isinstance(example(node), Tensor) and name != "_log_api_usage_once":
            raise Declined(f"it changes torch's own state, by {name}")


def _lazy_nodes(graph: fx.Graph) -> tuple[set[fx.Node], set[fx.Node]]:
    """What is made of logits or of keys and values, up to a loss; and what the outputs need of that."""
    lazy: set[fx.Node] = set()
    for node in graph.nodes:
        of_cache = node.target is operator.getitem and node.args[0].target is invoke and node.args[1] > 0
        follows = node.op != "output" and name_of(node) not in _LOSSES
        if of_cache or node.target is head or (follows and isinstance(example(node), Tensor) and _reads(node, lazy)):
            lazy.add(node)
        if _reads(node, lazy) and (node.target is invoke or writes(node)):
            raise Declined("its logits or its key-value cache are written to in place, or go into a block")
    late = ancestors(graph.output_node().all_input_nodes, within=lazy)
    late -= {node for node in late if node.target is operator.getitem and node.args[0].target is invoke}  # type: ignore[union-attr]
    # A cache starts from empty tensors.
    fresh = [x for x in graph.nodes if _is_made_of_nothing(x) and x.users]
    return lazy, late | {x for x in fresh if all(user in late or user.op == "output" for user in x.users)}


def _refuse_what_cannot_wait(late: set[fx.Node], needed: set[fx.Node]) -> None:
    """The `late` nodes run after all others, and a second time if the loss `needed` them too."""
    for node in late:
        if node in needed and node.target is not head and name_of(node) not in _REPEATABLE:
            raise Declined(f"both its loss and its outputs need `{name_of(node) or node.target}` of the logits")
        if any(isinstance(example(x), Tensor) and version_of(example(x)) for x in node.all_input_nodes):
            raise Declined("it writes in place to a tensor that its logits are made from")


def _is_float(node: fx.Node) -> bool:
    return isinstance(example(node), Tensor) and example(node).is_floating_point()


def _is_made_of_nothing(node: fx.Node) -> bool:
    return node.op == "call_function" and not node.all_input_nodes


def _reads(node: fx.Node, nodes: set[fx.Node]) -> bool:
    return not nodes.isdisjoint(node.all_input_nodes)


def writes(node: fx.Node) -> bool:
    name = name_of(node)
    return name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "itruediv") or "out" in node.kwargs


def ancestors(nodes: Iterable[fx.Node], within: set[fx.Node] | None = None) -> set[fx.Node]:
    found, pending = set[fx.Node](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and (within is None or node in within):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _stretches(code: list[fx.Node], results: list[fx.Node]) -> Iterable[tuple[bool, list[fx.Node]]]:
    """Runs of nodes, and whether each is compiled. One ends where the lazy logits' hidden states are complete.

    Otherwise those would be a result of the loss's own graph, whose backward would then be planned twice.
    """

    def is_of_blocks(node: fx.Node) -> bool:
        return node.target is invoke or (node.target is operator.getitem and node.args[0].target is invoke)  # type: ignore[union-attr]

    for of_blocks, group in itertools.groupby(code, is_of_blocks):
        for stretch in _before_and_from_the_heads(list(group), results):
            # A part's results are dense, and a mask that is expanded over the batch had better stay as it is.
            views = [x for x in stretch if name_of(x) == "expand" and {user.target for user in x.users} == {invoke}]
            rest = [node for node in stretch if node not in views]
            yield not of_blocks and any(isinstance(example(node), Tensor) for node in rest), rest
            yield False, views


def _before_and_from_the_heads(nodes: list[fx.Node], results: list[fx.Node]) -> tuple[list[fx.Node], ...]:
    """A head and those of its adapters stay together, as their sum is fused with the loss."""
    heads = [node for node in nodes if node.target is head and node.args[1] in results]
    after = {*heads, *nodes[nodes.index(heads[-1]) :]} if heads else set()
    for node in nodes:
        if _reads(node, after):
            after.add(node)
    return [node for node in nodes if node not in after], [node for node in nodes if node in after]


def _part(
    module: fx.GraphModule, nodes: list[fx.Node], outputs: list[fx.Node], sizes: list[fx.Node], first: bool
) -> Part:
    if not all(isinstance(example(node), Tensor | torch.SymInt | int) for node in outputs):
        raise Declined("a value that is neither a tensor nor a size is kept from before a block until after it")
    part, inputs = extract(module, nodes, outputs, sizes)
    for node, source in zip(part.graph.find_nodes(op="placeholder"), inputs):
        if source.op != "placeholder" and isinstance(like := example(source), Tensor):
            node.meta["example_value"] = like.new_empty(like.shape).requires_grad_(like.requires_grad)
    for node in part.graph.find_nodes(op="call_function", target=head):
        _, hidden, weight, bias, _ = node.args
        node.target, node.args = (torch.clone, (hidden,)) if weight is None else (F.linear, (hidden, weight, bias))
    unread = [n for n, x in enumerate(part.graph.find_nodes(op="placeholder")) if n >= len(sizes) and not x.users]
    for node in [part.graph.find_nodes(op="placeholder")[n] for n in unread]:
        part.graph.erase_node(node)
    part.recompile()
    return Part(part, [x for n, x in enumerate(inputs) if n not in unread], first)


def extract(
    module: fx.GraphModule, nodes: list[fx.Node], outputs: Sequence[Any], first: list[fx.Node]
) -> tuple[fx.GraphModule, list[fx.Node]]:
    """These nodes as a graph of their own, and what its placeholders stand for: `first`, and whatever else it reads."""
    read: list[fx.Node] = [source for node in nodes for source in node.all_input_nodes]
    fx.map_arg(outputs, read.append)  # type: ignore[type-var]
    outside = [source for source in dict.fromkeys([*first, *read]) if source not in set(nodes)]
    inputs = [source for source in outside if source.op != "get_attr"]
    graph, known = fx.Graph(), dict[fx.Node, fx.Node]()
    for source in inputs:
        known[source] = graph.placeholder(source.name)
        known[source].meta = dict(source.meta)
    for node in (*(source for source in outside if source.op == "get_attr"), *nodes):
        known[node] = graph.node_copy(node, known.__getitem__)
    graph.output(tuple(fx.map_arg(outputs, known.__getitem__)))  # type: ignore[arg-type,type-var]
    return fx.GraphModule(module, graph), inputs
