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
        with api.labelled(_LABEL):
            api.start_all_to_all(result, _first(rows, sum(self.sent)), self.received, self.sent, self.group)

    def send(self, rows: Tensor, fewest: int = 0) -> Tensor:
        """What the ranks send here, and then zeros up to `fewest` rows."""
        with api.labelled(_LABEL):
            return _padded(api.all_to_all(_first(rows, sum(self.sent)), self.received, self.sent, self.group), fewest)

    def as_tensor(self) -> Tensor:
        return torch.tensor([self.sent, self.received], device="cpu")


def _first(rows: Tensor, count: int) -> Tensor:
    return rows if len(rows) == count else rows[:count]


def _padded(rows: Tensor, fewest: int) -> Tensor:
    return F.pad(rows, (0, 0, 0, fewest - len(rows))) if len(rows) < fewest else rows


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: Route, fewest: int) -> Tensor:
        ctx.route, ctx.count = route, len(rows)
        return route.send(rows, fewest)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        return ctx.route.back().send(gradient, ctx.count), None, None


def through_ranks(
    experts: Experts, hidden: Tensor, chosen: Tensor, weights: Tensor, layer: Tensor, total: int, ep: AxisGroup
) -> Tensor:
    """Each token's sum over the experts that it has `chosen`, of which there are `total` on all ranks together.

    `layer` holds a number that tells these experts from others of the model, which share their graph.
    """
    tokens, slots = hidden.reshape(-1, hidden.shape[-1]), chosen.shape[-1]
    keys, order = chosen.flatten().sort()
    sent = tokens[order // slots], keys, weights.flatten()[order][:, None], layer
    results = _there_and_back(experts, sent, total, ep)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
    return results[places].unflatten(0, (-1, slots)).sum(1).to(results.dtype).view(hidden.shape)


@only_inlined
def _there_and_back(experts: Experts, sent: Sequence[Tensor], total: int, ep: AxisGroup) -> Tensor:
    """A graph has both exchanges or neither. Without them, the experts are compiled by themselves."""
    if is_traced_by_distfuse() and not is_traced_inside_a_subgraph():
        modes = torch.is_grad_enabled(), autocast_dtype(sent[0])
        *given, route = dispatch(sent, total, (ep.group, ep.rank, ep.size), modes)
        return combine(experts(*given), route, sent[1], ep.group)
    *given, route = _dispatch(sent, total, ep)
    return _combine(experts(*given), route)


@torch.compiler.allow_in_graph
def dispatch(sent: Sequence[Tensor], total: int, ep: Sequence[Any], _modes: Any) -> tuple[Tensor, ...]:
    """Marks where the experts' code starts in a captured graph, and under which modes. No guard can name its size."""
    rows, keys, scales, _ = sent
    if type(keys) is Tensor:  # The graph runs as it is.
        *given, route = _dispatch(sent, total, AxisGroup(*ep))
        return *given, route.as_tensor()
    index = keys.new_empty(unknown_size(keys, FEWEST_ROWS))
    return rows[index], index[:, None].clone(), scales[index], torch.empty(2, ep[2], dtype=torch.int64, device="cpu")


@torch.compiler.allow_in_graph
def combine(results: Tensor, route: Tensor, keys: Tensor, group: str) -> Tensor:
    """Marks where it ends."""
    return _combine(results, route_of(route, group)) if type(keys) is Tensor else results[keys]


def send_to_experts(sent: Sequence[Tensor], total: int, ep: AxisGroup) -> tuple[Tensor, Tensor, Tensor, Route]:
    """Takes rows that are sorted by expert, those experts, their weights and the layer. Gives what `Experts` take."""
    rows, keys, scales, layer = sent
    own, numbers = total // ep.size, torch.arange(total + 1, device=keys.device, dtype=keys.dtype)
    with api.labelled(_LABEL):
        everyone = api.all_gather(torch.cat([torch.searchsorted(keys, numbers).diff(), layer]), ep.size, ep.group)
    counts, experts = everyone[:, :-1].unflatten(1, (ep.size, own)), numbers[:total] % own
    repeats, table = counts[:, ep.rank].flatten(), torch.cat([counts.sum(2), everyone[:, -1:]], 1)
    # `estimate` passes imagined tensors, and assumes that the router is even.
    route = _route(table.tolist() if type(table) is Tensor else _even(len(rows), ep.size), ep)
    if sum(route.sent) != len(rows):
        raise ValueError(f"A router chose an expert outside 0 to {total - 1}, which ep has no rank for. Use fsdp.")
    TALLY["expert_rows"] += sum(route.received)
    rows, scales = (_Send.apply(x, route, FEWEST_ROWS) for x in (rows, scales))
    index = experts.repeat_interleave(repeats, output_size=sum(route.received))[:, None]
    return rows, _padded(index, FEWEST_ROWS), scales, route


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
    *given, route = send_to_experts(sent, total, ep)
    given = [x.view_as(x) for x in given]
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
