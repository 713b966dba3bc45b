"""Attention that is written out as two products and a softmax becomes the IR's fused attention.

One case differs: a row whose keys are all hidden by -inf gives zeros, as `scaled_dot_product_attention` does, where the
written softmax gives NaN. A row hidden by a finite number, such as `finfo.min`, attends evenly, as it was written.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.floats import fixed
from distfuse.capture.patterns.attention import Modifiers, attend_with_exact_mask, obstacle, ungrouped
from distfuse.capture.patterns.matching import (
    bound,
    example,
    is_ever_written,
    is_float_cast,
    is_pure_but_for_autocast,
    is_used_elsewhere,
    name_of,
    replace,
    swaps_last_two,
)
from distfuse.capture.patterns.products import Order, Product, is_product, read_product, softmax_between_products
from distfuse.capture.patterns.scores import Scores, Term, drops_last_key, read_gate, read_scores, regroups
from distfuse.compile.library.table import widened

_MOVES = ("transpose", "permute", "reshape", "flatten", "contiguous")


def attend_as_written(
    q: Tensor, k: Tensor, v: Tensor, scores: Any, dropout: float, orders: list[Order], heads: int, dtype: torch.dtype
) -> Tensor:
    """`orders` bring q, k and v to [batch..., length, size], and the result from there to how it was written.

    What has three dimensions has all sequences' `heads` in its first.
    """
    q, k, v = map(_permuted, (q, k, v), orders)
    scores, is_flat = Scores(*scores), len(orders[3]) == 3

    def unflattened(x: Tensor) -> Tensor:
        return x if x.dim() != 3 else x[None] if len(x) == 1 else x.unflatten(0, (-1, heads))

    def value_of(term: Any) -> Tensor:
        x, factor, flat = term
        x = unflattened(x) if flat else x
        return x if factor == 1 or x.dtype == torch.bool else widened(x) * factor

    def total(terms: Any) -> Tensor | None:
        """In its own dtype, as float32's least number is -inf in bfloat16. Nor would the scores have rounded a sum."""
        return (
            functools.reduce(torch.add, (widened(x) if terms[1:] else x for x in map(value_of, terms)))
            if terms
            else None
        )

    q, k, v = map(unflattened, (q, k, v))
    mask, added, sinks = total(scores.masks), total(scores.added), total(scores.sinks)
    if scores.hiders:
        hidden = functools.reduce(torch.logical_or, [value_of(x) if x[1] else ~value_of(x) for x in scores.hiders])
        if scores.fill > -math.inf:  # Equal scores that have no gradient are those of a query of zeros.
            blind = hidden.all(-1, keepdim=True)
            q, hidden = q.masked_fill(blind, 0), hidden & ~blind
            mask = None if added is None else torch.where(blind, torch.finfo(torch.float32).min, 0.0)
        mask = ~hidden if mask is None else torch.where(hidden, -math.inf, mask)
    modifiers = Modifiers(scores.cap, added, None if sinks is None else sinks[..., 0], dropout)
    out = attend_with_exact_mask(q, k, v, mask, False, scores.scale, dtype, modifiers)
    return _permuted((out.flatten(0, 1) if is_flat else out).contiguous(), orders[3])


def _permuted(x: Tensor, order: Order) -> Tensor:
    return x if list(order) == sorted(order) else x.permute(order)


def fuse_written_attention(node: fx.Node, notes: list[str]) -> None:
    if is_product(node) and softmax_between_products(node) and (reason := _fuse(node)):
        notes.append(f"attention stays as it is written, as {reason}")


def _fuse(node: fx.Node) -> str | None:
    """The reason, if it cannot."""
    if not (second := read_product(node)) or name_of(node) == "baddbmm":
        return f"its second product is an unknown form of {name_of(node)}"
    after = [second.left]
    while _keeps_weights(after[-1]) or name_of(after[-1]) == "dropout" or drops_last_key(after[-1]):
        after.append(after[-1].all_input_nodes[0])
    if name_of(softmax := after[-1]) != "softmax":
        return "its weights are reshaped or changed after the softmax, or are the second factor"
    if isinstance(found := read_scores(softmax), str):
        return found
    scores, first, before = found
    chain: list[Any] = [*after, *before]
    dropouts = (bound(x, "input", p=0.5, training=True) for x in after if name_of(x) == "dropout")
    rates = [fixed(x["p"]) for x in dropouts if x.get("train", x["training"]) is not False]
    if len(rates) > 1 or sum(map(drops_last_key, after)) != len(scores.sinks):
        return "its weights are dropped twice, or are not those of its keys"
    if gate := None if scores.sinks else read_gate(softmax, node):
        node, chain = gate.nodes[0], [*gate.nodes[1:], node, *chain]
        scores = scores._replace(sinks=((gate.sinks, 1, False),), fill=-math.inf)
    heads = {example(x).shape[1] if isinstance(example(x).shape[1], int) else 0 for x in chain if _is_full(x)} or {1}
    if len(heads) > 1 or (0 in heads and any(map(regroups, chain))):
        return "its scores are reshaped, and not to one fixed number of heads"
    count, dropout = heads.pop(), rates[0] if rates else 0.0
    if reason := _obstacle(node, first, second, chain, softmax, scores, count, dropout):
        return reason
    k, v, (*batch, size, length) = first.right, second.right, first.right_order
    orders = [first.left_order, (*batch, length, size), second.right_order, second.result_order]
    natural = tuple(range(len(batch) + 2))
    if first.right_order == natural and swaps_last_two(k) and is_pure_but_for_autocast(k, node, chain):
        chain.append(k)
        k, orders[1] = k.all_input_nodes[0], natural
    if is_float_cast(k) and _holds_only(k, example(node).dtype) and is_pure_but_for_autocast(k, node, chain):
        chain.append(k)
        k = k.all_input_nodes[0]
    if orders[1] == orders[2] == natural:
        k, v, repeats = ungrouped(k, v, node)
        chain += repeats
    if gate and not gate.keeps_dim:
        with node.graph.inserting_before(node):
            scores = scores._replace(sinks=((node.graph.call_method("unsqueeze", (gate.sinks, -1)), 1, False),))
    arguments = [first.left, k, v, tuple(scores), dropout, orders, count, example(node).dtype]
    replace(node, attend_as_written, arguments, chain)
    return None


def _keeps_weights(node: fx.Node) -> bool:
    return is_float_cast(node) or name_of(node) in ("contiguous", "clone") or regroups(node)


def _holds_only(node: fx.Node, dtype: torch.dtype) -> bool:
    """Whether its numbers were widened from this dtype. The kernels multiply such numbers in float32 too."""
    source = node
    while example(source).dtype != dtype and (
        is_float_cast(source) or name_of(source) in _MOVES or swaps_last_two(source)
    ):
        source = source.all_input_nodes[0]
        if example(source).dtype not in (dtype, torch.float32):
            return False
    return example(source).dtype == dtype and not is_ever_written([node])


def _is_full(node: fx.Node) -> bool:
    return isinstance(example(node), Tensor) and example(node).dim() == 4


def _obstacle(
    node: fx.Node,
    first: Product,
    second: Product,
    chain: list[fx.Node],
    softmax: fx.Node,
    scores: Scores,
    heads: int,
    dropout: Any,
) -> str | None:
    if any(list(order) != sorted(order) for order in (first.result_order, second.left_order)):
        return "its scores are not laid out as [batch..., queries, keys]"
    q, k = _permuted(example(first.left), first.left_order), _permuted(example(first.right), first.right_order)
    v = _permuted(example(second.right), second.right_order)
    if bound(softmax, "input", dim=None)["dim"] not in (-1, example(softmax).dim() - 1):
        return "its softmax is not over the keys"
    terms: list[Term] = [*scores.masks, *scores.added, *scores.sinks]
    if is_used_elsewhere(chain, node) or any(x in chain for x in (second.right, *(term[0] for term in terms))):
        return "its weights or scores are used elsewhere too"
    precision, dtypes = example(node).dtype, {example(x).dtype for x in chain if isinstance(example(x), Tensor)}
    is_exact = example(chain[-1]).dtype == precision or all(
        _holds_only(x, precision) for x in (first.left, first.right)
    )
    if not is_exact or dtypes - {precision, *[torch.float32] * (precision != torch.float64)}:
        return "it changes its precision on the way"
    if not is_pure_but_for_autocast(chain[-1], node, chain):
        return "something is written in place, or a mode switched, in the middle of it"
    ranks = example(chain[-1]).dim(), example(chain[-1]).dim(), example(node).dim()
    if q.shape[-1] != k.shape[-2] or (q.dim(), k.dim(), v.dim()) != ranks or example(second.left).dim() != ranks[2]:
        return "its operands are broadcast"
    if any(x.dim() == 3 and len(x) != len(y) for x, y in ((q, k), (v, example(second.left)))):
        return "its operands are broadcast"
    q, k, v = (x.unflatten(0, (-1, heads)) if x.dim() == 3 else x for x in (q, k, v))
    return obstacle(q, k.mT, v, dropout)
