"""CUDA graphs for a few lengths of a packed row. They share one pool, so they take the memory of the longest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.capture.replay import WARMUP_RUNS, Calls, Capture, Function, Replayer
from distfuse.compile.runtime import cuda_graph

MOST_RUNGS = 16
HEADROOM = 2  # The longest rung, over the longest row so far. Outgrowing it costs all the captures again.


class Ladder(Replayer):
    """For a function whose first argument is the row's length in units. One call at a time is in flight."""

    def __init__(self, function: Function, calls: Calls, device: torch.device, weights: Sequence[list[int]]) -> None:
        super().__init__(function, calls, device, (), weights, warm=True)
        self._rungs: list[int] = []
        self._longest = 0
        self._runs += 1  # It captures before a call, not in one.

    def rung_for(self, units: int, most: int | None, example: Callable[[int], Sequence[Any]]) -> int:
        """The length to run at. No row will be longer than `most`. `example` makes arguments for a length."""
        with self._lock:
            self._longest = max(self._longest, units)
            if self._captures and units > self._rungs[0]:
                self.drop()
                self._runs = WARMUP_RUNS + 1
            if not self._captures and self._is_ready(units):
                top = max(min(HEADROOM * self._longest, most or HEADROOM * self._longest), self._longest)
                step = -(-top // MOST_RUNGS)
                self._rungs = [min(n * step, top) for n in range(-(-top // step), 0, -1)]
                self._add(example(units), lambda pool: [self._rung(example(n), pool) for n in self._rungs])
            return min(n for n in self._rungs if n >= units) if self._captures else units

    def _is_ready(self, units: int) -> bool:
        return self._is_warm() and not self._is_special() and all(graph.is_warm() for graph, _ in self._calls([units]))

    def _rung(self, args: Sequence[Any], pool: cuda_graph.Pool) -> Capture:
        """Longest first, so that each fits into what the ones before have freed."""
        capture, self._state = Capture(self, args, pool), self.state_of(args)
        capture.capture_backward()
        return capture

    def _choose(self, args: Sequence[Any]) -> Capture | None:
        usable = self._captures and args[0] in self._rungs and all(map(Capture.is_idle, self._captures))
        return self._captures[self._rungs.index(args[0])] if usable else None
