"""Reads a cross-entropy, however it is spelled, and what is done to its logits on their way to it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from distfuse.capture.floats import fixed
from distfuse.capture.patterns.matching import bound, example, is_float_cast, is_plain, name_of, swaps_last_two

_RESHAPES, _COPIES = ("view", "reshape", "flatten"), ("contiguous", "clone")


@dataclass(frozen=True)
class Scoring:
    """`chain` leads back from the loss's operand, for as long as each row of logits stays one.

    Its first `spelling` nodes belong to the loss itself: a log-softmax, and the turning of classes to dimension 1.
    """

    chain: list[Any]
    spelling: int
    labels: fx.Node
    class_weight: fx.Node | None
    reduction: str
    options: dict[str, Any]


def read_loss(node: fx.Node) -> Scoring | str | None:
    """None for a node that is no cross-entropy, and the reason for one that no rewrite takes."""
    if name_of(node) not in ("cross_entropy", "nll_loss") or node.target is torch.ops.aten.nll_loss:
        return None
    defaults = {"size_average": None, "ignore_index": -100, "reduce": None, "reduction": "mean", "label_smoothing": 0.0}
    given = bound(node, "input", "target", weight=None, **defaults)
    given["label_smoothing"] = fixed(given["label_smoothing"])  # torch's own op has a guard on it anyway.
    chain = [given["input"]]

    def follow(passes: Any) -> None:
        while passes(chain[-1]):
            chain.append(next(arg for arg in chain[-1].args if isinstance(example(arg), Tensor)))

    turned = example(chain[0]).dim() == 3
    if turned:
        follow(is_float_cast)
        if turned := _turns_classes(chain[-1]):
            chain.append(chain[-1].args[0])
    if name_of(node) == "nll_loss":
        follow(_keeps_rows)
        if name_of(chain[-1]) != "log_softmax" or not chain[-1].args:
            return None
        if bound(chain[-1], "input", dim=None)["dim"] not in (-1, example(chain[-1]).dim() - 1):
            return "its log-softmax is not over the last dimension"
        chain.append(chain[-1].args[0])
    spelling = len(chain) - 1
    follow(lambda x: _keeps_rows(x) or _changes_each_logit(x))
    options = {"ignore_index": given["ignore_index"], "smoothing": given["label_smoothing"]}
    scoring = Scoring(chain, spelling, given["target"], given["weight"], given["reduction"], options)
    return _obstacle(given, turned) or scoring


def with_constant_settings(labels: Tensor, options: dict[str, Any]) -> tuple[Tensor, dict[str, Any]]:
    """An `ignore_index` that varies may be a length, so it gets no guard. A label out of range stays so."""
    if isinstance(options["ignore_index"], int):
        return labels, dict(options)
    labels = torch.where(labels == options["ignore_index"], -100, torch.where(labels == -100, -1, labels))
    return labels, {**options, "ignore_index": -100}


def _obstacle(given: dict[str, Any], turned: bool) -> str | None:
    logits, labels, class_weight = (example(given[name]) for name in ("input", "target", "weight"))
    if labels.dtype != torch.int64 or not (logits.dim() == 2 or turned) or logits.shape[1] == 0:
        return "the loss is not over rows of logits with a class index for each"
    if isinstance(given["label_smoothing"], fx.Node) or isinstance(example(given["ignore_index"]), Tensor):
        return "the loss's settings come from tensors"
    dated = given["size_average"] is not None or given["reduce"] is not None
    if dated or given["reduction"] not in ("none", "sum", "mean") or not 0 <= given["label_smoothing"] <= 1:
        return "the loss has a deprecated or unusual setting"
    if class_weight is not None and class_weight.requires_grad:
        return "the class weights need a gradient"
    return None if is_plain(logits, labels) else "the logits are sharded, or inside a transform of torch.func"


def _turns_classes(node: fx.Node) -> bool:
    if name_of(node) != "permute":
        return swaps_last_two(node)
    order: Any = node.args[1] if len(node.args) == 2 else node.args[1:]
    return [dim % 3 for dim in order if isinstance(dim, int)] == [0, 2, 1]


def _keeps_rows(node: Any) -> bool:
    if name_of(node) in (*_RESHAPES, *_COPIES, "getitem") and node.args:
        before, after = example(node.args[0]), example(node)
        alike = isinstance(before, Tensor) and before.dtype == after.dtype and min(before.dim(), after.dim()) > 1
        return alike and before.shape[-1] == after.shape[-1]
    return is_float_cast(node)


def _changes_each_logit(node: Any) -> bool:
    name = name_of(node)
    if name in ("mul", "div") and len(node.args) == 2:
        return not node.kwargs and sum(type(arg) in (int, float) for arg in node.args[name == "div" :]) == 1
    return name == "tanh" and not node.kwargs


def slices_of(chain: list[fx.Node]) -> list[tuple[Any, ...]] | None:
    """The slices of tokens, if all come before the tokens are flattened."""
    slices, reshaped = [], False
    for node in reversed(chain[:-1]):
        reshaped |= name_of(node) in _RESHAPES and example(node).shape != example(node.args[0]).shape
        if name_of(node) == "getitem":
            index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
            if reshaped or not all(isinstance(part, slice) or part is Ellipsis for part in index):
                return None
            reaches_classes = Ellipsis in index or len(index) == example(node.args[0]).dim()
            if reaches_classes and index[-1] not in (Ellipsis, slice(None)):
                return None
            slices.append(index)
    return slices


def shaping_of(chain: list[fx.Node]) -> dict[str, float] | None:
    """The `scale` and `softcap` with which the logits are `softcap * tanh(scale * z / softcap)`, or `scale * z`."""
    factors = [1.0]
    for node in reversed(chain[:-1]):
        if name_of(node) == "tanh":
            factors.append(1.0)
        elif name_of(node) in ("mul", "div"):
            number = next(arg for arg in node.args if isinstance(arg, int | float))
            if not 0 < number < float("inf"):
                return None
            factors[-1] *= number if name_of(node) == "mul" else 1 / number
    if len(factors) > 2:
        return None
    return (
        {"scale": factors[0] * factors[1], "softcap": factors[1]}
        if factors[1:]
        else {"scale": factors[0], "softcap": 0.0}
    )


def keeps_precision(chain: list[fx.Node]) -> bool:
    """Whether the logits start in a dtype that float32 holds, and are never rounded to a third."""
    precision = example(chain[-1]).dtype
    known = precision in (torch.float16, torch.bfloat16, torch.float32)
    return known and all(example(x).dtype in (precision, torch.float32) for x in chain)
