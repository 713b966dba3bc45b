"""Saves most of Dynamo's guards for all but the first of a run of blocks.

The guards of a block with adapters take longer than a small model's kernels. The first block of each pass goes
through them all, which settles what the blocks have in common: globals, classes, configuration and arguments. A later
block that has passed its guards for the same graph before need only show that nothing of its own has changed since.
Any doubt sends a block through its guards, as does a hook anywhere in it.
"""

from __future__ import annotations

import operator
import threading
import types
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.backend import Call
from distfuse.capture.calling import CompiledGraph
from distfuse.capture.record import RECORD
from distfuse.capture.region import Region
from distfuse.internals.python_api import versions_reader
from distfuse.internals.torch_api import CALL_HOOKS, global_state, tensors_guard, version_of

_SLOT = "_distfuse_shortcut"
_IMMUTABLE = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
# Our own attributes, and torch's bookkeeping that a call does not read.
_UNREAD = {_SLOT, RECORD, *vars(nn.Module())} - {*CALL_HOOKS, "_parameters", "_buffers", "_modules"}
_LONGEST_WAIT = 64


class _Snapshot:
    """A block's own state. `shared` has the objects that it cannot see into, which must be the first block's too."""

    def __init__(self, block: nn.Module) -> None:
        self.hooked = False
        self.shared: list[object] = []
        self.tensors: list[Tensor] = []
        self._modules: list[nn.Module] = []
        self._dicts: list[dict[Any, Any]] = []
        self._collections: list[Any] = []
        seen: set[int] = set()
        pending: list[Any] = [block]
        while pending:
            thing = pending.pop()
            if not isinstance(thing, _IMMUTABLE) and id(thing) not in seen:
                seen.add(id(thing))
                pending += self._note(thing)
        self._versions = versions_reader(self._dicts, self._modules)
        self._same_tensors = tensors_guard(self.tensors)
        self._state = self._versions()
        self._contents = [collection.copy() for collection in self._collections]

    def _note(self, thing: Any) -> list[Any]:
        if isinstance(thing, nn.Module):
            own = vars(thing)
            self.hooked |= any(own[name] for name in CALL_HOOKS)
            self._modules.append(thing)
            self._dicts.append(own)
            if isinstance(thing, nn.ModuleDict | nn.ModuleList | nn.ParameterDict):  # Never called.
                return [own["_modules"], own["_parameters"], own.get("_keys")]
            return [
                x for name, x in own.items() if name not in _UNREAD and not (name == "forward" and hasattr(x, "eager"))
            ]
        if isinstance(thing, Tensor):
            self.tensors.append(thing)
        elif isinstance(thing, dict):
            self._dicts.append(thing)
            return list(thing.values())
        elif type(thing) in (list, set) and all(isinstance(x, _IMMUTABLE) for x in thing):
            self._collections.append(thing)
        elif type(thing) in (tuple, frozenset):
            return list(thing)
        elif isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        else:
            self.shared.append(thing)
        return []

    def holds(self) -> bool:
        return self._versions() == self._state and self._collections == self._contents and self._same_tensors()


@dataclass(eq=False)
class _Route:
    """How a block called a graph: with its `own` arguments, the hidden states, and the first block's at `common`."""

    graph: Callable[..., Any]
    snapshot: _Snapshot
    first: _Route | None
    own: list[Any]
    hidden_at: int
    common: list[int]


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

    `passed_on` are the first block's `arguments`, with its recording's copies in place of the `copied` ones.
    """

    first: _Route
    arguments: list[Any]
    others: list[Any]
    keywords: list[str]
    layout: tuple[Any, ...]
    passed_on: list[Any]
    copied: list[Tensor]
    state: Any = field(default_factory=global_state)
    last: weakref.ref[Tensor] | None = None
    versions: list[int] = field(default_factory=list)

    def go_on_from(self, result: Tensor) -> None:
        # Once the hidden states are gone, so is the pass, and it holds nothing alive.
        self.last, self.versions = weakref.ref(result, self.end), [*map(version_of, (result, *self.copied))]

    def end(self, _hidden: object = None) -> None:
        self.arguments, self.others, self.passed_on, self.copied, self.last = [], [], [], [], None

    def continues_with(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        hidden, others = args[0], (*args[1:], *kwargs.values())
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
        current, slot = self._local.current, vars(block).get(_SLOT)
        route = slot.route if slot and args and type(args[0]) is Tensor else None
        if not (current and slot and route and route.first is current.first):
            return None
        if not (current.continues_with(args, kwargs) and route.snapshot.holds()):
            return None
        arguments = route.own.copy()
        arguments[route.hidden_at] = args[0]
        for position in route.common:
            arguments[position] = current.passed_on[position]
        result = route.graph(*arguments)[0]
        slot.next_wait = 0
        current.go_on_from(result)
        return result

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Through the guards."""
        if not args or type(args[0]) is not Tensor:
            return self.region(block, *args, **kwargs)
        slot = vars(block).get(_SLOT) or vars(block).setdefault(_SLOT, _Slot())
        current = self._local.current
        if current and not current.continues_with(args, kwargs):
            current.end()
            current = None
        if slot.route and not slot.route.snapshot.holds():
            slot.route = None
        result, call = self.region.observed(block, *args, **kwargs)
        usable = call and type(result) is Tensor and len(call.results) == 1 and call.results[0] is result
        current = self._learn(slot, block, call, current, args, kwargs) if call and usable else None
        self._local.current = current
        if current:
            current.go_on_from(result)
        return result

    def _learn(
        self,
        slot: _Slot,
        block: nn.Module,
        call: Call,
        current: _Pass | None,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> _Pass | None:
        """After a block has passed its guards: the pass that it continues or starts."""
        hidden, others = args[0], [*args[1:], *kwargs.values()]
        first = current.first if current and current.first.graph is call.graph else None
        if slot.route is None or slot.route.graph is not call.graph or slot.route.first is not first:
            if slot.wait:
                slot.wait -= 1
                return None
            slot.wait, slot.next_wait = slot.next_wait, min(2 * slot.next_wait + 1, _LONGEST_WAIT)
            slot.route = _route(block, hidden, call, current if first else None)
        if slot.route is None or first:
            return current if slot.route else None
        if not all(
            isinstance(x, (*_IMMUTABLE, Tensor)) and not getattr(x, "requires_grad", False) for x in _flat(others)
        ):
            return None
        arguments: list[Any] = [None if x is hidden else x for x in call.arguments]
        graph = getattr(call.graph, "__self__", None)
        copies = graph.copies_behind(call.results[0]) if isinstance(graph, CompiledGraph) else {}
        copies = {n: copies[n] for n in slot.route.common if n in copies and not arguments[n].requires_grad}
        passed_on, copied = [copies.get(n, x) for n, x in enumerate(arguments)], [arguments[n] for n in copies]
        return _Pass(slot.route, arguments, others, list(kwargs), _layout(hidden), passed_on, copied)


def _flat(things: Any) -> list[Any]:
    return [x for thing in things for x in (_flat(thing) if type(thing) is tuple else [thing])]


def _route(block: nn.Module, hidden: Tensor, call: Call, current: _Pass | None) -> _Route | None:
    snapshot = _Snapshot(block)
    mine = set(map(id, snapshot.tensors))
    own = [x if id(x) in mine else None for x in call.arguments]
    hidden_at = [position for position, x in enumerate(call.arguments) if x is hidden]
    if snapshot.hooked or len(hidden_at) != 1:
        return None
    common = [position for position, x in enumerate(own) if x is None and position != hidden_at[0]]
    route = _Route(call.graph, snapshot, current.first if current else None, own, hidden_at[0], common)
    if current is None:
        return route
    first, pairs = current.first, [(call.arguments[n], current.arguments[n]) for n in common]
    alike = all(a is b or (type(a) is type(b) is int and a == b) for a, b in pairs)
    same_objects = list(map(id, snapshot.shared)) == list(map(id, first.snapshot.shared))
    return route if alike and same_objects and (common, route.hidden_at) == (first.common, first.hidden_at) else None
