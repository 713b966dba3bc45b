"""Tells in microseconds whether anything that a block holds has changed."""

from __future__ import annotations

import functools
import types
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.capture.log import LOG
from distfuse.internals.python_api import versions_reader
from distfuse.internals.torch_api import CALL_HOOKS, tensors_guard

SLOT = "_distfuse_route"
IMMUTABLE = (type(None), bool, int, float, str, bytes, torch.dtype, torch.device)
# Our own attributes, and torch's bookkeeping that a call does not read.
_UNREAD = {SLOT, LOG, *vars(nn.Module())} - {*CALL_HOOKS, "_parameters", "_buffers", "_modules"}


class Snapshot:
    """A block's own state. `shared` must be the first block's too: it sees no deeper than their attributes."""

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
            if not isinstance(thing, IMMUTABLE) and id(thing) not in seen:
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
            if type(thing) in (nn.ModuleDict, nn.ModuleList, nn.ParameterDict):  # Never called.
                return [own["_modules"], own["_parameters"], own.get("_keys")]
            return [
                x for name, x in own.items() if name not in _UNREAD and not (name == "forward" and hasattr(x, "eager"))
            ]
        if isinstance(thing, Tensor):
            self.tensors.append(thing)
        elif isinstance(thing, dict):
            self._dicts.append(thing)
            return list(thing.values())
        elif type(thing) in (list, set) and all(isinstance(x, IMMUTABLE) for x in thing):
            self._collections.append(thing)
        elif type(thing) in (tuple, frozenset):
            return list(thing)
        elif isinstance(thing, types.MethodType):
            return [thing.__func__, thing.__self__]
        elif type(thing) is functools.partial:
            return [thing.func, thing.args, thing.keywords]
        else:
            self.shared.append(thing)
            # The model's loop may set these between blocks.
            if type(attributes := getattr(thing, "__dict__", None)) is dict:
                self._dicts.append(attributes)
        return []

    def holds(self) -> bool:
        return self._versions() == self._state and self._collections == self._contents and self._same_tensors()
