"""From a trace of torch's profiler to rows. Every event of the device lands in exactly one row.

The recorder's spans are named `distfuse.WHAT NUMBER...`. A kernel belongs to the innermost of them around its launch,
and otherwise to the outermost op of torch.
"""

from __future__ import annotations

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distfuse.profiling.files import DEVICE, HOST, NETWORK, RankProfile, Row, Subject
from distfuse.profiling.replays import steps_of_plans

Event = Mapping[str, Any]
ON_HOST, LAUNCHES = ("cpu_op", "user_annotation"), ("cuda_runtime", "cuda_driver")
ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
UNATTRIBUTED = Subject("unattributed", "unattributed", "device time of unknown origin")
# The ops inside this span of Dynamo's are only traced, and must not pass for ops that ran outside distfuse.
COMPILING_SPAN, COMPILING = "_compile.compile_inner (dynamo_timed)", Subject("compiling", "outside", "compiling")


@dataclass(frozen=True)
class PlanLegend:
    """`costs` has each step's bytes and FLOPs, in a mean call."""

    launcher: Subject
    steps: Sequence[Subject]
    costs: Sequence[tuple[float, float]]


@dataclass(frozen=True)
class CollectiveLegend:
    subject: Subject
    group: str
    bytes: int


@dataclass(eq=False)
class _Call:
    """One call of a subject. `nested` is the host's time in the calls inside it."""

    subject: Subject
    start: float
    duration: float
    parent: _Call | None = None
    cost: tuple[float, float] = (0, 0)
    nested: float = 0
    kernels: list[Event] = field(default_factory=list)
    replayed: PlanLegend | None = None
    group: str = ""


@dataclass(frozen=True)
class _Context:
    """What holds inside a host event."""

    end: float = math.inf
    call: _Call | None = None
    direction: str = ""


def attribute(
    trace: Mapping[str, Any], plans: Mapping[int, PlanLegend], collectives: Sequence[CollectiveLegend]
) -> RankProfile:
    events = sorted((x for x in trace["traceEvents"] if x.get("ph") == "X"), key=lambda x: (x["ts"], -x["dur"]))
    host = [x for x in events if x.get("cat") in ON_HOST and not x["name"].startswith(("gloo:", "nccl:"))]

    def marks(name: str) -> list[float]:
        return [x["ts"] for x in host if x["name"] == f"distfuse.{name}"]

    (began,), (stopped,) = marks("start"), marks("stop")
    # A recording may stop in an optimizer's hook, and so inside its span, which torch then ends when it is done.
    last = min([*marks("stopping"), stopped])
    host = [{**x, "dur": min(x["dur"], last - x["ts"])} for x in host if began <= x["ts"] <= last]
    launches = {_argument(x, "correlation"): x for x in events if x.get("cat") in LAUNCHES}

    def launched(kernel: Event) -> float:
        return launches.get(_argument(kernel, "correlation"), kernel)["ts"]

    kernels = [x for x in events if x.get("cat") in ON_DEVICE and launched(x) >= began]
    calls, owners = _calls([*host, *launches.values()], plans, collectives)
    calls += _hand_out(kernels, launches, host, owners)
    for call in [call for call in calls if call.replayed]:
        calls += _open_replay(call, launches, bool(kernels))
    exchanges = _exchanges(calls, [x for x in events if x.get("cat") in ON_HOST and x["name"].startswith("gloo:")])
    work = [(launched(x), x["ts"] + x["dur"]) for x in kernels]
    # The device finishes a step later than the host does. What follows the last step counts with it.
    ends = [
        max([mark, *(end for start, end in work if start < mark)]) - began
        for mark in [*(marks("end_of_step") or marks("optimizer_step"))[:-1], stopped]
    ]
    profile = _tabulate(calls, exchanges, began, ends, on_gpu=bool(kernels))
    return replace(profile, began_ns=trace.get("baseTimeNanoseconds", 0) + round(1e3 * began))


def covered(intervals: Iterable[tuple[float, float]], low: float = 0, high: float = math.inf) -> float:
    """The length of the union of (start, duration) pairs, between `low` and `high`."""
    total = 0.0
    for start, duration in sorted(intervals):
        if (end := min(start + duration, high)) > max(start, low):
            total, low = total + end - max(start, low), end
    return total


def _argument(event: Event, name: str) -> Any:
    return event.get("args", {}).get(name)


def _calls(
    events: list[Event], plans: Mapping[int, PlanLegend], collectives: Sequence[CollectiveLegend]
) -> tuple[list[_Call], dict[int, _Call | None]]:
    """The calls, and for the `id` of each event the call that it is part of."""
    calls, owners = [], {}
    stacks: dict[Any, list[_Context]] = defaultdict(lambda: [_Context()])
    for event in sorted(events, key=lambda x: (x["ts"], -x["dur"])):
        stack, name = stacks[event["tid"]], event["name"]
        while stack[-1].end <= event["ts"]:
            stack.pop()
        outer, call = stack[-1], None
        direction = "backward" if name.startswith("autograd::engine") else outer.direction
        what, _, rest = name.partition(" ")
        when = event["ts"], event["dur"], outer.call
        if what == "distfuse.run":
            call = _Call(plans[int(rest.split()[0])].launcher, *when)
        elif what == "distfuse.replay" and rest:
            replayed = [plans[int(number)] for number in rest.split()]
            steps, costs = ([x for plan in replayed for x in getattr(plan, name)] for name in ("steps", "costs"))
            call = _Call(replayed[0].launcher, *when, replayed=PlanLegend(replayed[0].launcher, steps, costs))
        elif what == "distfuse.step":
            number, step = map(int, rest.split()[:2])
            call = _Call(plans[number].steps[step], *when, plans[number].costs[step])
        elif name == COMPILING_SPAN:
            call = _Call(COMPILING, *when)
        elif what == "distfuse.collective":
            # The mark lies inside c10d's op, which starts when this rank arrives and launches the kernel.
            if not (outer.call and outer.call.subject.name.startswith("c10d::")):
                call = _Call(UNATTRIBUTED, *when)
            _name_collective(call or outer.call, collectives[int(rest)], direction)  # type: ignore[arg-type]
        elif (name.startswith("c10d::") and not (outer.call and outer.call.group)) or (
            outer.call is None and name.startswith(("aten::", "Optimizer."))
        ):
            call = _Call(Subject(f"outside {name} {direction}", "outside", name, direction=direction), *when)
        if call:
            calls.append(call)
            if outer.call:
                outer.call.nested += call.duration
        owners[id(event)] = call or outer.call
        stack.append(_Context(event["ts"] + event["dur"], call or outer.call, direction))
    return calls, owners


def _name_collective(call: _Call, legend: CollectiveLegend, direction: str) -> None:
    subject = replace(legend.subject, key=f"{legend.subject.key} {direction}", direction=direction)
    if call.parent and call.parent.subject.kind == "library":
        step = call.parent.subject
        subject = replace(step, key=f"{subject.key} {step.key}", kind=subject.kind, name=subject.name)
    call.subject, call.group, call.cost = subject, legend.group, (legend.bytes, 0)


def _hand_out(
    kernels: list[Event], launches: Mapping[Any, Event], host: list[Event], owners: Mapping[int, _Call | None]
) -> list[_Call]:
    """Gives each kernel to its call. Returns calls for those that have none."""
    # Some versions number a launch's thread otherwise than an op's. Then the op's id still links the two.
    ops = {number: x for x in host if (number := _argument(x, "External id"))}
    strays = []
    for kernel in kernels:
        launch = launches.get(_argument(kernel, "correlation"))
        linked = ops.get(_argument(kernel, "External id") or _argument(launch or {}, "External id"))
        call = owners.get(id(launch)) or owners.get(id(linked))
        if call is None:
            name = kernel["name"][:100]
            subject = Subject(f"outside {name}", "outside", name) if linked else UNATTRIBUTED
            strays.append(call := _Call(subject, kernel["ts"], 0))
        call.kernels.append(kernel)
    return strays


def _open_replay(call: _Call, launches: Mapping[Any, Event], on_gpu: bool) -> list[_Call]:
    """The calls of the plan's steps. The launcher keeps what is not theirs: copies of inputs, and zeroing."""
    plan = call.replayed
    if plan is None or not on_gpu:
        return []
    graph, own = list[Event](), list[Event]()
    for kernel in call.kernels:
        launch = launches.get(_argument(kernel, "correlation"))
        (graph if launch is None or "GraphLaunch" in launch["name"] else own).append(kernel)
    call.kernels = own
    steps = [_Call(subject, call.start, 0, cost=cost) for subject, cost in zip(plan.steps, plan.costs)]
    name = "replayed kernels that match no step"
    subject = replace(plan.launcher, key=f"unattributed {plan.launcher.key}", kind="unattributed", name=name)
    unknown = _Call(subject, call.start, 0)
    for kernel, step in zip(graph, steps_of_plans([x["name"] for x in graph], plan.steps)):
        (unknown if step is None else call if step < 0 else steps[step]).kernels.append(kernel)
    return [x for x in (*steps, unknown) if x.kernels]


def _exchanges(calls: list[_Call], gloo: list[Event]) -> dict[_Call, tuple[float, float]]:
    """For each collective, in order: when this rank was ready for it, and how long it took from then."""
    found, starts, taken = {}, [x["ts"] for x in gloo], 0
    for call in (call for call in calls if call.group):
        start, end = call.start, call.start + call.duration
        taken = max(taken, bisect.bisect_left(starts, call.start))
        if nccl := [x for x in call.kernels if "nccl" in x["name"].lower()]:
            start, end = nccl[0]["ts"], nccl[-1]["ts"] + nccl[-1]["dur"]
        elif taken < len(gloo):  # Its threads take the calls up in order.
            end, taken = max(end, gloo[taken]["ts"] + gloo[taken]["dur"]), taken + 1
        found[call] = start, end - start
    return found


def _tabulate(
    calls: list[_Call], exchanges: Mapping[_Call, tuple[float, float]], began: float, ends: list[float], on_gpu: bool
) -> RankProfile:
    grouped: dict[str, list[_Call]] = defaultdict(list)
    for call in calls:
        # The time in a wait is its collective's.
        if call.kernels or not call.subject.name.endswith("wait_tensor"):
            grouped[call.subject.key].append(call)
    rows, spans, numbers = [], [], {key: number for number, key in enumerate(grouped)}

    def timed(start: float, duration: float) -> tuple[float, float]:
        return round(start - began, 3), round(duration, 3)

    for number, same in enumerate(grouped.values()):
        host = sum(exchanges[x][1] if x.group and not on_gpu else max(x.duration - x.nested, 0) for x in same)
        device = sum(kernel["dur"] for x in same for kernel in x.kernels)
        moved, flops = (sum(x.cost[n] for x in same) for n in (0, 1))
        rows.append(Row(same[0].subject, len(same), host, device, moved, flops))
        for call in same:
            spans += [(number, HOST, *timed(call.start, call.duration))] * bool(call.duration)
            if call.group and not on_gpu:
                spans.append((number, NETWORK, *timed(*exchanges[call])))
            spans += [(number, NETWORK if call.group else DEVICE, *timed(x["ts"], x["dur"])) for x in call.kernels]
    idle = ends[-1] - covered((span[2:] for span in spans if not on_gpu or span[1] != HOST), 0, ends[-1])
    name = "the device's idle time" if on_gpu else "the time between ops (Python, data, sleep)"
    rows.append(Row(Subject("idle", "idle", name), 0, idle * (not on_gpu), idle * on_gpu))
    collectives = [(numbers[call.subject.key], call.group, *timed(*when)) for call, when in exchanges.items()]
    return RankProfile(rows, sorted(spans, key=lambda span: (span[2], -span[3])), collectives, ends, on_gpu)
