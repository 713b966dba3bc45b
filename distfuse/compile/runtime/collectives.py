"""The collectives of a plan that replays. They stay outside its CUDA graphs, which are cut at each start and wait.

So a capture talks to no other rank, ranks need not agree on what they replay, and the job's watchdog hears them all.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import borrowed

Between = Callable[[Callable[[], None]], None]  # Has this run at this point of each replay.


class _Local(threading.local):
    between: Between | None = None
    # For each collective that is under way, by its result's address: its wait, and the memory that it still reads.
    started: dict[int, tuple[Callable[[], None], Tensor]]


_local = _Local()


@contextlib.contextmanager
def postponed(between: Between) -> Iterator[None]:
    _local.between, _local.started = between, {}
    try:
        yield
    finally:
        _local.between = None


def _all_reduce(op: Callable[..., Tensor], term: Tensor, how: str, group: str) -> Tensor:
    if _local.between is None:
        return op(term, how, group)
    total = term.contiguous().clone()
    lent = borrowed(total)
    _local.started[total.data_ptr()] = functools.partial(api.wait_for, lent), total
    _local.between(functools.partial(api.start_all_reduce, lent, how, group, api.current_mark()))
    return total


def _exchange(start: Callable[..., Any], op: Callable[..., Tensor], sent: Tensor, *how: Any) -> Tensor:
    """For a collective whose result has memory of its own."""
    if _local.between is None:
        return op(sent, *how)
    sent = sent.contiguous()
    result = sent.new_empty(op(torch.empty_like(sent, device="meta"), *how).shape)
    lent, mark, works = (borrowed(result), borrowed(sent)), api.current_mark(), list[Any]()
    _local.started[result.data_ptr()] = lambda: works.pop().wait(), sent
    _local.between(lambda: works.append(start(*lent, *how, mark)))
    return result


def _wait(op: Callable[..., Tensor], result: Tensor) -> Tensor:
    if _local.between is None:
        return op(result)
    _local.between(_local.started.pop(result.data_ptr())[0])
    return result


REPLAYABLE: dict[Any, Callable[..., Tensor]] = {
    "_c10d_functional.all_reduce.default": _all_reduce,
    "_c10d_functional.all_gather_into_tensor.default": functools.partial(_exchange, api.start_all_gather),
    "_c10d_functional.all_to_all_single.default": functools.partial(_exchange, api.start_all_to_all),
    "_c10d_functional.wait_tensor.default": _wait,
}
