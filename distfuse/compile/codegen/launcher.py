"""The Python function that runs a schedule: it allocates, launches, calls libraries, and frees at last use.

The names that it does not define come from `runtime/executable.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from distfuse.compile import ops
from distfuse.compile.codegen.kernels import NARROW_LIMIT, Kernel, index_bounds
from distfuse.compile.extents import Extent, Polynomial, Shape, ceil_divide, hint, product, render
from distfuse.compile.ir import Value
from distfuse.compile.layout import Layout, own_strides, through, views_of
from distfuse.compile.library import LIBRARY
from distfuse.compile.library.table import in_slots
from distfuse.compile.schedule.steps import Launch, Schedule


def generate_launcher(
    schedule: Schedule, kernels: Mapping[Launch, Kernel], executor: str, wide: bool, verifies: bool = False
) -> tuple[str, list[Any]]:
    """The source of `run(inputs, sizes)`, and the `constants` that it indexes. It empties the list of inputs."""
    writer = _Writer(schedule, executor, verifies)
    graph, launches = schedule.graph, [step for step in schedule.steps if isinstance(step, tuple)]
    numbers = {launch: number for number, launch in enumerate(launches)}
    head = [f"{', '.join(graph.symbols)}, = sizes"] if graph.symbols else []
    bounds = {bound: None for launch in launches for bound in index_bounds(launch, schedule)}
    if (varying := [bound for bound in bounds if isinstance(bound, Polynomial)]) and not wide and kernels:
        head.append(
            f"if max(0, {', '.join(map(writer.size, varying))}) >= {NARROW_LIMIT}: return run_wide(inputs, sizes)"
        )
    head += [f"{', '.join(map(writer.name, graph.inputs))}, = inputs", "inputs.clear()"] if graph.inputs else []
    head += ["stream = current_stream()"] * (executor == "triton")
    head += writer.conformed_inputs({value for launch in launches for fusion in launch for value in fusion.reads})

    sums = [
        m.value for launch in launches for fusion in launch for m in fusion.members if fusion.tiling.adds_in_memory(m)
    ]
    head += writer.zeroed(sums) if sums else []

    blocks: list[list[str]] = []
    last_use: dict[Value, int] = {}
    for step in schedule.steps:
        blocks.append(
            writer.call(step) if isinstance(step, Value) else writer.launch(step, numbers[step], kernels.get(step))
        )
        last_use |= dict.fromkeys(writer.touched, len(blocks) - 1)
        writer.touched.clear()
    results = {output: "None" if output.op == "call" else writer.tensor(output) for output in graph.outputs}
    for number, step in enumerate(schedule.steps):
        dying = [buffer for buffer, last in last_use.items() if last == number and buffer not in writer.touched]
        if isinstance(step, tuple) and step in kernels and not verifies:
            blocks[number][0] = writer.in_place(step, dying) or blocks[number][0]
    for buffer, number in last_use.items():
        if buffer not in writer.touched:
            blocks[number].append(f"del {writer.name(buffer)}")
    tail = [f"r{n} = {code}" for n, code in enumerate(results.values())]
    names = {output: f"r{n}" for n, output in enumerate(results)}
    tail.append(f"return [{', '.join(names[output] for output in graph.outputs)}]")
    lines = [*head, *(line for n, block in enumerate(blocks) for line in (f"# step {n}", *block)), *tail]
    return "\n".join(["def run(inputs, sizes):", *(f"    {line}" for line in lines), ""]), writer.constants


class _Writer:
    def __init__(self, schedule: Schedule, executor: str, verifies: bool) -> None:
        self.schedule, self.executor, self.verifies = schedule, executor, verifies
        self.numbers = {value: number for number, value in enumerate(schedule.graph.values)}
        self.items: dict[Value, list[Value]] = {}
        for value in schedule.graph.values:
            if value.op == "item":
                self.items.setdefault(value.args[0], []).append(value)
        # Some ops hand a workspace to their backward, of another size than traced. Only our own code needs that right.
        self.relied_on = {arg for value in schedule.graph.values if value.op != "call" for arg in value.args}
        self.constants: list[Any] = []
        self.touched: dict[Value, None] = {}
        self.allocated: set[Value] = set()

    def name(self, value: Value) -> str:
        return f"v{self.numbers[value]}"

    def size(self, extent: Extent) -> str:
        return render(self.schedule.resolve(extent), lambda atom: atom.text)

    def sizes(self, extents: Sequence[Extent]) -> str:
        return f"({', '.join(map(self.size, extents))}{',' * (len(extents) == 1)})"

    def buffer(self, value: Value) -> str:
        buffer = self.schedule.homes[value][0]
        self.touched[buffer] = None
        return self.name(buffer)

    def tensor(self, value: Value, known: bool = False) -> str:
        """With `known`, torch knows a view of an input as one, so that attention can tell a mask that it has seen."""
        base, chain = views_of(value)
        buffer, home = self.schedule.homes[base]
        layout = through(chain, home)
        assert layout is not None
        if (value.shape, layout) == (buffer.shape, Layout(own_strides(buffer))):
            return self.buffer(base)
        name = self.buffer(base)
        geometry = f"{self.sizes(value.shape)}, {self.sizes(layout.strides)}, {self.size(layout.offset)}"
        if known and buffer.op == "input":
            return f"{name}.as_strided({geometry} + {name}.storage_offset())"
        return f"view({name}, {geometry})"

    def conformed_inputs(self, read_by_kernels: set[Value]) -> list[str]:
        lines = []
        for value in self.schedule.graph.inputs:
            name = self.name(value)
            if value.attrs["role"] == "tangent":
                lines.append(f"{name} = conform({name}, {self.sizes(own_strides(value))})")
            elif value in read_by_kernels and self.executor == "triton" and not value.type.host:
                lines.append(f"if {name}.data_ptr() & 15: {name} = realign({name})")
        return lines

    def allocations(self, written: Sequence[Value]) -> list[str]:
        buffers = dict.fromkeys(self.schedule.homes[value][0] for value in written)
        fresh = [buffer for buffer in buffers if buffer not in self.allocated]
        self.allocated.update(fresh)
        return [f"{self.name(x)} = {self.empty(x, x.shape, own_strides(x))}" for x in fresh]

    def empty(self, buffer: Value, shape: Shape, strides: Shape) -> str:
        # Buffers of ever new sizes would fragment the allocator's memory.
        allocate = f"empty_rounded({self.numbers[buffer]}, " if self.is_large_and_varies(shape) else "empty("
        return f"{allocate}{self.sizes(shape)}, {self.sizes(strides)}, {buffer.dtype})"

    def is_large_and_varies(self, shape: Shape) -> bool:
        return isinstance(self.schedule.resolve(product(shape)), Polynomial) and hint(product(shape)) >= 2**18

    def in_place(self, launch: Launch, dying: Sequence[Value]) -> str | None:
        """The allocation of a launch's only result, which may take the memory of an input that its caller donates."""
        result, *others = (value for fusion in launch for value in fusion.written)
        own_buffer = self.schedule.homes[result][0] is result
        if others or result.op != "store" or not own_buffer or not self.is_large_and_varies(result.shape):
            return None
        members = launch[0].members
        place = next(member.outer for member in members if member.value is result)
        reads = [read for member in members for read in member.reads]
        alike = [x for x in dying if x.op == "input" and (x.type, own_strides(x)) == (result.type, own_strides(result))]
        # Each element is then read by the one program that writes it, and before that.
        names = [self.name(x) for x in alike if {index for value, index in reads if value is x} == {place}]
        choices = "".join(f"{name} if is_donated({name}) else " for name in names)
        return f"{self.name(result)} = {choices}{self.empty(result, result.shape, own_strides(result))}"

    def zeroed(self, sums: Sequence[Value]) -> list[str]:
        """They share one buffer, which a plain fill clears in a fraction of the time of a launch over a list."""
        self.allocated.update(sums)
        lines: list[str] = []
        start: Extent = 0
        for x in sums:
            geometry = f"{self.sizes(x.shape)}, {self.sizes(own_strides(x))}, {self.size(start)}"
            lines.append(f"{self.name(x)} = view(zeros, {geometry})")
            start += ceil_divide(self.schedule.resolve(x.numel), 32) * 32  # Each starts on a line of the cache.
        return [f"zeros = {self.empty(sums[0], (start,), (1,))}.zero_()", *lines, "del zeros"]

    def launch(self, launch: Launch, number: int, kernel: Kernel | None) -> list[str]:
        written = [value for fusion in launch for value in fusion.written]
        reads = list({value: None for fusion in launch for value in fusion.reads})
        tensors = [self.tensor(value) for value in (*reads, *written)]
        if kernel is None:
            return [*self.allocations(written), f"kernel{number}(sizes, {', '.join(tensors)})"]
        arguments = [self.size(kernel.programs), *["stream"] * (self.executor == "triton")]
        for parameter in kernel.parameters:
            if not isinstance(parameter.source, Value):
                arguments.append(self.size(parameter.source))
            elif parameter.type.startswith("*"):
                arguments.append(self.buffer(parameter.source) + ".data_ptr()" * (self.executor == "triton"))
            else:
                arguments.append(f"{'float' if parameter.type == 'fp64' else 'int'}({self.tensor(parameter.source)})")
        lines = [f"kernel{number}({', '.join(arguments)})  # {kernel.name}"]
        if self.verifies:
            before, after = ", ".join(["sizes", *tensors[: len(reads)]]), ", ".join(tensors[len(reads) :])
            lines = [f"compare = verifiers[{number}]({before})", *lines, f"compare({after})", "del compare"]
        return [*self.allocations(written), *lines]

    def call(self, value: Value) -> list[str]:
        known = value.op in LIBRARY and LIBRARY[value.op].remembers_operands
        operands = [self.tensor(arg, known) for arg in value.args]
        if value.op == "pack":
            return [f"{self.buffer(value)} = pack({', '.join(operands)})"]
        if value.op == "matmul":
            if isinstance(value.numel, Polynomial):
                product = f"{'mm' if value.rank == 2 else 'bmm'}({', '.join(operands)}, out={self.buffer(value)})"
                return [*self.allocations([value]), product]
            return [f"{self.buffer(value)} = {'mm' if value.rank == 2 else 'bmm'}({', '.join(operands)})"]
        if value.op == "call":
            arguments = [self.argument(x, operands) for x in value.attrs["arguments"]]
            keywords = [f"{key!r}: {self.argument(x, operands)}" for key, x in value.attrs["keywords"]]
            arguments += [f"**{{{', '.join(keywords)}}}"] * bool(keywords)
            code = f"leaves({self.constant(value.attrs['target'], callee=True)}({', '.join(arguments)}))"
        elif value.op == "loop":
            code = f"loops[{self.constant(value.attrs['body'])}](sizes, device, {', '.join(operands)})"
        else:
            arguments = [operand or "None" for operand in in_slots(operands, value.attrs["slots"])]
            arguments += [f"**{self.constant(value.attrs['options'])}", f"kernels={self.executor != 'reference'}"]
            callee = f"verified({value.op!r}, {self.constant(value.origin)})" if self.verifies else value.op
            code = f"{callee}({', '.join(arguments)})"
        items = self.items.get(value, [])
        lines = [
            f"{self.buffer(x)} = conform(results[{x.attrs['index']}], {self.sizes(own_strides(x))})" for x in items
        ]
        if value.op == "call":
            target = self.constant(value.attrs["target"])
            checked = (x for x in items if x in self.relied_on)
            lines[:0] = [f"check_shape(results[{x.attrs['index']}], {self.sizes(x.shape)}, {target})" for x in checked]
        if value.is_collective and value.types and all(x.attrs["index"] for x in items):
            lines.append(f"{self.constant(ops.WAIT, callee=True)}(results[0])")  # Its own wait was dead code.
        mark = f"with marked({self.constant(value.attrs['label'])}): " if value.is_collective else ""
        return [f"{mark}results = {code}", *lines, "del results"]

    def constant(self, constant: Any, callee: bool = False) -> str:
        """Whatever came from the user's program is looked up, and never spelled into the source."""
        self.constants.append(constant)
        return f"{'callees' if callee else 'constants'}[{len(self.constants) - 1}]"

    def argument(self, template: Any, operands: Sequence[str]) -> str:
        if isinstance(template, ops.Operand):
            return operands[template.position]
        if isinstance(template, ops.PlanDevice):
            return "device"
        if isinstance(template, ops.Foreign):
            return self.constant(template, callee=True)
        if isinstance(template, tuple):
            return f"[{', '.join(self.argument(x, operands) for x in template)}]"
        if isinstance(template, Polynomial):
            return self.size(template)
        return repr(template) if template is None or type(template) in (int, bool) else self.constant(template)
