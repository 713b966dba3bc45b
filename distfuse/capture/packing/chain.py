"""Cuts a step around its blocks. They are packed as a chain, and the code in front of it and behind it stays padded."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from distfuse.capture.packing.reading import Scores, scores_of
from distfuse.capture.patterns.matching import CASTS, example, name_of
from distfuse.capture.step_graph import Invoke, StepGraph, ancestors, extract, invoke
from distfuse.internals.dynamo_api import hint
from distfuse.internals.torch_api import tree_leaves, tree_map


@dataclass(frozen=True)
class Slot:
    """In a link's template, stands for one of the stack's inputs."""

    position: int


@dataclass(frozen=True)
class Link:
    """A block's call. `template` has its arguments but for the hidden states. `mask` counts among the stack's masks."""

    piece: Invoke
    template: tuple[Any, Any]
    mask: int

    def given(self, hidden: Tensor, inputs: Sequence[Any]) -> Any:
        args, kwargs = tree_map(lambda x: inputs[x.position] if type(x) is Slot else x, self.template)
        return (hidden, *args), kwargs


@dataclass(frozen=True)
class Stack:
    """The blocks' calls, equal for a step's graphs that differ only in sizes. Its first input is the hidden states.

    `masks` count among its inputs, with 0 for a causal one. `cached` names keys and values by link and by result.
    """

    links: Sequence[Link]
    masks: Sequence[int]
    cached: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Chain:
    """Its *values* are the step's arguments and then the results of `front`, which takes the former.

    `back` takes all values and the last block's result, and gives the body's results, with None for those that are
    `cached`. `to_heads` is `back` for only the hidden states of lazy logits, and `to_cache` is the step's `finish` for
    only its `cache_outputs`.
    """

    front: fx.GraphModule
    back: fx.GraphModule
    to_heads: fx.GraphModule
    to_cache: fx.GraphModule
    cache_outputs: Sequence[int]
    stack: Stack
    inputs: Sequence[int]  # The stack's, among the values.
    lasting: Collection[int]  # Those, and the values that `to_heads` reads.
    cached: Sequence[int]
    scores: Scores | None
    keys: Sequence[int]  # The arguments that tell equal tokens, if the code in front allows sharing.
    sizes: Sequence[Any]  # Rows and length, each a number or a function of the arguments.
    width: int
    device: torch.device

    def batch_of(self, args: Sequence[Any]) -> tuple[int, int]:
        rows, length = (size(args) if callable(size) else size for size in self.sizes)
        return rows, length


def chain_of(graph: StepGraph) -> Chain | str:
    """Or why there is none."""
    body = graph.body
    run, *arguments = body.graph.find_nodes(op="placeholder")
    pieces: dict[fx.Node, Any] = {x: graph.pieces[x.args[1]] for x in body.graph.nodes if x.target is operator.call}
    calls = [node for node, piece in pieces.items() if isinstance(piece, Invoke)]
    hidden, results = tree_leaves(calls[0].args[2])[0], tree_leaves(body.graph.output_node().args)
    shape, symbols = example(hidden).shape, {str(example(x)): n for n, x in enumerate(arguments) if _is_size(x)}
    sizes = [operator.itemgetter(symbols[str(x)]) if str(x) in symbols else hint(x) for x in shape[:2]]
    if len(shape) != 3 or not all(str(x).isdigit() or str(x) in symbols for x in shape[:2]):
        return "its hidden states do not have the rows and the length of its arguments"

    code = [x for x in body.graph.nodes if x.op.startswith("call_")]
    outputs = [[user for user in call.users if user.args[1] == 0] for call in calls]
    cached = {n: (calls.index(x.args[0]), x.args[1]) for n, x in enumerate(results) if _is_cached(x, calls)}
    for made, following in zip(outputs, calls[1:]):
        given = tree_leaves(following.args[2:])
        if made != given[:1] or list(made[0].users) != [following] or given.count(made[0]) > 1:
            return "something other than the next block reads a block's result"
    if len(outputs[-1]) != 1:
        return "the last block's result is not read"
    of_blocks, end = {x for call in calls for x in (call, *call.users)}, code.index(calls[-1])
    before, after = ([x for x in part if x not in of_blocks] for part in (code[:end], code[end:]))

    if isinstance(found := _stack_of({call: pieces[call] for call in calls}, hidden, [*cached.values()]), str):
        return found
    stack, given = found
    if not of_blocks.isdisjoint(given):
        return "a block is given an earlier block's result beside its hidden states"
    if (of_cache := _to_cache(graph.finish, [len(arguments) + n for n in cached])) is None:
        return "its key-value cache holds more than its blocks' keys and values"
    crossing = [x for x in before if x in given or x in results or not set(after).isdisjoint(x.users)]
    values, scores = [*arguments, *crossing], scores_of(graph)
    first, heads = [run, *values, *outputs[-1]], [results[n] for n in scores.hiddens] if scores else []
    to_heads = [x for x in after if x in ancestors(heads)]
    return Chain(
        extract(body, before, crossing, [run, *arguments])[0],
        extract(body, after, [None if n in cached else x for n, x in enumerate(results)], first)[0],
        extract(body, to_heads, heads, first)[0],
        *of_cache,
        stack,
        [*map(values.index, given)],
        {n for n, x in enumerate(values) if x in given or not set(to_heads).isdisjoint(x.users)},
        [*cached],
        scores,
        _keys(graph),
        sizes,
        hint(shape[2]),
        example(hidden).device,
    )


def _stack_of(
    calls: dict[fx.Node, Invoke], hidden: fx.Node, cached: list[tuple[int, int]]
) -> tuple[Stack, list[fx.Node]] | str:
    """With the nodes of its inputs."""
    slots, links, masks = {hidden: Slot(0)}, [], list[int]()
    for call, piece in calls.items():
        given: Any = call.args[2][1:], call.args[3]  # type: ignore[index]
        template = tree_map(lambda x: slots.setdefault(x, Slot(len(slots))) if isinstance(x, fx.Node) else x, given)
        nodes = {x for x in tree_leaves(given) if isinstance(x, fx.Node)}
        mask, *others = [slots[x].position for x in nodes if _is_mask(example(x), example(hidden).shape)] or [0]
        if others or hidden in nodes:
            return "a block is given several masks, or the first one's hidden states a second time"
        masks += [mask] * (mask not in masks)
        links.append(Link(replace(piece, token=0), template, masks.index(mask)))
    return Stack(links, masks, cached), [*slots]


def _to_cache(finish: fx.GraphModule, positions: list[int]) -> tuple[fx.GraphModule, list[int]] | None:
    """The code for the outputs that are made of the arguments at `positions`, and of no other tensor."""
    given, outputs = list(finish.graph.find_nodes(op="placeholder")), tree_leaves(finish.graph.output_node().args)
    cache = {given[n] for n in positions}
    numbers = [n for n, x in enumerate(outputs) if isinstance(x, fx.Node) and not cache.isdisjoint(ancestors([x]))]
    code = ancestors(outputs[n] for n in numbers)
    if any(x in code and x not in cache and isinstance(example(x), Tensor) for x in given):
        return None
    nodes = [x for x in finish.graph.nodes if x in code and x.op.startswith("call_")]
    return extract(finish, nodes, [outputs[n] for n in numbers], given)[0], numbers


def _is_size(node: fx.Node) -> bool:
    return isinstance(example(node), torch.SymInt)


def _is_cached(node: fx.Node, calls: list[fx.Node]) -> bool:
    return bool(node.target is operator.getitem and node.args[0] in calls and node.args[1] != 0)


def _hints(shape: Sequence[Any]) -> list[int]:
    return [*map(hint, shape)]


def _is_mask(thing: Any, hidden: Sequence[Any]) -> bool:
    rows, length = _hints(hidden[:2])
    fits = isinstance(thing, Tensor) and _hints(thing.shape) in ([n, 1, length, length] for n in (1, rows))
    return fits and (thing.dtype == torch.bool or thing.is_floating_point()) and not thing.requires_grad


def _keys(graph: StepGraph) -> list[int]:
    """A shared token's gradient goes to one of its rows. That is right if it only flows on into embeddings."""
    calls = graph.source.graph.find_nodes(op="call_function", target=invoke)
    given = (x for call in calls for x in call.all_input_nodes if calls[0] not in ancestors([x]))
    front, batch = ancestors(given), _hints(example(calls[0].args[1][0]).shape[:2])  # type: ignore[index]

    def is_key(node: fx.Node) -> bool:
        x = example(node)
        return (
            node.op == "placeholder" and isinstance(x, Tensor) and _hints(x.shape) == batch and x.dtype == torch.int64
        )

    def has_rows(node: fx.Node) -> bool:
        return isinstance(x := example(node), Tensor) and x.dim() > 0 and _hints(x.shape)[0] != 1

    def is_alike_for_equal_keys(node: fx.Node) -> bool:
        if name_of(node) == "embedding":
            return is_key(node.all_input_nodes[0]) or not has_rows(node.all_input_nodes[0])
        if name_of(node) == "mul":
            return [example(x).requires_grad for x in node.all_input_nodes if has_rows(x)] in ([], [True])
        if isinstance(example(node), nn.Parameter):  # Such as `inputs_embeds` that are trained.
            return example(node).dim() < 3 or not has_rows(node)
        return name_of(node) in ("add", "clone", "contiguous", *CASTS)

    trained = (x for x in front if getattr(example(x), "requires_grad", False))
    keys = [n for n, x in enumerate(graph.source.graph.find_nodes(op="placeholder")) if x in front and is_key(x)]
    return keys if all(map(is_alike_for_equal_keys, trained)) else []
