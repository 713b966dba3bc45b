"""Saves the walks over all modules that a training loop makes at every step.

transformers' Trainer makes five, to set the mode, count parameters, and clip and clear gradients. With adapters, a
small model has over a thousand modules, and the GPU waits through each walk. So a walk's result is kept for as long as
no module has changed. Programs change a model in the course of `modules()`, so that is kept only for PEFT and trl,
which switch adapters and checkpointing off and on at every step.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from distfuse.hf.patches import temporarily
from distfuse.hf.structure import blocks_of
from distfuse.internals.python_api import watch
from distfuse.internals.torch_api import without_subclass_functions

_MEMBERS = operator.itemgetter("_modules", "_parameters")
_TO_LIST = ("parameters", "named_parameters", "_named_members", "named_modules")
_TO_TRAIN = ("train", "children", "named_children", "__setattr__")
_METHODS = {*_TO_LIST, *_TO_TRAIN}


def _entries_of(members: dict[str, Any]) -> tuple[object, ...]:
    return *members, *map(id, members.values())


class _Tree:
    """The modules below a root, and what has been found out about them."""

    def __init__(self, root: nn.Module) -> None:
        self.modules = list(nn.Module.modules(root))
        self._modes = set[bool]()
        self.counts: dict[object, int] = {}  # Of parameters.
        self._own = list(map(vars, self.modules))
        self._members = list(itertools.chain.from_iterable(map(_MEMBERS, self._own)))
        self._kinds, self._replaced = set(map(type, self.modules)), dict[int, set[str]]()
        self._find_replaced(range(len(self._own)))
        watched = [each for each in self._members if isinstance(each, dict)]
        self._all_watched = len(watched) == len(self._members)  # TorchScript keeps its members elsewhere.
        self._ordered = [each for each in watched if type(each) is not dict]  # Reordering is no write.
        self._watched, self._rebuilt, self._set = watched, watch(watched), watch(self._own)
        self._entries = list(map(_entries_of, watched))  # tp writes to them in each call, and puts all back.
        self._shape = self._classes_and_order()
        # Places and not the parameters, which would then outlive a move to the meta device.
        places: dict[int, tuple[dict[str, Any], str]] = {}
        for held in self._members[1::2] if self._all_watched else ():
            for name in (name for name, parameter in held.items() if parameter is not None):
                places.setdefault(id(held[name]), (held, name))
        self._places = list(places.values())

    def _classes_and_order(self) -> object:
        return list(map(type, self.modules)), list(map(list, self._ordered))

    def holds(self) -> bool:
        """Once false, it is not asked again."""
        changed = any(_entries_of(self._watched[n]) != self._entries[n] for n in self._rebuilt())
        if changed or self._classes_and_order() != self._shape:
            return False
        written = list(self._set())
        if written:
            self._modes = set()
            self._find_replaced(written)
        now = itertools.chain.from_iterable(_MEMBERS(self._own[n]) for n in written)
        return all(map(operator.is_, now, (self._members[2 * n + k] for n in written for k in (0, 1))))

    def _find_replaced(self, positions: Iterable[int]) -> None:
        for n in positions:
            own = self._own[n]
            if names := {name for name in _METHODS & own.keys() if not isinstance(own[name], Remembering)}:
                self._replaced[n] = names
            else:
                self._replaced.pop(n, None)

    def parameters(self) -> list[nn.Parameter]:
        return list(itertools.starmap(operator.getitem, self._places))

    def modes(self) -> set[bool]:
        self._modes = self._modes or {module.training for module in self.modules}
        return self._modes

    def is_stock(self, names: tuple[str, ...]) -> bool:
        """Whether these methods are torch's own, or stand for those, in every module."""
        inherited = all(getattr(kind, name) is getattr(nn.Module, name) for kind in self._kinds for name in names)
        return self._all_watched and inherited and all(own.isdisjoint(names) for own in self._replaced.values())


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
        settled = type(mode) is bool and tree.modes() == {mode} and tree.is_stock(_TO_TRAIN)
        return self.module if settled else self.__wrapped__(mode)

    def _num_parameters(self, *args: Any, **kwargs: Any) -> int:
        tree = self._current()
        if not tree.is_stock(_TO_LIST):
            return self.__wrapped__(*args, **kwargs)
        parameters = tree.parameters()
        with without_subclass_functions():
            facts = (*map(Tensor.numel, parameters), *map(operator.attrgetter("requires_grad"), parameters))
        question = args, *kwargs.items(), facts, vars(self.module).get("is_loaded_in_4bit")
        if question not in tree.counts:
            tree.counts[question] = self.__wrapped__(*args, **kwargs)
        return tree.counts[question]

    def listed(self) -> Iterator[nn.Module]:
        tree = self._current()
        return iter(tree.modules) if tree.is_stock(_TO_LIST) else type(self.module).modules(self.module)

    @contextlib.contextmanager
    def _disable_adapter(self) -> Iterator[None]:
        with contextlib.ExitStack() as at_the_end, contextlib.ExitStack() as theirs:
            with listing_modules(self.module), temporarily(self.module, get_model_status=lambda: _Status(self)):
                theirs.enter_context(self.__wrapped__())
            yield
            at_the_end.enter_context(listing_modules(self.module))


class _Listing(Remembering):
    """`modules`, for a while, from the tree of another method. A copy that is made meanwhile gets the plain one."""

    def __init__(self, owner: Remembering) -> None:
        super().__init__(owner.module, "modules")
        self._owner = owner

    def _modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        return self.__wrapped__(*args, **kwargs) if args or kwargs else self._owner.listed()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return functools.partial(nn.Module.modules, copy.deepcopy(self.module, memo))


class _Status:
    """PEFT's `get_model_status` prints every layer and counts its parameters, where only `enabled` is wanted."""

    def __init__(self, owner: Remembering) -> None:
        from peft.tuners.tuners_utils import BaseTunerLayer
        from peft.utils.other import AuxiliaryTrainingWrapper

        self._model: Any = owner.module
        kinds = BaseTunerLayer, AuxiliaryTrainingWrapper
        if found := {not x.disable_adapters for x in owner.listed() if issubclass(type(x), kinds)}:
            self.enabled = found.pop() if len(found) == 1 else "irregular"

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self._model).get_model_status(self._model), name)


@contextlib.contextmanager
def listing_modules(model: nn.Module) -> Iterator[None]:
    """For code that replaces no module while it walks them."""
    with contextlib.ExitStack() as stack:
        pending = [model]
        while pending:
            own = vars(module := pending.pop())
            found = next((x for x in own.values() if type(x) is Remembering), None)
            if found and type(module).modules is nn.Module.modules:
                stack.enter_context(temporarily(module, modules=_Listing(found)))
            pending += [] if isinstance(module, nn.ModuleList) else module.children()
        yield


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
    if getattr(getattr(type(model), "disable_adapter", None), "__module__", "").startswith("peft."):
        install(model, "disable_adapter")
    visit(model)


def forget_walks(module: nn.Module) -> None:
    for name in [name for name, x in vars(module).items() if isinstance(x, Remembering)]:
        del vars(module)[name]
