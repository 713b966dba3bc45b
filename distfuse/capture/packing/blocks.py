"""A stack of blocks on a packed row: gathers their inputs, and runs their packed graphs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.backend import recomputing
from distfuse.capture.binding import Binding, weights_of
from distfuse.capture.budget.planner import Planner
from distfuse.capture.calling import picker
from distfuse.capture.invoking import Block, passing_guard
from distfuse.capture.packing.chain import Stack
from distfuse.capture.packing.ladder import Ladder
from distfuse.capture.packing.peers import Peers
from distfuse.capture.packing.probing import Probed, probe
from distfuse.compile.extents import evaluate
from distfuse.compile.ir import HALVES
from distfuse.compile.library.attention import skips_hidden_tiles
from distfuse.compile.passes.tokenwise import ATTENTIONS, RECURRENCES
from distfuse.kernels.mask_tiles import SPAN_ROWS


@dataclass(frozen=True, order=True)
class _Feed:
    """One of the stack's inputs, with its dimensions for the rows and for the length, where it has them."""

    slot: int
    dims: tuple[int, ...]

    def gathered(self, tensor: Tensor, places: Tensor, columns: Tensor) -> Tensor:
        if len(self.dims) < 2:
            return (tensor.index_select(self.dims[0], columns) if self.dims else tensor).contiguous()
        if self.dims == (0, 1):
            return tensor.flatten(0, 1).index_select(0, places).unsqueeze(0).contiguous()
        tokens = tensor.movedim(self.dims, (0, 1)).flatten(0, 1).index_select(0, places)
        return tokens.unsqueeze(0).movedim((0, 1), self.dims).contiguous()

    def kind(self, tensor: Tensor) -> object:
        """All that a packed graph depends on."""
        return tensor.dtype, tensor.device, [size for dim, size in enumerate(tensor.shape) if dim not in self.dims]


class PackedBlocks:
    """Its `function` takes the row's length in units, its places, its spans, the feeds and the weights."""

    def __init__(self, stack: Stack, blocks: Sequence[Block], inputs: Sequence[Any], units: int, peers: Peers) -> None:
        self.peers = peers
        self.stack, self.calls, gradient = stack, list[Probed](), inputs[0].requires_grad and torch.is_grad_enabled()
        for block, link in zip(blocks, stack.links):
            self.calls.append(probe(block, link, stack, inputs, gradient))
            gradient = self.calls[-1].gives_gradient
        feeds = [
            {n: _Feed(slot, tuple(x.batch.dims(x.inputs[n].shape))) for n, slot in x.sources.items() if n != x.mask}
            for x in self.calls
        ]
        self._feeds, self._hidden = sorted({feed for own in feeds for feed in own.values()}), 2 + len(stack.masks)
        self._kinds = self._kinds_of(inputs)
        held = weights_of(dict(enumerate(self.calls)))
        self.weights = [x for _, x in held.values()]
        self._positions = {key: n for n, key in enumerate(held, self._hidden + len(self._feeds))}
        self.groups: list[list[int]] = [[] for _ in self.calls]
        for key, (number, _) in held.items():
            self.groups[number].append(self._positions[key])
        self._modules, self._variants, self.graphs, self._pickers = [x.module for x in blocks], [], [], []
        for call, own in zip(self.calls, feeds):
            sizes = {str(call.inputs[n].shape[dim]): inputs[own[n].slot].shape[dim] for n, dim in call.other_sizes()}
            self._variants.append(call.packed(sizes, units, peers))
            with recomputing(call.link.piece.recompute):
                self.graphs.append(self._variants[-1].current())
            fed = {n: self._hidden + (self._feeds.index(feed) if feed.slot else 0) for n, feed in own.items()}
            picks = (fed.get(n) or self._positions[id(call.arguments[n])] for n in call.inputs if n != call.mask)
            self._pickers.append(picker([0, 2 + call.link.mask, 1, *picks]))
        self.device = self.graphs[0].device
        ops = [x for graph in {call.variants.lowered.graph for call in self.calls} for x in graph.values]
        self.talks = bool(peers) or any(x.is_collective for x in ops)
        self.has_dropout = any(x.op == "uniform" for x in ops)
        self.has_halves = any(kind and kind.dtype in HALVES for x in ops for kind in x.types)
        self.has_recurrence = any(x.op in RECURRENCES for x in ops)
        heads = {(x.dtype, x.shape[3]) for op in ops if op.op in ATTENTIONS for x in op.args[:3]}
        self.skips_tiles = all(isinstance(n, int) and skips_hidden_tiles(self.device, dtype, n) for dtype, n in heads)

    def function(self, *flat: Any) -> list[Tensor]:
        values = list(flat)
        for graph, pick in zip(self.graphs, self._pickers):
            (values[self._hidden],) = graph(*pick(values))
        return [values[self._hidden]]

    def within_budget(self, planner: Planner, *flat: Any) -> list[Tensor]:
        """As `function`."""
        values = list(flat)
        for module, variants, pick in zip(self._modules, self._variants, self._pickers):
            with planner.in_block(module, values[self._hidden]):
                (values[self._hidden],) = variants(*pick(values))
        return [values[self._hidden]]

    def fits(self, stack: Stack, inputs: Sequence[Any]) -> bool:
        return (stack is self.stack or stack == self.stack) and self._kinds_of(inputs) == self._kinds

    def _kinds_of(self, inputs: Sequence[Any]) -> list[object]:
        return [(feed.kind(inputs[feed.slot]), inputs[feed.slot].requires_grad) for feed in self._feeds]

    def arguments(self, inputs: Sequence[Any], table: Tensor, units: int) -> list[Any]:
        """`table` starts as a `Layout` makes it."""
        size, masks = self.peers.tokens(units), len(self.stack.masks)
        lengths = [size, size, *[SPAN_ROWS * size] * masks]
        places, columns, *spans, _ = table.split([*lengths, len(table) - sum(lengths)])
        feeds = ((feed.gathered(inputs[feed.slot], places, columns), feed.dims) for feed in self._feeds)
        own = (self.peers.own(x, dims[-1]) if dims else x for x, dims in feeds)
        return [units, self.peers.own(places, 0), *(x.view(1, 1, SPAN_ROWS, size) for x in spans), *own, *self.weights]

    def are_alike(self, inputs: Sequence[Any], owners: Tensor) -> bool:
        """Whether each token has the very inputs of the one that stands for it. It waits for the GPU."""
        rows = (inputs[x.slot].detach().movedim(x.dims, (0, 1)).flatten(0, 1) for x in self._feeds if len(x.dims) == 2)
        return bool(torch.stack([(x == x.index_select(0, owners)).all() for x in rows]).all())

    def blank_cache(self, hidden: Tensor) -> list[Tensor]:
        """Tensors without memory, shaped like the stack's keys and values."""
        blanks = dict[object, Tensor]()
        for number, result in self.stack.cached:
            if ((call := self.calls[number]).captured, result) not in blanks:
                sizes = dict(zip(map(str, (call.batch.rows, call.batch.length)), hidden.shape))
                shape = [evaluate(size, sizes) for size in call.type_of(result).shape]
                blanks[call.captured, result] = hidden.new_zeros(()).expand(shape)
        return [blanks[self.calls[number].captured, result] for number, result in self.stack.cached]

    def padded(self, inputs: Sequence[Any], weights: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The last block's result, and the keys and values, computed for the whole batch."""
        own, given, cache = dict(zip(self._positions, weights)), list(inputs), []
        for call in self.calls:
            tensors = {
                n: given[call.sources[n]] if n in call.sources else own[id(call.arguments[n])] for n in call.inputs
            }
            given[0], *others = call.padded(tensors)
            cache.append(others)
        return given[0], [cache[number][result - 1] for number, result in self.stack.cached]


class PackedBinding(Binding):
    """It holds for any sizes that the blocks' own guards allow."""

    replayer: Ladder

    def __init__(self, packed: PackedBlocks, blocks: Sequence[Block], inputs: Sequence[Any]) -> None:
        super().__init__(dict(enumerate(blocks)), dict(enumerate(packed.calls)))
        self.packed, self._blocks, graphs = packed, blocks, packed.graphs
        self._passed = [self._passing_guard(n, inputs, None) for n in self.leaders]
        self.is_sound &= all(guard is not None for guard in self._passed)
        self.replayer = Ladder(
            packed.function, lambda args: [(x, args[:1]) for x in graphs], packed.device, packed.groups, packed.peers
        )

    def holds(self, inputs: Sequence[Any], tensors_are_checked: bool = False) -> bool:
        """For inputs that fit."""
        return self.guard.holds(tensors_are_checked) and all(
            self._passing_guard(n, inputs, x) is x for n, x in zip(self.leaders, self._passed)
        )

    def _passing_guard(self, number: int, inputs: Sequence[Any], passed: Any) -> Any:
        call = self.packed.calls[number]
        given = call.link.given(inputs[0].detach().requires_grad_(call.takes_gradient), inputs)
        return passing_guard(self._blocks[number], call.link.piece, given, passed, any_sizes=True)
