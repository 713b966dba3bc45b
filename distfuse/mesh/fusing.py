"""Runs a loss or another reduction of lazy logits with their head, in chunks."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.internals.torch_api import (
    is_transformed,
)
from distfuse.mesh.calls import reduce_rows
from distfuse.mesh.context import score_in_parts
from distfuse.mesh.formulas import (
    Applied,
    Formula,
    Operand,
    as_steps,
    detached,
    is_stack,
    parts_of,
)
from distfuse.mesh.notes import Note, NotedTensor, from_python
from distfuse.mesh.reductions import REDUCTIONS, Rows, pick, pick_log_probability
from distfuse.mesh.row_ops import as_argument

aten = torch.ops.aten
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}  # torch takes these too.
BYPASSED = (
    "these logits have no gradient of their own, as a loss on them ran in chunks with the head: "
    "call logits.retain_grad() before that loss"
)


def _may_be_fused(logits: Any) -> bool:
    """If not, the reason is left for whoever reports that they were computed."""
    if not isinstance(logits, NotedTensor) or logits.note.value is not None or is_stack(logits.note.formula):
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


def reduced(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The result of a function of the table, if it reduces each row of lazy logits."""
    if is_transformed() or "out" in kwargs:
        return None

    def rows_of(x: Any) -> Rows | None:
        if not _may_be_fused(x) or not x.numel():
            return None
        return Rows(x.shadow, x.device, x.note.turned, functools.partial(_on_rows, x))

    kwargs = {_NUMPY_NAMES.get(name, name): x for name, x in kwargs.items()}
    return from_python(REDUCTIONS[function], function, rows_of, *args, **kwargs)


def _on_rows(logits: NotedTensor, op: Callable[..., Any], *args: Any, **options: Any) -> tuple[Tensor, ...] | None:
    """`op(matrix, *args, **options)`. Tensors among `args` broadcast to the rows."""
    rows = logits.shape[::2] if logits.note.turned else logits.shape[:-1]
    if not all(_may_be_fused(x) for x in args if isinstance(x, NotedTensor)):
        return None
    arguments = [as_argument(x, rows, fixed=True) for x in (logits, *args)]
    if op is pick and (unnormalized := _under_log_softmax(arguments[0])):
        op, arguments[0] = pick_log_probability, unnormalized
    results = reduce_rows(Applied(op, tuple(arguments), options))
    for result in (x for x in results if x.requires_grad):
        _mark_as_bypassed([x.note for x in (logits, *args) if isinstance(x, NotedTensor)], result)
    return results


def _under_log_softmax(formula: Any) -> Formula | None:
    """The head's own logits, if it is their log-softmax in float32."""
    if getattr(formula, "op", None) is aten.detach.default:
        return (inner := _under_log_softmax(formula.arguments[0])) and detached(inner)
    if getattr(formula, "op", None) is not aten._log_softmax.default or not (plain := as_steps(formula.arguments[0])):
        return None
    dtypes = [plain[0].terms[0].call.product.dtype, *(step[-1] for step in plain[1])]
    is_wide = formula.arguments[2].value or dtypes[-1] == torch.float32
    if not is_wide or any(dtype != torch.float32 for dtype in dtypes[1:]):
        return None
    has_gradient = plain[0] in parts_of(formula, with_gradients=True)
    return plain[0] if has_gradient else detached(plain[0])


def _mark_as_bypassed(notes: list[Note], result: Tensor) -> None:
    """Whoever asks for their gradient from now on would miss this result's part of it."""
    for note in notes:
        note.gradient.bypassed = True
        notes += [parent for parent in note.parents if parent not in notes]
    gradients = [note.gradient for note in notes]

    def check(_gradient: Tensor) -> None:
        if any(gradient.watched for gradient in gradients):
            raise RuntimeError(BYPASSED)

    result.register_hook(check)


def fused_loss(input: Any, target: Tensor, **options: Any) -> Tensor | None:
    """A cross-entropy with little between it and the head has kernels of its own, and skips the ignored rows."""
    if not _may_be_fused(input) or not input.is_floating_point() or not (plain := as_steps(input.note.formula)):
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
