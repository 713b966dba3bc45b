"""Saves the walks over all modules that a training loop makes at every step.

transformers' Trainer makes five, to set the mode, count parameters, and clip and clear gradients. With adapters, a
small model has over a thousand modules, and the GPU waits through each walk. So a walk's result is kept for as long as
no module has changed. `modules()` and the named walks stay as they are: programs change a model in the course of those.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.hf.structure import blocks_of
from distfuse.internals.python_api import watch

_MEMBERS = operator.itemgetter("_modules", "_parameters")
_TO_LIST = ("parameters", "named_parameters", "_named_members", "named_modules")
_TO_TRAIN = ("train", "children", "named_children", "__setattr__")


class _Tree:
    """The modules below a root. `known` has what was found out since an attribute of any of them was last set."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(root.modules())
        self.known: dict[object, Any] = {}
        self._own = list(map(vars, self.modules))
        self._members = self._members_now()
        watched = [each for each in self._members if isinstance(each, dict)]
        self._all_watched = len(watched) == len(self._members)  # TorchScript keeps its members elsewhere.
        self._ordered = [each for each in watched if type(each) is not dict]  # Reordering is no write.
        self._rebuilt, self._set = watch(watched), watch(self._own)
        self._shape = self._classes_and_order()
        # Places and not the parameters, which would then outlive a move to the meta device.
        places: dict[int, tuple[dict[str, Any], str]] = {}
        for held in self._members[1::2] if self._all_watched else ():
            for name in (name for name, parameter in held.items() if parameter is not None):
                places.setdefault(id(held[name]), (held, name))
        self._places = list(places.values())

    def _members_now(self) -> list[dict[str, Any]]:
        return list(itertools.chain.from_iterable(map(_MEMBERS, self._own)))

    def _classes_and_order(self) -> object:
        return list(map(type, self.modules)), list(map(list, self._ordered))

    def holds(self) -> bool:
        """Once false, it is not asked again."""
        if self._rebuilt() or self._classes_and_order() != self._shape:
            return False
        if self._set():
            self.known = {}
            return all(map(operator.is_, self._members_now(), self._members))
        return True

    def parameters(self) -> list[nn.Parameter]:
        return list(itertools.starmap(operator.getitem, self._places))

    def recall(self, question: object, find: Callable[[], Any]) -> Any:
        known = self.known
        if question not in known:
            known[question] = find()
        return known[question]

    def is_stock(self, names: tuple[str, ...]) -> bool:
        """Whether these methods are torch's own, or stand for those, in every module."""

        def find() -> bool:
            kinds = set(map(type, self.modules))
            replaced = (own[name] for name in names for own in self._own if name in own)
            inherited = all(getattr(kind, name) is getattr(nn.Module, name) for kind in kinds for name in names)
            return inherited and all(isinstance(method, Remembering) for method in replaced)

        return self._all_watched and self.recall(names, find)


class Remembering:
    """Stands in a module's method. A copy of the module gets its own; a pickled one loads with the plain method."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name = module, name
        self._tree: _Tree | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        return getattr(self, f"_{self.name}")(*args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return types.MethodType(getattr(type(self.module), self.name), self.module)

    def __deepcopy__(self, memo: dict[int, Any]) -> Remembering:
        return Remembering(copy.deepcopy(self.module, memo), self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (getattr(type(self.module), self.name), self.module)

    def _current(self) -> _Tree:
        if self._tree is None or not self._tree.holds():
            self._tree = _Tree(self.module)
        return self._tree

    def _parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        walk = self.__wrapped__(recurse)
        yield from itertools.islice(walk, 1)  # Many callers want no more than that.
        yield from tree.parameters()[1:] if recurse and (tree := self._current()).is_stock(_TO_LIST) else walk

    def _train(self, mode: bool = True) -> nn.Module:
        tree = self._current()
        modes = tree.recall("modes", lambda: {module.training for module in tree.modules})
        settled = type(mode) is bool and modes == {mode} and tree.is_stock(_TO_TRAIN)
        return self.module if settled else self.__wrapped__(mode)

    def _num_parameters(self, *args: Any, **kwargs: Any) -> int:
        tree = self._current()
        if not tree.is_stock(_TO_LIST):
            return self.__wrapped__(*args, **kwargs)
        parameters = tree.parameters()
        facts = (*map(Tensor.numel, parameters), *map(operator.attrgetter("requires_grad"), parameters))
        return tree.recall((args, *kwargs.items(), facts), lambda: self.__wrapped__(*args, **kwargs))


def remember_walks(model: nn.Module) -> None:
    """For the modules around the blocks. Those inside a region must look as usual to Dynamo."""

    def install(module: nn.Module, name: str) -> None:
        vars(module).setdefault(name, Remembering(module, name))

    def visit(module: nn.Module) -> None:
        if blocks_of(module):
            install(module, "train")
        elif any(map(blocks_of, module.modules())):
            if getattr(getattr(type(module), "num_parameters", None), "__module__", "").startswith("transformers."):
                install(module, "num_parameters")
            for child in module.children():
                visit(child)

    install(model, "parameters")
    visit(model)


def forget_walks(module: nn.Module) -> None:
    for name in [name for name, x in vars(module).items() if isinstance(x, Remembering)]:
        del vars(module)[name]
