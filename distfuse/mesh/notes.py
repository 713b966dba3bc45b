"""How a lazy tensor comes about, and how it is computed once someone reads it."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distfuse.internals.torch_api import (
    version_of,
    without_autocast,
    without_subclass_functions,
    wrapper_tensor,
)
from distfuse.mesh.calls import Call
from distfuse.mesh.formulas import (
    Formula,
    calls_in,
)

aten = torch.ops.aten


class _Local(threading.local):
    in_python_call = False  # As opposed to autograd's own formulas, whose gradients had better not be lazy.


local = _Local()


def from_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before, local.in_python_call = local.in_python_call, True
    try:
        return function(*args, **kwargs)
    finally:
        local.in_python_call = before


@dataclass
class _Gradient:
    """Whether a lazy tensor's own is wanted, and whether that of a reduction goes past it."""

    watched: bool = False
    bypassed: bool = False


@dataclass(eq=False)
class Note:
    """How one lazy tensor comes about: row by row as its `formula`, and whole as `op` of its `parents`, if any.

    If `turned`, it is [sequences, classes, length], as a cross-entropy takes it. Unless autograd `tracked` all of
    that, any history that it has is someone else's, such as a custom function's, which a fused loss would bypass.
    """

    formula: Formula
    op: Callable[..., Tensor]
    parents: tuple[Note, ...] = ()
    turned: bool = False
    tracked: bool = True
    value: Tensor | None = None
    gradient: _Gradient = field(default_factory=_Gradient)

    def __post_init__(self) -> None:
        families = list({id(parent.family): parent.family for parent in self.parents}.values())
        self.family: list[weakref.ref[Note]] = families[0] if families else []
        for note in filter(None, [reference() for family in families[1:] for reference in family]):
            note.family = self.family
            self.family.append(weakref.ref(note))
        self.family.append(weakref.ref(self))
        if self.parents and self.parents[0].value is not None:  # Before anything else can happen to that.
            self.value = self.op(self.parents[0].value)

    @functools.cached_property
    def calls(self) -> list[Call]:
        return calls_in(self.formula)

    def report(self, reader: str) -> None:
        """Before `compute`. A loss may have been fused already, and what is said must hold then too."""
        for call in self.calls:
            if call.product.weight is not None:
                why = call.refusal or f"`{reader}` read them, and that does not run in chunks with the head"
                call.head.report(f"all the logits were computed in a step with gradients, as {why}")

    def compute(self) -> None:
        """The whole family at once: after this, one of them may be written to, and its copies must not see that."""
        with torch.inference_mode(False), torch.no_grad(), without_autocast():
            for reference in list(self.family):
                if (note := reference()) and note.value is None:
                    note.value = note.op(*(parent.value for parent in note.parents))
                    note.parents = ()  # What the program no longer holds is freed, as in eager.


class NotedTensor(Tensor):
    """Has no data until its note is computed. `LazyLogits` adds what torch calls for each operation."""

    note: Note
    shadow: Tensor  # The same shape and strides on the meta device.
    views: list[weakref.ref[Tensor]]  # Those that autograd follows.

    @staticmethod
    def __new__(cls: type, shadow: Tensor, device: torch.device, note: Note) -> NotedTensor:
        self = wrapper_tensor(cls, shadow, device)
        self.note, self.shadow, self.views = note, shadow, []
        return self

    def is_tracked(self) -> bool:
        """A custom function that marks a tensor as written to gives it another history, too."""
        return self.note.tracked and version_of(self) == 0

    def computed(self, reader: str) -> Tensor:
        if self.note.value is None:
            if self.requires_grad or any(call.product.hidden.requires_grad for call in self.note.calls):
                self.note.report(reader)
            self.note.compute()
        assert self.note.value is not None
        return self.note.value

    def ordinary(self, reader: str) -> Tensor:
        """An ordinary tensor with the same memory and history."""
        self.computed(reader)
        return aten.alias(self)

    def follow_value(self) -> None:
        """After an operation in place, which may have given the value another shape."""
        value = self.note.value
        if value is not None and (_layout(value) != _layout(self.shadow) or value.device != self.device):
            memory = value.new_empty(value.untyped_storage().nbytes() // value.itemsize, device="meta")
            self.shadow = memory.as_strided(*_layout(value)[:3])
            with without_subclass_functions():
                self.data = type(self)(self.shadow, value.device, self.note)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype
