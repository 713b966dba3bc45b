"""Runs torch's profiler, with a span around each step of every plan and a mark on each collective.

While it records, executables run a second, marked launcher. Afterwards they get their own back.
"""

from __future__ import annotations

import contextlib
import json
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from distfuse.capture.log import LOGS, Compilation, CompileLog
from distfuse.compile.runtime import cuda_graph
from distfuse.compile.runtime.executable import LIVING, OBSERVERS, Executable, Run
from distfuse.internals.profiler_api import Span, profiler_is_running
from distfuse.mesh.axes import TALLY
from distfuse.profiling.attribution import CollectiveLegend, PlanLegend, attribute
from distfuse.profiling.describing import costs, describe
from distfuse.profiling.files import Compiled, RankProfile, Subject
from distfuse.profiling.functions import function_of

if TYPE_CHECKING:
    from distfuse.internals.distributed_api import CollectiveCall


@dataclass(eq=False)
class _Seen:
    """How often an executable ran, and at which sizes. The rest is worked out after the recording."""

    number: int
    sizes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    marked: Run | None = None


def mark(name: str) -> None:
    with Span(f"distfuse.{name}"):
        pass


class Recorder:
    """For one recording: `start`, `stop`, and then `result`."""

    def __init__(self) -> None:
        self._seen: dict[Executable, _Seen] = {}
        self._collectives: list[CollectiveCall] = []
        self._compilations: dict[Compilation, bool] = {}  # Whether each happened while recording.
        self._tokens: dict[CompileLog, tuple[int, int]] = {}  # Each log's counts at the start.
        self._undo = contextlib.ExitStack()
        self._lock = threading.Lock()

    def prepare(self) -> None:
        """Binds the marked launchers of what `jit` has compiled, which would otherwise slow the first step down."""
        for graph in (graph for log in list(LOGS) for x in log.compilations for graph in x.graphs or ()):
            for executable in filter(None, (graph.forward, graph.backward)):
                seen = self._seen.setdefault(executable, _Seen(len(self._seen)))
                seen.marked = _marked(executable, seen.number)

    def start(self) -> None:
        if profiler_is_running() or OBSERVERS:
            raise RuntimeError("A profiler is running already, and torch allows only one: stop it first.")
        self._tokens = {log: (log.tokens_given, log.tokens_computed) for log in list(LOGS)}
        self._tally = TALLY.copy()
        self._note_compilations(while_recording=False)
        with contextlib.ExitStack() as undo:
            on_gpu = torch.cuda.is_available()
            _finish_queued_work()
            profiler = torch.autograd.profiler.profile(use_device="cuda" if on_gpu else None, use_kineto=True)
            self._profiler = undo.enter_context(profiler)
            OBSERVERS.append(self._adopt)
            undo.callback(OBSERVERS.clear)
            cuda_graph.WRAPPERS.append(self._replay)
            undo.callback(cuda_graph.WRAPPERS.clear)
            if dist.is_available():
                from distfuse.internals.distributed_api import observe_collectives

                undo.callback(observe_collectives(self._collective))
            self._undo = undo.pop_all()
        for executable in list(LIVING):
            self._adopt(executable)
        if torch.cuda.is_initialized():  # The first launch under the profiler is slow.
            torch.zeros(1, device="cuda").item()
        mark("start")

    def stop(self) -> None:
        with self._undo:
            mark("stopping")
            _finish_queued_work()
            mark("stop")
        self._note_compilations(while_recording=True)

    def result(self) -> RankProfile:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(path))
            trace = json.loads(path.read_text(errors="replace"), strict=False)
        plans = {seen.number: self._legend(executable, seen) for executable, seen in self._seen.items() if seen.sizes}
        profile = attribute(trace, plans, list(map(_collective_legend, self._collectives)))
        compilations = [
            Compiled(x.region, x.why, x.cached, x.graphs is None, during, x.seconds)
            for x, during in self._compilations.items()
        ]
        notes = []
        if not profile.on_gpu and any(x.device.type == "cuda" and seen.sizes for x, seen in self._seen.items()):
            notes.append("torch's profiler saw no kernel, so all times are the host's: check that CUPTI may trace.")
        given = sum(log.tokens_given - before for log, (before, _) in self._tokens.items())
        computed = sum(log.tokens_computed - before for log, (_, before) in self._tokens.items())
        profile = replace(profile, tokens_given=given, tokens_computed=computed)
        return replace(
            profile, compilations=compilations, notes=notes, expert_rows=(TALLY - self._tally)["expert_rows"]
        )

    def _note_compilations(self, while_recording: bool) -> None:
        for log in list(LOGS):
            self._tokens.setdefault(log, (0, 0))
            for compilation in log.compilations:
                self._compilations.setdefault(compilation, while_recording)

    def _count(self, executable: Executable, sizes: Sequence[int]) -> _Seen:
        with self._lock:
            if (seen := self._seen.get(executable)) is None:
                seen = self._seen[executable] = _Seen(len(self._seen))
                self._note_compilations(while_recording=True)  # Its model may be gone by the end.
            seen.sizes[tuple(sizes)] += 1
        return seen

    def _adopt(self, executable: Executable) -> None:
        plain = executable.run

        def run(inputs: list[Any], sizes: Sequence[int]) -> list[Any]:
            if executable.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                try:
                    return plain(inputs, sizes)  # Nothing runs now.
                finally:
                    executable.run = run  # A first run replaces it.
            seen = self._count(executable, sizes)
            seen.marked = seen.marked or _marked(executable, seen.number)
            return seen.marked(inputs, sizes)

        executable.run = run
        self._undo.callback(setattr, executable, "run", plain)

    def _replay(self, runs: Sequence[cuda_graph.Run], launch: Callable[[], None]) -> None:
        with Span(" ".join(["distfuse.replay", *(str(self._count(*run).number) for run in runs)])):
            launch()

    def _collective(self, call: CollectiveCall) -> None:
        with self._lock:
            mark(f"collective {len(self._collectives)}")
            self._collectives.append(call)

    def _legend(self, executable: Executable, seen: _Seen) -> PlanLegend:
        # A definition's log holds variants in place of graphs.
        regions = (
            x.region
            for x in self._compilations
            for graph in x.graphs or ()
            if hasattr(graph, "owns") and graph.owns(executable)
        )
        launcher, steps = describe(executable, next(regions, "FusionDefinition"))
        steps = [replace(x, function=function_of(step)) for x, step in zip(steps, executable.plan.schedule.steps)]
        totals = [(0.0, 0.0)] * len(steps)
        for sizes, calls in seen.sizes.items():
            share, found = calls / seen.sizes.total(), costs(executable.plan.schedule, sizes)
            totals = [(a + share * moved, b + share * flops) for (a, b), (moved, flops) in zip(totals, found)]
        return PlanLegend(launcher, steps, totals)


def _finish_queued_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _marked(executable: Executable, number: int) -> Run:
    plan, local = executable.plan, threading.local()
    names = []
    for position, step in enumerate(plan.schedule.steps):
        name = plan.kernels[step].name if isinstance(step, tuple) else step.op
        names.append(f"distfuse.step {number} {position} {name}")

    def leave() -> None:
        if span := local.__dict__.pop("span", None):
            span.__exit__(None, None, None)

    def enter(step: int) -> None:
        leave()
        local.span = Span(names[step])
        local.span.__enter__()

    launcher = executable.bind(executable.kernels(), enter)

    def run(inputs: list[Any], sizes: Sequence[int]) -> list[Any]:
        with Span(f"distfuse.run {number}"):
            try:
                return launcher(inputs, sizes)
            finally:
                leave()

    return run


def _collective_legend(call: CollectiveCall) -> CollectiveLegend:
    """Sizes stay out of the key, as they may vary from step to step."""
    name = f"{call.op} of {str(call.dtype).removeprefix('torch.')} among {len(call.members)}"
    subject = Subject(f"collective {name}", "collective", name)
    return CollectiveLegend(subject, call.group, call.numel * call.dtype.itemsize)
