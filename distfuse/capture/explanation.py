"""`distfuse.explain`: what was compiled into what, and what was not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from distfuse.capture.log import LOG, Compilation, CompileLog, Fallback
from distfuse.compile.ops import Kind, kind_of

if TYPE_CHECKING:
    from distfuse.compile.pipeline import Plan


@dataclass(frozen=True)
class FusionInfo:
    """One generated kernel: its `ops`, the user's `lines` that they came from, and its Triton `source`."""

    name: str
    region: str
    direction: str
    ops: tuple[str, ...]
    lines: tuple[str, ...]
    source: str = field(repr=False)


@dataclass(frozen=True)
class GraphInfo:
    """One captured graph. `stages` has its IR after each stage, and then its launchers' source.

    Under `DISTFUSE_VERIFY`, `errors` has the largest relative error that each FP8 product has had.
    """

    region: str
    recompiled_because: str
    cached: bool
    fusions: tuple[FusionInfo, ...]
    declined: tuple[str, ...]
    stages: Mapping[str, str] = field(repr=False)
    errors: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True, repr=False)
class Explanation:
    """A snapshot. Print it for a report. `declined` has the notes that belong to no one graph.

    The counts of tokens are over all calls of a model so far, padding included.
    """

    graphs: tuple[GraphInfo, ...]
    fallbacks: list[Fallback]
    graph_breaks: list[str]
    outside: list[str]
    declined: list[str]
    tokens_given: int = 0
    tokens_computed: int = 0
    memory: list[str] = field(default_factory=list)

    @property
    def compilations(self) -> int:
        return len(self.graphs)

    @property
    def fusions(self) -> list[FusionInfo]:
        return [fusion for graph in self.graphs for fusion in graph.fusions]

    def __repr__(self) -> str:
        counts = {"graph": self.compilations, "fusion": len(self.fusions), "fallback": len(self.fallbacks)}
        return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())

    def __str__(self) -> str:
        lines = [repr(self)]
        lines += [f"{self.tokens_given:,} tokens came in, and {self.tokens_computed:,} were computed"] * bool(
            self.tokens_given
        )
        for number, graph in enumerate(self.graphs):
            lines += ["", f"Graph {number}: {graph.region}{' (plans from the cache)' * graph.cached}"]
            lines += [f"  recompiled because {graph.recompiled_because}"] * bool(graph.recompiled_because)
            lines += [f"  declined: {note}" for note in graph.declined]
            lines += [f"  {product}: off by up to {error:.1%}" for product, error in graph.errors.items()]
            for fusion in graph.fusions:
                lines += [
                    f"  {fusion.direction} {fusion.name}: {', '.join(fusion.ops)}",
                    *(f"      {x}" for x in fusion.lines),
                ]
        sections = {
            "Memory, in the last step": self.memory,
            "Declined": self.declined,
            "Fallbacks": self.fallbacks,
            "Graph breaks": self.graph_breaks,
            "Left outside by design": self.outside,
        }
        for title, entries in sections.items():
            lines += ["", f"{title}:", *(f"  {entry}" for entry in entries)] if entries else []  # type: ignore[attr-defined]
        return "\n".join(lines)


def explain(compiled: Any) -> Explanation:
    """Report on something that `distfuse.jit` returned, as of now."""
    log = _log_of(compiled)
    graphs = tuple(map(_describe, log.compilations))
    fallbacks = [*log.fallbacks, *log.uncompiled_since()]
    notes = list(log.graph_breaks), list(log.outside), list(log.declined)
    return Explanation(graphs, fallbacks, *notes, log.tokens_given, log.tokens_computed, list(log.memory_plan))


def fp8_report(compiled: Any) -> list[str]:
    """For commands, whose users cannot call `explain`: the products' errors, or why none is in FP8."""
    if _log_of(compiled).precision != "fp8":
        return []
    graphs = explain(compiled).graphs
    if not any("fp8_matmul(" in text for graph in graphs for text in graph.stages.values()):
        notes = dict.fromkeys(f"  {x}" for graph in graphs for x in graph.declined if x.startswith("a product"))
        return ["warning: --precision fp8 has no effect, as no product could take it", *notes]
    errors = sorted((error, f"{graph.region} {name}") for graph in graphs for name, error in graph.errors.items())
    return [f"{name}: off by up to {error:.1%}" for name, error in {name: error for error, name in errors}.items()]


def _log_of(compiled: Any) -> CompileLog:
    from distfuse.capture.backend import TORCH_COMPILE_LOG
    from distfuse.internals.dynamo_api import came_from_torch_compile

    # A wrapper, such as DDP, may have been put around the compiled module.
    for part in compiled.modules() if hasattr(compiled, "modules") else [compiled]:
        if isinstance(log := getattr(part, LOG, None), CompileLog):
            return log
    if came_from_torch_compile(compiled):
        return TORCH_COMPILE_LOG
    raise TypeError(f"this {type(compiled).__name__} is not compiled: pass distfuse.explain what distfuse.jit returned")


def _describe(compilation: Compilation) -> GraphInfo:
    graphs, stages, fusions = compilation.graphs or (), dict(compilation.stages), list[FusionInfo]()
    errors: dict[str, float] = {}
    for number, graph in enumerate(graphs):
        directions = {name: x for name, x in (("forward", graph.forward), ("backward", graph.backward)) if x}
        directions |= {f"{name} loop": body for name, x in directions.items() for body in x.loops.values()}
        plans = {name: x.plan for name, x in directions.items()}
        errors |= {f"{name} {call}": error for name, x in directions.items() for call, error in x.errors.items()}
        fusions += [
            x for direction, plan in plans.items() for x in _fusions_of(plan, compilation.region, direction.split()[0])
        ]
        texts = {**graph.program.stages, **{f"{name} launcher": plan.launcher for name, plan in plans.items()}}
        stages |= {f"part {number}: " * bool(compilation.stages) + name: text for name, text in texts.items()}
    return GraphInfo(
        compilation.region,
        compilation.why,
        compilation.cached,
        tuple(fusions),
        tuple(dict.fromkeys(compilation.notes)),
        stages,
        errors,
    )


def _fusions_of(plan: Plan, region: str, direction: str) -> Iterator[FusionInfo]:
    for launch, kernel in plan.kernels.items():
        values = [value for fusion in launch for value in fusion.values if kind_of(value) is not Kind.VIEW]
        names = [value.attrs.get("how", value.op) for value in values if value.op not in ("store", "constant")]
        lines = [str(value.origin) for value in values if value.origin and value.origin.file]
        yield FusionInfo(
            kernel.name,
            region,
            direction,
            tuple(dict.fromkeys(names or ["copy"])),
            tuple(dict.fromkeys(lines)),
            kernel.source,
        )
