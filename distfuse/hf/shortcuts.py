"""Saves most of Dynamo's guards for all but the first of a run of blocks.

The guards of a block with adapters take longer than a small model's kernels. In each run, the first block to call a
graph with certain arguments goes through them all, which settles what such blocks have in common: globals, classes,
configuration and arguments. A later block that has passed its guards for the same graph before need only show that
nothing of its own has changed since. Any doubt sends a block through its guards, as does a hook anywhere in it.
"""

from __future__ import annotations

import functools
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from distfuse.capture.backend import Call
from distfuse.capture.calling import CompiledGraph
from distfuse.capture.region import Region
from distfuse.capture.snapshots import IMMUTABLE, SLOT, Snapshot
from distfuse.hf.kv_cache import is_blank, leave_in, left_in
from distfuse.internals.torch_api import counted_version, global_state, raw_stream, version_of

_LONGEST_WAIT = 64
_BLANK = object()


@dataclass(eq=False)
class _Route:
    """How a block called a graph: with its `own` arguments, the hidden states, and the first block's at `common`.

    The graph's results at `taken` are the block's, and what it left in its place in a key-value cache. Autograd
    would make its parameters' `accumulators` anew at each step.
    """

    graph: Callable[..., Any]
    snapshot: Snapshot
    first: _Route | None
    own: list[Any]
    hidden_at: int
    common: list[int]
    taken: list[int]
    accumulators: list[object]


@dataclass(eq=False)
class _Slot:
    """Kept on the block. A block whose state keeps changing is looked at ever less often."""

    route: _Route | None = None
    wait: int = 0
    next_wait: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, ()


@dataclass(eq=False)
class _Given:
    """What a block is called with, beside the hidden states. Each has its own blank stand-in for a cache."""

    others: list[Any]
    keywords: list[str]
    layout: tuple[Any, ...]

    @staticmethod
    def of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Given:
        others = [_BLANK if is_blank(x) else x for x in (*args[1:], *kwargs.values())]
        return _Given(others, [*kwargs], _layout(args[0]))

    def can_be_shared(self) -> bool:
        things = [x for x in _flat(self.others) if x is not _BLANK]
        return all(isinstance(x, (*IMMUTABLE, Tensor)) and not getattr(x, "requires_grad", False) for x in things)


class _Lead:
    """The call of a first block. `passed_on` are its graph's `arguments`, or its recording's copies of those."""

    def __init__(self, route: _Route, given: _Given, call: Call) -> None:
        self.route, self.given = route, given
        self.arguments: list[Any] = [x if n in route.common else None for n, x in enumerate(call.arguments)]
        graph = getattr(call.graph, "__self__", None)
        copies = graph.copies_behind(call.results[route.taken[0]]) if isinstance(graph, CompiledGraph) else {}
        copies = {n: copies[n] for n in route.common if n in copies and not self.arguments[n].requires_grad}
        self.passed_on = [copies.get(n, x) for n, x in enumerate(self.arguments)]
        self.place_at = next((n for n, x in enumerate(given.others) if x is _BLANK), None)
        self._copied = [self.arguments[n] for n in copies if not self.arguments[n].is_inference()]
        self._form = len(given.others), given.keywords, given.layout, [*map(counted_version, self._copied)]

    def leads(self, others: list[Any], keywords: list[str], layout: tuple[Any, ...]) -> bool:
        form = len(others), keywords, layout, [*map(counted_version, self._copied)]
        return form == self._form and all(map(operator.is_, others, self.given.others))


class _Run:
    """Blocks that are each called on the last one's result. Those with a sliding window have a lead of their own."""

    def __init__(self) -> None:
        self.leads: dict[_Route | None, _Lead] = {}
        self._state = global_state()
        self._last: weakref.ref[Tensor] | None = None
        self._version = 0

    def go_on_from(self, result: Tensor) -> None:
        # Once the hidden states are gone, so is the run, and it holds nothing alive.
        self._last, self._version = weakref.ref(result, self.end), version_of(result)

    def end(self, _hidden: object = None) -> None:
        self.leads, self._last = {}, None

    def continues_with(self, hidden: Tensor) -> bool:
        same = self._last is not None and id(self._last()) == id(hidden)
        return same and version_of(hidden) == self._version and self._state.check()


class _Local(threading.local):
    run: _Run | None = None


class Shortcuts:
    """Calls the region of a kind of block."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._local = _Local()

    def take(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The block's result, if it can do without its guards."""
        run, slot = self._local.run, vars(block).get(SLOT)
        if not (run and slot and (route := slot.route) and (lead := run.leads.get(route.first))):
            return None
        hidden, *others = *args, *kwargs.values()
        place = None
        if lead.place_at is not None and lead.place_at < len(others) and is_blank(others[lead.place_at]):
            place, others[lead.place_at] = others[lead.place_at], _BLANK
        if not (
            run.continues_with(hidden) and lead.leads(others, [*kwargs], _layout(hidden)) and route.snapshot.holds()
        ):
            return None
        arguments = route.own.copy()
        arguments[route.hidden_at] = hidden
        for position in route.common:
            arguments[position] = lead.passed_on[position]
        result, *left = map(route.graph(*arguments).__getitem__, route.taken)
        if place is not None:
            leave_in(place, tuple(left))
        slot.next_wait = 0
        run.go_on_from(result)
        return result

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not args or type(args[0]) is not Tensor:
            return self.region(block, *args, **kwargs)
        places = [x for x in (*args[1:], *kwargs.values()) if is_blank(x)]
        if places and (result := self.take(block, args, kwargs)) is not None:
            return result
        run, given = self._local.run, _Given.of(args, kwargs)
        slot = vars(block).get(SLOT) or vars(block).setdefault(SLOT, _Slot())
        # A first block that comes again may be the model's next call, on its last result: anything may have changed.
        if run and (slot.route in run.leads or not run.continues_with(args[0])):
            run.end()
        run = self._local.run = run if run and run.leads else _Run()
        if slot.route and not slot.route.snapshot.holds():
            slot.route.accumulators.clear()  # They know their parameters' shapes, and other routes may hold this one.
            slot.route = None
        result, call = self.region.observed(block, *args, **kwargs)
        outcome = [result, *(x for place in places for x in left_in(place))]
        taken = _positions(outcome, call.results) if call and type(result) is Tensor and len(places) < 2 else None
        if (
            call
            and taken
            and _learn(slot, run, given, call, functools.partial(_route, block, args[0], given, call, taken))
        ):
            run.go_on_from(result)
        else:
            run.end()
        return result


def _learn(
    slot: _Slot, run: _Run, given: _Given, call: Call, find_route: Callable[[_Lead | None], _Route | None]
) -> bool:
    """After a block has passed its guards, it follows a lead or becomes one. False if it can do neither."""
    alike = (x for x in run.leads.values() if x.route.graph is call.graph)
    lead = next((x for x in alike if x.leads(given.others, given.keywords, given.layout)), None)
    if slot.route is None or slot.route.graph is not call.graph or slot.route.first is not (lead and lead.route):
        if slot.wait:
            slot.wait -= 1
            return False
        slot.wait, slot.next_wait = slot.next_wait, min(2 * slot.next_wait + 1, _LONGEST_WAIT)
        slot.route = find_route(lead)
    if slot.route and not lead and given.can_be_shared():
        lead = run.leads[slot.route] = _Lead(slot.route, given, call)
    return bool(slot.route and lead)


def _layout(hidden: Tensor) -> tuple[Any, ...]:
    return hidden.shape, hidden.stride(), hidden.dtype, hidden.requires_grad


def _accumulators(arguments: list[Any]) -> list[object]:
    """Each stays on the stream that it was made for, so only those of the default stream are kept."""
    parameters = [x for x in arguments if type(x) is nn.Parameter and x.requires_grad and torch.is_grad_enabled()]
    return [get_gradient_edge(x).node for x in parameters if not (x.is_cuda and raw_stream(x.device.index))]


def _positions(things: list[Any], results: Sequence[Any]) -> list[int] | None:
    known = {id(result): position for position, result in enumerate(results)}
    return [known[id(x)] for x in things] if all(id(x) in known for x in things) else None


def _flat(things: Any) -> list[Any]:
    return [x for thing in things for x in (_flat(thing) if type(thing) is tuple else [thing])]


def _route(
    block: nn.Module, hidden: Tensor, given: _Given, call: Call, taken: list[int], lead: _Lead | None
) -> _Route | None:
    snapshot = Snapshot(block)
    # What the block holds and is also given, such as a default mask, may be another tensor the next time.
    mine = set(map(id, snapshot.tensors)) - set(map(id, _flat([hidden, *given.others])))
    own = [x if id(x) in mine else None for x in call.arguments]
    hidden_at = [position for position, x in enumerate(call.arguments) if x is hidden]
    if snapshot.hooked or len(hidden_at) != 1:
        return None
    common = [position for position, x in enumerate(own) if x is None and position != hidden_at[0]]
    route = _Route(
        call.graph, snapshot, lead.route if lead else None, own, hidden_at[0], common, taken, _accumulators(own)
    )
    if lead is None:
        return route
    first, pairs = lead.route, [(call.arguments[n], lead.arguments[n]) for n in common]
    alike = all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)
    same_objects = list(map(id, snapshot.shared)) == list(map(id, first.snapshot.shared))
    return route if alike and same_objects and (common, route.hidden_at) == (first.common, first.hidden_at) else None
