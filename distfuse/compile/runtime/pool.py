"""The memory that the recordings of large forward passes share.

Their results are what backward reads, which a step holds anyway. Their temporaries would add up over the layers, so
they take turns: a later recording's results may lie where an earlier one works.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from distfuse.compile.runtime.memory import release_cached_blocks

MOST_MISSES = 4


class Member(NamedTuple):
    """`purpose` is what the recording was made for. `drop` ends its use."""

    place: int
    purpose: object
    is_idle: Callable[[], bool]
    drop: Callable[[], None]


class Pool:
    """Holds one recording for each layer. Those layers keep it alive."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.handle = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        self.members: dict[object, Member] = {}  # In the order of their places.
        self._idle_from = 0
        self._grew = False
        self._misses: Counter[object] = Counter()

    def add(self, caller: object, purpose: object, is_idle: Callable[[], bool], drop: Callable[[], None]) -> None:
        self.members[caller] = Member(len(self.members), purpose, is_idle, drop)
        self._grew = True

    def takes_turn(self, caller: object) -> bool:
        """Whether the caller's recording would overwrite nothing that is in use. If so, it counts as having run."""
        if (own := self.members.get(caller)) is None:
            return False
        place = own.place
        if place < self._idle_from:
            if not all(member.is_idle() for member in list(self.members.values())[place : self._idle_from]):
                return False
            if self._grew:
                release_cached_blocks()  # The blocks that held these results before they were recorded.
            self._grew = False
        self._idle_from = place + 1
        return True

    def misses_turn(self, caller: object) -> None:
        """The layer then runs in other memory, beside the pool's. That is not worth keeping up."""
        self._misses[caller] += 1
        if self._misses[caller] >= MOST_MISSES:
            self.end()

    def end(self) -> None:
        """All go together: the pool's memory is freed only then, and a result in use must never be forgotten."""
        for member in self.members.values():
            member.drop()
        self.members = {}
        if POOLS.get(self.device) is self:
            del POOLS[self.device]


POOLS: weakref.WeakValueDictionary[torch.device, Pool] = weakref.WeakValueDictionary()
