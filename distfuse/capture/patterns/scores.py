"""Reads what written attention does to its scores, from their product to the softmax."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from distfuse.capture.patterns.matching import bound, example, is_float_cast, name_of
from distfuse.capture.patterns.products import Product, is_product, read_product
from distfuse.compile.tensors import rounded

_SCALINGS, _SUMS = ("mul", "imul", "div", "itruediv"), ("add", "iadd")
_FILLS = ("masked_fill", "masked_fill_", "where")
# A score that is set to this or less has no weight beside any other.
_HIDING = -1e9
# The kernels' tanh is off by a float32 rounding of 1, which the cap multiplies.
_LARGEST_CAP = 1000
# How far before the softmax to look for the product.
_LONGEST_CHAIN = 12

# A tensor, its factor, and whether it met scores that have all sequences' heads in one dimension.
Term = tuple[fx.Node, float, bool]


class Scores(NamedTuple):
    """They are `scale * product`, under a `cap` unless that is 0, plus `masks` and `added`.

    Then they are `fill` where any of `hiders` equals its factor, and `sinks`, if there is one, stands behind them.
    """

    scale: float = 1.0
    cap: float = 0.0
    masks: tuple[Term, ...] = ()
    added: tuple[Term, ...] = ()
    hiders: tuple[Term, ...] = ()
    fill: float = -math.inf
    sinks: tuple[Term, ...] = ()


def read_scores(softmax: fx.Node) -> tuple[Scores, Product, list[fx.Node]] | str:
    """With their product and their nodes, which end in its. Or why they are not known."""
    node, last, sinks = softmax.all_input_nodes[0], list[fx.Node](), tuple[Term, ...]()
    if shift := _shift_by_maximum(node):
        node, last = node.all_input_nodes[0], shift
    if name_of(node) == "cat" and (pieces := _with_one_more_key(node)):
        last, sinks, node = [*last, node], ((pieces[1], 1, example(node).dim() == 3),), pieces[0]
    if not (path := _path_to_product(node, _LONGEST_CHAIN)):
        return "its scores are reshaped, or are far from their product"
    if not (first := read_product(path[-1])):
        return f"its first product is an unknown form of {name_of(path[-1])}"
    if not 0 < first.alpha < math.inf:
        return "its scores are not scaled by a positive number"
    scores: Scores | str = Scores(first.alpha, masks=((first.added, first.beta, True),) if first.added else ())
    for source, later in zip(path[::-1], path[-2::-1]):
        scores = scores if isinstance(scores, str) else _after(scores, source, later)
    if isinstance(scores, str):
        return scores
    if scores.cap > _LARGEST_CAP:
        return f"its soft cap is over {_LARGEST_CAP}"
    added = tuple(term for term in scores.masks if _stays_apart(term, scores, path))
    masks = tuple(term for term in scores.masks if term not in added)
    # A sink takes all the weight of a row that is hidden.
    scores = scores._replace(masks=masks, added=added, sinks=sinks, fill=-math.inf if sinks else scores.fill)
    if scores.fill > -math.inf and (masks or any(example(term[0]).requires_grad for term in added)):
        return f"its scores are set to {scores.fill}, which may not hide them"
    return scores, first, [*last, *path]


class Gate(NamedTuple):
    """`nodes`, last first, scale attention's result by `sigmoid(logsumexp(scores) - sinks)`, as a sink does."""

    sinks: fx.Node
    keeps_dim: bool
    nodes: list[fx.Node]


def read_gate(softmax: fx.Node, result: fx.Node) -> Gate | None:
    if len(result.users) != 1 or name_of(scaled := next(iter(result.users))) != "mul" or len(scaled.args) != 2:
        return None
    nodes: list[Any] = [scaled, scaled.args[scaled.args[0] is result]]
    while is_float_cast(nodes[-1]) or name_of(nodes[-1]) == "sigmoid" or _appends_a_dimension(nodes[-1]):
        nodes.append(nodes[-1].all_input_nodes[0])
    if name_of(gap := nodes[-1]) != "sub" or gap.kwargs or sum(name_of(x) == "sigmoid" for x in nodes) != 1:
        return None
    total, sinks = gap.args
    if name_of(total) != "logsumexp" or not _is_float_tensor(sinks):
        return None
    given, (*rows, _) = bound(total, "input", "dim", keepdim=False), example(result).shape
    fits = given["input"] is softmax.all_input_nodes[0] and _is_last(given["dim"], softmax) and len(rows) == 3
    fits = fits and str(example(gap).shape) == str(example(total).shape) and example(nodes[1]).dim() == 4
    fits = fits and example(scaled).dtype == example(result).dtype and example(scaled).is_contiguous()
    return Gate(sinks, given["keepdim"], [*nodes, total]) if fits else None


def _appends_a_dimension(node: Any) -> bool:
    if name_of(node) == "getitem":
        return node.args[1] == (..., None)
    return name_of(node) == "unsqueeze" and _is_last(bound(node, "input", "dim")["dim"], node)


def _stays_apart(term: Term, scores: Scores, path: list[fx.Node]) -> bool:
    """A mask takes no gradient, and kernels read it as whole matrices. One for each head is as large as scores."""
    x, has_heads = example(term[0]), any(example(node).dim() == 4 for node in path)
    by_head = has_heads and x.dim() >= 3 and x.shape[-3] != 1 and x.stride(-3) != 0 and x.shape[-1] != 1
    return x.requires_grad or (by_head and (x.shape[-2] == 1 or len(scores.masks) + len(scores.hiders) > 1))


def regroups(node: fx.Node) -> bool:
    """Whether it only splits the first of three dimensions in two, or joins those again."""
    if name_of(node) not in ("view", "reshape", "flatten", "unflatten") or not node.args:
        return False
    before, after = example(node.args[0]), example(node)
    return {before.dim(), after.dim()} == {3, 4} and str(before.shape[-2:]) == str(after.shape[-2:])


def drops_last_key(node: fx.Node) -> bool:
    if name_of(node) != "getitem" or not isinstance(example(node), Tensor):
        return False
    return node.args[1] in [(*before, slice(None, -1)) for before in ([...], [slice(None)] * (example(node).dim() - 1))]


def _is_last(dim: Any, node: fx.Node) -> bool:
    return dim in (-1, example(node).dim() - 1)


def _with_one_more_key(cat: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    given = bound(cat, "tensors", dim=0)
    pieces = given["tensors"]
    fits = len(pieces) == 2 and _is_last(given["dim"], cat) and str(example(pieces[1]).shape[-1]) == "1"
    return (pieces[0], pieces[1]) if fits else None


def _shift_by_maximum(node: fx.Node) -> list[fx.Node]:
    """The nodes of `x - x.max(-1, keepdim=True)`, which changes no softmax. Or nothing."""
    if name_of(node) != "sub" or node.kwargs or len(node.all_input_nodes) != 2:
        return []
    x, *found = node.all_input_nodes
    if name_of(found[-1]) == "detach":
        found.append(found[-1].all_input_nodes[0])
    if found[-1].args[1:] in (("values",), (0,)) and name_of(found[-1].args[0]) == "max":
        (pair,) = found[-1].all_input_nodes
        found += [*(user for user in pair.users if not user.users), pair]
    given = bound(found[-1], "input", dim=None, keepdim=False)
    fits = name_of(found[-1]) in ("max", "amax") and given["input"] is x and given["keepdim"] is True
    return [node, *found] if fits and _is_last(given["dim"], x) else []


def _path_to_product(node: fx.Node, steps: int) -> list[fx.Node]:
    """From here back to a batched product through ops that keep the shape, or nothing."""
    if is_product(node):
        return [node]
    for source in node.all_input_nodes if steps and name_of(node) else ():
        before, after = example(source), example(node)
        tensors = isinstance(before, Tensor) and isinstance(after, Tensor)
        alike = tensors and (str(before.shape) == str(after.shape) or regroups(node))
        if alike and (path := _path_to_product(source, steps - 1)):
            return [node, *path]
    return []


def _after(scores: Scores, source: fx.Node, node: fx.Node) -> Scores | str:
    """`node` takes the scores from `source`."""
    name, flat = name_of(node), example(node).dim() == 3
    others: list[Any] = [arg for arg in node.args if arg is not source]
    if (is_float_cast(node) and node.args[0] is source) or name in ("contiguous", "clone") or regroups(node):
        return scores
    if name == "tanh" and not (scores.cap or scores.masks or scores.hiders or node.kwargs):
        return scores._replace(cap=1.0)
    plain = not node.kwargs and len(others) == len(node.args) - 1 == 1 + (name in _FILLS)
    plain = plain and (not scores.hiders or (name in _FILLS and name_of(source) in _FILLS))
    leading = node.args[:1] == (source,)
    if plain and name in _SCALINGS and type(others[0]) in (int, float) and (leading or name == "mul"):
        if not 0 < others[0] < math.inf:
            return "its scores are not scaled by a positive number"
        factor: Any = rounded(others[0], torch.promote_types(example(node).dtype, torch.float32))  # As torch holds it.
        factor = factor if "mul" in name else 1 / factor
        masks = tuple((x, own * factor, is_flat) for x, own, is_flat in scores.masks)
        return scores._replace(scale=scores.scale * factor, cap=scores.cap * factor, masks=masks)
    if plain and name in _SUMS and _is_float_tensor(others[0]) and (leading or name == "add"):
        return scores._replace(masks=(*scores.masks, (others[0], 1, flat)))
    if plain and name in _FILLS and (filling := _read_fill(node, source)):
        (hider, hides, fill), least = filling, torch.finfo(example(node).dtype).min
        if fill != -math.inf and not least <= fill <= max(_HIDING, least):
            return f"its scores are set to {fill}, which may not hide them"
        if scores.hiders and fill != scores.fill:
            return "its masks set the scores to different numbers"
        return scores._replace(hiders=(*scores.hiders, (hider, hides, flat)), fill=fill)
    return f"its scores pass through {name}"


def _read_fill(node: fx.Node, source: fx.Node) -> tuple[fx.Node, bool, float] | None:
    """The mask, the value at which it hides a score, and the number that replaces that score."""
    args: Any = node.args
    if name_of(node) != "where":
        (kept, mask, fill), hides = args, True
    else:
        mask, if_true, if_false = (args[1], args[0], args[2]) if node.op == "call_method" else args
        kept, fill, hides = (if_true, if_false, False) if if_true is source else (if_false, if_true, True)
    known = kept is source and type(fill) in (int, float) and getattr(example(mask), "dtype", None) == torch.bool
    return (mask, hides, fill) if known else None


def _is_float_tensor(node: Any) -> bool:
    return isinstance(example(node), Tensor) and example(node).is_floating_point() and example(node).dim() > 0
