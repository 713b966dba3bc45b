"""How much memory a schedule allocates, for any sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from distfuse.compile.extents import Extent, product, render
from distfuse.compile.ir import Value
from distfuse.compile.layout import views_of
from distfuse.compile.library.table import LIBRARY, apply_rule
from distfuse.compile.schedule.steps import Schedule

# What a library takes for itself, over the size of its results. Flash sums gradients in fp32, for each head of queries.
_SCRATCH = 3


@functools.lru_cache(256)
def footprint(schedule: Schedule) -> Callable[[Sequence[int]], tuple[int, int]]:
    """From the sizes: the bytes of the outputs, and the most that it holds at once. Its inputs do not count."""
    outputs, peaks = _bytes(schedule)
    kept, *others = (render(x, lambda atom: atom.text) for x in (outputs, *dict.fromkeys(peaks)))
    function = eval(f"lambda {', '.join(schedule.graph.symbols)}: ({kept}, max([{', '.join(others)}]))")
    return lambda sizes: function(*sizes)


def _bytes(schedule: Schedule) -> tuple[Extent, list[Extent]]:
    """Those of the outputs, and those held at each step."""

    def buffers(values: Sequence[Value]) -> set[Value]:
        homes = (schedule.homes[views_of(x)[0]][0] for x in values if len(x.types) == 1 and x.op != "call")
        return {x for x in homes if x.op not in ("input", "pack")}

    def total(values: set[Value]) -> Extent:
        return schedule.resolve(sum(product(x.shape) * x.dtype.itemsize for x in values))

    touched, scratch = [], list[Extent]()
    for step in schedule.steps:
        if isinstance(step, tuple):
            touched.append(buffers([x for fusion in step for x in (*fusion.reads, *fusion.written)]))
            scratch.append(0)
        else:
            items = [x for x in schedule.graph.values if x.op == "item" and x.args[0] is step]
            touched.append(buffers([*step.args, *(items if "operand_strides" in step.attrs else [step])]))
            scratch.append(_scratch(step, total(set(items))))
    outputs, peaks = buffers(schedule.graph.outputs), list[Extent]([0])
    for n, (step, extra) in enumerate(zip(schedule.steps, scratch)):
        held = total(set[Value]().union(*touched[: n + 1]) & outputs.union(*touched[n:])) + extra
        loop = step.attrs.get("body") if isinstance(step, Value) else None
        peaks += [held + loop.at(loop.most, x) for x in _bytes(loop.plan.schedule)[1]] if loop else [held]
    return total(outputs), peaks


def _scratch(step: Value, results: Extent) -> Extent:
    if step.op == "loop":  # Its body's own steps are counted.
        return 0
    usual, rule = results * _SCRATCH, step.op in LIBRARY and LIBRARY[step.op].scratch
    return apply_rule(functools.partial(rule, usual), step) if rule else usual
