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

from distfuse.capture.rewrites.attention import attend_with_exact_mask, obstacle, ungrouped
from distfuse.capture.rewrites.matching import (
    bound,
    example,
    is_float_cast,
    is_pure_between,
    is_used_elsewhere,
    name_of,
    replace,
    swaps_last_two,
)
from distfuse.compile.tensors import rounded

_SCALINGS, _SUMS, _FILLS = ("mul", "imul", "div", "itruediv"), ("add", "iadd"), ("masked_fill", "masked_fill_")
# A score that is set to this or less has no weight beside any other.
_HIDING = -1e9
# How far before the softmax to look for the product.
_LONGEST_CHAIN = 12


@dataclass(frozen=True)
class _Scores:
    """The softmax's operand is `scale * product + sum(biases)`, and then `fill` where `hidden`."""

    scale: float = 1.0
    biases: tuple[fx.Node, ...] = ()
    hidden: fx.Node | None = None
    fill: float = -math.inf


def attend_as_written(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    biases: list[Tensor],
    hidden: Tensor | None,
    fill: float,
    scale: float,
    transposed: bool,
    dtype: torch.dtype,
) -> Tensor:
    # In its own dtype: float32's least number is -inf in bfloat16.
    if len(biases) > 1:  # Nor would the scores have rounded their sum to half precision.
        biases = [bias.to(torch.promote_types(bias.dtype, torch.float32)) for bias in biases]
    mask = functools.reduce(torch.add, biases) if biases else None
    if hidden is not None:
        if fill > -math.inf:  # Equal scores that have no gradient are those of a query of zeros.
            blind = hidden.all(-1, keepdim=True)
            q, hidden = q.masked_fill(blind, 0), hidden & ~blind
        mask = ~hidden if mask is None else torch.where(hidden, -math.inf, mask)
    k = k.mT if transposed else k
    if q.dim() == 4:
        return attend_with_exact_mask(q, k, v, mask, False, scale, dtype).contiguous()
    mask = mask[:, None] if mask is not None and mask.dim() == 3 else mask
    return attend_with_exact_mask(q[:, None], k[:, None], v[:, None], mask, False, scale, dtype)[:, 0].contiguous()


def fuse_written_attention(node: fx.Node, notes: list[str]) -> None:
    if not _is_product(node):
        return
    after = [node.args[0]]
    while is_float_cast(after[-1]) or name_of(after[-1]) in ("dropout", "contiguous", "clone"):
        after.append(after[-1].all_input_nodes[0])  # type: ignore[union-attr]
    softmax: Any = after[-1]
    if name_of(softmax) != "softmax" or not (before := _path_to_product(softmax.all_input_nodes[0], _LONGEST_CHAIN)):
        return
    chain: list[Any] = [*after, *before]
    q, k, v = chain[-1].args[0], chain[-1].args[1], node.args[1]
    scores = _read_scores(before)
    if reason := scores if isinstance(scores, str) else _obstacle(node, chain, softmax, scores):
        notes.append(f"attention stays as it is written, as {reason}")
        return
    assert isinstance(scores, _Scores) and isinstance(v, fx.Node)
    transposed = not (swaps_last_two(k) and is_pure_between(k, node, chain))
    if not transposed:
        chain.append(k)
        k, v, repeats = ungrouped(k.args[0], v, node)
        chain += repeats
    operands = q, k, v, list(scores.biases), scores.hidden, scores.fill
    replace(node, attend_as_written, [*operands, scores.scale, transposed, example(node).dtype], chain)


def _is_product(node: Any) -> bool:
    return name_of(node) == "matmul" and not node.kwargs and example(node).dim() > 2


def _path_to_product(node: fx.Node, steps: int) -> list[fx.Node]:
    """From here back to a batched product through ops that keep the shape, or nothing."""
    if _is_product(node):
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
        plain = plain and scores.hidden is None
        leading = node.args[:1] == (source,)
        if plain and name in _SCALINGS and type(others[0]) in (int, float) and (leading or name == "mul"):
            factor: Any = others[0]
            if scores.biases or not 0 < factor < math.inf:
                return "its scores are scaled after masking, or not by a positive number"
            factor = rounded(factor, torch.promote_types(example(node).dtype, torch.float32))  # As torch holds it.
            scores = _Scores(scores.scale * (factor if "mul" in name else 1 / factor))
        elif plain and name in _SUMS and _is_float_tensor(others[0]) and (leading or name == "add"):
            scores = _Scores(scores.scale, (*scores.biases, others[0]))  # type: ignore[arg-type]
        elif plain and name in _FILLS and leading and type(fill := others[1]) in (int, float):
            hides = fill <= max(_HIDING, torch.finfo(example(node).dtype).min)  # type: ignore[operator]
            if not hides or (scores.biases and fill != -math.inf):
                return f"its scores are set to {fill}, which may not hide them"
            scores = _Scores(scores.scale, scores.biases, others[0], fill)  # type: ignore[arg-type]
        else:
            return f"its scores pass through {name}"
    return scores


def _is_float_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor) and example(node).is_floating_point() and example(node).dim() > 0


def _obstacle(node: fx.Node, chain: list[fx.Node], softmax: fx.Node, scores: _Scores) -> str | None:
    q, k, v = map(example, (*chain[-1].args, node.args[1]))
    if bound(softmax, "input", dim=None)["dim"] not in (-1, example(softmax).dim() - 1):
        return "its softmax is not over the keys"
    if is_used_elsewhere(chain, node) or any(x in chain for x in (node.args[1], *scores.biases)):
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
    if q.dim() == k.dim() == v.dim() == 3:
        q, k, v = q[:, None], k[:, None], v[:, None]
    return obstacle(q, k.mT if k.dim() > 1 else k, v, None, {"dropout_p": 0, "is_causal": False})
