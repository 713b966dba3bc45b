"""The ops that leave logits lazy, as they treat every row alike: each gives the formula of its result."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.internals.torch_api import (
    autograd_tracks,
    schema_of,
    tree_leaves,
)
from distfuse.mesh.calls import project
from distfuse.mesh.chunks import factor_of
from distfuse.mesh.formulas import (
    STEPS,
    Applied,
    Fixed,
    Formula,
    Logits,
    Move,
    Operand,
    Term,
    as_steps,
    blank_rows,
    detached,
    is_stack,
    moved,
    pick_rows,
    reshape_rows,
)
from distfuse.mesh.notes import Note, NotedTensor, local

aten = torch.ops.aten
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


def noted(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The lazy result of an op, if the op treats every token's row of logits alike."""
    lazy = [x for x in tree_leaves((args, kwargs)) if isinstance(x, NotedTensor)]
    if op is aten.detach.default:
        return _child(detached(lazy[0].note.formula), op(lazy[0].shadow), op, lazy)
    if any(x.note.value is not None or x.note.formula.depth > _DEEPEST_FORMULA for x in lazy):
        return None
    if any(is_stack(x.note.formula) for x in lazy):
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


def _formula(x: NotedTensor) -> Formula:
    return x.note.formula if x.requires_grad else detached(x.note.formula)


def _child(
    formula: Formula, shadow: Tensor, op: Callable[..., Tensor], parents: Sequence[NotedTensor], turns: bool = False
) -> NotedTensor:
    tracked = autograd_tracks() and all(x.is_tracked() or not x.requires_grad for x in parents)
    note = Note(formula, op, tuple(x.note for x in parents), turns or parents[0].note.turned, tracked)
    return type(parents[0])(shadow, parents[0].device, note)


def _rearranged(op: Any, logits: NotedTensor, *rest: Any) -> NotedTensor | None:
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


def _split(op: Any, logits: NotedTensor, *rest: Any) -> list[NotedTensor | None] | None:
    unbinds = op is aten.unbind.int
    pieces, dim = op(logits.shadow, *rest), (*rest[0 if unbinds else 1 :], 0)[0] % logits.dim()
    if dim == logits.dim() - 1 or logits.dim() - unbinds < 2:
        return None
    if unbinds:
        return [_rearranged(aten.select.int, logits, dim, n) for n in range(len(pieces))]
    ends = itertools.accumulate((piece.shape[dim] for piece in pieces), initial=0)
    return [_rearranged(aten.slice.Tensor, logits, dim, *span) for span in itertools.pairwise(ends)]


def _stacked(parts: Sequence[Tensor], dim: int = 0) -> NotedTensor | None:
    """A mixture of distributions is usually written `stack([...]).logsumexp(0)`. Any other use computes the stack."""
    lazy = [x for x in parts if isinstance(x, NotedTensor) and not x.note.turned and x.dtype == parts[0].dtype]
    if dim or not local.in_python_call or not 1 < len(lazy) == len(parts) or not all(_fits(x, lazy[0]) for x in lazy):
        return None
    formula, shadow = Applied(torch.stack, tuple(map(_formula, lazy))), torch.stack([x.shadow for x in lazy])
    return _child(formula, shadow, lambda *values: torch.stack(values), lazy)


def _unstacked(op: Any, stack: NotedTensor, dims: Sequence[int], keepdim: bool = False) -> NotedTensor | None:
    formula: Any = stack.note.formula
    if list(dims) != [0] or keepdim or formula.op is not torch.stack or not stack.is_floating_point():
        return None
    mixed = functools.reduce(lambda *pair: Applied(aten.logaddexp.default, pair), formula.arguments)
    return _child(
        mixed if stack.requires_grad else detached(mixed), op(stack.shadow, dims), lambda x: op(x, dims), [stack]
    )


def _picked(logits: NotedTensor, indices: Sequence[Tensor | None]) -> NotedTensor | None:
    """Rows by a mask, or by their indices."""
    masks = [x for x in indices if x is not None and x.dtype in (torch.bool, torch.uint8)]
    if not local.in_python_call or len(indices) + sum(x.dim() - 1 for x in masks) >= logits.dim():
        return None
    rows = logits.shape[:-1]
    numbers = aten.index.Tensor(torch.arange(rows.numel(), device=logits.device).view(rows), indices)
    if not numbers.dim():
        return None
    move = Move(functools.partial(pick_rows, numbers=numbers))
    shadow = logits.shadow.new_empty(*numbers.shape, logits.shape[-1])
    return _child(moved(_formula(logits), move), shadow, move.op, [logits])


def _applied(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> NotedTensor | None:
    """An op on each row by itself, with numbers, other lazy logits, and tensors that broadcast."""
    lazy = [x for x in args if isinstance(x, NotedTensor)]
    others = [x for x in args if isinstance(x, Tensor) and not isinstance(x, NotedTensor)]
    if not lazy or any(isinstance(x, Tensor | list) for x in kwargs.values()):
        return None
    first = lazy[0]
    alone = len(lazy) == 1 and not others
    if not (local.in_python_call or (alone and op in STEPS)) or (not alone and any(x.note.turned for x in lazy)):
        return None
    if kwargs.get("device", first.device) != first.device:
        return None
    if not all(_fits(x, first) for x in (*lazy, *others)):
        return None
    shadows = [x.shadow if isinstance(x, NotedTensor) else x.to("meta") if isinstance(x, Tensor) else x for x in args]
    try:
        shadow = op(*shadows, **{key: x for key, x in kwargs.items() if key != "device"})
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return None  # The op itself says best what is wrong.
    adds_zero = op is aten.add.Tensor and type(args[1]) in (int, float) and args[1] == 0
    if (op is aten._to_copy.default and shadow.dtype == first.dtype) or adds_zero:  # Only a copy, and so one to keep.
        return None
    arguments: list[Any] = [as_argument(x, first.shape[:-1], fixed=op in (*_ALONG_ROWS, *_DISTANCES)) for x in args]
    values = [x.copy if isinstance(x, Operand) else given for x, given in zip(arguments, args)]
    values = [_PARENT if isinstance(x, NotedTensor) else x for x in values]

    def whole(*parents: Tensor) -> Tensor:
        pending = iter(parents)
        return op(*(next(pending) if x is _PARENT else x for x in values), **kwargs)

    if op is aten.masked_fill.Scalar and args[2] == 0 and others and _keeps_zeros(first, others[0]):
        blank = functools.partial(blank_rows, mask=values[1])
        return _child(moved(_formula(first), Move(blank)), shadow, whole, lazy)
    options = {"dtype": shadow.dtype} if op is aten._to_copy.default else kwargs
    return _child(Applied(op, tuple(arguments), options), shadow, whole, lazy)


def _keeps_zeros(logits: NotedTensor, mask: Tensor) -> bool:
    """Whether zeros in these rows of the hidden states give zeros here. A cross-entropy then keeps its own kernels."""
    plain = as_steps(logits.note.formula) and mask.shape[-1:] == (1,)
    return bool(plain) and all(call.product.bias is None for call in logits.note.calls)


def _fits(x: Tensor, logits: NotedTensor) -> bool:
    """Whether each row's part of this operand can be had without making it any larger than a number for each row."""
    if type(x) not in (Tensor, torch.nn.Parameter, type(logits)) or x.layout != torch.strided:
        return False
    if x.device != logits.device or x.dim() > logits.dim():
        return x.is_cpu and not x.dim()
    if x.shape == logits.shape or isinstance(x, NotedTensor):
        return x.shape == logits.shape
    broadcasts = all(size in (1, wanted) for size, wanted in zip(reversed(x.shape), reversed(logits.shape)))
    return broadcasts and (x.shape[:-1].numel() == 1 or x.shape[-1] == 1)


def as_argument(x: Any, rows: Sequence[int], fixed: bool = False) -> Any:
    if isinstance(x, Tensor):
        return _formula(x) if isinstance(x, NotedTensor) else Operand.of(x, rows)
    return x if type(x) in (int, float) and not fixed else Fixed(x)


def _summed(left: Any, right: Any) -> NotedTensor | None:
    """The lazy sum of a head's logits and its adapter's. It has no parent: one projection computes it."""
    if not (isinstance(left, NotedTensor) and isinstance(right, NotedTensor) and left.shape == right.shape):
        return None
    head, terms = left.note.calls[0].head, list[Term]()
    for x in (left, right):
        if not (plain := as_steps(x.note.formula)) or x.note.turned or not x.is_floating_point():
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
    return type(left)(shadow, left.device, Note(formula, lambda: project(logits).to(shadow.dtype), tracked=tracked))
