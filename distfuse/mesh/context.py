"""Context parallelism: each rank of `cp` holds a stretch of every row's tokens, and attends with some of the heads.

Between `take_tokens` and `join_tokens`, gradients are `cp` times their true value. Averaging over `cp` then sums what
the parameters in there got from each rank's tokens, and leaves the others as they are: to them `cp` is like `dp`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.compile.library.cross_entropy import targets_of
from distfuse.internals import distributed_api as api
from distfuse.mesh.chunks import Product, Step
from distfuse.mesh.collectives import AllToAll, AxisGroup

FEWEST_TOKENS = 2  # On a rank. A size of 1 would get a graph of its own.


def _padded(x: Tensor, dim: int, size: int) -> Tensor:
    return x if x.shape[dim] == size else F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, size - x.shape[dim]))


def own_length(length: int, cp: AxisGroup) -> int:
    """All ranks' parts are equally long, so the last ones are filled up."""
    even = (length + cp.size - 1) // cp.size
    return even if even >= FEWEST_TOKENS else FEWEST_TOKENS


def _own_tokens(x: Tensor, dim: int, cp: AxisGroup, filler: int = 0) -> Tensor:
    """By indices, as a slice's guards would differ between ranks, and then so would their numbers of graphs."""
    length, own = x.shape[dim], own_length(x.shape[dim], cp)
    places = torch.arange(own, device=x.device) + cp.rank * own
    is_filler = (places >= length).view(-1, *[1] * (x.dim() - 1 - dim))
    return x.index_select(dim, places.clamp(max=length - 1)).masked_fill(is_filler, filler)


def _all_tokens(part: Tensor, dim: int, length: int, cp: AxisGroup) -> Tensor:
    parts = api.all_gather(part, cp.size, cp.group).movedim(0, dim)
    return parts.flatten(dim, dim + 1).narrow(dim, 0, length).contiguous().detach()


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, dim: int, cp: AxisGroup) -> Tensor:
        ctx.dim, ctx.length, ctx.cp = dim, whole.shape[dim], cp
        return _own_tokens(whole, dim, cp)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return _all_tokens(gradient / ctx.cp.size, ctx.dim, ctx.length, ctx.cp), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, dim: int, length: int, cp: AxisGroup) -> Tensor:
        ctx.dim, ctx.cp = dim, cp
        return _all_tokens(part, dim, length, cp)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return _own_tokens(gradient, ctx.dim, ctx.cp) * ctx.cp.size, None, None, None


def take_tokens(whole: Tensor, dim: int, cp: AxisGroup) -> Tensor:
    return _Take.apply(whole, dim, cp)


def join_tokens(part: Tensor, dim: int, length: int, cp: AxisGroup) -> Tensor:
    return _Join.apply(part, dim, length, cp)


@dataclass(frozen=True)
class Heads:
    """Deals out the heads of attention. Where `cp` does not divide them, it repeats keys and adds heads of zeros."""

    cp: AxisGroup
    queries: int
    keys: int

    @property
    def own(self) -> int:
        return -(-self.queries // self.cp.size)

    @property
    def sharing(self) -> int:
        """How many of a rank's query heads read one head of keys."""
        return math.gcd(self.own, self.queries // self.keys)

    def part(self, x: Tensor, dim: int) -> Tensor:
        """Of a tensor that every rank holds for all query heads."""
        return _padded(x, dim, self.own * self.cp.size).narrow(dim, self.own * self.cp.rank, self.own)

    def for_all_tokens(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        """From [rows, all heads, own tokens, size] to [rows, own heads, all tokens, size], in one all-to-all."""
        size, repeats = self.cp.size, self.queries // self.keys // self.sharing
        k, v = (x.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2) for x in (k, v))
        counts = self.own, self.own // self.sharing, self.own // self.sharing
        dealt = [_padded(x, 1, n * size).unflatten(1, (size, n)) for x, n in zip((q, k, v), counts)]
        sent = [x.permute(1, 0, 3, 2, 4).flatten(3) for x in dealt]
        received = AllToAll.apply(torch.cat(sent, 3), [1] * size, [1] * size, self.cp).transpose(0, 1).flatten(1, 2)
        parts = received.split([x.shape[3] for x in sent], 2)
        return [x.unflatten(2, (n, -1)).transpose(1, 2).to(y.dtype) for x, n, y in zip(parts, counts, (q, k, v))]

    def for_own_tokens(self, out: Tensor, tokens: int) -> Tensor:
        """From [rows, all tokens, own heads, size] to [rows, own tokens, all heads, size]."""
        size = self.cp.size
        sent = _padded(out, 1, tokens * size).unflatten(1, (size, tokens)).transpose(0, 1)
        received = AllToAll.apply(sent, [1] * size, [1] * size, self.cp)
        return received.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, :, : self.queries].contiguous()


def dropout_of_tokens(module: Any, forward: Callable[..., Tensor], x: Tensor, cp: AxisGroup) -> Tensor:
    """Ranks draw the same random numbers, so each draws the masks of all and keeps its own."""
    if not module.training or module.p in (0, 1):
        return forward(module, x)
    kept = forward(module, x.new_ones(cp.size, *x.shape))[cp.rank] != 0
    return x * kept * (1 / (1 - module.p))


def score_in_parts(
    score: Callable[..., Tensor | None],
    cp: AxisGroup,
    products: Sequence[Product],
    steps: Sequence[Step],
    target: Tensor,
    options: dict[str, Any],
) -> Tensor | None:
    """A cross-entropy of which each rank scores some rows. Options that torch may refuse go to it unchanged."""
    reduction, legacy = options["reduction"], (options["size_average"], options["reduce"])
    if reduction not in ("mean", "sum", "none") or legacy != (None, None) or not len(target):
        return score(products, steps, target, options)
    parts = [product._replace(hidden=take_tokens(product.hidden, 0, cp)) for product in products]
    labels = _own_tokens(target, 0, cp, options["ignore_index"])
    own = score(parts, steps, labels, options | {"reduction": "none" if reduction == "none" else "sum"})
    if own is None:
        return None
    with api.labelled("a cross-entropy of the logits, which every rank of cp must take"):
        if reduction == "none":
            return join_tokens(own, 0, len(target), cp)
        total = join_tokens(F.pad(own[None], (0, FEWEST_TOKENS - 1)), 0, FEWEST_TOKENS * cp.size, cp).sum()
    if reduction == "sum":
        return total
    return (total / targets_of(target, options["weight"], options["ignore_index"]).shares.sum()).to(own.dtype)
