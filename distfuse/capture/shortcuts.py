"""Saves most of Dynamo's guards for all but the first of a run of blocks.

The guards of a block with adapters take longer than a small model's kernels. The first block of each pass goes
through them all, which settles what the blocks have in common: globals, classes, configuration and arguments. A later
block that has passed its guards for the same graph before need only show that nothing of its own has changed since.
Any doubt sends a block through its guards, as does a hook anywhere in it.
"""

from __future__ import annotations

import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from distfuse.capture.backend import Call
from distfuse.capture.caches import is_blank, leave_in, left_in
from distfuse.capture.calling import CompiledGraph
from distfuse.capture.region import Region
from distfuse.capture.snapshots import IMMUTABLE, SLOT, Snapshot
from distfuse.internals.torch_api import global_state, version_of

_LONGEST_WAIT = 64
_BLANK = object()


@dataclass(eq=False)
class _Route:
    """How a block called a graph: with its `own` arguments, the hidden states, and the first block's at `common`.

    The graph's results at `taken` are the block's, and what it left in its place in a key-value cache.
    """

    graph: Callable[..., Any]
    snapshot: Snapshot
    first: _Route | None
    own: list[Any]
    hidden_at: int
    common: list[int]
    taken: list[int]


@dataclass(eq=False)
class _Slot:
    """Kept on the block. A block whose state keeps changing is looked at ever less often."""

    route: _Route | None = None
    wait: int = 0
    next_wait: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, ()


@dataclass(eq=False)
class _Pass:
    """A run of blocks, each called on the last one's result, and otherwise as the first was.

    At `place_at`, each has a blank stand-in of its own for the cache. `passed_on` are the first block's
    `arguments`, with its recording's copies in place of the `copied` ones.
    """

    first: _Route
    arguments: list[Any]
    others: list[Any]
    keywords: list[str]
    layout: tuple[Any, ...]
    passed_on: list[Any]
    copied: list[Tensor]
    place_at: int | None
    state: Any = field(default_factory=global_state)
    last: weakref.ref[Tensor] | None = None
    versions: list[int] = field(default_factory=list)

    def go_on_from(self, result: Tensor) -> None:
        # Once the hidden states are gone, so is the pass, and it holds nothing alive.
        self.last, self.versions = weakref.ref(result, self.end), [*map(version_of, (result, *self.copied))]

    def end(self, _hidden: object = None) -> None:
        self.arguments, self.others, self.passed_on, self.copied, self.last = [], [], [], [], None

    def continues_with(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        hidden, others = args[0], [*args[1:], *kwargs.values()]
        if self.place_at is not None and self.place_at < len(others) and is_blank(others[self.place_at]):
            others[self.place_at] = _BLANK
        return (
            self.last is not None
            and id(self.last()) == id(hidden)
            and _layout(hidden) == self.layout
            and [*map(version_of, (hidden, *self.copied))] == self.versions
            and len(others) == len(self.others)
            and all(map(operator.is_, others, self.others))
            and [*kwargs] == self.keywords
            and self.state.check()
        )


def _layout(hidden: Tensor) -> tuple[Any, ...]:
    return type(hidden), hidden.shape, hidden.stride(), hidden.dtype, hidden.requires_grad


class _Local(threading.local):
    current: _Pass | None = None


class Shortcuts:
    """Calls the region of a kind of block."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._local = _Local()

    def take(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        """The block's result, if it can do without its guards."""
        current, slot = self._local.current, vars(block).get(SLOT)
        route = slot.route if slot and args and type(args[0]) is Tensor else None
        if not (current and slot and route and route.first is current.first):
            return None
        if not (current.continues_with(args, kwargs) and route.snapshot.holds()):
            return None
        arguments = route.own.copy()
        arguments[route.hidden_at] = args[0]
        for position in route.common:
            arguments[position] = current.passed_on[position]
        result, *left = map(route.graph(*arguments).__getitem__, route.taken)
        if current.place_at is not None:
            leave_in([*args[1:], *kwargs.values()][current.place_at], tuple(left))
        slot.next_wait = 0
        current.go_on_from(result)
        return result

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not args or type(args[0]) is not Tensor:
            return self.region(block, *args, **kwargs)
        others = [*args[1:], *kwargs.values()]
        places = [n for n, x in enumerate(others) if is_blank(x)]
        if places and (result := self.take(block, args, kwargs)) is not None:
            return result
        slot = vars(block).get(SLOT) or vars(block).setdefault(SLOT, _Slot())
        current = self._local.current
        if current and not current.continues_with(args, kwargs):
            current.end()
            current = None
        if slot.route and not slot.route.snapshot.holds():
            slot.route = None
        result, call = self.region.observed(block, *args, **kwargs)
        outcome = [result, *(x for n in places for x in left_in(others[n]))]
        taken = _positions(outcome, call.results) if call and type(result) is Tensor and len(places) < 2 else None
        others = [_BLANK if n in places else x for n, x in enumerate(others)]
        current = (
            self._learn(slot, block, call, taken, current, args[0], others, list(kwargs)) if call and taken else None
        )
        self._local.current = current
        if current:
            current.go_on_from(result)
        return result

    def _learn(
        self,
        slot: _Slot,
        block: nn.Module,
        call: Call,
        taken: list[int],
        current: _Pass | None,
        hidden: Tensor,
        others: list[Any],
        keywords: list[str],
    ) -> _Pass | None:
        """After a block has passed its guards: the pass that it continues or starts."""
        first = current.first if current and current.first.graph is call.graph else None
        if slot.route is None or slot.route.graph is not call.graph or slot.route.first is not first:
            if slot.wait:
                slot.wait -= 1
                return None
            slot.wait, slot.next_wait = slot.next_wait, min(2 * slot.next_wait + 1, _LONGEST_WAIT)
            slot.route = _route(block, hidden, call, taken, current if first else None)
        if slot.route is None or first:
            return current if slot.route else None
        shared = [x for x in _flat(others) if x is not _BLANK]
        if not all(isinstance(x, (*IMMUTABLE, Tensor)) and not getattr(x, "requires_grad", False) for x in shared):
            return None
        arguments: list[Any] = [None if x is hidden else x for x in call.arguments]
        graph = getattr(call.graph, "__self__", None)
        copies = graph.copies_behind(call.results[taken[0]]) if isinstance(graph, CompiledGraph) else {}
        copies = {n: copies[n] for n in slot.route.common if n in copies and not arguments[n].requires_grad}
        passed_on, copied = [copies.get(n, x) for n, x in enumerate(arguments)], [arguments[n] for n in copies]
        place_at = next((n for n, x in enumerate(others) if x is _BLANK), None)
        return _Pass(slot.route, arguments, others, keywords, _layout(hidden), passed_on, copied, place_at)


def _positions(things: list[Any], results: Sequence[Any]) -> list[int] | None:
    known = {id(result): position for position, result in enumerate(results)}
    return [known[id(x)] for x in things] if all(id(x) in known for x in things) else None


def _flat(things: Any) -> list[Any]:
    return [x for thing in things for x in (_flat(thing) if type(thing) is tuple else [thing])]


def _route(block: nn.Module, hidden: Tensor, call: Call, taken: list[int], current: _Pass | None) -> _Route | None:
    snapshot = Snapshot(block)
    mine = set(map(id, snapshot.tensors))
    own = [x if id(x) in mine else None for x in call.arguments]
    hidden_at = [position for position, x in enumerate(call.arguments) if x is hidden]
    if snapshot.hooked or len(hidden_at) != 1:
        return None
    common = [position for position, x in enumerate(own) if x is None and position != hidden_at[0]]
    route = _Route(call.graph, snapshot, current.first if current else None, own, hidden_at[0], common, taken)
    if current is None:
        return route
    first, pairs = current.first, [(call.arguments[n], current.arguments[n]) for n in common]
    alike = all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)
    same_objects = list(map(id, snapshot.shared)) == list(map(id, first.snapshot.shared))
    return route if alike and same_objects and (common, route.hidden_at) == (first.common, first.hidden_at) else None
