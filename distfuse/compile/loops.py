"""The body of a `loop` op: a plan that runs on one chunk of tokens after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distfuse.compile.extents import Extent, evaluate, substitute
from distfuse.compile.ir import Value

if TYPE_CHECKING:
    from distfuse.compile.pipeline import Plan
    from distfuse.compile.runtime.executable import Executable

COUNT, START = "c0", "c1"  # The body's last two symbols: its chunk's tokens, and how many came before.


@dataclass(frozen=True, eq=False)
class Loop:
    """A chunk has at `most` so many of the `tokens`.

    For each of its `operands` and `results`, the product of the sizes before the tokens'. None stands for an operand
    that every chunk gets whole, and for a result that is the sum of theirs.
    """

    plan: Plan
    tokens: Extent
    most: Extent
    operands: Sequence[Extent | None]
    results: Sequence[Extent | None]

    def __repr__(self) -> str:
        return f"<chunks of {self.most}>"

    def at(self, count: Extent, size: Extent) -> Extent:
        """A size of the body, for a chunk of `count` tokens."""
        return substitute(size, lambda atom: count if atom.text == COUNT else None)


def run_loop(
    value: Value, body: Executable, sizes: Sequence[int], device: torch.device, *operands: Tensor
) -> list[Tensor]:
    loop: Loop = value.attrs["body"]
    graph = loop.plan.schedule.graph
    known = dict(zip(graph.symbols, sizes))
    tokens, most = evaluate(loop.tokens, known), evaluate(loop.most, known)

    def shape_of(thing: Any) -> list[int]:
        return [evaluate(size, known) for size in thing.shape]

    def chunk(x: Tensor, before: Extent) -> Tensor:
        return x.view(evaluate(before, known), tokens, -1).narrow(1, known[START], known[COUNT])

    results = [
        (torch.zeros if before is None else torch.empty)(shape_of(kind), dtype=kind.dtype, device=device)
        for kind, before in zip(value.types, loop.results)
        if kind
    ]
    for start in range(0, tokens, most or 1):
        known |= {COUNT: min(most, tokens - start), START: start}
        inputs = [
            x if before is None else chunk(x, before).contiguous().view(shape_of(given))
            for x, before, given in zip(operands, loop.operands, graph.inputs)
        ]
        for total, before, part in zip(results, loop.results, body.run(inputs, [*sizes, known[COUNT], start])):
            if before is None:
                total += part
            else:
                (place := chunk(total, before)).copy_(part.view(place.shape))
    return results
