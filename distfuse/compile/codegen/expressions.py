"""Triton code for one element of a value, at every point of a tile."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace

import torch

from distfuse.compile.extents import (
    Atom,
    Extent,
    Polynomial,
    dot,
    is_nonnegative,
    render,
    substitute,
    terms_of,
    variable,
    variables_of,
    with_remainders,
)
from distfuse.compile.indexing import Index, pieces_of, without_views
from distfuse.compile.ir import FP8, NARROW_FLOATS, Value
from distfuse.compile.layout import in_memory, views_of
from distfuse.compile.ops import KERNEL_DTYPES
from distfuse.compile.pointwise import POINTWISE
from distfuse.compile.schedule.spaces import AXES, product_axes
from distfuse.compile.schedule.steps import Fusion, Schedule
from distfuse.compile.schedule.tiling import power_of_two
from distfuse.kernels.signature import pointer_type

TRITON_DTYPES = KERNEL_DTYPES | {FP8: "float8e4nv"}


@dataclass(frozen=True)
class Term:
    """A name in the kernel, and the index variables that it depends on.

    Half precision is held in float32; `raw` names the same numbers in their own dtype, once they are rounded to it.
    A `padded` term is zero outside its tensor.
    """

    code: str
    axes: frozenset[str] = frozenset()
    raw: str | None = None
    padded: bool = False


@dataclass(frozen=True)
class Parameter:
    """`source` is a buffer, a scalar on the host, or a size."""

    name: str
    type: str
    source: Value | Extent


@dataclass
class Signature:
    """The parameters of one kernel, gathered as its code asks for them."""

    wide: bool
    parameters: dict[tuple[str, object], Parameter] = field(default_factory=dict)

    def name(self, prefix: str, type: str, source: Value | Extent) -> str:
        made = Parameter(f"{prefix}{len(self.parameters)}", type, source)
        return self.parameters.setdefault((type, source), made).name

    def pointer(self, buffer: Value) -> str:
        return self.name("p", pointer_type(buffer.dtype), buffer)


def held_as(dtype: torch.dtype) -> str:
    return "tl.float32" if dtype in NARROW_FLOATS else f"tl.{TRITON_DTYPES[dtype]}"


def literal(number: float, dtype: torch.dtype, shape: Iterable[int] = ()) -> str:
    if number == 0 and math.copysign(1, number) < 0:
        return f"P.negate({literal(0, dtype, shape)})"
    text = repr(int(number) if isinstance(number, bool) else number) if math.isfinite(number) else f"float('{number}')"
    return f"tl.full({list(shape)}, {text}, {held_as(dtype)})"


class Emitter:
    """Writes the body of one fusion. What does not depend on the open loop's axis is written before the loop."""

    def __init__(self, fusion: Fusion, schedule: Schedule, signature: Signature) -> None:
        self.fusion, self.schedule, self.signature = fusion, schedule, signature
        self.members = {member.value: member for member in fusion.members}
        self.lines: list[str] = []
        self.loop_lines: list[str] = []
        self.loop_axis: str | None = None
        self.masks: dict[str, str] = {}
        self.starts: dict[str, str] = {}  # The tile's first position along each axis.
        self.reduced: dict[Value, Term] = {}
        self._axes = {axis: frozenset([axis]) for axis in AXES}
        self._known: dict[object, Term] = {}
        self._names = 0
        self._multiplied = {views_of(m.operand)[0] for m in fusion.members if m.value.op == "partial_matmul"}

    def write(self, line: str, axes: Collection[str] = ()) -> None:
        (self.loop_lines if self.loop_axis in axes else self.lines).append(line)

    def let(self, code: str, *operands: Term, axes: Iterable[str] = ()) -> Term:
        if code not in self._known:
            self._names += 1
            self._known[code] = term = Term(f"t{self._names}", frozenset(axes).union(*(x.axes for x in operands)))
            self.write(f"{term.code} = {code}", term.axes)
        return self._known[code]

    def close_loop(self, header: str) -> None:
        self.lines += [header, *(f"    {line}" for line in self.loop_lines)]
        self._known = {key: term for key, term in self._known.items() if self.loop_axis not in term.axes}
        self.loop_lines, self.loop_axis = [], None

    def integer(self, extent: Extent) -> Term:
        """An index or a size, as an expression."""

        def spell(atom: Atom) -> str:
            if not atom.variables:
                return self.signature.name("n", "i64" if self.signature.wide else "i32", Polynomial((((atom,), 1),)))
            if atom.kind == "variable":
                return atom.text
            a, b = (self.integer(operand).code for operand in atom.operands)
            # Triton's operators round towards zero, so a remainder's own sign does not tell whether they will do.
            if not all(map(is_nonnegative, atom.operands)):
                return f"P.{'floor_divide' if atom.kind == '//' else 'remainder'}({a}, {b})"
            return f"(({a}) {atom.kind} ({b}))".replace(f"({b})", b if b.isalnum() else f"({b})")

        extent = with_remainders(self.schedule.resolve(extent))
        return Term(render(extent, spell), frozenset().union(*(self._axes[name] for name in variables_of(extent))))

    def mask(self, axes: Iterable[str], guard: Term | None = None) -> str | None:
        """Which lanes are inside the space along these axes, and pass the guard."""
        axes = {*axes, *(guard.axes if guard else ())}
        parts = [*(self.masks[axis] for axis in sorted(axes) if axis in self.masks), *([guard.code] if guard else [])]
        return " & ".join(parts) or None

    def lanes(self, count: int, axis: int) -> str:
        """The positions along one axis of a tile, in the width of the kernel's indices."""
        return f"tl.arange(0, {count}){'[None, :]' if axis else '[:, None]'}{'.to(tl.int64)' * self.signature.wide}"

    def inner_index(self, size: int, along: int) -> tuple[Extent, int]:
        """An index over a product's short dimension, laid along one axis of a tile; and its padded length."""
        name, padded = f"k{size}_{along}", max(16, power_of_two(size))
        if name not in self._axes:
            self._axes[name] = frozenset([name])
            self.write(f"{name} = {self.lanes(padded, along)}")
            if padded != size:
                self.masks[name] = f"({name} < {size})"
        return variable(name, size), padded

    def address(self, value: Value, index: Index) -> Term:
        buffer, layout = self.schedule.homes[value]
        offset = self.integer(dot(index, layout.strides) + layout.offset)
        return Term(f"{self.signature.pointer(buffer)} + ({offset.code})", offset.axes)

    def rounded(self, term: Term, dtype: torch.dtype) -> Term:
        if dtype not in NARROW_FLOATS or term.raw:
            return term
        raw = self.let(f"P.narrow({term.code}, tl.{TRITON_DTYPES[dtype]})", term)
        return Term(f"P.widen({raw.code})", term.axes, raw.code)

    def padded(self, term: Term, dtype: torch.dtype) -> Term:
        """A whole tile, rounded, and zero outside the space: fit to be an operand of a product."""
        mask = self.mask(AXES)
        if mask and not (term.padded and term.axes.issuperset(AXES)):
            term = self.let(f"tl.where({mask}, {term.code}, 0.0)", axes=AXES)
        return replace(self.rounded(term, dtype), padded=True)

    def factor(self, value: Value, index: Index, summed: str, guard: Term | None = None) -> Term:
        """A product's operand from memory, zero past the end of the axis `summed`, also if it repeats along that."""
        term = self.element(value, index, guard)
        if summed in self.masks and summed not in term.axes:
            term = self.let(f"tl.where({self.masks[summed]}, {term.code}, 0.0)", term, axes=[summed])
        return self.rounded(term, value.dtype)

    def in_own_dtype(self, term: Term, dtype: torch.dtype) -> str:
        return self.rounded(term, dtype).raw or term.code

    def element(self, value: Value, index: Index, guard: Term | None = None) -> Term:
        """`guard` tells in which lanes the index is meaningful. The others must not touch memory."""
        value, index = without_views(value, index)
        if value in self.reduced:
            return self.reduced[value]
        key = value, index, None if value in self.members else guard
        if key not in self._known:
            term = self._compute(value, index, key[2])
            self._known[key] = self.rounded(term, value.dtype) if value.attrs.get("exact") else term
        return self._known[key]

    def _compute(self, value: Value, index: Index, guard: Term | None) -> Term:
        if value in self.members:
            term = self.element(value.args[0], index)
            if value in self._multiplied:  # One copy then serves the store and each product.
                return self.padded(term, value.dtype)
            return self.rounded(term, value.dtype) if value in self.fusion.written else term
        if in_memory(value):
            return self._load(value, index, guard)
        if value.op in POINTWISE:
            operands = [self.element(arg, index, guard) for arg in value.args]
            # Rounding to half precision is not enough: the GPU's compiler narrows both ops, and fuses them anyway.
            unfused = value.op == "mul" and value.attrs.get("exact")
            template = "P.multiply_unfused({0}, {1})" if unfused else POINTWISE[value.op].triton
            return self.let(template.format(*(operand.code for operand in operands)), *operands)
        return getattr(self, f"_{value.op}")(value, index, guard)

    def _load(self, value: Value, index: Index, guard: Term | None) -> Term:
        if value.numel == 0:
            return self.let(literal(0, value.dtype))
        address = self.address(value, index if guard else self._once_for_each_row(index))
        mask = self.mask(address.axes, guard)
        pointer = address.code if address.axes or not mask else f"{address.code} + tl.zeros([1, 1], tl.int32)"
        code = f"tl.load({pointer}, mask={mask}, other=0)" if mask else f"tl.load({pointer})"
        loaded = self.let(code, address, *([guard] if guard else []))
        if value.dtype in NARROW_FLOATS:
            return Term(f"P.widen({loaded.code})", loaded.axes, loaded.code, padded=True)
        return Term(loaded.code, loaded.axes, padded=True)

    def _once_for_each_row(self, index: Index) -> Index:
        """If all of a tile's columns lie in one group, such as a head, Triton would still load for each of them."""
        col, block = AXES[1], self.fusion.tiling.block[1]
        atoms = {x for size in index for factors, _ in terms_of(size) for x in factors if col in x.variables}
        divisors = [x.operands[1] if x.kind == "//" and str(x.operands[0]) == col else None for x in atoms]
        if col in self.masks or not atoms or not all(isinstance(x, int) and x % block == 0 for x in divisors):
            return index
        first = self.let(f"{self.starts[col]} + tl.zeros([1, 1], tl.int32)", axes=[col])
        self._axes[first.code] = first.axes
        start = variable(first.code, self.fusion.space.cols)
        return tuple(substitute(size, lambda atom: start if atom.text == col else None) for size in index)

    def _constant(self, value: Value, _index: Index, _guard: Term | None) -> Term:
        number = value.attrs["value"]
        if isinstance(number, Polynomial):
            return self._converted(Term(self.signature.name("n", "i64", number)), torch.int64, value.dtype)
        return self.let(literal(number, value.dtype))

    def _from_host(self, value: Value, _index: Index, _guard: Term | None) -> Term:
        widest = torch.float64 if value.dtype.is_floating_point else torch.int64
        name = self.signature.name("x", "fp64" if value.dtype.is_floating_point else "i64", value.args[0])
        return self._converted(Term(name), widest, value.dtype)

    def _iota(self, _value: Value, index: Index, _guard: Term | None) -> Term:
        if isinstance(index[0], int):
            return self.let(literal(index[0], torch.int64))
        position = self.integer(index[0])
        return self.let(f"({position.code}).to(tl.int64)", position)

    def _cast(self, value: Value, index: Index, guard: Term | None) -> Term:
        return self._converted(self.element(value.args[0], index, guard), value.args[0].dtype, value.dtype)

    def _converted(self, term: Term, source: torch.dtype, dtype: torch.dtype) -> Term:
        if dtype == torch.bool:
            return self.let(f"{term.code} != 0", term)
        # A negative float reaches an unsigned integer by wrapping around, as in torch.
        through = ".to(tl.int64)" if source.is_floating_point and dtype == torch.uint8 else ""
        same = held_as(source) == held_as(dtype)
        converted = Term(term.code, term.axes) if same else self.let(f"{term.code}{through}.to({held_as(dtype)})", term)
        return self.rounded(converted, dtype)

    def _bitcast(self, value: Value, index: Index, guard: Term | None) -> Term:
        term = self.element(value.args[0], index, guard)
        bits = self.in_own_dtype(term, value.args[0].dtype)
        cast = self.let(f"{bits}.to(tl.{TRITON_DTYPES[value.dtype]}, bitcast=True)", term)
        return Term(f"P.widen({cast.code})", cast.axes, cast.code) if value.dtype in NARROW_FLOATS else cast

    def _within(self, position: Extent, size: Extent, low: bool = True, high: bool = True) -> list[Term]:
        """The conditions that keep a position in range, less those that always hold."""
        tests = [*([(-1 - position, 0)] if low and not is_nonnegative(position) else []), *([(position, size)] * high)]
        spelled = [(self.integer(a), self.integer(b)) for a, b in tests if not is_nonnegative(b - a - 1)]
        return [self.let(f"{a.code} < {b.code}", a, b) for a, b in spelled]

    def _all(self, conditions: Iterable[Term | None]) -> Term | None:
        present = [condition for condition in conditions if condition]
        return (
            self.let(" & ".join(x.code for x in present), *present) if len(present) > 1 else next(iter(present), None)
        )

    def _cat(self, value: Value, index: Index, guard: Term | None) -> Term:
        pieces, result = list(pieces_of(value, index)), None
        for number, (piece, inside, position) in reversed(list(enumerate(pieces))):
            size = piece.shape[value.attrs["dim"]]
            below = self._within(position, size, low=False, high=number < len(pieces) - 1)
            # Written as "not before", since Triton sees runs of equal answers only in `<`.
            start = self._within(index[value.attrs["dim"]], index[value.attrs["dim"]] - position, False, number > 0)
            after = [self.let(f"~{condition.code}", condition) for condition in start]
            term = self.element(piece, inside, self._all([guard, *after, *below]))
            if result is not None and below:
                term = self.let(f"tl.where({below[0].code}, {term.code}, {result.code})", below[0], term, result)
            result = term
        return Term(result.code, result.axes, result.raw) if result else self.let(literal(0, value.dtype))

    def positions(self, indices: Iterable[Value], table: Value, index: Index, guard: Term | None) -> Index:
        """The index into `table` that these values hold, checked and made safe to use."""
        found: list[Extent] = []
        for size, source in zip(table.shape, indices):
            base, inside = without_views(source, index)
            if base.op == "iota" and is_nonnegative(size - base.shape[0]):
                found.append(inside[0])
                continue
            term = self.element(source, index, guard)
            valid = self.let(f"({term.code} >= 0) & ({term.code} < {self.integer(size).code})", term)
            live = self.mask(term.axes, guard)
            passes = f"{valid.code} | ~({live})" if live else valid.code
            self.write(
                f'tl.device_assert({passes}, "index out of range")', term.axes.union(guard.axes if guard else ())
            )
            safe = self.let(
                f"tl.where({valid.code}, {term.code}, 0){'' if self.signature.wide else '.to(tl.int32)'}", term
            )
            self._axes[safe.code] = safe.axes
            found.append(variable(safe.code, size))
        return tuple(found)

    def _gather(self, value: Value, index: Index, guard: Term | None) -> Term:
        table, *indices = value.args
        term = self.element(table, self.positions(indices, table, index, guard), guard)
        return Term(term.code, term.axes, term.raw)

    def _thin_matmul(self, value: Value, index: Index, guard: Term | None) -> Term:
        (a, b), (i, j), axes = value.args, index, product_axes(index)
        size = a.shape[1]
        assert axes is not None and isinstance(size, int)
        # A guard may mix both axes, while each operand runs along one. Its own range is what keeps it safe.
        guard_a, guard_b = (self._all(self._within(p, n) if guard else []) for p, n in zip(index, value.shape))
        (k_a, padded), (k_b, _) = self.inner_index(size, 1 - axes[0]), self.inner_index(size, 1 - axes[1])
        operands = self.factor(a, (i, k_a), str(k_a), guard_a), self.factor(b, (k_b, j), str(k_b), guard_b)
        (rows, cols), (left, right) = self.fusion.tiling.block, (operands[axis] for axis in axes)
        factors = f"tl.broadcast_to({left.raw}, [{rows}, {padded}]), tl.broadcast_to({right.raw}, [{padded}, {cols}])"
        return self.let(f"P.dot({factors}, tl.zeros([{rows}, {cols}], tl.float32))", axes=AXES)
