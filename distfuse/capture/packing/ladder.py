"""CUDA graphs for a few lengths of a packed row. They share one pool, so they take the memory of the longest."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.capture.packing.peers import Peers
from distfuse.capture.replay import Calls, Capture, Function, Replayer
from distfuse.compile.runtime import cuda_graph
from distfuse.compile.schedule.footprint import footprint

MOST_RUNGS = 32
# The top rung is this much longer than the longest row so far: at least, and at most if that takes few bytes more.
HEADROOM, FEW_BYTES = (1.25, 2), 2**29
FIRST_PAUSE = 32  # After a row has outgrown the rungs, so many runs are launched. Each time it is twice as many.


class Ladder(Replayer):
    """For a function whose first argument is the row's length in units. One call at a time is in flight."""

    def __init__(
        self, function: Function, calls: Calls, device: torch.device, weights: Sequence[list[int]], peers: Peers
    ) -> None:
        super().__init__(function, calls, device, (), weights, warm=True)
        self._peers, self._rungs = peers, list[int]()
        self._longest, self._pause = 0, FIRST_PAUSE
        self._runs += 1  # It captures before a call, not in one.

    def rung_for(self, units: int, most: int | None, example: Callable[[int], Sequence[Any]]) -> int:
        """The length to run at. No row will be longer than `most`. `example` makes arguments for a length."""
        with self._lock:
            self._longest = max(self._longest, units)
            if self._captures and units > self._rungs[0]:
                self.drop()
                self._runs, self._pause = -self._pause, 2 * self._pause
            if not self._captures and self._is_ready(units):
                top = max(min(wanted := self._top(), most or wanted), self._longest)
                self._rungs = self._rungs_up_to(top)
                self._add(example(units), lambda pool: [self._rung(example(n), pool) for n in self._rungs])
            return min(n for n in self._rungs if n >= units) if self._captures and not self._peers else units

    def _rungs_up_to(self, top: int) -> list[int]:
        if self._peers:  # They run at the same lengths, whether they replay or not.
            lengths = {self._peers.units(self._peers.tokens(n)) for n in range(1, top + 1)}
            return sorted(lengths, reverse=True)[:MOST_RUNGS]
        step = -(-top // MOST_RUNGS)
        return [min(n * step, top) for n in range(-(-top // step), 0, -1)]

    def _top(self) -> int:
        if self._peers:
            return math.ceil(self._longest * HEADROOM[0])
        held = sum(footprint(graph.program.forward.schedule)(sizes)[0] for graph, sizes in self._calls([self._longest]))
        return math.ceil(self._longest * min(max(1 + FEW_BYTES / held, HEADROOM[0]), HEADROOM[1]))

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
