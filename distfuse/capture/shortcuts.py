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
        self._versions = versions_reader(self._dicts)
        self._same_tensors = tensors_guard(self.tensors)
        self._state = self._now()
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

    def _now(self) -> tuple[Any, ...]:
        return self._versions(), list(map(type, self._modules))

    def holds(self) -> bool:
        return self._now() == self._state and self._collections == self._contents and self._same_tensors()


@dataclass(eq=False)
class _Route:
    """How a block called a graph: with the first block's arguments, but for `own` ones and the hidden states."""

    graph: Callable[..., Any]
    snapshot: _Snapshot
    first: _Route | None
    own: list[tuple[int, Tensor]]
    hidden_at: int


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
    """A run of blocks, each called on the last one's result, and otherwise as the first was."""

    first: _Route
    arguments: list[Any]
    others: list[Any]
    keywords: list[str]
    layout: tuple[Any, ...]
    state: Any = field(default_factory=global_state)
    last: weakref.ref[Tensor] | None = None
    version: int = 0

    def end(self, _hidden: object) -> None:
        self.arguments, self.others = [], []

    def continues_with(self, hidden: Tensor, others: list[Any], keywords: list[str]) -> bool:
        if self.last is None or id(self.last()) != id(hidden) or version_of(hidden) != self.version:
            return False
        same = len(others) == len(self.others) and all(map(operator.is_, others, self.others))
        return same and keywords == self.keywords and _layout(hidden) == self.layout and self.state.check()


def _layout(hidden: Tensor) -> tuple[Any, ...]:
    return type(hidden), hidden.shape, hidden.stride(), hidden.dtype, hidden.requires_grad


class Shortcuts:
    """Calls the region of a kind of block."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self._local = threading.local()

    def __call__(self, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not args or type(args[0]) is not Tensor:
            return self.region(block, *args, **kwargs)
        hidden, others, keywords = args[0], [*args[1:], *kwargs.values()], list(kwargs)
        slot = vars(block).get(_SLOT) or vars(block).setdefault(_SLOT, _Slot())
        current, route = getattr(self._local, "current", None), slot.route
        if current and not current.continues_with(hidden, others, keywords):
            current = None
        if route and not route.snapshot.holds():
            route = slot.route = None
        if current and route and route.first is current.first:
            arguments = current.arguments.copy()
            arguments[route.hidden_at] = hidden
            for position, tensor in route.own:
                arguments[position] = tensor
            result, slot.next_wait = route.graph(*arguments)[0], 0
        else:
            result, call = self.region.observed(block, *args, **kwargs)
            usable = call and type(result) is Tensor and len(call.results) == 1 and call.results[0] is result
            current = call and self._learn(slot, block, hidden, call, current, others, keywords) if usable else None
        self._local.current = current
        if current:
            # Once the hidden states are gone, so is the pass, and it holds nothing alive.
            current.last = weakref.ref(result, current.end)
            current.version = version_of(result)
        return result

    def _learn(
        self,
        slot: _Slot,
        block: nn.Module,
        hidden: Tensor,
        call: Call,
        current: _Pass | None,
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
            slot.route = _route(block, hidden, call, current if first else None)
        if slot.route is None or first:
            return current if slot.route else None
        if not all(
            isinstance(x, (*_IMMUTABLE, Tensor)) and not getattr(x, "requires_grad", False) for x in _flat(others)
        ):
            return None
        arguments = [None if x is hidden else x for x in call.arguments]
        return _Pass(slot.route, arguments, others, keywords, _layout(hidden))


def _flat(things: Any) -> list[Any]:
    return [x for thing in things for x in (_flat(thing) if type(thing) is tuple else [thing])]


def _route(block: nn.Module, hidden: Tensor, call: Call, current: _Pass | None) -> _Route | None:
    snapshot = _Snapshot(block)
    mine = set(map(id, snapshot.tensors))
    own = [(position, x) for position, x in enumerate(call.arguments) if id(x) in mine]
    hidden_at = [position for position, x in enumerate(call.arguments) if x is hidden]
    if snapshot.hooked or len(hidden_at) != 1:
        return None
    route = _Route(call.graph, snapshot, current.first if current else None, own, hidden_at[0])
    if current is None:
        return route
    first, varying = current.first, {route.hidden_at, *dict(own)}
    common = zip(call.arguments, current.arguments)
    alike = all(n in varying or a is b or (type(a) is type(b) is int and a == b) for n, (a, b) in enumerate(common))
    same_objects = list(map(id, snapshot.shared)) == list(map(id, first.snapshot.shared))
    return route if alike and same_objects and varying == {first.hidden_at, *dict(first.own)} else None
