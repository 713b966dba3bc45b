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

from distfuse.compile import ops
from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import borrowed

Between = Callable[[Callable[[], object]], None]  # Has this run at this point of each replay.


class _Local(threading.local):
    between: Between | None = None
    # For each collective that is under way, by its result's address: its wait, and the memory that it still uses.
    started: dict[int, tuple[Callable[[], object], object]]


_local = _Local()


@contextlib.contextmanager
def postponed(between: Between) -> Iterator[None]:
    _local.between, _local.started = between, {}
    try:
        yield
    finally:
        _local.between = None


def are_postponed() -> bool:
    return _local.between is not None


def postpone(start: Callable[[Tensor], None], result: Tensor, sent: Tensor | None = None) -> Tensor:
    """Each replay calls `start` with the result here, and awaits it where the plan does. `sent` lasts until then."""
    assert _local.between is not None
    lent, mark = borrowed(result), api.current_mark()

    def start_marked() -> None:
        with api.marked(mark):
            start(lent)

    _local.started[result.data_ptr()] = functools.partial(api.wait_for, lent), (result, sent)
    _local.between(start_marked)
    return result


def _all_reduce(op: Callable[..., Tensor], term: Tensor, how: str, group: str) -> Tensor:
    if not are_postponed():
        return op(term, how, group)
    return postpone(lambda total: api.start_all_reduce(total, how, group), term.contiguous().clone())


def _exchange(start: Callable[..., Any], op: Callable[..., Tensor], sent: Tensor, *how: Any) -> Tensor:
    """For a collective whose result has memory of its own."""
    if not are_postponed():
        return op(sent, *how)
    sent = sent.contiguous()
    result, lent = sent.new_empty(op(torch.empty_like(sent, device="meta"), *how).shape), borrowed(sent)
    return postpone(lambda result: start(result, lent, *how), result, sent)


def _wait(op: Callable[..., Tensor], result: Tensor) -> Tensor:
    if _local.between is None:
        return op(result)
    _local.between(_local.started.pop(result.data_ptr())[0])
    return result


REPLAYABLE: dict[Any, Callable[..., Any]] = {
    "_c10d_functional.all_reduce.default": _all_reduce,
    "_c10d_functional.all_gather_into_tensor.default": functools.partial(_exchange, api.start_all_gather),
    "_c10d_functional.all_to_all_single.default": functools.partial(_exchange, api.start_all_to_all),
    ops.WAIT: _wait,
}
