"""The IR's coarse ops, each run by the function of its name in `library/`.

Like `call`, they have several results and state the layouts of their operands and results.
"""

from collections.abc import Sequence
from typing import Any

import torch

from distfuse.compile.errors import InvalidGraph
from distfuse.compile.extents import Shape
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.ops import Kind, op, same_shape
from distfuse.compile.tensors import dense_strides

TOKEN_MAJOR = (0, 2, 1, 3)


def _coarse(
    name: str,
    operands: Sequence[Value],
    slots: Sequence[bool],
    options: dict[str, Any],
    results: Sequence[TensorType | None],
    operand_strides: Sequence[Shape | None],
) -> Value:
    """`slots` tells, for each tensor parameter of the library function, whether it is given or None."""
    strides = [dense_strides(t.shape, TOKEN_MAJOR if len(t.shape) == 4 else None) if t else () for t in results]
    attrs = {"options": options, "slots": tuple(slots), "strides": tuple(strides)}
    return Value(name, tuple(operands), {**attrs, "operand_strides": tuple(operand_strides)}, tuple(results))


def _contiguous(operands: Sequence[Value]) -> list[Shape | None]:
    return [dense_strides(operand.shape) for operand in operands]


def _check_attention(q: Value, k: Value, v: Value) -> None:
    fit = q.rank == k.rank == v.rank == 4 and q.dtype == k.dtype == v.dtype and same_shape(k.shape[:3], v.shape[:3])
    if not (fit and same_shape((q.shape[0], q.shape[3]), (k.shape[0], k.shape[3]))):
        raise InvalidGraph(f"attention needs [batch, heads, length, size] operands that agree, not {q}, {k} and {v}")


@op(Kind.LIBRARY)
def attention(q: Value, k: Value, v: Value, *mask: Value, options: dict[str, Any], **_derived: Any) -> Value:
    """The output and each row's log-sum-exp. `options` are `causal`, `scale` and `varying`."""
    _check_attention(q, k, v)
    out = TensorType((*q.shape[:3], v.shape[3]), q.dtype)
    lse = TensorType(q.shape[:3], torch.promote_types(q.dtype, torch.float32))
    slots = (True, True, True, bool(mask))
    return _coarse("attention", (q, k, v, *mask), slots, options, (out, lse), [None] * (3 + len(mask)))


@op(Kind.LIBRARY)
def attention_backward(*operands: Value, options: dict[str, Any], **_derived: Any) -> Value:
    """From the output's gradient, q, k, v, the output, the log-sum-exp and perhaps a mask: dq, dk and dv."""
    grad, q, k, v, out, lse, *mask = operands
    _check_attention(q, k, v)
    tokens_first = dense_strides(out.shape, TOKEN_MAJOR)
    layouts = [tokens_first, None, None, None, tokens_first, dense_strides(lse.shape), *[None] * len(mask)]
    if not same_shape(grad.shape, out.shape):
        raise InvalidGraph(f"attention's output is {out}, but its gradient is {grad}")
    results = [TensorType(x.shape, x.dtype) for x in (q, k, v)]
    return _coarse("attention_backward", operands, (*[True] * 6, bool(mask)), options, results, layouts)


@op(Kind.LIBRARY)
def grouped_matmul(x: Value, matrices: Value, ends: Value, *, options: dict[str, Any], **_derived: Any) -> Value:
    """Each row of `x` times the matrix of its group, or with `transposed` its transpose. Groups stop at `ends`."""
    groups, inner, columns = (matrices.shape[n] for n in ((0, 2, 1) if options["transposed"] else (0, 1, 2)))
    if not same_shape((*ends.shape, *x.shape[1:]), (groups, inner)) or ends.dtype != torch.int32:
        raise InvalidGraph(f"rows of {x} that end at {ends} cannot be multiplied by {matrices}")
    operands, result = (x, matrices, ends), TensorType((x.shape[0], columns), x.dtype)
    return _coarse("grouped_matmul", operands, [True] * 3, options, [result], _contiguous(operands))


@op(Kind.LIBRARY)
def grouped_outer(x: Value, y: Value, ends: Value, **_derived: Any) -> Value:
    """For each group, its rows of `x` transposed times its rows of `y`."""
    if not (x.rank == y.rank == 2 and same_shape(x.shape[:1], y.shape[:1])) or ends.dtype != torch.int32:
        raise InvalidGraph(f"{x} and {y} are not the same rows, in groups that end at {ends}")
    result = TensorType((ends.shape[0], x.shape[1], y.shape[1]), x.dtype)
    return _coarse("grouped_outer", (x, y, ends), [True] * 3, {}, [result], _contiguous((x, y, ends)))


@op(Kind.LIBRARY)
def softmax_statistics(logits: Value, *class_weight: Value, options: dict[str, Any], **_derived: Any) -> Value:
    """For each row: its maximum, the log-sum-exp of what lies below that and, with `spread`, a weighted sum of it."""
    if logits.rank != 3 or not all(same_shape(x.shape, logits.shape[2:]) for x in class_weight):
        raise InvalidGraph(f"{logits} are not sequences of rows of logits, with the class weights {class_weight}")
    each = TensorType(logits.shape[:2], torch.float32)
    results, layouts = (each, each, each if options["spread"] else None), [None, *_contiguous(class_weight)]
    return _coarse("softmax_statistics", (logits, *class_weight), (True, bool(class_weight)), options, results, layouts)


def _head_gradients(weight: Value, options: dict[str, Any]) -> list[TensorType | None]:
    wanted = ((weight.shape, options["weight_grad"]), (weight.shape[:1], options["bias_grad"]))
    return [TensorType(shape, torch.float32) if needed else None for shape, needed in wanted]


@op(Kind.LIBRARY)
def linear_cross_entropy(*operands: Value, slots: Sequence[bool], options: dict[str, Any], **_derived: Any) -> Value:
    """From hidden states, weight, [bias], labels and [class weights]: each token's loss, and their sum's gradients."""
    hidden, weight = operands[:2]
    if hidden.rank != 2 or not same_shape(hidden.shape[1:], weight.shape[1:]):
        raise InvalidGraph(f"a head of {weight} does not fit {hidden}")
    losses = TensorType(hidden.shape[:1], torch.float32)
    results = losses, hidden.type if options["hidden_grad"] else None, *_head_gradients(weight, options)
    return _coarse("linear_cross_entropy", operands, slots, options, results, _contiguous(operands))


@op(Kind.LIBRARY)
def linear_cross_entropy_weight_grads(
    *operands: Value, slots: Sequence[bool], options: dict[str, Any], **_derived: Any
) -> Value:
    """From each token's upstream gradient and the operands of `linear_cross_entropy`: the head's gradients."""
    results = _head_gradients(operands[2], options)
    return _coarse("linear_cross_entropy_weight_grads", operands, slots, options, results, _contiguous(operands))
