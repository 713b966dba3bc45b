"""Finds the graph that a block would run at any sizes, without running it, and derives the one for a packed row."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from distfuse.capture.backend import Captured, Variants, recomputing
from distfuse.capture.convention import Computed, Lowered, Viewed
from distfuse.capture.invoking import Block, Observer, call_block
from distfuse.capture.packing.chain import Link, Slot, Stack
from distfuse.capture.packing.peers import Peers
from distfuse.capture.step_graph import Declined
from distfuse.compile.extents import Polynomial, atoms_of
from distfuse.compile.ir import Graph, TensorType, Value
from distfuse.compile.partition import without_tangents
from distfuse.compile.passes.context import split_row
from distfuse.compile.passes.packing import pack_tokens
from distfuse.compile.passes.tokenwise import ATTENTIONS, RECURRENCES, Batch, NotTokenwise, prove_tokenwise
from distfuse.internals.torch_api import tree_leaves

# For each traced graph, the packed ones, by what else they depend on.
_packed: weakref.WeakKeyDictionary[Captured, dict[object, Variants]] = weakref.WeakKeyDictionary()


class _Probe(Observer):
    any_sizes = True

    def calling(self, captured: Captured, arguments: Sequence[Any]) -> Sequence[Any]:
        if captured.impurity or not captured.is_plain or captured.variants is None:
            raise Declined(f"{self.region} {captured.impurity or 'takes a number that varies, or reads raw memory'}")
        convention = captured.variants.convention
        self.captured, self.arguments = captured, arguments
        self.results = [torch.empty(0, device="cpu") for _ in convention.results[convention.returned]]
        return self.results


@dataclass(frozen=True)
class Probed:
    """A block's call. `inputs` has the graph's inputs by position, and `sources` the stack's for some of them.

    The arguments at the other positions are its `own`. `taken` counts the block's results among the graph's.
    """

    link: Link
    captured: Captured
    variants: Variants
    arguments: Sequence[Any]
    inputs: Mapping[int, Value]
    sources: Mapping[int, int]
    mask: int | None
    batch: Batch
    taken: Sequence[int]
    takes_gradient: bool

    @property
    def own(self) -> list[Any]:
        return [self.arguments[n] for n in self.inputs if n not in self.sources]

    @property
    def gives_gradient(self) -> bool:
        return self.taken[0] in self.variants.convention.differentiable

    def type_of(self, number: int) -> TensorType:
        result = self.variants.convention.results[self.taken[number]]
        if isinstance(result, Viewed):
            return TensorType(result.geometry.shape, result.dtype)
        value = self.inputs[result.position] if result.of_argument else self._graph.outputs[result.position]
        return replace(value.type, shape=result.geometry.shape) if result.geometry else value.type

    def other_sizes(self) -> list[tuple[int, int]]:
        """The positions and dimensions of the sizes that Dynamo has left open, beside the batch's."""
        shapes = ((n, value.shape) for n, value in self.inputs.items() if n != self.mask)
        found = ((n, dim, size) for n, shape in shapes for dim, size in enumerate(shape))
        return [(n, dim) for n, dim, size in found if isinstance(size, Polynomial) and not self.batch.varies(size)]

    def packed(self, sizes: Mapping[str, int], units: int, peers: Peers) -> Variants:
        """It takes the row's length in units, its spans, its places, and then the `inputs` but for the mask."""
        known = _packed.setdefault(self.captured, {})
        key = self.taken[0], self.mask, *self.sources, *sizes.items(), peers
        if key not in known:
            known[key] = self.variants.rewritten(self._lowered(sizes, units, peers), "")
        return known[key]

    def padded(self, tensors: Mapping[int, Tensor]) -> list[Tensor]:
        """The block's results for these `inputs`, of any sizes that its guards allow."""
        arguments, sizes = [tensors.get(n) for n in range(len(self.arguments))], dict[str, Any]()
        for n, value in self.inputs.items():
            extents, actual = (*value.shape, *value.attrs["strides"]), (*tensors[n].shape, *tensors[n].stride())
            sizes |= zip(map(str, extents), actual)
        for name, n in zip(self._graph.symbols, self.variants.convention.sizes):
            arguments[n] = sizes.get(name, self.arguments[n])
        with recomputing(self.link.piece.recompute):
            results = self.variants(*arguments)
        return [results[n] for n in self.taken]

    @property
    def _graph(self) -> Graph:
        return self.variants.lowered.graph

    def _lowered(self, sizes: Mapping[str, int], units: int, peers: Peers) -> Lowered:
        lowered, old = self.variants.lowered, self.variants.convention
        result, count = old.results[self.taken[0]], lowered.forward_outputs
        stored = {x.position for x in old.results if isinstance(x, Computed) and not x.of_argument}
        if not isinstance(result, Computed) or result.of_argument or result.geometry or len(stored) != count:
            raise NotTokenwise("it returns a view, or has effects")
        tangents = [n for n, x in enumerate(self._graph.inputs) if x.attrs["role"] == "tangent"]
        absent = [n for n, number in zip(tangents, old.differentiable) if number != self.taken[0]]
        graph, present = without_tangents(self._graph, absent)
        joint = Graph.of(graph.inputs, [graph.outputs[result.position], *graph.outputs[count:]], graph.symbols)
        mask = None if self.mask is None else self.inputs[self.mask]
        moved = {n: new for new, n in enumerate((n for n in self.inputs if n != self.mask), 3)}
        convention = replace(
            old,
            tensors=(1, 2, *moved.values()),
            sizes=(0,),
            results=(Computed(0),),
            returned=slice(1),
            differentiable=(0,) * self.gives_gradient,
            needing_gradients=tuple(moved[n] for n in old.needing_gradients if self.gives_gradient),
            getting_gradients=tuple(moved[n] for n, has in zip(old.getting_gradients, present[count:]) if has),
        )
        dense = {self.inputs[n] for n in self.sources}
        prove_tokenwise(joint, self.batch, mask, [peers.tp.group] if peers.tp else [])
        packed = pack_tokens(joint, self.batch, mask, dense, sizes, units)
        packed = split_row(packed, peers.cp.group, peers.cp.size) if peers.cp else packed
        return Lowered(packed, 1, convention, lowered.unknown_ops)


def probe(block: Block, link: Link, stack: Stack, given: Sequence[Any], takes_gradient: bool) -> Probed:
    """`takes_gradient` says whether the block's hidden states need one. They are otherwise like the first block's."""
    found, hidden = _Probe(), given[0].detach().requires_grad_(takes_gradient)
    results = call_block(block, link.piece, link.given(hidden, given), found)
    variants, made = found.captured.variants, {id(x): n for n, x in enumerate(found.results)}
    assert variants is not None
    inputs = dict(zip(variants.convention.tensors, variants.lowered.graph.inputs))
    slots = {
        id(given[x.position]): x.position for x in tree_leaves(link.template) if isinstance(x, Slot) and x.position
    }
    slots[id(found.tensors[0])] = 0
    sources = {n: slots[id(found.arguments[n])] for n in inputs if id(found.arguments[n]) in slots}
    states = next((inputs[n] for n, slot in sources.items() if slot == 0), None)
    if states is None or not all(id(x) in made for x in results):
        raise Declined(f"{found.region} does not make its result from its first argument")
    batch, mask = Batch(*states.shape[:2]), stack.masks[link.mask]
    symbols = [str(atom.text) for size in states.shape[:2] for atom in atoms_of(size)]
    if symbols != [str(x) for x in states.shape[:2] if x != 1] or batch.length == 1 or batch.rows == batch.length:
        raise Declined(f"{found.region} takes only some sizes")
    if any(isinstance(size, Polynomial) for n, x in inputs.items() if n not in sources for size in x.shape):
        raise Declined(f"{found.region} holds a tensor whose size varies")
    position = next((n for n, slot in sources.items() if slot == mask != 0), None)
    # Nothing of this batch may stay alive with a binding.
    arguments = [None if n in sources else x for n, x in enumerate(found.arguments)]
    taken = [made[id(x)] for x in results]
    probed = Probed(link, found.captured, variants, arguments, inputs, sources, position, batch, taken, takes_gradient)
    kinds = [probed.type_of(n) for n in range(len(taken))]
    if kinds[0] != states.type or any(kind.dtype != states.dtype for kind in kinds):
        raise Declined(f"{found.region} does not return tensors like its first argument")
    if mask and position is None and any(x.op in (*ATTENTIONS, *RECURRENCES) for x in variants.lowered.graph.values):
        raise Declined(f"{found.region} does not read the mask that it is given")
    return probed
