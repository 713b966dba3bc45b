"""The collectives of a plan that replays. They stay outside its CUDA graphs, which are cut at each start and wait.

So a capture talks to no other rank, ranks need not agree on what they replay, and the job's watchdog hears them all.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from distfuse.internals import distributed_api as api
from distfuse.internals.torch_api import borrowed

Between = Callable[[Callable[[], None]], None]  # Has this run at this point of each replay.


class _Local(threading.local):
    between: Between | None = None
    started: dict[int, Tensor]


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
    lent = _local.started[total.data_ptr()] = borrowed(total)
    _local.between(functools.partial(api.start_all_reduce, lent, how, group, api.current_mark()))
    return total


def _wait(op: Callable[..., Tensor], total: Tensor) -> Tensor:
    if _local.between is None:
        return op(total)
    _local.between(functools.partial(api.wait_for, _local.started.pop(total.data_ptr())))
    return total


REPLAYABLE: dict[Any, Callable[..., Tensor]] = {
    "_c10d_functional.all_reduce.default": _all_reduce,
    "_c10d_functional.wait_tensor.default": _wait,
}
