"""Gives each block of a forward pass the fastest way to run that all the blocks after it could take too.

So early blocks recompute, at a time when backward has freed the others' memory, and late ones keep. The very first have
the whole pass in which to send all that they save to the host, which costs the GPU nothing.
"""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distfuse.capture.backend import INTERCEPTION, Variants
from distfuse.capture.budget.offloading import Offloader, link_speed
from distfuse.capture.budget.sizes import BudgetError, spell
from distfuse.capture.calling import CompiledGraph
from distfuse.compile.partition import Saving
from distfuse.compile.pipeline import Program
from distfuse.compile.runtime.cuda_graph import work_of
from distfuse.compile.schedule.footprint import footprint
from distfuse.internals.torch_api import saved_tensors_are_hooked

USABLE = 0.97  # The rest of a budget is for the gaps between allocations.
FLOPS = 750e12  # An H100's. On a faster GPU, offloading would hide behind less work than is planned.


@dataclass(frozen=True)
class Policy:
    saving: Saving
    offloads: bool
    text: str


# The fastest first. The last is there for hosts with little memory.
POLICIES = (
    KEEP := Policy(Saving.ALL, False, "keep all that backward needs"),
    Policy(Saving.ATTENTION, False, "keep their input and attention's result, and recompute the rest"),
    Policy(Saving.INPUTS, False, "keep their input, and recompute the rest"),
    Policy(Saving.ATTENTION, True, "offload their input and attention's result, and recompute the rest"),
    Policy(Saving.CHUNKED_ATTENTION, True, "offload their input and attention's result, and recompute in chunks"),
    Policy(Saving.CHUNKED_INPUTS, True, "offload their input, and recompute in chunks"),
)
OFFLOAD_ALL = Policy(Saving.ALL, True, "offload all that backward needs")
_SMALL = 1 / 32  # The share of that which stays, as it comes in tensors too small to be worth a copy.


@dataclass(frozen=True)
class Cost:
    """Of one block, in bytes: what it holds until its backward pass, here and on the host, and the most on top.

    `passing` has room for an earlier block's `moving` bytes, which are on their way to the host or back.
    """

    held: int
    host: int
    passing: int
    moving: int = 0

    def under(self, policy: Policy) -> Cost:
        """Pinned memory comes in powers of two."""
        if not policy.offloads:
            return self
        staying, host = int(_SMALL * self.held) * (policy is OFFLOAD_ALL), 1 << (self.held - 1).bit_length()
        return Cost(staying, host, self.passing + 2 * self.held, self.held)


@dataclass(frozen=True)
class Surroundings:
    """What the rest of a step takes: `lasting` bytes by name, and the most on top of those after the last block."""

    lasting: Mapping[str, int]
    passing: int
    host: int  # Free to be pinned.


class _Local(threading.local):
    planner: Planner | None = None


_local = _Local()


def current_planner() -> Planner | None:
    return _local.planner


class Planner:
    """For one forward pass through `blocks`. `survey` is asked at the first of them, with its hidden states."""

    def __init__(self, budget: int, blocks: Sequence[object], survey: Callable[[Tensor], Surroundings]) -> None:
        self.budget, self._numbers, self._survey = budget, {id(x): n for n, x in enumerate(blocks)}, survey
        self._surroundings: Surroundings | None = None
        self._chosen: dict[int, list[tuple[Policy, Cost]]] = {}  # For each of a block's graphs.
        self._offloader = Offloader()

    @contextlib.contextmanager
    def planning(self) -> Iterator[None]:
        before, _local.planner = _local.planner, self
        try:
            yield
        finally:
            _local.planner = before

    @contextlib.contextmanager
    def in_block(self, block: object, hidden: Tensor) -> Iterator[None]:
        """Under somebody else's checkpoint, a block must run the same graph twice, and so is left alone."""
        before, number, own = INTERCEPTION.runner, self._numbers.get(id(block)), list[tuple[Policy, Cost]]()

        def run(variants: Variants, args: Sequence[Any]) -> Sequence[Any]:
            assert number is not None
            self._chosen[number] = own  # A step that is declined starts its blocks again.
            sizes = variants[Saving.ALL].sizes(args)

            def ask(policy: Policy) -> Cost:
                return cost_of(variants[policy.saving].program, sizes).under(policy)

            policy, cost = self._choose(number, hidden, ask)
            if policy is not KEEP and not policy.offloads and self._earlier_only_offload(number):
                flops = work_of(variants[Saving.ALL].program.forward, tuple(sizes))[1]
                offloaded = ask(OFFLOAD_ALL)
                if self._hides(number, offloaded, link_speed(hidden) * flops / FLOPS):
                    policy, cost = OFFLOAD_ALL, offloaded
            own.append((policy, cost))
            self._offloader.make_room(self._room() - self._need(self._costs_up_to(number)) + cost.moving, hidden)
            return self._run(policy, hidden, variants[policy.saving], args)

        INTERCEPTION.runner = None if number is None or saved_tensors_are_hooked() else run
        try:
            yield
        finally:
            INTERCEPTION.runner = before

    def keeps_all(self, hidden: Tensor, calls: Sequence[tuple[CompiledGraph, Sequence[int]]]) -> bool:
        """Plans these as the blocks' graphs, if they fit twice: CUDA graphs hold longer batches, or two calls."""
        self._look(hidden)
        costs = [cost_of(x.program, sizes) for x, sizes in calls]
        if fits := 2 * self._need(costs) <= self._room():
            self._chosen = {n: [(KEEP, cost)] for n, cost in enumerate(costs)}
        else:  # More may be allocated until the first block starts.
            self._surroundings = None
        return fits

    def plan(
        self, hidden: Tensor, blocks: Sequence[Callable[[Policy], Cost]], policies: Sequence[Policy]
    ) -> tuple[list[Policy], int]:
        """For blocks that tell their costs and never run: each one's policy, and the step's peak."""
        for number, ask in enumerate(blocks):
            self._chosen[number] = [self._choose(number, hidden, ask, policies)]
        chosen, costs = zip(*(own[0] for own in self._chosen.values()))
        return list(chosen), sum(self._look(hidden).lasting.values()) + self._need(costs)

    def describe(self) -> list[str]:
        """Nothing if no block has asked."""
        policies, lines = [(n, own[0][0]) for n, own in sorted(self._chosen.items()) if own], []
        for policy, run in itertools.groupby(policies, lambda pair: pair[1]):
            numbers = [n for n, _ in run]
            held = sum(cost.host or cost.held for n in numbers for _, cost in self._chosen[n])
            lines.append(f"blocks {numbers[0]} to {numbers[-1]} {policy.text}: {spell(held)}")
        return lines and [f"the budget is {spell(self.budget)}", *lines]

    def _look(self, hidden: Tensor) -> Surroundings:
        self._surroundings = self._surroundings or self._survey(hidden)
        return self._surroundings

    def _room(self) -> float:
        assert self._surroundings is not None
        return USABLE * self.budget - sum(self._surroundings.lasting.values())

    def _need(self, costs: Sequence[Cost]) -> int:
        assert self._surroundings is not None
        at_the_head = self._surroundings.passing + 2 * costs[-1].moving
        return sum(cost.held for cost in costs) + max(at_the_head, costs[-1].passing)

    def _choose(
        self, number: int, hidden: Tensor, ask: Callable[[Policy], Cost], policies: Sequence[Policy] = POLICIES
    ) -> tuple[Policy, Cost]:
        surroundings = self._look(hidden)
        earlier = self._costs_up_to(number)
        needs = []
        for policy in policies:
            cost = ask(policy)
            costs = [*earlier, *[cost] * (len(self._numbers) - number)]
            need, host = self._need(costs), sum(x.host for x in costs)
            if need <= self._room() and host <= surroundings.host:
                return policy, cost
            needs.append((need, host))
        raise self._refusal(surroundings, needs)

    def _costs_up_to(self, number: int) -> list[Cost]:
        return [cost for n, own in sorted(self._chosen.items()) if n <= number for _, cost in own]

    def _earlier_only_offload(self, number: int) -> bool:
        return [policy for n in range(number + 1) for policy, _ in self._chosen.get(n, ())] == [OFFLOAD_ALL] * number

    def _hides(self, number: int, cost: Cost, sent_in_a_block: float) -> bool:
        """Whether this block's tensors, and all before them, reach the host before their memory is needed."""
        assert self._surroundings is not None
        costs = [*self._costs_up_to(number), cost]
        backlog = sum(x.moving for x in costs) - number * sent_in_a_block
        in_time = backlog <= (len(self._numbers) - 2 - number) * sent_in_a_block
        fits = self._need(costs) + max(backlog - 2 * cost.moving, 0) <= self._room()
        return in_time and fits and sum(x.host for x in costs) <= self._surroundings.host

    def _run(self, policy: Policy, hidden: Tensor, graph: CompiledGraph, args: Sequence[Any]) -> Sequence[Any]:
        if not policy.offloads:
            return graph(*args)
        given = (x for x in (*args, *graph.convention.constants) if isinstance(x, Tensor))
        others = {id(x) for x in given if x.data_ptr() != hidden.data_ptr()}
        least = _SMALL * hidden.nbytes * (policy is OFFLOAD_ALL)
        with self._offloader.saving(lambda x: id(x) in others or x.nbytes < least):
            return graph(*args)

    def _refusal(self, surroundings: Surroundings, needs: Sequence[tuple[int, int]]) -> BudgetError:
        parts = {**surroundings.lasting, "activations": min(need for need, host in needs if host <= surroundings.host)}
        least = spell(sum(parts.values()) / USABLE + 1)
        takers = ", ".join(f"{spell(size)} for {name}" for name, size in parts.items() if size)
        message = f"memory is {spell(self.budget)}, but a step on this batch needs at least {least}: {takers}."
        if hosts := [host for need, host in needs if need <= self._room()]:
            message += f" Offloading would fit, but takes {spell(min(hosts))} on the host"
            message += f", which can spare {spell(surroundings.host)}."
        error = BudgetError(f"{message} Raise the budget, or take a smaller batch.")
        error.least = sum(parts.values())
        return error


def cost_of(program: Program, sizes: Sequence[int]) -> Cost:
    """A block's result is the next one's input, so it stands for its own input here.

    The first block's input is among the lasting bytes. In backward, the gradient that comes in takes its place.
    """
    held, forward = footprint(program.forward.schedule)(sizes)
    backward = footprint(program.backward.schedule)(sizes)[1] if program.backward else 0
    return Cost(held, 0, max(forward - held, backward))
