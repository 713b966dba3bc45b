"""`distfuse.estimate`."""

from __future__ import annotations

import math
from collections.abc import Mapping

from torch import Tensor, nn

from distfuse.capture.budget.sizes import BudgetError, read_budget
from distfuse.hf.sharding.dry_run import Estimate, dry_run
from distfuse.mesh import axes


def estimate(
    model: nn.Module,
    mesh: Mapping[str, int],
    inputs: Mapping[str, Tensor],
    rank: int = 0,
    plan: Mapping[str, str] | None = None,
    memory: int | str | None = None,
) -> Estimate:
    """Plays `rank` of a mesh such as `dict(fsdp=8, tp=8)` through `model(**inputs).loss.backward()`, on no memory.

    The model and the rank's inputs may be on the meta device, and stay as they are. Call it before `init`, if at all.
    With `memory`, the step is that of `jit(model, memory=memory)`, and a budget that it cannot meet is refused.
    """
    if -1 in mesh.values():
        raise ValueError("estimate has no job to take the rest of the ranks from. Give every axis its size.")
    ranks = math.prod(size for size in mesh.values() if isinstance(size, int) and size > 0)
    sizes = axes.fit(mesh or {"dp": 1}, ranks)
    if rank not in range(ranks):
        raise ValueError(f"The mesh {axes.spell(sizes)} has ranks 0 to {ranks - 1}, not {rank}.")
    if memory is None:
        return dry_run(model, sizes, inputs, rank, plan)
    from distfuse.estimating.compiled import CompiledStep  # It imports Dynamo.

    return CompiledStep(model, inputs, plan).on(sizes, budget_of(memory), rank).estimate


def budget_of(memory: int | str) -> int:
    if not isinstance(budget := read_budget(memory), int):
        raise BudgetError("an estimate has no GPU to ask for its memory: give a size, such as '80GiB'")
    return budget
