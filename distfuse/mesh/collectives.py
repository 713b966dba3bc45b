"""The differentiable collectives of tp, cp and ep, on plain tensors. Dynamo traces them all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from distfuse.internals.distributed_api import all_gather, all_reduce, all_to_all

# Summing so much over NVLink takes about as long as a slow host takes to start one more collective.
HALVED_BYTES = 64 << 20


@dataclass(frozen=True)
class AxisGroup:
    """The ranks along one axis of a mesh, and this one's place among them."""

    group: str
    rank: int
    size: int

    def span(self, extent: int) -> tuple[int, int]:
        """Where this rank's part starts, and its length. As in DTensor, the last part is the short one."""
        most = -(-extent // self.size)
        start = min(self.rank * most, extent)
        return start, min(most, extent - start)


def _gather(part: torch.Tensor, extent: int, tp: AxisGroup) -> torch.Tensor:
    missing = -(-extent // tp.size) - part.shape[-1]
    parts = all_gather(F.pad(part, (0, missing)) if missing else part, tp.size, tp.group)
    return torch.cat(parts.unbind(), -1)[..., :extent].contiguous()


class SumGradient(torch.autograd.Function):
    """For a value that all ranks hold, and that each uses for its own part of the work."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, tp: AxisGroup) -> torch.Tensor:
        ctx.group = tp.group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return all_reduce(gradient, ctx.group), None


def _all_reduce_in_halves(term: torch.Tensor, group: str) -> torch.Tensor:
    rows = term.flatten(0, -2)
    return torch.cat([all_reduce(half, group) for half in rows.tensor_split([len(rows) // 2])]).view(term.shape)


_OPS = torch.library.Library("distfuse_collective", "DEF")
_OPS.define("all_reduce_in_halves(Tensor term, str group) -> Tensor")
_OPS.impl("all_reduce_in_halves", _all_reduce_in_halves, "CompositeExplicitAutograd")
torch.library.register_fake(
    "distfuse_collective::all_reduce_in_halves", lambda term, _: term.new_empty(term.shape), lib=_OPS
)


class Sum(torch.autograd.Function):
    """If it `overlaps`, a large term goes in two halves, and a plan computes one while the other is under way.

    The real size decides, under a guard. So ranks agree, whichever graph each has, and if one has none.
    """

    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, tp: AxisGroup, overlaps: bool) -> torch.Tensor:
        if not overlaps or term.dim() < 2 or term.numel() * term.element_size() < HALVED_BYTES:
            return all_reduce(term, tp.group)
        if torch.compiler.is_compiling():
            return torch.ops.distfuse_collective.all_reduce_in_halves(term.contiguous(), tp.group)
        return _all_reduce_in_halves(term, tp.group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        return gradient, None, None


class Gather(torch.autograd.Function):
    """Joins the ranks' parts of the last axis."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, extent: int, tp: AxisGroup) -> torch.Tensor:
        ctx.start, ctx.length = tp.span(extent)
        return _gather(part, extent, tp)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        return gradient.narrow(-1, ctx.start, ctx.length), None, None


class Split(torch.autograd.Function):
    """Keeps this rank's part of the last axis."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, tp: AxisGroup) -> torch.Tensor:
        ctx.extent, ctx.tp = whole.shape[-1], tp
        return whole.narrow(-1, *tp.span(whole.shape[-1])).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return _gather(gradient, ctx.extent, ctx.tp), None


class AllToAll(torch.autograd.Function):
    """Sends each rank so many rows, and gives those that they send here."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, received: list[int], sent: list[int], axis: AxisGroup) -> torch.Tensor:
        ctx.back = sent, received, axis.group
        return all_to_all(rows, received, sent, axis.group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None, None]:  # type: ignore[override]
        return all_to_all(gradient, *ctx.back), None, None, None
