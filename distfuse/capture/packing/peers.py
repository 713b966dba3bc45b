"""The ranks that are handed the same batch, and so must pack it alike.

All that decides a row's layout and length is therefore a function of the batches alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from distfuse.compile.passes.packing import UNIT
from distfuse.internals import distributed_api as api
from distfuse.mesh import context
from distfuse.mesh.collectives import AxisGroup


@dataclass(frozen=True)
class Peers:
    """The ranks of `tp` hold the same tokens. Those of `cp` each take a stretch of the packed row."""

    tp: AxisGroup | None = None
    cp: AxisGroup | None = None

    def __bool__(self) -> bool:
        return bool(self.tp or self.cp)

    @property
    def parts(self) -> int:
        return self.cp.size if self.cp else 1

    def units(self, tokens: int) -> int:
        """The length of this rank's row. Long ones grow in larger steps, as cuBLAS looks for a kernel at each new size.

        Peers cannot round up to what one of them has captured, so their steps are fewer.
        """
        own = -(-tokens // self.parts)
        step = max(UNIT, 1 << max(own.bit_length() - (5 if self else 6), 0))
        return -(-own // step) * step // UNIT

    def tokens(self, units: int) -> int:
        """Of all ranks' rows."""
        return units * UNIT * self.parts

    def own(self, whole: Tensor, dim: int) -> Tensor:
        return context.take_tokens(whole, dim, self.cp) if self.cp else whole

    def joined(self, row: Tensor) -> Tensor:
        return context.join_tokens(row, 1, row.shape[1] * self.parts, self.cp) if self.cp else row

    def holds_for_any(self, fact: bool, device: torch.device) -> bool:
        """For what the ranks of cp may do alone, such as reading logits. It waits for the GPU."""
        return bool(api.all_reduce(torch.full((1,), float(fact), device=device), self.cp.group)) if self.cp else fact


ALONE = Peers()
