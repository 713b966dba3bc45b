"""Logits that are computed only if someone reads them.

A model's head and its loss are called apart, with other code between them. The head returns `LazyLogits`, which note
whatever is done to each of their rows. A reduction of those rows then runs with the head, in chunks. Any other use
computes them, and from then on they are an ordinary tensor.
"""

from __future__ import annotations

import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals.distributed_api import is_fsdp_hook
from distfuse.internals.torch_api import (
    autograd_tracks,
    is_transformed,
    outside_inference_mode,
    schema_of,
    tree_leaves,
    tree_map,
    untraced,
    version_of,
    view_base,
    without_autocast,
    without_subclass_functions,
    wrapper_tensor,
)
from distfuse.mesh.calls import Call, Head, filled, postpone, project, reduce_rows
from distfuse.mesh.chunks import Product, Step, factor_of
from distfuse.mesh.collectives import AxisGroup
from distfuse.mesh.context import score_in_parts
from distfuse.mesh.formulas import (
    Applied,
    Fixed,
    Formula,
    Logits,
    Move,
    Operand,
    Term,
    blank_rows,
    calls_in,
    detached,
    moved,
    parts_of,
    pick_rows,
    reshape_rows,
)
from distfuse.mesh.reductions import REDUCTIONS, Rows, pick, pick_log_probability
from distfuse.mesh.replicas import GradientAverage

__all__ = ["LazyLogits", "deferred", "filled", "postpone"]

aten = torch.ops.aten
_STEPS = {aten.mul.Tensor: "mul", aten.div.Tensor: "div", aten.tanh.default: "tanh", aten._to_copy.default: "to"}
_COPIES, _TURNS = (aten.clone.default, aten.alias.default), (aten.transpose.int, aten.permute.default)
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
_PICKS = (aten.slice.Tensor, aten.select.int)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
# Beside those that torch tags as pointwise.
_POINTWISE = (aten._to_copy.default, aten.masked_fill.Scalar, aten.masked_fill.Tensor, aten.rsub.Scalar)
_DISTANCES = (aten.mse_loss.default, aten.smooth_l1_loss.default, aten.huber_loss.default)  # If they do not reduce.
_NOT_BY_ROW = frozenset([torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output])
# Their second argument is a dimension, and they stay within a row if that is the last.
_ALONG_ROWS = (aten._softmax.default, aten._log_softmax.default, aten.cumsum.default, aten.slice.Tensor)
_DEEPEST_FORMULA = 100
_PARENT = object()
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}  # torch takes these too.
_BYPASSED = (
    "these logits have no gradient of their own, as a loss on them ran in chunks with the head: "
    "call logits.retain_grad() before that loss"
)
# These reach for the data without going through the dispatcher.
_READERS = frozenset(
    {"data_ptr", "tolist", "numpy", "untyped_storage"}
    | {"__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__"}
)
_WRITERS = frozenset(["apply_", "map_", "map2_"])
_WATCHERS = frozenset(["register_hook", "retain_grad", "requires_grad_", "requires_grad="])


class _Local(threading.local):
    in_python_call = False  # As opposed to autograd's own formulas, whose gradients had better not be lazy.


_local = _Local()


def deferred(
    head: Head, product: Product, classes: int, may_be_freed: bool, scored: bool = False, cp: AxisGroup | None = None
) -> Tensor:
    """If they are `scored`, the step has computed its own loss already."""
    if torch.is_inference_mode_enabled():  # Their views are ordinary tensors, so they must be too.
        with torch.inference_mode(False), torch.no_grad():
            return deferred(head, product, classes, may_be_freed, scored, cp)
    return _Defer.apply(*product[:3], Call(head, product, classes, may_be_freed, scored=scored, cp=cp))


@dataclass
class _Gradient:
    """Whether a lazy tensor's own is wanted, and whether that of a reduction goes past it."""

    watched: bool = False
    bypassed: bool = False


@dataclass(eq=False)
class _Note:
    """How one lazy tensor comes about: row by row as its `formula`, and whole as `op` of its `parents`, if any.

    If `turned`, it is [sequences, classes, length], as a cross-entropy takes it. Unless autograd `tracked` all of
    that, any history that it has is someone else's, such as a custom function's, which a fused loss would bypass.
    """

    formula: Formula
    op: Callable[..., Tensor]
    parents: tuple[_Note, ...] = ()
    turned: bool = False
    tracked: bool = True
    value: Tensor | None = None
    gradient: _Gradient = field(default_factory=_Gradient)

    def __post_init__(self) -> None:
        families = list({id(parent.family): parent.family for parent in self.parents}.values())
        self.family: list[weakref.ref[_Note]] = families[0] if families else []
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


class _Defer(torch.autograd.Function):
    """Gives the lazy logits a history, for the uses that read them."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Any, call: Call) -> Tensor:
        ctx.save_for_backward(None if weight is None else hidden, weight)
        ctx.tp = call.head.tp
        shadow = torch.empty((*hidden.shape[:-1], call.classes), dtype=call.product.dtype, device="meta")
        logits = Logits((Term(call),))
        note = _Note(logits, functools.partial(project, logits), tracked=call.tracked)
        return LazyLogits(shadow, hidden.device, note)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        if weight is None:
            return grad, None, None, None
        grad = grad if ctx.tp is None else grad.narrow(-1, *ctx.tp.span(grad.shape[-1]))
        rows = grad.reshape(-1, len(weight))
        return (
            grad @ weight.to(grad.dtype) if ctx.needs_input_grad[0] else None,
            rows.T @ hidden.reshape(-1, weight.shape[1]).to(grad.dtype) if ctx.needs_input_grad[1] else None,
            rows.sum(0) if ctx.needs_input_grad[2] else None,
            None,
        )


class LazyLogits(Tensor):
    note: _Note
    shadow: Tensor  # The same shape and strides on the meta device.
    views: list[weakref.ref[Tensor]]  # Those that autograd follows.

    @staticmethod
    def __new__(cls: type, shadow: Tensor, device: torch.device, note: _Note) -> LazyLogits:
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
                self.data = LazyLogits(self.shadow, value.device, self.note)

    @classmethod
    @untraced
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__set__":
            name = f"{function.__self__.__name__}="
        with without_subclass_functions():
            if function is F.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
                return loss
            if function in REDUCTIONS and (result := _reduced(function, args, kwargs)) is not None:
                return result
            if name in _READERS:
                return getattr(args[0].computed(name).detach().requires_grad_(args[0].requires_grad), name)(
                    *args[1:], **kwargs
                )
            if name in _WRITERS:
                function(*_values(args, name), **kwargs)
                return args[0]
            if name == "data=":
                function(*_values(args, "data"))
                return args[0].follow_value()
            if name in ("clone", "cpu") or (name == "to" and kwargs.get("copy")):  # Whoever copies them keeps them.
                args, kwargs = tree_map(lambda x: x.ordinary(name) if isinstance(x, LazyLogits) else x, (args, kwargs))
                return function(*args, **kwargs)
            if name == "__deepcopy__":
                return args[0].computed(name).clone()
            for call in args[0].note.calls if name in _WATCHERS else ():
                if name == "register_hook" and _ignores_the_gradient(args[1]):
                    call.hooks.append(args[1])
                else:
                    call.fusable, args[0].note.gradient.watched = False, True
            asked = args[1] if function is torch.autograd.grad else ()
            if any(isinstance(x, LazyLogits) and x.note.gradient.bypassed for x in asked):
                raise RuntimeError(_BYPASSED)
            result = _from_python(function, *args, **kwargs)
            for x in result if isinstance(result, tuple | list) else [result]:
                if isinstance(x, Tensor) and x.requires_grad and (base := view_base(x)) is not x:
                    getattr(base, "views", []).append(weakref.ref(x))
            return result

    @classmethod
    @untraced
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():  # A view of an ordinary tensor must be an ordinary tensor.
            with outside_inference_mode():
                result = op.decompose(*args, **kwargs)  # In this mode, ops such as `reshape` arrive whole.
                return cls.__torch_dispatch__(op, _types, args, kwargs) if result is NotImplemented else result
        if (lazy := _noted(op, args, kwargs)) is not None:
            return lazy
        name = op.__name__.partition(".")[0]
        # Autograd would make such a view again from the new shape, and send its gradient to other elements.
        reshapes = torch.Tag.inplace_view in op.tags and op is not aten.detach_.default
        if reshapes and any(view() is not None for view in getattr(args[0], "views", ())):
            raise RuntimeError(f"`{name}` would reshape lazy logits under a view of them: clone() them first")
        values, options = _values((args, kwargs), name)
        result = op(*values, **options)
        for x in tree_leaves((args, kwargs)) if schema_of(op).is_mutable else ():
            if isinstance(x, LazyLogits):
                x.follow_value()
        return result


def _values(tree: Any, reader: str) -> Any:
    return tree_map(lambda x: x.computed(reader) if isinstance(x, LazyLogits) else x, tree)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset(), x.dtype


def _ignores_the_gradient(hook: Any) -> bool:
    """Data parallelism hooks a model's outputs to learn that backward begins, which a fused loss can tell it too."""
    return isinstance(getattr(hook, "__self__", None), GradientAverage) or is_fsdp_hook(hook)


def _from_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before, _local.in_python_call = _local.in_python_call, True
    try:
        return function(*args, **kwargs)
    finally:
        _local.in_python_call = before


def _noted(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The lazy result of an op, if the op treats every token's row of logits alike."""
    lazy = [x for x in tree_leaves((args, kwargs)) if isinstance(x, LazyLogits)]
    if op is aten.detach.default:
        return _child(detached(lazy[0].note.formula), op(lazy[0].shadow), op, lazy)
    if any(x.note.value is not None or x.note.formula.depth > _DEEPEST_FORMULA for x in lazy):
        return None
    if any(_is_stack(x.note.formula) for x in lazy):
        return _unstacked(op, *args, **kwargs) if op is aten.logsumexp.default else None
    if op is aten.stack.default:
        return _stacked(*args)
    if op in _COPIES:
        return _child(_formula(lazy[0]), op(lazy[0].shadow, **kwargs), functools.partial(op, **kwargs), lazy)
    if op is aten.add.Tensor and not kwargs and (total := _summed(*args)) is not None:
        return total
    pointwise = op in _POINTWISE or (torch.Tag.pointwise in op.tags and _NOT_BY_ROW.isdisjoint(op.tags))
    pointwise = pointwise or (op in _DISTANCES and tuple(args[2:3]) == (0,))
    if pointwise and not schema_of(op).is_mutable and len(schema_of(op).returns) == 1:
        return _applied(op, args, kwargs)
    if len(lazy) > 1 or lazy[0] is not args[0] or lazy[0].note.turned:
        return None
    if op in _ALONG_ROWS and args[1:2] in ((-1,), (lazy[0].dim() - 1,)) and lazy[0].shape != _shape(op, args):
        return _applied(op, (args[0], -1, *args[2:]), kwargs)
    if op in _SPLITS:
        return _split(op, *args)
    return _picked(*args) if op is aten.index.Tensor else _rearranged(op, *args)


def _shape(op: Any, args: Sequence[Any]) -> torch.Size | None:
    """That of a slice, which may leave out nothing."""
    return op(args[0].shadow, *args[1:]).shape if op is aten.slice.Tensor else None


def _formula(x: LazyLogits) -> Formula:
    return x.note.formula if x.requires_grad else detached(x.note.formula)


def _child(
    formula: Formula, shadow: Tensor, op: Callable[..., Tensor], parents: Sequence[LazyLogits], turns: bool = False
) -> LazyLogits:
    tracked = autograd_tracks() and all(x.is_tracked() or not x.requires_grad for x in parents)
    note = _Note(formula, op, tuple(x.note for x in parents), turns or parents[0].note.turned, tracked)
    return LazyLogits(shadow, parents[0].device, note)


def _rearranged(op: Any, logits: LazyLogits, *rest: Any) -> LazyLogits | None:
    if op not in (*_RESHAPES, *_PICKS, *_TURNS) or (op is aten.select.int and rest[0] in (-1, logits.dim() - 1)):
        return None
    shadow, formula = op(logits.shadow, *rest), _formula(logits)
    if op in _TURNS:
        dims = rest[0] if op is aten.permute.default else [0, *sorted((dim % 3 for dim in rest), reverse=True)]
        if shadow.dim() != 3 or [dim % 3 for dim in dims] != [0, 2, 1]:
            return None
    elif shadow.dim() < 2 or shadow.shape[-1] != logits.shape[-1]:
        return None
    elif shadow.shape != logits.shape:
        formula = moved(formula, Move(op, rest) if op in _PICKS else Move(reshape_rows, tuple(shadow.shape[:-1])))
    return _child(formula, shadow, lambda x: op(x, *rest), [logits], turns=op in _TURNS)


def _split(op: Any, logits: LazyLogits, *rest: Any) -> list[LazyLogits | None] | None:
    unbinds = op is aten.unbind.int
    pieces, dim = op(logits.shadow, *rest), (*rest[0 if unbinds else 1 :], 0)[0] % logits.dim()
    if dim == logits.dim() - 1 or logits.dim() - unbinds < 2:
        return None
    if unbinds:
        return [_rearranged(aten.select.int, logits, dim, n) for n in range(len(pieces))]
    ends = itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)
    return [_rearranged(aten.slice.Tensor, logits, dim, *span) for span in itertools.pairwise(ends)]


def _stacked(parts: Sequence[Tensor], dim: int = 0) -> LazyLogits | None:
    """A mixture of distributions is usually written `stack([...]).logsumexp(0)`. Any other use computes the stack."""
    lazy = [x for x in parts if isinstance(x, LazyLogits) and not x.note.turned and x.dtype == parts[0].dtype]
    if dim or not _local.in_python_call or not 1 < len(lazy) == len(parts) or not all(_fits(x, lazy[0]) for x in lazy):
        return None
    formula, shadow = Applied(torch.stack, tuple(map(_formula, lazy))), torch.stack([x.shadow for x in lazy])
    return _child(formula, shadow, lambda *values: torch.stack(values), lazy)


def _is_stack(formula: Any) -> bool:
    op = getattr(formula, "op", None)
    return _is_stack(formula.arguments[0]) if op is aten.detach.default else op is torch.stack


def _unstacked(op: Any, stack: LazyLogits, dims: Sequence[int], keepdim: bool = False) -> LazyLogits | None:
    formula: Any = stack.note.formula
    if list(dims) != [0] or keepdim or formula.op is not torch.stack or not stack.is_floating_point():
        return None
    mixed = functools.reduce(lambda *pair: Applied(aten.logaddexp.default, pair), formula.arguments)
    return _child(
        mixed if stack.requires_grad else detached(mixed), op(stack.shadow, dims), lambda x: op(x, dims), [stack]
    )


def _picked(logits: LazyLogits, indices: Sequence[Tensor | None]) -> LazyLogits | None:
    """Rows by a mask, or by their indices."""
    masks = [x for x in indices if x is not None and x.dtype in (torch.bool, torch.uint8)]
    if not _local.in_python_call or len(indices) + sum(x.dim() - 1 for x in masks) >= logits.dim():
        return None
    rows = logits.shape[:-1]
    numbers = aten.index.Tensor(torch.arange(rows.numel(), device=logits.device).view(rows), indices)
    if not numbers.dim():
        return None
    move = Move(functools.partial(pick_rows, numbers=numbers))
    shadow = logits.shadow.new_empty(*numbers.shape, logits.shape[-1])
    return _child(moved(_formula(logits), move), shadow, move.op, [logits])


def _applied(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> LazyLogits | None:
    """An op on each row by itself, with numbers, other lazy logits, and tensors that broadcast."""
    lazy = [x for x in args if isinstance(x, LazyLogits)]
    others = [x for x in args if isinstance(x, Tensor) and not isinstance(x, LazyLogits)]
    if not lazy or any(isinstance(x, Tensor | list) for x in kwargs.values()):
        return None
    first = lazy[0]
    alone = len(lazy) == 1 and not others
    if not (_local.in_python_call or (alone and op in _STEPS)) or (not alone and any(x.note.turned for x in lazy)):
        return None
    if kwargs.get("device", first.device) != first.device:
        return None
    if not all(_fits(x, first) for x in (*lazy, *others)):
        return None
    shadows = [x.shadow if isinstance(x, LazyLogits) else x.to("meta") if isinstance(x, Tensor) else x for x in args]
    try:
        shadow = op(*shadows, **{key: x for key, x in kwargs.items() if key != "device"})
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return None  # The op itself says best what is wrong.
    adds_zero = op is aten.add.Tensor and type(args[1]) in (int, float) and args[1] == 0
    if (op is aten._to_copy.default and shadow.dtype == first.dtype) or adds_zero:  # Only a copy, and so one to keep.
        return None
    arguments: list[Any] = [_argument(x, first.shape[:-1], fixed=op in (*_ALONG_ROWS, *_DISTANCES)) for x in args]
    values = [x.copy if isinstance(x, Operand) else given for x, given in zip(arguments, args)]
    values = [_PARENT if isinstance(x, LazyLogits) else x for x in values]

    def whole(*parents: Tensor) -> Tensor:
        pending = iter(parents)
        return op(*(next(pending) if x is _PARENT else x for x in values), **kwargs)

    if op is aten.masked_fill.Scalar and args[2] == 0 and others and _keeps_zeros(first, others[0]):
        blank = functools.partial(blank_rows, mask=values[1])
        return _child(moved(_formula(first), Move(blank)), shadow, whole, lazy)
    options = {"dtype": shadow.dtype} if op is aten._to_copy.default else kwargs
    return _child(Applied(op, tuple(arguments), options), shadow, whole, lazy)


def _keeps_zeros(logits: LazyLogits, mask: Tensor) -> bool:
    """Whether zeros in these rows of the hidden states give zeros here. A cross-entropy then keeps its own kernels."""
    plain = _as_steps(logits.note.formula) and mask.shape[-1:] == (1,)
    return bool(plain) and all(call.product.bias is None for call in logits.note.calls)


def _fits(x: Tensor, logits: LazyLogits) -> bool:
    """Whether each row's part of this operand can be had without making it any larger than a number for each row."""
    if type(x) not in (Tensor, torch.nn.Parameter, LazyLogits) or x.layout != torch.strided:
        return False
    if x.device != logits.device or x.dim() > logits.dim():
        return x.is_cpu and not x.dim()
    if x.shape == logits.shape or isinstance(x, LazyLogits):
        return x.shape == logits.shape
    broadcasts = all(size in (1, wanted) for size, wanted in zip(reversed(x.shape), reversed(logits.shape)))
    return broadcasts and (x.shape[:-1].numel() == 1 or x.shape[-1] == 1)


def _argument(x: Any, rows: Sequence[int], fixed: bool = False) -> Any:
    if isinstance(x, Tensor):
        return _formula(x) if isinstance(x, LazyLogits) else Operand.of(x, rows)
    return x if type(x) in (int, float) and not fixed else Fixed(x)


def _as_steps(formula: Formula) -> tuple[Logits, list[Step]] | None:
    """If all that is done to one head's logits is to cast and scale them, and to take their tanh."""
    steps: list[Step] = []
    while isinstance(formula, Applied):
        source, *numbers = formula.arguments
        if formula.op is not aten.detach.default:
            if formula.op not in _STEPS or not all(type(x) in (int, float) for x in numbers):
                return None
            steps.insert(0, (_STEPS[formula.op], *numbers, *formula.options.values()))
        formula = source
    return (formula, steps) if isinstance(formula, Logits) else None


def _summed(left: Any, right: Any) -> LazyLogits | None:
    """The lazy sum of a head's logits and its adapter's. It has no parent: one projection computes it."""
    if not (isinstance(left, LazyLogits) and isinstance(right, LazyLogits) and left.shape == right.shape):
        return None
    head, terms = left.note.calls[0].head, list[Term]()
    for x in (left, right):
        if not (plain := _as_steps(x.note.formula)) or x.note.turned or not x.is_floating_point():
            return None
        for term in plain[0].terms:
            call, factor = term.call, factor_of(plain[1], term.call.product.dtype)
            if (
                head.tp is None
                or call.head != head
                or factor is None
                or (factor != 1 and call.product.bias is not None)
            ):
                return None
            if call.needs_gradient and not x.requires_grad:
                return None
            terms.append(term if factor == 1 else term.then(Move(torch.mul, (factor,))))
    shadow, logits = left.shadow + right.shadow, Logits(tuple(terms))
    if not shadow.is_contiguous():
        return None
    tracked = autograd_tracks() and all(x.is_tracked() or not x.requires_grad for x in (left, right))
    formula = Applied(aten._to_copy.default, (logits,), {"dtype": shadow.dtype})
    return LazyLogits(shadow, left.device, _Note(formula, lambda: project(logits).to(shadow.dtype), tracked=tracked))


def _may_be_fused(logits: Any) -> bool:
    """If not, the reason is left for whoever reports that they were computed."""
    if not isinstance(logits, LazyLogits) or logits.note.value is not None or _is_stack(logits.note.formula):
        return False
    note, refusal = logits.note, ""
    if not all(call.fusable for call in note.calls):
        refusal = "a hook watches them, or their gradient is kept"
    elif not logits.is_tracked() and logits.requires_grad and torch.is_grad_enabled():
        refusal = "they pass through a torch.autograd.Function first, such as DDP's for find_unused_parameters"
    elif any(isinstance(x, Operand) and x.has_other_history() for x in parts_of(note.formula, with_gradients=True)):
        refusal = "a tensor that they were combined with has been written to since"
    for call in note.calls if refusal else ():
        call.refusal = refusal
    return not refusal


def _reduced(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a function of the table, if it reduces each row of lazy logits."""
    if is_transformed() or "out" in kwargs:
        return None

    def rows_of(x: Any) -> Rows | None:
        if not _may_be_fused(x) or not x.numel():
            return None
        return Rows(x.shadow, x.device, x.note.turned, functools.partial(_on_rows, x))

    kwargs = {_NUMPY_NAMES.get(name, name): x for name, x in kwargs.items()}
    return _from_python(REDUCTIONS[function], function, rows_of, *args, **kwargs)


def _on_rows(logits: LazyLogits, op: Callable[..., Any], *args: Any, **options: Any) -> tuple[Tensor, ...] | None:
    """`op(matrix, *args, **options)`. Tensors among `args` broadcast to the rows."""
    rows = logits.shape[::2] if logits.note.turned else logits.shape[:-1]
    if not all(_may_be_fused(x) for x in args if isinstance(x, LazyLogits)):
        return None
    arguments = [_argument(x, rows, fixed=True) for x in (logits, *args)]
    if op is pick and (unnormalized := _under_log_softmax(arguments[0])):
        op, arguments[0] = pick_log_probability, unnormalized
    results = reduce_rows(Applied(op, tuple(arguments), options))
    for result in (x for x in results if x.requires_grad):
        _mark_as_bypassed([x.note for x in (logits, *args) if isinstance(x, LazyLogits)], result)
    return results


def _under_log_softmax(formula: Any) -> Formula | None:
    """The head's own logits, if it is their log-softmax in float32."""
    if getattr(formula, "op", None) is aten.detach.default:
        return (inner := _under_log_softmax(formula.arguments[0])) and detached(inner)
    if getattr(formula, "op", None) is not aten._log_softmax.default or not (plain := _as_steps(formula.arguments[0])):
        return None
    dtypes = [plain[0].terms[0].call.product.dtype, *(step[-1] for step in plain[1])]
    is_wide = formula.arguments[2].value or dtypes[-1] == torch.float32
    if not is_wide or any(dtype != torch.float32 for dtype in dtypes[1:]):
        return None
    has_gradient = plain[0] in parts_of(formula, with_gradients=True)
    return plain[0] if has_gradient else detached(plain[0])


def _mark_as_bypassed(notes: list[_Note], result: Tensor) -> None:
    """Whoever asks for their gradient from now on would miss this result's part of it."""
    for note in notes:
        note.gradient.bypassed = True
        notes += [parent for parent in note.parents if parent not in notes]
    gradients = [note.gradient for note in notes]

    def check(_gradient: Tensor) -> None:
        if any(gradient.watched for gradient in gradients):
            raise RuntimeError(_BYPASSED)

    result.register_hook(check)


def _fused_loss(input: Any, target: Tensor, **options: Any) -> Tensor | None:
    """A cross-entropy with little between it and the head has kernels of its own, and skips the ignored rows."""
    if not _may_be_fused(input) or not input.is_floating_point() or not (plain := _as_steps(input.note.formula)):
        return None
    note, shape, (logits, steps) = input.note, input.shape, plain
    if len(shape) != 2 + note.turned or target.shape != shape[::2] or target.dtype != torch.int64:
        return None
    trains, first = input.requires_grad and torch.is_grad_enabled(), note.calls[0]
    # A training step's own loss does not wait for a GPU. In eager too, a write before backward spoils the gradients.
    if not all(call.is_unchanged(by_value=input.is_cpu or not trains or first.scored) for call in note.calls):
        return None
    if torch.is_autocast_enabled(input.device.type):
        steps.append(("to", torch.promote_types(input.dtype, torch.float32)))
    with torch.set_grad_enabled(trains), torch.autocast(input.device.type, enabled=False):
        terms = [term.flattened() for term in logits.terms] if note.turned else logits.terms
        products = [term.call.rows_of(term.call.product, term.moves) for term in terms]
        score = functools.partial(score_in_parts, first.head.score, first.cp) if first.cp else first.head.score
        if (loss := score(products, tuple(steps), target.flatten(), options)) is None:
            return None
        first.scored = True
        for hook in first.hooks if loss.requires_grad else ():
            loss.register_hook(hook)
        return loss.view(target.shape) if note.turned and loss.dim() else loss
