"""One guard for all that a model's blocks hold. Dynamo's own, block by block, take as long as a small model's step."""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.log import LOG
from distfuse.internals.python_api import watch
from distfuse.internals.torch_api import CALL_HOOKS, tensors_guard
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.layers import LOCAL_PARAMETERS, ExpertShare, Inputs, Share

_IMMUTABLE = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size)
_OF_EACH_LAYER = (Share, ExpertShare, Inputs, AxisGroup)  # Equal objects, which must not make blocks differ.
# Our own attribute, and torch's bookkeeping that a call does not read.
_UNREAD = {LOG, *vars(nn.Module())} - {*CALL_HOOKS, "_parameters", "_buffers", "_modules"}


class ModuleGuard:
    """Holds while the modules have the attributes that they had, and again once they have them back.

    It sees into objects that hold tensors, such as a quantized weight's scales. Of any other object that a module
    refers to, it sees the attributes and no deeper. `opaque` names those objects, for each module.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.tensors: dict[int, Tensor] = {}
        self._objects: list[Any] = []  # Those that it sees into.
        self._holders: list[Any] = []  # Of them, those that are no modules.
        self._found: dict[int, dict[Any, Any]] = {}
        self._collections: list[Any] = []
        self.opaque = [self._walk(module) for module in modules]
        self._dicts = list(self._found.values())
        self._written, self._doubtful = watch(self._dicts), set[int]()
        self._entries = [(list(each), list(each.values())) for each in self._dicts]
        self._classes, self._attributes = list(map(type, self._objects)), list(map(vars, self._holders))
        self._contents = [collection.copy() for collection in self._collections]
        self.has_same_tensors = tensors_guard(list(self.tensors.values()))

    def holds(self, tensors_are_checked: bool = False) -> bool:
        self._doubtful.update(self._written())
        for n in list(self._doubtful):
            now, (keys, values) = self._dicts[n], self._entries[n]
            if list(now) != keys:
                return False
            if all(map(operator.is_, now.values(), values)):
                self._doubtful.remove(n)
            elif not all(map(_same, now.values(), values)):  # An equal list is not watched, so this stays in doubt.
                return False
        same = self._classes == list(map(type, self._objects))
        same = same and all(map(operator.is_, map(vars, self._holders), self._attributes))
        return same and self._collections == self._contents and (tensors_are_checked or self.has_same_tensors())

    def _walk(self, module: nn.Module) -> tuple[int, ...]:
        seen: set[int] = set()
        opaque: list[int] = []
        pending: list[Any] = [module, (local := LOCAL_PARAMETERS.get(module)) and local.guarded]
        while pending:
            thing = pending.pop()
            if isinstance(thing, _IMMUTABLE) or id(thing) in seen:
                continue
            seen.add(id(thing))
            if (parts := self._parts(thing)) is not None:
                pending += parts
                continue
            opaque.append(id(thing))
            if type(attributes := getattr(thing, "__dict__", None)) is dict:
                self._found[id(attributes)] = attributes
        return tuple(opaque)

    def _into(self, thing: Any) -> list[Any]:
        self._objects.append(thing)
        self._holders.append(thing)
        return [vars(thing)]

    def _parts(self, thing: Any) -> list[Any] | None:
        if isinstance(thing, nn.Module):
            own = self._found[id(vars(thing))] = vars(thing)
            self._objects.append(thing)
            if type(thing) in (nn.ModuleDict, nn.ModuleList, nn.ParameterDict):  # Never called.
                return [own["_modules"], own["_parameters"], own.get("_keys")]
            return [
                x for name, x in own.items() if name not in _UNREAD and not (name == "forward" and hasattr(x, "eager"))
            ]
        if isinstance(thing, dict):
            self._found[id(thing)] = thing
            return list(thing.values())
        if isinstance(thing, Tensor):
            self.tensors[id(thing)] = thing
            return self._into(thing) if type(thing) is not nn.Parameter and isinstance(thing, nn.Parameter) else []
        if _is_plain_collection(thing):
            self._collections.append(thing)
            return []
        if type(thing) in (tuple, frozenset):
            return list(thing)
        if isinstance(thing, _OF_EACH_LAYER) or _holds_a_tensor(thing):
            return self._into(thing)
        if isinstance(thing, types.FunctionType) and hasattr(thing, "around"):  # A hook that a step does without.
            return []
        if isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        return [thing.func, thing.args, thing.keywords] if type(thing) is functools.partial else None


def _holds_a_tensor(thing: Any) -> bool:
    attributes = getattr(thing, "__dict__", None)
    is_plain = type(attributes) is dict and not callable(thing) and not hasattr(type(thing), "__slots__")
    return is_plain and any(isinstance(x, Tensor) for x in vars(thing).values())


def _is_plain_collection(thing: Any) -> bool:
    return type(thing) in (list, set) and all(isinstance(x, _IMMUTABLE) for x in thing)


def _same(a: Any, b: Any) -> bool:
    if type(a) is type(b) is functools.partial:
        pairs = zip((*a.args, *a.keywords.values()), (*b.args, *b.keywords.values()))
        alike = a.func is b.func and len(a.args) == len(b.args) and list(a.keywords) == list(b.keywords)
        return alike and all(_same(x, y) for x, y in pairs)
    return a is b or (type(a) is type(b) and (isinstance(a, _IMMUTABLE) or _is_plain_collection(a)) and a == b)
