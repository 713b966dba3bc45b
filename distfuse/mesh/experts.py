"""Expert parallelism: each rank of `ep` holds some of the routed experts, and tokens travel to them and back.

The host learns how many rows go where, so buffers are exactly as large as needed and no token is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfuse.internals import distributed_api as api
from distfuse.internals.comptime_api import is_traced_by_distfuse, is_traced_inside_a_subgraph
from distfuse.internals.dynamo_api import let_rows_vary, only_inlined, unknown_size
from distfuse.internals.torch_api import autocast_dtype
from distfuse.mesh.axes import TALLY
from distfuse.mesh.collectives import AxisGroup

FEWEST_ROWS = 2  # Sizes 0 and 1 would get graphs of their own, and with no rows a rank would leave backward.
# In place of the block's or the step's label: ranks have different batches, so one may be in a step and another not.
_LABEL = "the routed experts"

# From rows, each one's expert among this rank's as [rows, 1], and its weight likewise, to the weighted results.
Experts = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Route:
    """How many rows this rank sends to each rank of the group, and gets from each."""

    sent: list[int]
    received: list[int]
    group: str

    def back(self) -> Route:
        return Route(self.received, self.sent, self.group)

    def start(self, rows: Tensor, result: Tensor) -> None:
        """Fills `result` with what the ranks send here, by the time that `wait_for` it returns."""
        real = rows if rows.shape[0] == sum(self.sent) else rows[: sum(self.sent)]
        with api.labelled(_LABEL):
            api.start_all_to_all(result, real.contiguous(), self.received, self.sent, self.group)

    def send(self, tensors: Sequence[Tensor], fewest: int) -> list[Tensor]:
        """For each, what the ranks send here, and then zeros up to `fewest` rows."""
        count, results = sum(self.received), list[Tensor]()
        for rows in tensors:
            results.append(rows.new_empty(count, *rows.shape[1:]))
            self.start(rows, results[-1])
        for result in results:
            api.wait_for(result)
        return [F.pad(x, (0, 0, 0, fewest - count)) for x in results] if count < fewest else results

    def as_tensor(self) -> Tensor:
        return torch.tensor([self.sent, self.received], device="cpu")


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, fewest: int) -> Tensor:
        ctx.route, ctx.count = route, len(rows)
        return route.send([rows], fewest)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.route.back().send([gradient], ctx.count)[0], None, None


def through_ranks(
    experts: Experts, hidden: Tensor, chosen: Tensor, weights: Tensor, layer: Tensor, total: int, ep: AxisGroup
) -> Tensor:
    """Each token's sum over the experts that it has `chosen`, of which there are `total` on all ranks together.

    `layer` holds a number that tells these experts from others of the model, which share their graph.
    """
    tokens, slots = hidden.reshape(-1, hidden.shape[-1]), chosen.shape[-1]
    keys, order = chosen.flatten().sort()
    sent = layer, tokens[order // slots], keys, weights.flatten()[order][:, None]
    results = _there_and_back(experts, sent, total, ep)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return results[places].unflatten(0, (-1, slots)).sum(1).to(results.dtype).view(hidden.shape)


@only_inlined
def _there_and_back(experts: Experts, sent: Sequence[Tensor], total: int, ep: AxisGroup) -> Tensor:
    """A graph has both exchanges or neither. Without them, the experts are compiled by themselves."""
    if is_traced_by_distfuse() and not is_traced_inside_a_subgraph():
        _, rows, keys, _ = sent
        modes = torch.is_grad_enabled(), autocast_dtype(rows)
        *given, route = dispatch(sent, total, (ep.group, ep.rank, ep.size), modes)
        return combine(experts(*given), route, keys, ep.group)
    *given, route = _dispatch(sent, total, ep)
    return _combine(experts(*given), route)


@torch.compiler.allow_in_graph
def dispatch(sent: Sequence[Tensor], total: int, ep: Sequence[Any], _modes: Any) -> tuple[Tensor, ...]:
    """Marks where the experts' code starts in a captured graph, and under which modes. No guard can name its size."""
    (_, rows, keys, scales), axis = sent, AxisGroup(*ep)
    if type(keys) is Tensor:  # The graph runs as it is.
        *given, route = _dispatch(sent, total, axis)
        return *given, route.as_tensor()
    index = keys.new_empty(unknown_size(keys, FEWEST_ROWS))
    route = torch.empty(2, axis.size, dtype=torch.int64, device="cpu")
    return rows[index], index[:, None].clone(), scales[index], route


@torch.compiler.allow_in_graph
def combine(results: Tensor, route: Tensor, keys: Tensor, group: str) -> Tensor:
    """Marks where it ends."""
    return _combine(results, route_of(route, group)) if type(keys) is Tensor else results[keys]


def find_route(keys: Tensor, layer: Tensor, total: int, ep: AxisGroup) -> tuple[Route, Tensor]:
    """For rows that are sorted by their experts, the `keys`. It waits for the GPU, which then waits for the host.

    Rows come here in a run for each rank and each of this rank's experts. It also gives where those runs stop.
    """
    numbers = torch.arange(total + 1, device=keys.device, dtype=keys.dtype)
    with api.labelled(_LABEL):
        everyone = api.all_gather(torch.cat([torch.searchsorted(keys, numbers).diff(), layer]), ep.size, ep.group)
    counts = everyone[:, :-1].unflatten(1, (ep.size, -1))
    stops, table = counts[:, ep.rank].flatten().cumsum(0), torch.cat([counts.sum(2), everyone[:, -1:]], 1)
    # `estimate` passes imagined tensors, and assumes that the router is even.
    route = _route(table.tolist() if type(table) is Tensor else _even(keys.shape[0], ep.size), ep)
    if sum(route.sent) != keys.shape[0]:
        raise ValueError(f"A router chose an expert outside 0 to {total - 1}, which ep has no rank for. Use fsdp.")
    TALLY["expert_rows"] += sum(route.received)
    return route, stops


def experts_of(rows: Tensor, stops: Tensor, own: int) -> Tensor:
    """Each received row's, among this rank's `own`, as [rows, 1]. Traced, it is one fusion that a sort sees through."""
    places = torch.arange(rows.shape[0], device=rows.device)[:, None]
    if type(rows) is Tensor:
        return torch.searchsorted(stops, places, right=True) % own
    return ((stops <= places).sum(1, keepdim=True) % own).to(torch.uint8 if own <= 256 else torch.int32).long()


def _route(table: list[list[int]], ep: AxisGroup) -> Route:
    """Each rank's line has how many rows it sends to each, and then its layer."""
    if len(set(layers := [line[-1] for line in table])) > 1:
        raise RuntimeError(
            f"The ranks of ep have come to different layers of experts: {layers}. Each must run every layer in every "
            "call, so switch off layer dropping, and give all the same hooks."
        )
    return Route(table[ep.rank][:-1], [line[ep.rank] for line in table], ep.group)


@torch.compiler.disable
def _dispatch(sent: Sequence[Tensor], total: int, ep: AxisGroup) -> tuple[Any, ...]:
    layer, rows, keys, scales = sent
    route, stops = find_route(keys, layer, total, ep)
    rows, scales = (_Send.apply(x, route, FEWEST_ROWS) for x in (rows, scales))
    given = rows.view_as(rows), experts_of(rows, stops, total // ep.size), scales.view_as(scales)
    for x in given:
        let_rows_vary(x)
    return *given, route


@torch.compiler.disable
def _combine(results: Tensor, route: Route) -> Tensor:
    return _Send.apply(results, route.back(), 0)


def route_of(tensor: Tensor, group: str) -> Route:
    sent, received = tensor.tolist()
    return Route(sent, received, group)


def _even(rows: int, ranks: int) -> list[list[int]]:
    return [[*((rows + (source + n) % ranks) // ranks for n in range(ranks)), 0] for source in range(ranks)]
