"""The differentiable collectives of tensor parallelism, on plain tensors. Dynamo traces them all."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from distfuse.internals.distributed_api import all_gather, all_reduce


@dataclass(frozen=True)
class Team:
    """The ranks that share each layer, and this one's place among them."""

    group: str
    rank: int
    size: int

    def span(self, extent: int) -> tuple[int, int]:
        """Where this rank's part starts, and its length. As in DTensor, the last part is the short one."""
        most = -(-extent // self.size)
        start = min(self.rank * most, extent)
        return start, min(most, extent - start)


def _gather(part: torch.Tensor, extent: int, team: Team) -> torch.Tensor:
    missing = -(-extent // team.size) - part.shape[-1]
    parts = all_gather(F.pad(part, (0, missing)) if missing else part, team.size, team.group)
    return torch.cat(parts.unbind(), -1)[..., :extent].contiguous()


class SumGradient(torch.autograd.Function):
    """For a value that all ranks hold, and that each uses for its own part of the work."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, team: Team) -> torch.Tensor:
        ctx.group = team.group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return all_reduce(gradient, ctx.group), None


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: torch.Tensor, team: Team) -> torch.Tensor:
        return all_reduce(term, team.group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return gradient, None


class Gather(torch.autograd.Function):
    """Joins the ranks' parts of the last axis."""

    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, extent: int, team: Team) -> torch.Tensor:
        ctx.start, ctx.length = team.span(extent)
        return _gather(part, extent, team)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:  # type: ignore[override]
        return gradient.narrow(-1, ctx.start, ctx.length), None, None


class Split(torch.autograd.Function):
    """Keeps this rank's part of the last axis."""

    @staticmethod
    def forward(ctx: Any, whole: torch.Tensor, team: Team) -> torch.Tensor:
        ctx.extent, ctx.team = whole.shape[-1], team
        return whole.narrow(-1, *team.span(whole.shape[-1])).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:  # type: ignore[override]
        return _gather(gradient, ctx.extent, ctx.team), None
