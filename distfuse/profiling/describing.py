"""What each step of a plan is, and how many bytes and FLOPs it takes."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from distfuse.compile import ops
from distfuse.compile.extents import Extent, Shape, evaluate, product
from distfuse.compile.ir import MATMULS, Value, assignment
from distfuse.compile.layout import in_memory, views_of
from distfuse.compile.library import LIBRARY
from distfuse.compile.library.table import apply_rule
from distfuse.compile.ops import Kind, kind_of
from distfuse.compile.runtime.executable import Executable
from distfuse.compile.schedule.steps import Fusion, Launch, Schedule
from distfuse.profiling.files import Subject

Count = Callable[[Shape], int]  # The elements of a shape, at one call's sizes.


def describe(executable: Executable, region: str) -> tuple[Subject, list[Subject]]:
    """The launcher's own subject, and each step's."""
    plan = executable.plan
    graph = plan.schedule.graph
    direction = "backward" if any(value.attrs["role"] == "tangent" for value in graph.inputs) else "forward"
    names = {value: f"v{number}" for number, value in enumerate(graph.values)}
    binaries = dict(zip(plan.kernels, executable.binaries()))
    subjects, seen = [], Counter[tuple[str, ...]]()
    for step in plan.schedule.steps:
        values = _values(step)
        subject = Subject("", "library", _name(step)) if isinstance(step, Value) else Subject("", "fusion", "")
        if not isinstance(step, Value):
            subject = replace(subject, name=plan.kernels[step].name, code=plan.kernels[step].source)
            if binary := binaries.get(step):
                subject = replace(subject, registers=binary.registers, spills=binary.spills)
        origins = [value.origin for value in values if value.origin and kind_of(value) is not Kind.VIEW]
        module = next((name for name, _ in Counter(x.module for x in origins if x.module).most_common(1)), "")
        # Without sizes, paths and line numbers, which differ between ranks and between checkouts.
        identity = (region, direction, subject.name, module, *sorted({origin.code for origin in origins}))
        seen[identity] += 1
        products = [value.args[1].dtype for value in values if _matrix_flops(value) is not None]
        subjects.append(
            replace(
                subject,
                key=hashlib.sha256(repr((identity, seen[identity])).encode()).hexdigest()[:12],
                region=region,
                direction=direction,
                module=module,
                source="\n".join(dict.fromkeys(str(origin) for origin in origins if origin.file)),
                ir=_ir(values, names),
                dtype=str(products[0]).removeprefix("torch.") if products else "",
            )
        )
    own = Subject(f"launcher {region} {direction}", "launcher", "launcher", region, direction, code=plan.launcher)
    return own, subjects


def costs(schedule: Schedule, sizes: Sequence[int]) -> list[tuple[int, int]]:
    """For each step, the bytes that it must move and its FLOPs."""
    bound = dict(zip(schedule.graph.symbols, sizes))

    def count(shape: Shape) -> int:
        return evaluate(schedule.resolve(product(shape)), bound)

    return [(_bytes(step, count), sum(_flops(value, count) for value in _values(step))) for step in schedule.steps]


def _values(step: Launch | Value) -> list[Value]:
    return [step] if isinstance(step, Value) else list({value: None for fusion in step for value in fusion.values})


def _name(call: Value) -> str:
    target = call.attrs.get("target", call.op)
    if isinstance(target, ops.Foreign):
        return getattr(target.function, "__name__", "function")
    return target.removesuffix(".default")


def _ir(values: Sequence[Value], names: Mapping[Value, str]) -> str:
    given = dict.fromkeys(arg for value in values for arg in value.args if arg not in values)
    lines = [f"# {names[value]}: {', '.join(map(str, value.types))}" for value in given]
    return "\n".join([*lines, *(assignment(value, names) for value in values)])


def _matrix_flops(value: Value) -> Extent | None:
    if value.op in MATMULS:
        return 2 * value.args[0].numel * value.args[1].shape[-1]
    if loop := value.attrs.get("body"):
        return loop.at(loop.tokens, sum(filter(None, map(_matrix_flops, loop.plan.schedule.graph.values))))
    rule = LIBRARY[value.op].flops if value.op in LIBRARY else None
    return apply_rule(rule, value) if rule else None


def _flops(value: Value, count: Count) -> int:
    if (flops := _matrix_flops(value)) is not None:
        return count((flops,))
    if kind_of(value) not in (Kind.INLINE, Kind.STORED) or value.op in ("store", "cast") or not value.args:
        return 0
    return count(value.args[0].shape if "reduce" in value.op else value.shape) * value.dtype.is_floating_point


def _bytes(step: Launch | Value, count: Count) -> int:
    if not isinstance(step, Value):
        return sum(_fusion_bytes(fusion, count) for fusion in step)
    if step.op == "pack" or step.attrs.get("aliases") or step.is_collective:  # Memory is not what limits that.
        return 0
    read = sum(min(count(x.shape), count(views_of(x)[0].shape)) * x.dtype.itemsize for x in step.args)
    return read + sum(count(kind.shape) * kind.dtype.itemsize for kind in step.types if kind)


def _fusion_bytes(fusion: Fusion, count: Count) -> int:
    """Each element once. Of a buffer that it slices or looks rows up in, only that part."""
    values = fusion.values
    parts: dict[Value, dict[Value, int]] = {buffer: {} for buffer in fusion.reads}
    for user in (value for value in values if kind_of(value) is not Kind.VIEW):
        for position, operand in enumerate(user.args):
            path = [operand]
            while not in_memory(path[0]) and kind_of(path[0]) is Kind.VIEW:
                path.insert(0, path[0].args[0])
            if (buffer := path[0]) in parts and (user.op, position) != ("scatter", 0):
                path += [user] * ((user.op, position) == ("gather", 0))
                part = next((x for x in path if count(x.shape) < count(buffer.shape)), buffer)
                parts[buffer][part] = count(part.shape)
    read = sum(min(sum(found.values()), count(x.shape)) * x.dtype.itemsize for x, found in parts.items())
    written = (x.args[1] if x.op == "scatter" else x for x in fusion.written)
    return read + sum(count(x.shape) * x.dtype.itemsize for x in written)
