"""A bound step remembers which graph each block ran, and on which weights. One guard then checks them all."""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor, fx, nn
from torch.autograd.graph import get_gradient_edge

from distfuse.capture.budget.planner import current_planner
from distfuse.capture.calling import picker
from distfuse.capture.guard import ModuleGuard
from distfuse.capture.invoking import Block, Call, passing_guard, random_state, run_through_guards, tensors_in
from distfuse.capture.packing.reading import scores_of
from distfuse.capture.replay import Replayer
from distfuse.capture.step_graph import Invoke
from distfuse.compile.library.loss import known_labels
from distfuse.compile.runtime.cuda_graph import is_on_default_stream, waits_for_labels
from distfuse.compile.runtime.memory import send_to_host

if TYPE_CHECKING:
    from distfuse.capture.step import Step

MOST_MISSES = 2  # A bound step whose guard fails may hold again: adapters are switched off and on.
LONGEST_PATIENCE = 64
RUNS_BEFORE_TRUST = 3  # After so many in a row, a bound step starts before its guard is asked.


def weights_of(calls: Mapping[int, Any]) -> dict[int, tuple[int, Tensor]]:
    """The tensors that blocks hold themselves, by their ids, each with the first block that reads it."""
    return {id(x): (n, x) for n in reversed(list(calls)) for x in calls[n].own if isinstance(x, Tensor)}


class Binding:
    """What holds while these blocks stay as they are. Their `calls` have what each `captured`, and its `own` inputs."""

    replayer: Replayer

    def __init__(self, blocks: Mapping[int, Block], calls: Mapping[int, Any]) -> None:
        self.guard = ModuleGuard([block.module for block in blocks.values()])
        self.misses = self.runs = self.streak = 0
        # Blocks that ran one graph, and share all that the guard cannot see into, need only one of them to show
        # Dynamo that classes and globals are as they were.
        self.leaders = list({(calls[n].captured, opaque): n for n, opaque in zip(blocks, self.guard.opaque)}.values())
        self.held = weights_of(calls)
        self.is_sound = self.held.keys() <= self.guard.tensors.keys()
        # Autograd would make these anew at each step. They know their parameters' shapes, and must go if those change.
        trained = [x for _, x in self.held.values() if x.requires_grad and x.is_leaf and torch.is_grad_enabled()]
        self.accumulators = [get_gradient_edge(x).node for x in trained if is_on_default_stream(x.device)]

    def count_run(self) -> None:
        self.misses, self.runs, self.streak = 0, self.runs + 1, self.streak + 1

    def drop(self) -> None:
        self.accumulators = []
        self.replayer.drop()


B = TypeVar("B", bound=Binding)


class Shelf(Generic[B]):
    """The bindings for the last call's key."""

    def __init__(self) -> None:
        self.key: Any = None
        self.bound: list[B] = []
        self.lock = threading.RLock()
        self._unbound_runs, self._patience = 0, 1

    def trusted(self, key: Any) -> B | None:
        """With its weights as they were, a step can do no harm. So the GPU may work while the host checks the rest."""
        found = next((x for x in self.bound if x.streak >= RUNS_BEFORE_TRUST), None)
        return found if found and key == self.key and found.guard.has_same_tensors() else None

    def find(self, key: Any, holds: Callable[[B], bool]) -> B | None:
        with self.lock:
            if key != self.key:
                self.clear()
                self.key, self._unbound_runs = key, 0
            found = next(filter(holds, self.bound), None)
            for other in (other for other in self.bound if other is not found):
                other.misses, other.streak = other.misses + 1, 0
                other.accumulators = []
            self._remove([other for other in self.bound if other is not found and other.misses > MOST_MISSES])
            self._unbound_runs += found is None
            return found

    def is_time_to_bind(self) -> bool:
        return self._unbound_runs > self._patience

    def add(self, key: Any, step: Step, bind: Callable[[], B | None]) -> None:
        if not step.was_bound:  # Or Python would stop some later step for half a second, to free what tracing left.
            step.was_bound = True
            gc.collect()
        new = bind()
        with self.lock:
            self._unbound_runs = 0
            if new and new.is_sound and self.key == key:
                self.bound.append(new)
            else:
                self._patience = min(8 * self._patience, LONGEST_PATIENCE**2)

    def clear(self) -> None:
        with self.lock:
            self._remove(self.bound)

    def _remove(self, leaving: list[B]) -> None:
        """Binding costs about ten steps, so what keeps changing is bound ever later."""
        if leaving:
            brief = any(bound.runs < LONGEST_PATIENCE // 4 for bound in leaving)
            self._patience = min(2 * self._patience, LONGEST_PATIENCE) if brief else 1
            self.bound = [bound for bound in self.bound if bound not in leaving]
            for bound in leaving:
                bound.drop()


def run_as_it_is(shelf: Shelf[Bound], step: Step, args: Sequence[Any]) -> Sequence[Any]:
    """The body's results. It is bound once its graph, sizes and blocks repeat."""
    sizes = [x for x in args if not isinstance(x, Tensor)]
    key = step, sizes, [token.owner for token in step.tokens(args)]
    if trusted := shelf.trusted(key):
        rewind, finish = random_state(args), trusted.start(args)
        with shelf.lock:
            holds = trusted.holds(tensors_are_checked=True)
        if holds:
            return finish()
        del finish
        rewind()
    if bound := shelf.find(key, Bound.holds):
        return bound.start(args)()
    calls: dict[int, Any] | None = {} if shelf.is_time_to_bind() else None
    results = run_through_guards(step, args, calls)
    if calls:
        shelf.add(key, step, lambda: Bound(step, args, calls) if all(calls.values()) else None)
    return results


class Bound(Binding):
    """A step at fixed sizes. Its function takes the step's arguments and then the blocks' weights."""

    def __init__(self, step: Step, args: Sequence[Any], calls: dict[int, Any]) -> None:
        pieces: dict[int, Any] = {n: x for n, x in enumerate(step.graph.pieces) if isinstance(x, Invoke)}
        blocks = {n: args[piece.token].owner() for n, piece in pieces.items()}
        super().__init__(blocks, {n: calls[n] for n in blocks})
        leaders, held = [(blocks[n], pieces[n], calls[n].stand_ins) for n in self.leaders], self.held
        self._leaders = [(*leader, passing_guard(*leader)) for leader in leaders]
        self.is_sound &= all(leader[-1] is not None for leader in self._leaders)
        self._weights = [x for _, x in held.values()]
        groups: list[list[int]] = [[] for _ in step.graph.pieces]
        for position, (n, _) in enumerate(held.values(), len(step.used)):
            groups[n].append(position)
        for position, n in enumerate(step.used):
            if isinstance(args[n], nn.Parameter) and id(args[n]) not in held:
                groups[step.graph.first_use.get(n, 0)].append(position)
        sizes = [position for position, n in enumerate(step.used) if not isinstance(args[n], Tensor)]
        runs = [(calls[n].graph, calls[n].sizes) if n in blocks else calls[n] for n in sorted(calls)]
        front, self._back, self._step = step.graph.body, None, step
        if len(runs) - 1 not in blocks and waits_for_labels(runs[-1][0].forward.plan, runs[-1][1]):
            (front, self._back), runs = step.graph.cut_before_last_piece(), runs[:-1]
        scores = scores_of(step.graph) if self._back else None
        self._scores = scores if scores and len(scores.ignored) == 1 else None
        own = {n: calls[n] for n in blocks}
        function = _without_guards(step, front, len(args), own, list(held), planned={})
        modules = {n: block.module for n, block in blocks.items()}
        self._within_budget = _without_guards(step, front, len(args), own, list(held), planned=modules)
        self._hidden, self._graphs = own[min(own)].stand_ins[0][0], [(x.graph, x.sizes) for x in own.values()]
        self._is_short = False  # Of memory.
        warm = all(graph.has_run() for graph, _ in runs)  # Under a budget, other variants may have run.
        self.replayer = Replayer(function, lambda _: runs, runs[0][0].device, sizes, groups, warm)
        self._used = picker(step.used)
        self._talks = any(graph.forward.plan.schedule.graph.has_collectives for graph in {x for x, _ in runs})

    def holds(self, tensors_are_checked: bool = False) -> bool:
        return self.guard.holds(tensors_are_checked) and all(
            passing_guard(*leader) is leader[-1] for leader in self._leaders
        )

    def start(self, args: Sequence[Any]) -> Callable[[], Sequence[Any]]:
        """Runs all that needs no answer from the GPU. What it returns runs the rest, and gives the body's results."""
        self.count_run()
        self.streak *= not self._talks  # One rank alone cannot run its collectives again, so it asks its guard first.
        # Behind the blocks, the labels would reach the host so late that it lost its lead over the GPU.
        labels = send_to_host(*self._scores.labels.forward(*args)) if self._scores else None
        # What CUDA graphs hold would count twice. And a step that is short of memory mostly stays so.
        is_settled = self.replayer.has_captures() or (self._is_short and self.runs % LONGEST_PATIENCE)
        if not is_settled and (planner := current_planner()):
            self._is_short = not planner.keeps_all(self._hidden, self._graphs)
        results = (self._within_budget if self._is_short else self.replayer)(*self._used(args), *self._weights)

        def finish() -> Sequence[Any]:
            with known_labels(labels().numpy()) if labels else contextlib.nullcontext():
                return results if self._back is None else self._back.forward(self._step.call_part, *args, *results)

        return finish


def _without_guards(
    step: Step,
    body: fx.GraphModule,
    count: int,
    calls: dict[int, Call],
    weights: list[int],
    planned: Mapping[int, nn.Module],
) -> Callable[..., Any]:
    """What the `planned` blocks save is up to the budget, at each call."""
    positions = {identity: n for n, identity in enumerate(weights, len(step.used))}
    sources = {n: [positions.get(id(x)) for x in call.own] for n, call in calls.items()}

    def function(*flat: Any) -> Sequence[Any]:
        def run(number: int, *given: Any) -> Sequence[Any]:
            if (call := calls.get(number)) is None:
                return step.call_part(number, *given)
            values = [*tensors_in(given), *(x if n is None else flat[n] for n, x in zip(sources[number], call.own))]
            arguments = map(values.__getitem__, call.picks)
            if number in planned and (planner := current_planner()):
                with planner.in_block(planned[number], given[0][0]):
                    outputs = call.captured.function(*arguments)
            else:
                outputs = call.graph(*arguments)
            return [outputs[n] for n in call.taken]

        return body.forward(run, *map(dict(zip(step.used, flat)).get, range(count)))

    return function
