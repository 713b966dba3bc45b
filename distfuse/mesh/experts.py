"""Expert parallelism: each rank of `ep` holds some of the routed experts, and tokens travel to them and back.

The host learns how many rows go where, so buffers are exactly as large as needed and no token is dropped.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals import distributed_api as api
from distfuse.internals.dynamo_api import let_rows_vary
from distfuse.mesh.axes import TALLY
from distfuse.mesh.collectives import AllToAll, AxisGroup

FEWEST_ROWS = 2  # Sizes 0 and 1 would get graphs of their own, and with no rows a rank would leave backward.

# From rows, each one's expert among this rank's as [rows, 1], and its weight likewise, to the weighted results.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(eq=False)
class _Route:
    """How many rows this rank sends to each, and gets from each. Compiled code only passes it on."""

    sent: list[int]
    received: list[int]


def through_ranks(
    experts: Experts, hidden: Tensor, chosen: Tensor, weights: Tensor, total: int, ep: AxisGroup
) -> Tensor:
    """Each token's sum over the experts that it has `chosen`, of which there are `total` on all ranks together."""
    tokens, slots = hidden.reshape(-1, hidden.shape[-1]), chosen.shape[-1]
    keys, order = chosen.flatten().sort()
    rows, index, scales, route = _dispatch(tokens[order // slots], keys, weights.flatten()[order], total, ep)
    results = _combine(experts(rows, index, scales), route, ep)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return results[places].unflatten(0, (-1, slots)).sum(1).to(results.dtype).view(hidden.shape)


@torch.compiler.disable
def _dispatch(
    rows: Tensor, keys: Tensor, weights: Tensor, total: int, ep: AxisGroup
) -> tuple[Tensor, Tensor, Tensor, _Route]:
    """`rows` are sorted by their experts, which are the `keys`."""
    own, numbers = total // ep.size, torch.arange(total + 1, device=keys.device, dtype=keys.dtype)
    counts = api.all_gather(torch.searchsorted(keys, numbers).diff(), ep.size, ep.group).view(ep.size, ep.size, own)
    # `estimate` passes imagined tensors, and assumes that the router is even.
    table = counts.sum(2).tolist() if type(counts) is Tensor else _even(len(rows), ep.size)
    route = _Route(table[ep.rank], [line[ep.rank] for line in table])
    if sum(route.sent) != len(rows):
        raise ValueError(f"A router chose an expert outside 0 to {total - 1}, which ep has no rank for. Use fsdp.")
    TALLY["expert_rows"] += sum(route.received)
    index = (numbers[:total] % own).repeat_interleave(counts[:, ep.rank].flatten(), output_size=sum(route.received))
    rows, weights = (AllToAll.apply(x, route.received, route.sent, ep) for x in (rows, weights))
    given, missing = [rows, index[:, None], weights[:, None]], max(FEWEST_ROWS - len(rows), 0)
    rows, index, weights = given = [F.pad(x, (0, 0, 0, missing)) if missing else x.view_as(x) for x in given]
    for x in given:
        let_rows_vary(x)
    return rows, index, weights, route


@torch.compiler.disable
def _combine(results: Tensor, route: _Route, ep: AxisGroup) -> Tensor:
    real = results if len(results) == sum(route.received) else results[: sum(route.received)]
    return AllToAll.apply(real, route.sent, route.received, ep)


def _even(rows: int, ranks: int) -> list[list[int]]:
    return [[(rows + (source + target) % ranks) // ranks for target in range(ranks)] for source in range(ranks)]
