"""Logits that are computed only if someone reads them.

A model's head and its loss are called apart, with the model's own code between them. The head returns `LazyLogits`,
which note the casts, scalings and reshapes applied to them; a cross-entropy on them then runs head and loss as one
graph. Any other use computes them, and from then on they are an ordinary tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from distfuse.capture.log import CompileLog
from distfuse.internals.torch_api import (
    autograd_tracks,
    outside_inference_mode,
    tree_map,
    version_of,
    without_autocast,
    without_subclass_functions,
    wrapper_tensor,
)

aten = torch.ops.aten
_ELEMENTWISE = {aten.mul.Tensor: "mul", aten.div.Tensor: "div", aten.tanh.default: "tanh", aten._to_copy.default: "to"}
_COPIES, _TURNS = (aten.clone.default, aten.alias.default), (aten.transpose.int, aten.permute.default)
_REARRANGEMENTS = (aten.view.default, aten._unsafe_view.default, aten.slice.Tensor, *_COPIES, *_TURNS)
# These reach for the data without going through the dispatcher.
_READERS = frozenset(
    [
        "data_ptr",
        "tolist",
        "numpy",
        "untyped_storage",
        "__array__",
        "__dlpack__",
        "__reduce_ex__",
        "__repr__",
        "__format__",
    ]
)
_WATCHERS = frozenset(["register_hook", "retain_grad", "requires_grad_"])


@functools.cache
def _optimizer_steps() -> list[int]:
    """Holds a count of all optimizers' steps from now on. A fused one changes no version of what it writes to."""
    steps = [0]

    def count(*_details: Any) -> None:
        if not torch.compiler.is_compiling():
            steps[0] += 1

    register_optimizer_step_post_hook(count)
    return steps


class Regions(Protocol):
    """What is compiled for one output layer."""

    log: CompileLog
    project: Callable[..., Tensor]
    score: Callable[..., Tensor]


def deferred(
    regions: Regions, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, dtype: torch.dtype, may_be_freed: bool
) -> Tensor:
    return _Defer.apply(hidden, weight, bias, _Head(regions, hidden, weight, bias, dtype, may_be_freed))


@dataclass(eq=False)
class _Head:
    """One call of the head, shared by all the lazy tensors made from it. Without a weight, `hidden` are the logits."""

    regions: Regions
    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype
    may_be_freed: bool
    fusable: bool = True
    tracked: bool = field(default_factory=autograd_tracks)
    refusal: str = ""  # Why a cross-entropy was not fused.
    notes: list[weakref.ref[_Note]] = field(default_factory=list)

    def __post_init__(self) -> None:
        # An optimizer may step, and FSDP may free the weight, before the logits are read.
        def lasting(x: Tensor) -> Tensor:
            return x.detach().to(self.dtype, copy=True) if x.requires_grad or self.may_be_freed else x.detach()

        self.snapshot = [self.hidden.detach(), *(None if x is None else lasting(x) for x in (self.weight, self.bias))]
        self.versions, self._parameters = self._versions(), self._parameters_now()

    def is_unchanged(self) -> bool:
        """Whether a loss may read the head itself, as it must for the gradient, in place of the snapshot."""
        return self.versions == self._versions() and self._parameters == self._parameters_now()

    def _parameters_now(self) -> list[tuple[int, ...]]:
        parameters = [x for x in (self.weight, self.bias) if x is not None]
        return [(version_of(x), x.data_ptr(), _optimizer_steps()[0] if x.requires_grad else 0) for x in parameters]

    def _versions(self) -> list[int]:
        return [version_of(x) for x in self.snapshot if x is not None]

    def report(self, reader: str) -> None:
        """Before `compute`. A loss may have been fused already, and what is said must hold then too."""
        if self.weight is not None and (first := self.notes[0]()) and first.value is None:
            reason = self.refusal or f"`{reader}` read them: only a cross-entropy before that is fused with the head"
            self.regions.log.declined[f"all the logits were computed in a step with gradients, as {reason}"] = None

    def compute(self) -> None:
        """All at once: after this, one of them may be written to, and its copies must not see that."""
        if self.versions != self._versions():
            raise RuntimeError(
                "these logits were never computed, and the head or its input has since been changed in place: "
                "read them (for example with .clone().sum()) before that change"
            )
        self.fusable = False
        with torch.no_grad(), without_autocast():
            for note in filter(None, [reference() for reference in self.notes]):
                if note.value is None:
                    note.value = (
                        note.op(note.parent.value) if note.parent else self.regions.project(*self.snapshot, self.dtype)
                    )


@dataclass(eq=False)
class _Note:
    """How one lazy tensor comes about. Its tokens are those of `rows(hidden)`, and `steps` then apply to each logit.

    If `turned`, it is [sequences, classes, length], as a cross-entropy takes it. Unless autograd `tracked` all of
    that, any history that it has is someone else's, such as a custom function's, which a fused loss would bypass.
    """

    head: _Head
    parent: _Note | None = None
    op: Callable[[Any], Tensor] = Tensor.detach
    rows: tuple[Callable[[Tensor], Tensor], ...] = ()
    steps: tuple[tuple[Any, ...], ...] = ()
    detached: bool = False
    turned: bool = False
    tracked: bool = True
    value: Tensor | None = None

    def __post_init__(self) -> None:
        self.head.notes.append(weakref.ref(self))


class _Defer(torch.autograd.Function):
    """Gives the lazy logits a history, for the uses that read them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, head: _Head) -> Tensor:
        ctx.save_for_backward(None if weight is None else hidden, weight)
        shape = hidden.shape if weight is None else (*hidden.shape[:-1], weight.shape[0])
        note = _Note(head, tracked=head.tracked)
        return LazyLogits(torch.empty(shape, dtype=head.dtype, device="meta"), hidden.device, note)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (hidden, weight), rows = ctx.saved_tensors, grad.flatten(0, -2)
        if weight is None:
            return grad, None, None, None
        return (
            grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None,
            rows.T @ hidden.flatten(0, -2).to(grad.dtype) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


class LazyLogits(Tensor):
    note: _Note
    shadow: Tensor  # The same shape and strides on the meta device.

    @staticmethod
    def __new__(cls: type, shadow: Tensor, device: torch.device, note: _Note) -> LazyLogits:
        self = wrapper_tensor(cls, shadow, device)
        self.note, self.shadow = note, shadow
        return self

    def is_tracked(self) -> bool:
        """A custom function that marks a tensor as written to gives it another history, too."""
        return self.note.tracked and version_of(self) == 0

    def computed(self, reader: str) -> Tensor:
        if self.note.value is None:
            if self.requires_grad or self.note.head.hidden.requires_grad:
                self.note.head.report(reader)
            self.note.head.compute()
        assert self.note.value is not None
        return self.note.value

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        with without_subclass_functions():
            if function is F.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if name in _READERS:
                return getattr(args[0].computed(name).detach().requires_grad_(args[0].requires_grad), name)(
                    *args[1:], **kwargs
                )
            if name == "__deepcopy__":
                return args[0].computed(name).clone()
            if name in _WATCHERS:
                args[0].note.head.fusable = False
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if torch.is_inference_mode_enabled():  # A view of an ordinary tensor must be an ordinary tensor.
            with outside_inference_mode():
                return cls.__torch_dispatch__(op, _types, args, kwargs)
        kwargs = kwargs or {}
        if isinstance(args[0], LazyLogits) and (noted := _noted(args[0], op, args[1:], kwargs)) is not None:
            return noted
        reader = op.__name__.partition(".")[0]
        args, kwargs = tree_map(lambda x: x.computed(reader) if isinstance(x, LazyLogits) else x, (args, kwargs))
        return op(*args, **kwargs)


def _noted(logits: LazyLogits, op: Any, rest: Sequence[Any], kwargs: dict[str, Any]) -> LazyLogits | None:
    """The lazy result of an op, if the op treats every token's row of logits alike."""
    parent = logits.note
    known = op in _ELEMENTWISE or op in (_COPIES if parent.turned else _REARRANGEMENTS)
    if op is not aten.detach.default and (
        not known or parent.value is not None or any(isinstance(x, Tensor) for x in rest)
    ):
        return None
    if kwargs.get("device", logits.device) != logits.device:
        return None
    shadow = op(logits.shadow, *rest, **{key: x for key, x in kwargs.items() if key != "device"})
    if op in _TURNS:
        dims = rest[0] if op is aten.permute.default else [0, *sorted((dim % 3 for dim in rest), reverse=True)]
        if shadow.dim() != 3 or [dim % 3 for dim in dims] != [0, 2, 1]:
            return None
    elif shadow.dim() < 2 or shadow.shape[-1] != logits.shadow.shape[-1] or not shadow.is_floating_point():
        return None
    rows, steps = parent.rows, parent.steps
    if op in _ELEMENTWISE:
        steps += ((_ELEMENTWISE[op], *([shadow.dtype] if op is aten._to_copy.default else rest)),)
    elif shadow.shape != logits.shadow.shape and op not in _TURNS:
        rows += (
            (lambda x: op(x, *rest, **kwargs))
            if op is aten.slice.Tensor
            else (lambda x: x.reshape(*shadow.shape[:-1], x.shape[-1])),
        )
    detached, turned = parent.detached or op is aten.detach.default, parent.turned or op in _TURNS
    tracked = logits.is_tracked() and autograd_tracks()
    note = _Note(parent.head, parent, lambda x: op(x, *rest, **kwargs), rows, steps, detached, turned, tracked)
    return LazyLogits(shadow, logits.device, note)


def _refusal(logits: LazyLogits, target: Tensor) -> str:
    note, head, shape = logits.note, logits.note.head, logits.shadow.shape
    if len(shape) != 2 + note.turned or target.shape != shape[::2] or target.dtype != torch.int64:
        return "their cross-entropy is not over rows of logits with a class index for each"
    if not head.fusable:
        return "a hook watches them, or their gradient is kept"  # Or they are computed, and that was reported.
    if not logits.is_tracked() and logits.requires_grad and torch.is_grad_enabled():
        return "they pass through a torch.autograd.Function first, such as DDP's for find_unused_parameters"
    if note.detached or (head.weight is not None and head.weight.requires_grad and not torch.is_grad_enabled()):
        return "a cross-entropy took them without gradients"
    return "" if head.is_unchanged() else "the head or its input changed before their cross-entropy"


def _fused_loss(input: Any, target: Tensor, **options: Any) -> Tensor | None:
    if not isinstance(input, LazyLogits):
        return None
    note, head = input.note, input.note.head
    if refusal := _refusal(input, target):
        head.refusal = refusal
        return None
    hidden, steps, score = head.hidden, note.steps, head.regions.score
    if torch.is_autocast_enabled(input.device.type):
        steps += (("to", torch.promote_types(input.dtype, torch.float32)),)
    with (
        torch.set_grad_enabled(input.requires_grad and torch.is_grad_enabled()),
        torch.autocast(input.device.type, enabled=False),
    ):
        for rows in note.rows:
            hidden = rows(hidden)
        if not note.turned:
            return score((hidden, head.weight, head.bias, head.dtype), steps, target, options)
        loss = score((hidden.flatten(0, 1), head.weight, head.bias, head.dtype), steps, target.flatten(), options)
        return loss.view(target.shape) if loss.dim() else loss
