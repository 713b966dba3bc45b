"""The passes in order: from a graph to plans."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from distfuse.compile import ops
from distfuse.compile.cache import cached
from distfuse.compile.codegen.kernels import Kernel, generate_kernel
from distfuse.compile.codegen.launcher import generate_launcher
from distfuse.compile.errors import Unsupported, stage
from distfuse.compile.extents import atoms_of
from distfuse.compile.ir import Graph, with_args
from distfuse.compile.partition import Split, partition
from distfuse.compile.passes.chunking import chunk_widest_stretch
from distfuse.compile.passes.contractions import merge_contractions
from distfuse.compile.passes.counting import count_by_comparing, narrow_sorts
from distfuse.compile.passes.fp8 import multiply_in_fp8
from distfuse.compile.passes.halves import pipeline_halves
from distfuse.compile.passes.linears import merge_linears
from distfuse.compile.passes.rounding import pin_rounding
from distfuse.compile.passes.routing import fold_adapters, fuse_routing
from distfuse.compile.passes.seeds import share_seeds
from distfuse.compile.passes.simplify import simplify
from distfuse.compile.passes.thin import fuse_thin_products
from distfuse.compile.schedule.steps import Launch, Schedule, schedule
from distfuse.compile.target import Target
from distfuse.compile.verifying.rewrites import Version

MOST_VALUES = 200_000


@dataclass(frozen=True, eq=False)
class Plan:
    """All that running a graph takes, bound to no device and no tensor.

    If its target verifies, a forward plan has the `history` of the joint graph, of whose outputs it gives `results`.
    """

    schedule: Schedule
    target: Target
    kernels: Mapping[Launch, Kernel]
    launcher: str
    constants: Sequence[Any]
    history: tuple[Version, ...] = ()
    results: int = 0


@dataclass(frozen=True, eq=False)
class Program:
    """A graph's plans, and how they came about. `notes` say which rewrites declined, and why.

    `backward_graph` is what `backward` was planned from; the fields after it are those of `partition.Split`.
    """

    forward: Plan
    stages: Mapping[str, str]
    notes: tuple[str, ...]
    backward: Plan | None = None
    backward_graph: Graph | None = None
    saved_inputs: tuple[int, ...] = ()
    saved: int = 0


def compile_graph(
    graph: Graph, target: Target, results: int | None = None, mutated: Sequence[int] = ()
) -> tuple[Program, bool]:
    """The program, and whether it came from the cache. Outputs after the first `results` are gradients."""
    if len(graph.values) > MOST_VALUES:
        raise Unsupported(
            f"the graph has {len(graph.values)} ops, over the limit of {MOST_VALUES}: compile it in parts"
        )
    text = graph.text()
    # Tuning follows the sizes that were seen, so a plan made for tiny ones is not reused for huge ones.
    extents = (size for value in graph.inputs for size in value.shape)
    scale = {atom.text: atom.hint.bit_length() // 2 for size in extents for atom in atoms_of(size)}
    portable = not any(isinstance(value.attrs.get("target"), ops.Foreign) for value in graph.values)
    content = repr((target, results, tuple(mutated), scale, text))
    return cached(content, lambda: _compile(graph, text, target, results, mutated), on_disk=portable)


def _compile(graph: Graph, text: str, target: Target, results: int | None, mutated: Sequence[int]) -> Program:
    notes: list[str] = []
    stages = {"lowered": text}
    passes: dict[str, list[Callable[[Graph], Graph]]] = {
        "simplified": [partial(merge_contractions, notes=notes), simplify],
        "routing fused": [fold_adapters, fuse_routing, count_by_comparing, narrow_sorts, simplify],
        "linears merged": [partial(merge_linears, notes=notes), simplify],
        "thin products fused": [partial(fuse_thin_products, target=target, notes=notes), simplify],
        **(
            {"products in FP8": [partial(multiply_in_fp8, verifies=target.verifies, notes=notes), simplify]}
            if target.fp8
            else {}
        ),
        "seeds shared": [share_seeds],
        "rounding pinned": [pin_rounding],
    }
    history = [Version("", graph)] * target.verifies
    for name, transforms in passes.items():
        with stage(name):
            for transform in transforms:
                graph = transform(graph)
                history += [Version(getattr(transform, "func", transform).__name__, graph)] * target.verifies
            stages[name] = ops.check(graph).text()
    if results is None or results == len(graph.outputs):
        forward = plan(graph, target, notes)
        if target.verifies:
            history.append(Version("schedule", forward.schedule.graph))
            forward = replace(forward, history=tuple(history), results=len(graph.outputs))
        return Program(forward, stages | {"forward": forward.schedule.graph.text()}, tuple(dict.fromkeys(notes)))
    with stage("partitioned"):
        split = partition(graph, results, mutated)
    forward, backward = plan(split.forward, target, notes), plan(split.backward, target, notes)
    if target.verifies and target.chunks:  # A loop's kernels are verified, but it cannot be evaluated as one op.
        forward = replace(forward, history=(*history, Version("partition", _rejoined(split))), results=results)
    elif target.verifies:
        scheduled = replace(split, forward=forward.schedule.graph, backward=backward.schedule.graph)
        history += [Version("partition", _rejoined(split)), Version("schedule", _rejoined(scheduled))]
        forward = replace(forward, history=tuple(history), results=results)
    stages |= {"forward": forward.schedule.graph.text(), "backward": backward.schedule.graph.text()}
    notes = list(dict.fromkeys(notes))
    return Program(forward, stages, tuple(notes), backward, split.backward, split.saved_inputs, split.saved)


def _rejoined(split: Split) -> Graph:
    """Forward and then backward as one graph, with the inputs and outputs of the one that was split."""
    forward, backward, results = split.forward, split.backward, len(split.forward.outputs) - split.saved
    saved = [*(forward.inputs[n] for n in split.saved_inputs), *forward.outputs[results:]]
    tangents = backward.inputs[len(saved) :]
    new = dict(zip(backward.inputs, (*saved, *tangents)))
    for value in backward.values[len(backward.inputs) :]:
        new[value] = with_args(value, [new[arg] for arg in value.args])
    outputs = *forward.outputs[:results], *(new[output] for output in backward.outputs)
    return Graph.of((*forward.inputs, *tangents), outputs, forward.symbols)


def plan(graph: Graph, target: Target, notes: list[str]) -> Plan:
    if target.chunks:
        with stage("chunked"):
            graph = chunk_widest_stretch(graph, partial(plan, target=replace(target, chunks=False), notes=notes))
    with stage("pipelined"):
        graph = pipeline_halves(graph)
    with stage("scheduled"):
        scheduled = schedule(ops.check(graph), target, notes)
    return generate(scheduled, target)


def generate(scheduled: Schedule, target: Target, wide: bool = False) -> Plan:
    """With `wide`, every kernel indexes in 64 bits."""
    with stage("generated"):
        launches = [step for step in scheduled.steps if isinstance(step, tuple)]
        kernels = {launch: generate_kernel(launch, scheduled, wide) for launch in launches}
        used = {} if target.executor == "reference" else kernels
        return Plan(
            scheduled, target, kernels, *generate_launcher(scheduled, used, target.executor, wide, target.verifies)
        )
