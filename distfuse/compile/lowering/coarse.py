"""The torch ops that stand for the IR's coarse ops while autograd is traced. They have shapes, and never run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile import library_ops, ops
from distfuse.compile.ir import Value
from distfuse.compile.lowering.table import lowers

_ATTENTION_OPTIONS = "*, bool causal, float scale, bool varying"
_HEAD = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor labels, Tensor? class_weight, *, int ignore_index, "
    "float smoothing, float scale, float softcap, bool weight_grad, bool bias_grad"
)
_library = torch.library.Library("distfuse", "DEF")
_library.define(f"attention(Tensor q, Tensor k, Tensor v, Tensor? mask, {_ATTENTION_OPTIONS}) -> Tensor[]")
_library.define(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor? mask, "
    f"{_ATTENTION_OPTIONS}) -> Tensor[]"
)
_library.define(f"linear_cross_entropy({_HEAD}, bool hidden_grad) -> Tensor[]")
_library.define(f"linear_cross_entropy_weight_grads(Tensor upstream, {_HEAD}) -> Tensor[]")
_library.define(
    "softmax_statistics(Tensor logits, Tensor? class_weight, *, float scale, float softcap, bool spread) -> Tensor[]"
)
_library.define("grouped_matmul(Tensor x, Tensor matrices, Tensor ends, *, bool transposed) -> Tensor[]")
_library.define("grouped_outer(Tensor x, Tensor y, Tensor ends) -> Tensor[]")


def _token_major(like: Tensor, size: int) -> Tensor:
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, size).transpose(1, 2)


def _attention_shapes(q: Tensor, k: Tensor, v: Tensor, *_mask: Any, **_options: Any) -> list[Tensor]:
    return [_token_major(q, v.shape[3]), q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))]


def _attention_backward_shapes(_grad: Tensor, *operands: Tensor, **_options: Any) -> list[Tensor]:
    return [_token_major(x, x.shape[3]) for x in operands[:3]]


def _head_gradient_shapes(_upstream: Any, _hidden: Tensor, weight: Tensor, *_rest: Any, **options: Any) -> list[Tensor]:
    wanted = [weight.shape] * options["weight_grad"] + [weight.shape[:1]] * options["bias_grad"]
    return [weight.new_empty(shape, dtype=torch.float32) for shape in wanted]


def _loss_shapes(hidden: Tensor, *operands: Any, **options: Any) -> list[Tensor]:
    losses = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    gradient = [hidden.new_empty(hidden.shape)] * options["hidden_grad"]
    return [losses, *gradient, *_head_gradient_shapes(None, hidden, *operands, **options)]


def _statistics_shapes(logits: Tensor, *_class_weight: Any, **options: Any) -> list[Tensor]:
    return [logits.new_empty(logits.shape[:2], dtype=torch.float32) for _ in range(2 + options["spread"])]


def _grouped_matmul_shapes(x: Tensor, matrices: Tensor, _ends: Tensor, *, transposed: bool) -> list[Tensor]:
    return [x.new_empty(x.shape[0], matrices.shape[1 if transposed else 2])]


def _grouped_outer_shapes(x: Tensor, y: Tensor, ends: Tensor) -> list[Tensor]:
    return [x.new_empty(ends.shape[0], x.shape[1], y.shape[1])]


def _register(name: str, shapes: Any) -> None:
    """The torch op leaves out the results that are absent."""

    def lowering(_: Any, *operands: Value | None, **options: Any) -> Sequence[Value]:
        slots = tuple(operand is not None for operand in operands)
        call = getattr(library_ops, name)(*filter(None, operands), slots=slots, options=dict(sorted(options.items())))
        return [ops.item(call, index=index) for index, result in enumerate(call.types) if result]

    torch.library.register_fake(f"distfuse::{name}", shapes, lib=_library)
    lowers(f"distfuse::{name}")(lowering)


_register("attention", _attention_shapes)
_register("attention_backward", _attention_backward_shapes)
_register("linear_cross_entropy", _loss_shapes)
_register("linear_cross_entropy_weight_grads", _head_gradient_shapes)
_register("softmax_statistics", _statistics_shapes)
_register("grouped_matmul", _grouped_matmul_shapes)
_register("grouped_outer", _grouped_outer_shapes)
