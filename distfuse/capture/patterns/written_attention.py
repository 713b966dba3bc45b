"""Attention that is written out as two products and a softmax becomes the IR's fused attention.

One case differs: a row whose keys are all hidden by -inf gives zeros, as `scaled_dot_product_attention` does, where the
written softmax gives NaN. A row hidden by a finite number, such as `finfo.min`, attends evenly, as it was written.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.attention import attend_with_exact_mask, obstacle, ungrouped
from distfuse.capture.patterns.matching import (
    bound,
    example,
    is_float_cast,
    is_pure_between,
    is_used_elsewhere,
    name_of,
    replace,
    swaps_last_two,
)
from distfuse.capture.patterns.products import Order, Product, is_product, read_product, softmax_between_products
from distfuse.compile.tensors import rounded

_SCALINGS, _SUMS = ("mul", "imul", "div", "itruediv"), ("add", "iadd")
_FILLS = ("masked_fill", "masked_fill_", "where")
# A score that is set to this or less has no weight beside any other.
_HIDING = -1e9
# How far before the softmax to look for the product.
_LONGEST_CHAIN = 12


@dataclass(frozen=True)
class _Scores:
    """The softmax's operand is `scale * product + sum(biases)`, and then `fill` where any of `hiders` has its value."""

    scale: float = 1.0
    biases: tuple[fx.Node, ...] = ()
    hiders: tuple[tuple[fx.Node, bool], ...] = ()
    fill: float = -math.inf


def attend_as_written(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: list[Tensor],
    hiders: list[tuple[Tensor, bool]],
    fill: float,
    scale: float,
    orders: list[Order],
    dtype: torch.dtype,
) -> Tensor:
    """`orders` bring q, k and v to [batch..., length, size], and the result from there to how it was written."""
    q, k, v = map(_permuted, (q, k, v), orders)
    # In its own dtype: float32's least number is -inf in bfloat16.
    if len(biases) > 1:  # Nor would the scores have rounded their sum to half precision.
        biases = [bias.to(torch.promote_types(bias.dtype, torch.float32)) for bias in biases]
    mask = functools.reduce(torch.add, biases) if biases else None
    if hiders:
        hidden = functools.reduce(torch.logical_or, [x if hides else ~x for x, hides in hiders])
        if fill > -math.inf:  # Equal scores that have no gradient are those of a query of zeros.
            blind = hidden.all(-1, keepdim=True)
            q, hidden = q.masked_fill(blind, 0), hidden & ~blind
        mask = ~hidden if mask is None else torch.where(hidden, -math.inf, mask)
    if q.dim() == 4:
        out = attend_with_exact_mask(q, k, v, mask, False, scale, dtype)
    else:
        mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
        out = attend_with_exact_mask(q[:, None], k[:, None], v[:, None], mask, False, scale, dtype)[:, 0]
    return _permuted(out.contiguous(), orders[3])


def _permuted(x: Tensor, order: Order) -> Tensor:
    return x if list(order) == sorted(order) else x.permute(order)


def fuse_written_attention(node: fx.Node, notes: list[str]) -> None:
    if is_product(node) and softmax_between_products(node) and (reason := _fuse(node)):
        notes.append(f"attention stays as it is written, as {reason}")


def _fuse(node: fx.Node) -> str | None:
    """The reason, if it cannot."""
    if not (second := read_product(node)):
        return f"its second product is an unknown form of {name_of(node)}"
    after = [second.left]
    while is_float_cast(after[-1]) or name_of(after[-1]) in ("dropout", "contiguous", "clone"):
        after.append(after[-1].all_input_nodes[0])
    if name_of(softmax := after[-1]) != "softmax":
        return "its weights are reshaped or changed after the softmax, or are the second factor"
    if not (before := _path_to_product(softmax.all_input_nodes[0], _LONGEST_CHAIN)):
        return "its scores are reshaped, or are far from their product"
    if not (first := read_product(before[-1])):
        return f"its first product is an unknown form of {name_of(before[-1])}"
    chain: list[Any] = [*after, *before]
    if isinstance(scores := _read_scores(before), str):
        return scores
    if reason := _obstacle(node, first, second, chain, softmax, scores):
        return reason
    k, v, (*batch, size, length) = first.right, second.right, first.right_order
    orders = [first.left_order, (*batch, length, size), second.right_order, second.result_order]
    natural = tuple(range(len(batch) + 2))
    if first.right_order == natural and swaps_last_two(k) and is_pure_between(k, node, chain):
        chain.append(k)
        k, orders[1] = k.all_input_nodes[0], natural
    if orders[1] == orders[2] == natural:
        k, v, repeats = ungrouped(k, v, node)
        chain += repeats
    operands = first.left, k, v, list(scores.biases), list(scores.hiders), scores.fill
    replace(node, attend_as_written, [*operands, scores.scale, orders, example(node).dtype], chain)
    return None


def _path_to_product(node: fx.Node, steps: int) -> list[fx.Node]:
    """From here back to a batched product through ops that keep the shape, or nothing."""
    if is_product(node):
        return [node]
    for source in node.all_input_nodes if steps and name_of(node) else ():
        before, after = example(source), example(node)
        alike = isinstance(before, Tensor) and isinstance(after, Tensor) and str(before.shape) == str(after.shape)
        if alike and (path := _path_to_product(source, steps - 1)):
            return [node, *path]
    return []


def _read_scores(path: list[fx.Node]) -> _Scores | str:
    scores = _Scores()
    for source, node in zip(path[::-1], path[-2::-1]):
        name, others = name_of(node), [arg for arg in node.args if arg is not source]
        if (is_float_cast(node) and node.args[0] is source) or name in ("contiguous", "clone"):
            continue
        if name == "tanh":
            return "its scores have a soft cap"
        plain = not node.kwargs and len(others) == len(node.args) - 1 == 1 + (name in _FILLS)
        plain = plain and (not scores.hiders or (name in _FILLS and name_of(source) in _FILLS))
        leading = node.args[:1] == (source,)
        if plain and name in _SCALINGS and type(others[0]) in (int, float) and (leading or name == "mul"):
            factor: Any = others[0]
            if scores.biases or not 0 < factor < math.inf:
                return "its scores are scaled after masking, or not by a positive number"
            factor = rounded(factor, torch.promote_types(example(node).dtype, torch.float32))  # As torch holds it.
            scores = _Scores(scores.scale * (factor if "mul" in name else 1 / factor))
        elif plain and name in _SUMS and _is_float_tensor(others[0]) and (leading or name == "add"):
            scores = _Scores(scores.scale, (*scores.biases, others[0]))  # type: ignore[arg-type]
        elif plain and name in _FILLS and (filling := _read_fill(node, source)):
            (hider, fill), least = filling, torch.finfo(example(node).dtype).min
            if fill != -math.inf and (scores.biases or not least <= fill <= max(_HIDING, least)):
                return f"its scores are set to {fill}, which may not hide them"
            if scores.hiders and fill != scores.fill:
                return "its masks set the scores to different numbers"
            scores = _Scores(scores.scale, scores.biases, (*scores.hiders, hider), fill)
        else:
            return f"its scores pass through {name}"
    return scores


def _read_fill(node: fx.Node, source: fx.Node) -> tuple[tuple[fx.Node, bool], float] | None:
    """The mask with the value at which it hides a score, and the number that replaces that score."""
    args: Any = node.args
    if name_of(node) != "where":
        (kept, mask, fill), hides = args, True
    else:
        mask, if_true, if_false = (args[1], args[0], args[2]) if node.op == "call_method" else args
        kept, fill, hides = (if_true, if_false, False) if if_true is source else (if_false, if_true, True)
    known = kept is source and type(fill) in (int, float) and getattr(example(mask), "dtype", None) == torch.bool
    return ((mask, hides), fill) if known else None


def _is_float_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor) and example(node).is_floating_point() and example(node).dim() > 0


def _obstacle(
    node: fx.Node, first: Product, second: Product, chain: list[fx.Node], softmax: fx.Node, scores: _Scores
) -> str | None:
    if any(list(order) != sorted(order) for order in (first.result_order, second.left_order)):
        return "its scores are not laid out as [batch..., queries, keys]"
    q, k = _permuted(example(first.left), first.left_order), _permuted(example(first.right), first.right_order)
    v = _permuted(example(second.right), second.right_order)
    if bound(softmax, "input", dim=None)["dim"] not in (-1, example(softmax).dim() - 1):
        return "its softmax is not over the keys"
    if is_used_elsewhere(chain, node) or any(x in chain for x in (second.right, *scores.biases)):
        return "its weights or scores are used elsewhere too"
    for dropout in (bound(x, "input", p=0.5, training=True) for x in chain if name_of(x) == "dropout"):
        if dropout["p"] != 0 and dropout.get("train", dropout["training"]) is not False:
            return "it has dropout"
    if any(example(bias).requires_grad for bias in scores.biases):
        return "its mask needs a gradient"
    precision = example(node).dtype
    if example(chain[-1]).dtype != precision or any(example(x).dtype not in (precision, torch.float32) for x in chain):
        return "it changes its precision on the way"
    if precision == torch.float64 and any(example(x).dtype != precision for x in chain):
        return "it changes its precision on the way"
    if not is_pure_between(chain[-1], node, chain):
        return "something is written in place, or a mode switched, in the middle of it"
    if q.shape[-1] != k.shape[-2]:
        return "its operands are broadcast"
    if q.dim() == k.dim() == v.dim() == 3:
        q, k, v = q[:, None], k[:, None], v[:, None]
    return obstacle(q, k.mT, v, None, {"dropout_p": 0, "is_causal": False})
