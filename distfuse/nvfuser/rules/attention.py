"""Attention forward and backward.

Without dropout they are the IR's attention ops. With it they are torch's flash kernels where those apply, so that the
random state is torch's own; elsewhere they are spelled out, and the state holds the seed of the mask.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from distfuse.compile import ops, tensors
from distfuse.compile.extents import Shape, hint, product
from distfuse.compile.ir import HALVES, TensorType, Value
from distfuse.compile.library.attention import ATTENTION, ATTENTION_BACKWARD
from distfuse.compile.tensors import add, apply, div, mul, positions, reduce, sub, to, transpose, view, where
from distfuse.internals.dropout_api import flash_dropout_backward, flash_dropout_forward
from distfuse.nvfuser.definition import Ref, Typed
from distfuse.nvfuser.dtypes import widened
from distfuse.nvfuser.rules.products import matmul
from distfuse.nvfuser.sizes import Scalar
from distfuse.nvfuser.table import Context, alias, foreign, need, row, shown

_FLASH_FORWARD, _FLASH_BACKWARD = ops.Foreign(flash_dropout_forward), ops.Foreign(flash_dropout_backward)
_STATE = TensorType((2,), torch.uint64), TensorType((), torch.uint64)


def _check(q: Ref, *others: Ref) -> None:
    described = [(x.rank, x.dtype) for x in (q, *others)]
    fit = q.rank >= 4 and len(set(described)) == 1 and q.dtype.is_floating_point and q.dtype.itemsize > 1
    need(fit, f"the operands must be floats of one dtype and one rank, 4 or more, but are {described}")


def _forward_type(q: Ref, k: Ref, v: Ref, _bias: Any, mask: Ref | None, *_: Any) -> list[Typed]:
    _check(q, k, v)
    need(mask is None or mask.dtype == torch.bool, "mask must be bool: pass numbers to add as bias")
    return [(q.rank, q.dtype), (q.rank - 1, widened(q.dtype)), (1, torch.uint64), (0, torch.uint64)]


def _backward_type(grad: Ref, q: Ref, k: Ref, v: Ref, out: Ref, lse: Ref, *_: Any) -> list[Typed]:
    _check(q, k, v, grad, out)
    need(lse.rank == q.rank - 1, f"log_sumexp must have the rank {q.rank - 1}, not {lse.rank}")
    return [(q.rank, q.dtype)] * 3


def _same(at: Context, a: Shape, b: Shape, what: str) -> None:
    for x, y in zip(a, b):
        at.sizes.same(x, y, f"{what}, {shown(a)} and {shown(b)},")


def _match(at: Context, q: Value, k: Value, v: Value) -> None:
    _same(at, q.shape[:-3], k.shape[:-3], "the batch sizes of query and key")
    _same(at, k.shape[:-1], v.shape[:-1], "the leading sizes of key and value")
    _same(at, q.shape[-1:], k.shape[-1:], "the head sizes of query and key")
    if hint(q.shape[-3]) == hint(k.shape[-3]):
        at.sizes.same(q.shape[-3], k.shape[-3], "")
    else:
        at.sizes.divided(q.shape[-3], k.shape[-3], "key's heads must divide query's")


def _folded(x: Value, kept: int = 3) -> Value:
    """With one batch dimension."""
    return view(x, (product(x.shape[:-kept]), *x.shape[-kept:]))


def _options(at: Context, q: Value, k: Value, is_causal: Scalar | None, scale: Scalar | None) -> dict[str, Any]:
    varying = not all(isinstance(size, int) for size in (*q.shape, *k.shape))
    factor = None if scale is None else float(at.sizes.pinned(scale))
    return {"causal": bool(at.sizes.pinned(is_causal, False)), "scale": factor, "varying": varying}


def _probability(at: Context, dropout_p: Scalar | None) -> float:
    p = float(at.sizes.pinned(dropout_p, 0.0))
    need(0 <= p < 1, f"dropout_p must lie in [0, 1), but is {p}")
    return p


def _aligned(at: Context, q: Value) -> bool:
    size = q.shape[3]
    aligned = hint(size) % 8 == 0
    at.sizes.assume(f"(({size}) % 8 == 0) == {aligned}")
    return aligned


def _flash_fits(at: Context, q: Value, k: Value, v: Value, causal: bool) -> bool:
    """Flash draws from each rank's own generator, and aligns a causal mask at the other corner."""
    if at.device.type != "cuda" or at.sharded or q.dtype not in HALVES:
        return False
    pairs = [(q.shape[3], v.shape[3]), *[(q.shape[2], k.shape[2])] * causal]
    equal = all(at.sizes.at_least(a, b) and at.sizes.at_least(b, a) for a, b in pairs)
    return equal and _aligned(at, q) and at.sizes.at_least(256, q.shape[3])


def _per_head(x: Value, q: Value) -> Value:
    """In the dtype to compute in, with a group's keys or values repeated for each of its heads."""
    batch, groups, *rest = x.shape
    x = to(x, widened(x.dtype))
    if groups == q.shape[1]:
        return x
    repeated = ops.broadcast(x, shape=(batch, groups, q.shape[1] // groups, *rest), dims=(0, 1, 3, 4))
    return view(repeated, (batch, q.shape[1], *rest))


def _scale(q: Value, options: dict[str, Any]) -> Value:
    dtype = widened(q.dtype)
    if options["scale"] is None:
        return apply("rsqrt", tensors.full((), q.shape[3], dtype))
    return tensors.full((), options["scale"], dtype)


def _scores(at: Context, q: Value, k: Value, options: dict[str, Any]) -> Value:
    scores = mul(matmul(at, _per_head(q, q), transpose(_per_head(k, q))), _scale(q, options))
    if not options["causal"]:
        return scores
    return where(apply("ge", positions(scores.shape, 2), positions(scores.shape, 3)), scores, -math.inf)


def _dropped(x: Value, p: float, seed: Value) -> Value:
    return where(apply("ge", tensors.uniform(x.shape, seed), p), mul(x, 1 / (1 - p)), 0) if p else x


def _spelled_forward(
    at: Context, qkv: Sequence[Value], bias: Value | None, p: float, options: dict[str, Any]
) -> list[Value]:
    q, k, v = qkv
    scores = _scores(at, q, k, options)
    if bias is not None:
        scores = where(bias, scores, -math.inf) if bias.dtype == torch.bool else add(scores, bias)
    top = reduce(scores, "max", [3], keepdim=True)
    blind = apply("eq", top, -math.inf)
    top = where(blind, 0, top)
    weights = apply("exp", sub(scores, top))
    total = where(blind, 1, reduce(weights, "sum", [3], keepdim=True))
    seed = tensors.draw_seed() if p else tensors.full((), 0, torch.int64)
    out = matmul(at, _dropped(div(weights, total), p, seed), _per_head(v, q))
    return [out, view(add(top, apply("log", total)), q.shape[:3]), *_state(seed)]


def _state(seed: Value) -> list[Value]:
    parts = tensors.expand(seed, (2,)), tensors.full((), 0, torch.int64)
    return [ops.bitcast(part, dtype=torch.uint64) for part in parts]


def _laid_out_as(at: Context, result: Value, shape: Shape, model: Value) -> Value:
    result = alias(view(to(result, model.dtype), shape))
    at.layouts[result] = model
    return result


@row(_forward_type)
def sdpfa_fwd(
    at: Context,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    dropout_p: Scalar | None = None,
    is_causal: Scalar | None = None,
    scale: Scalar | None = None,
) -> list[Value]:
    _match(at, query, key, value)
    q, k, v = map(_folded, (query, key, value))
    options, p = _options(at, q, k, is_causal, scale), _probability(at, dropout_p)
    full = (*query.shape[:-1], key.shape[-2])
    bias, mask = (x and _folded(at.expanded_right(x, full, name)) for x, name in ((bias, "bias"), (mask, "mask")))
    bias = bias and to(bias, q.dtype)
    bias = where(mask, bias, -math.inf) if bias and mask else bias or mask
    if p and not bias and _flash_fits(at, q, k, v, options["causal"]):
        types = [q.type, TensorType(q.shape[:3], torch.float32), *_STATE]
        results = foreign(_FLASH_FORWARD, [q, k, v, p, options["causal"], options["scale"]], types, ordered=True)
    elif p or (bias and at.device.type == "cuda" and not _aligned(at, q)):
        results = _spelled_forward(at, (q, k, v), bias, p, options)
    else:
        results = [*ATTENTION(q, k, v, bias, **options), *_state(tensors.full((), 0, torch.int64))]
    out = _laid_out_as(at, results[0], (*query.shape[:-1], value.shape[-1]), query)
    return [out, view(results[1], query.shape[:-1]), *results[2:]]


def _spelled_backward(
    at: Context, operands: Sequence[Value], p: float, seed: Value, options: dict[str, Any]
) -> list[Value]:
    grad, q, k, v, _, lse = operands
    grad = _per_head(grad, q)
    weights = apply("exp", sub(_scores(at, q, k, options), view(lse, (*lse.shape, 1))))
    d_weights = _dropped(matmul(at, grad, transpose(_per_head(v, q))), p, seed)
    d_scores = mul(weights, sub(d_weights, reduce(mul(weights, d_weights), "sum", [3], keepdim=True)))
    d_scores = mul(d_scores, _scale(q, options))
    dk = matmul(at, transpose(d_scores), _per_head(q, q))
    dv = matmul(at, transpose(_dropped(weights, p, seed)), grad)
    batch, groups = k.shape[:2]
    sums = (reduce(view(x, (batch, groups, q.shape[1] // groups, *x.shape[2:])), "sum", [2]) for x in (dk, dv))
    return [matmul(at, d_scores, _per_head(k, q)), *sums]


@row(_backward_type)
def sdpfa_bwd(
    at: Context,
    grad_output: Value,
    query: Value,
    key: Value,
    value: Value,
    output: Value,
    log_sumexp: Value,
    dropout_p: Scalar | None = None,
    is_causal: Scalar | None = None,
    philox_seed: Value | None = None,
    philox_offset: Value | None = None,
    scale: Scalar | None = None,
) -> list[Value]:
    _match(at, query, key, value)
    for name, x in (("grad_output", grad_output), ("output", output), ("log_sumexp", log_sumexp)):
        _same(at, (*query.shape[:-1], value.shape[-1])[: x.rank], x.shape, f"the expected shape and that of {name}")
    operands = [
        *map(_folded, (grad_output, query, key, value, output)),
        _folded(to(log_sumexp, widened(query.dtype)), 2),
    ]
    _, q, k, v, *_ = operands
    options, p = _options(at, q, k, is_causal, scale), _probability(at, dropout_p)
    if not p:
        results = ATTENTION_BACKWARD(*operands, None, **options)
    else:
        need(philox_seed and philox_offset, "with dropout, pass the philox_seed and philox_offset that sdpfa_fwd gave")
        assert philox_seed is not None
        fits = philox_seed.rank == 1 and philox_seed.dtype in (torch.uint64, torch.int64)
        need(fits and hint(philox_seed.numel) == 2, "philox_seed must be as sdpfa_fwd gave it: DataType.UInt64, [2]")
        at.sizes.same(philox_seed.shape[0], 2, "")
        if _flash_fits(at, q, k, v, options["causal"]):
            arguments = [*operands, p, options["causal"], philox_seed, philox_offset, options["scale"]]
            results = foreign(_FLASH_BACKWARD, arguments, [q.type, k.type, v.type])
        else:
            seed = tensors.select(ops.bitcast(philox_seed, dtype=torch.int64), 0, 0)
            results = _spelled_backward(at, operands, p, seed, options)
    return [_laid_out_as(at, result, x.shape, x) for result, x in zip(results, (query, key, value))]
