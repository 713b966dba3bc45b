"""The IR: immutable values in static single assignment, and graphs of them.

A value is the result of one op (see `ops.py`). An op with several results is one value whose `item`s are the
results; a result that is absent has no value at all.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch

from distfuse.compile.extents import Extent, Shape, hint, product

HALVES = (torch.float16, torch.bfloat16)
MATMULS = ("matmul", "thin_matmul", "partial_matmul")  # One product, in each of the ways to run it.
FP8 = torch.float8_e4m3fn
NARROW_FLOATS = (*HALVES, FP8)  # Stored as such, and computed on in float32.


@dataclass(frozen=True, slots=True)
class TensorType:
    """`host` marks a CPU tensor in a graph that runs on another device."""

    shape: Shape
    dtype: torch.dtype
    host: bool = False

    def __repr__(self) -> str:
        return f"{'host ' * self.host}{str(self.dtype).removeprefix('torch.')}{list(self.shape)}"


@dataclass(frozen=True, slots=True)
class Origin:
    """Where in the user's program a value came from. `checkpoint` numbers the checkpointed call around it, from 1.

    What is `kept` is not recomputed even so. Nor is a collective, unless every rank `repeats` it.
    """

    file: str = ""
    line: int = 0
    code: str = ""
    module: str = ""
    checkpoint: int = 0
    kept: bool = False
    repeats: bool = False

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.code}" if self.file else ""


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)
_serials = itertools.count()


@contextmanager
def located(origin: Origin | None) -> Iterator[None]:
    """Values made inside have this origin."""
    token = _origin.set(origin)
    try:
        yield
    finally:
        _origin.reset(token)


@dataclass(frozen=True, eq=False, slots=True, repr=False)
class Value:
    op: str
    args: tuple[Value, ...]
    attrs: Mapping[str, Any]
    types: tuple[TensorType | None, ...]
    origin: Origin | None = field(default_factory=_origin.get)
    serial: int = field(default_factory=_serials.__next__)  # Program order is the order of creation.

    @property
    def type(self) -> TensorType:
        (only,) = self.types
        assert only is not None
        return only

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def rank(self) -> int:
        return len(self.type.shape)

    @property
    def numel(self) -> Extent:
        return product(self.type.shape)

    @property
    def nbytes(self) -> int:
        """At the sizes' hints: for weighing choices."""
        return sum(hint(product(t.shape)) * t.dtype.itemsize for t in self.types if t is not None)

    @property
    def is_collective(self) -> bool:
        return "label" in self.attrs

    def __repr__(self) -> str:
        return f"<{self.op} {', '.join(map(str, self.types))}>"


@dataclass(frozen=True, eq=False)
class Graph:
    """`values` holds the inputs and then all that the outputs need, in program order.

    A graph is run on one tensor for each input and one integer for each of its `symbols`.
    """

    values: tuple[Value, ...]  # First, so that pickling meets every value before its users and never recurses far.
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    symbols: tuple[str, ...]

    @staticmethod
    def of(inputs: Iterable[Value], outputs: Iterable[Value], symbols: Iterable[str] = ()) -> Graph:
        inputs, outputs = tuple(inputs), tuple(outputs)
        computed = sorted(ancestors(outputs, inputs).keys() - set(inputs), key=lambda value: value.serial)
        return Graph((*inputs, *computed), inputs, outputs, tuple(symbols))

    def users(self) -> dict[Value, list[Value]]:
        """Each value's users, once for each use. An output counts as a user of itself."""
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for arg in value.args:
                users[arg].append(value)
        for output in self.outputs:
            users[output].append(output)
        return users

    @property
    def has_collectives(self) -> bool:
        return any(value.is_collective for value in self.values)

    def text(self, origins: bool = True) -> str:
        """The graph as Python. Without origins, equal texts mean equal computations."""
        names = {value: f"v{number}" for number, value in enumerate(self.values)}
        lines, shown = [f"def graph({', '.join(self.symbols)}):"], None
        for value in self.values:
            if origins and value.origin and value.origin.file and value.origin != shown:
                lines.append(f"    # {(shown := value.origin)}")
            note = f", checkpoint {value.origin.checkpoint}" if value.origin and value.origin.checkpoint else ""
            note += ", kept" * bool(value.origin and value.origin.kept)
            note += ", repeats" * bool(value.origin and value.origin.repeats)
            lines.append(f"    {assignment(value, names)}{note}")
        return "\n".join([*lines, f"    return {', '.join(names[output] for output in self.outputs)}"])

    def __str__(self) -> str:
        return self.text()


def assignment(value: Value, names: Mapping[Value, str]) -> str:
    arguments = [*(names[arg] for arg in value.args), *(f"{key}={attr!r}" for key, attr in value.attrs.items())]
    return f"{names[value]} = {value.op}({', '.join(arguments)})  # {', '.join(map(str, value.types))}"


def ancestors(values: Iterable[Value], boundary: Iterable[Value] = ()) -> dict[Value, None]:
    """These values and all that they are computed from, not looking behind `boundary`."""
    stops = boundary if isinstance(boundary, dict) else set(boundary)  # A large one may come once for each value.
    found, pending = dict[Value, None](), list(values)
    while pending:
        value = pending.pop()
        if value not in found:
            found[value] = None
            if value not in stops:
                pending.extend(value.args)
    return found


def with_args(value: Value, args: Sequence[Value]) -> Value:
    """The same op on operands of the same types."""
    return Value(value.op, tuple(args), value.attrs, value.types, value.origin)


def rebuild(graph: Graph, replace: Callable[[Value, Mapping[Value, Value]], Value | None]) -> Graph:
    """Copy a graph. `replace(old, new)` may give a value's replacement, built from the `new` of earlier values."""
    new = {value: value for value in graph.inputs}
    for value in graph.values[len(graph.inputs) :]:
        with located(value.origin):
            new[value] = replace(value, new) or with_args(value, [new[arg] for arg in value.args])
    return Graph.of(graph.inputs, (new[output] for output in graph.outputs), graph.symbols)
