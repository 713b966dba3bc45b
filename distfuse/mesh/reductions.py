"""The functions that reduce rows of lazy logits, each as an op on a matrix of rows and what is left to do after it.

A rule takes torch's function, `rows_of` and that function's arguments. It returns None for a call that it does not
take, which then computes all the logits, or raises torch's own error.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.compile.library.cross_entropy import reduced, targets_of


class Rows(NamedTuple):
    """Lazy logits. `apply(op, *args, **options)` gives the results of `op(matrix, ...)` for all rows, or None."""

    shadow: Tensor
    device: torch.device
    turned: bool
    apply: Callable[..., Any]

    def under_autocast(self, function: Callable[[Tensor], Any]) -> torch.dtype:
        """The dtype in which the function takes them. Autocast has other lists for each device."""
        dtype = self.shadow.dtype
        if dtype.is_floating_point and dtype.itemsize < 4 and torch.is_autocast_enabled(self.device.type):
            probe = function(torch.zeros(1, 1, dtype=dtype, device=self.device).expand(2, self.shadow.shape[-1]))
            return torch.float32 if getattr(probe, "dtype", None) == torch.float32 else dtype
        return dtype


RowsOf = Callable[[Any], Rows | None]


def _on_meta(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The shapes and dtypes of the results, or None if the arguments are wrong."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, TypeError, IndexError, ValueError, AssertionError):
        return None


def _by_name(x: Tensor, name: str, taken_as: torch.dtype, **options: Any) -> Any:
    return getattr(torch, name)(x.to(taken_as), dim=-1, **options)


def _over_classes(
    name: str, parameters: Sequence[str], function: Any, rows_of: RowsOf, *args: Any, **kwargs: Any
) -> Any:
    """Such as `sum`. Over other dimensions too, it takes a second round, if that gives the same."""
    given = dict(zip(parameters, args[1:])) | kwargs
    if not args or any(isinstance(x, Tensor) for x in given.values()) or not given.keys() <= {*parameters, "dtype"}:
        return None
    if not (rows := rows_of(args[0])) or rows.turned or isinstance(given.get("dim"), bool):
        return None
    if (like := _on_meta(function, rows.shadow, *args[1:], **kwargs)) is None:
        return None
    rank, dim = rows.shadow.dim(), given.pop("dim", -1 if name == "topk" else None)
    dims = {n % rank for n in ([dim] if isinstance(dim, int) else dim or range(rank))}
    given.pop("keepdim", None)
    name = f"a{name}" if name in ("max", "min") and dim is None else name
    if rank - 1 not in dims or (len(dims) > 1 and (name not in _IN_ROUNDS or dim in ([], ()))):
        return None
    if len(dims) > 1 and function.__name__ in ("max", "min"):  # Ties share the gradient, however they lie in rows.
        return None if args[0].requires_grad else function(*rows.apply(_by_name, name, rows.shadow.dtype))
    if len(dims) > 1 and name in ("amax", "amin") and args[0].requires_grad:
        return None
    dtype = rows.under_autocast(lambda x: getattr(torch, name)(x, dim=-1, **given))
    if len(dims) > 1:
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point and "dtype" not in given else dtype
        (each,) = rows.apply(_by_name, name, wide, **given)
        result = function(each.view(*rows.shadow.shape[:-1], 1), *args[1:], **kwargs)
        return result.to(dtype) if wide != dtype else result
    results = rows.apply(_by_name, name, dtype, **given)
    if isinstance(like, Tensor):
        return _shaped(results[0], like.shape)
    return type(like)([_shaped(x, y.shape) for x, y in zip(results, like)])


def _shaped(result: Tensor, shape: Sequence[int]) -> Tensor:
    """No view, so that it can be detached in place like the result of torch's own op."""
    return torch.ops.aten._unsafe_view(result, shape)


_IN_ROUNDS = ("sum", "mean", "amax", "amin", "logsumexp", "any", "all")
_PARAMETERS = {
    **dict.fromkeys((*_IN_ROUNDS, "max", "min", "argmax", "argmin", "prod"), ("dim", "keepdim")),
    **dict.fromkeys(("var", "std"), ("dim", "unbiased", "keepdim", "correction")),
    "topk": ("k", "dim", "largest", "sorted"),
}


def pick(x: Tensor, index: Tensor) -> Tensor:
    """`x.gather(1, index)` for one index in each row, as a sum: neither it nor its gradient needs `x` in memory."""
    chosen = torch.arange(x.shape[1], device=x.device, dtype=torch.int32) == index.int()
    return torch.where(chosen, x, 0).sum(1, keepdim=True)


def pick_log_probability(logits: Tensor, index: Tensor) -> Tensor:
    """`pick` of a log-softmax in float32. As a cross-entropy, it reads the logits once and not three times."""
    return -F.cross_entropy(logits.float(), index[:, 0], reduction="none")[:, None]


def _gathered(rows: Rows | None, dim: Any, index: Any) -> Tensor | None:
    if not rows or rows.turned or type(index) is not Tensor or index.dtype != torch.int64 or not index.numel():
        return None
    *lengths, classes = rows.shadow.shape
    if dim not in (-1, len(lengths)) or index.shape[:-1] != tuple(lengths) or index.device != rows.device:
        return None
    index.new_zeros(()).expand(classes).gather(0, index.flatten())  # Refuses an index that is out of range.
    one = index.shape[-1] == 1 and rows.shadow.is_floating_point()
    (picked,) = rows.apply(pick, index) if one else rows.apply(torch.gather, 1, index)
    return _shaped(picked, index.shape)


def _gather(_function: Any, rows_of: RowsOf, input: Any, dim: Any, index: Any, sparse_grad: bool = False) -> Any:
    return None if sparse_grad else _gathered(rows_of(input), dim, index)


def _take_along_dim(_function: Any, rows_of: RowsOf, input: Any, indices: Any, dim: Any = None) -> Tensor | None:
    if not (rows := rows_of(input)) or type(indices) is not Tensor:
        return None
    return _gathered(rows, dim, torch.where(indices < 0, indices + input.shape[-1], indices))


def _index(_function: Any, rows_of: RowsOf, x: Any, index: Any) -> Tensor | None:
    """`x[rows, classes]`, with a tensor of integers for each dimension."""
    if type(index) is not tuple or len(index) != x.dim() or not (rows := rows_of(x)) or rows.turned:
        return None
    if not all(type(part) is Tensor and part.dtype == torch.int64 and part.dim() for part in index):
        return None
    *tokens, classes = torch.broadcast_tensors(*(part.to(x.device) for part in index))
    if classes.numel() > x.shape[:-1].numel():  # Each would cost a row of the product.
        return None
    picked = _take_along_dim(None, rows_of, x[tuple(tokens)], classes[..., None], -1)
    return None if picked is None else _shaped(picked, classes.shape)


def _loss_of_rows(x: Tensor, name: str, dtype: torch.dtype, target: Tensor, weight: Any, **options: Any) -> Tensor:
    target = target if target.is_floating_point() else target[:, 0]
    return getattr(F, name)(x.to(dtype), target, None if weight is None else weight[0], **options)


def _class_loss(function: Any, rows_of: RowsOf, input: Any, target: Tensor, weight: Any = None, **options: Any) -> Any:
    """`cross_entropy` and `nll_loss`."""
    reduction, soft = options.pop("reduction"), target.is_floating_point()
    if not (rows := rows_of(input)) or input.dim() != 2 + rows.turned or reduction not in ("none", "sum", "mean"):
        return None
    if options.pop("size_average") is not None or options.pop("reduce") is not None:
        return None
    if soft and (rows.turned or target.shape != input.shape or function is F.nll_loss):
        return None
    if not soft and (target.shape != input.shape[::2] or target.dtype != torch.int64):
        return None
    if weight is not None and (weight.shape != input.shape[1:2] or weight.requires_grad):
        return None
    autocast = torch.is_autocast_enabled(rows.device.type)
    dtype = torch.promote_types(input.dtype, torch.float32) if autocast else input.dtype
    weight = weight.to(dtype) if autocast and weight is not None else weight
    if not soft:
        targets = targets_of(target, None, options["ignore_index"])
        classes = target.new_ones((), dtype=torch.float32).expand(input.shape[1]) if weight is None else weight
        count = (classes.gather(0, targets.labels.flatten()) * targets.scored.flatten()).sum(dtype=torch.float32)
    settings = {name: float(x) if name == "label_smoothing" else x for name, x in options.items()}
    given = function.__name__, dtype, target if soft else target[..., None], weight
    if (results := rows.apply(_loss_of_rows, *given, reduction="none", **settings)) is None:
        return None
    losses = _shaped(results[0], input.shape[::2])
    wide = losses.to(torch.promote_types(losses.dtype, torch.float32))
    return reduced(wide, len(losses) if soft else count, reduction).to(losses.dtype)  # type: ignore[arg-type]


def _pointwise_loss(function: Any, rows_of: RowsOf, input: Tensor, target: Tensor, **options: Any) -> Tensor | None:
    """Such as `kl_div`. Its terms are lazy, and torch would add them up where no rule sees it."""
    reduction = options["reduction"]
    if reduction not in ("sum", "batchmean" if function is F.kl_div else "mean"):
        return None
    if any(options.get(name) is not None for name in ("size_average", "reduce", "weight")):
        return None
    terms = function(input, target, **options | {"reduction": "none"})
    reduce = torch.mean if reduction == "mean" else torch.sum
    total = REDUCTIONS[reduce](reduce, rows_of, terms)
    total = reduce(terms) if total is None else total
    return total / len(input) if reduction == "batchmean" and input.dim() else total


_RULES: dict[str, Any] = {name: functools.partial(_over_classes, name, names) for name, names in _PARAMETERS.items()}
_RULES |= {"gather": _gather, "take_along_dim": _take_along_dim}
REDUCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(owner, name): rule for name, rule in _RULES.items() for owner in (torch, Tensor)},
    Tensor.__getitem__: _index,
    F.cross_entropy: _class_loss,
    F.nll_loss: _class_loss,
    **dict.fromkeys([F.kl_div, F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss], _pointwise_loss),
    torch.special.logsumexp: _RULES["logsumexp"],
}
