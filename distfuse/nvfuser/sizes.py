"""What one lowering assumes about sizes and scalars, and the Python that checks it again at each call.

Sizes of 0 and 1 become constants. An equality that an op needs is solved for one symbol, which then disappears, so
that equal extents are equal by structure. A solution counts from the next round of lowering.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from distfuse.compile.extents import Extent, atoms_of, divide_exactly, hint, is_nonnegative, substitute, symbol


class Misfit(ValueError, RuntimeError):
    """Arguments that a fusion or an op cannot take. nvFuser raises a RuntimeError for these."""


@dataclass(frozen=True, eq=False)
class Scalar:
    """A number on the host, with the `value` that it has in this call.

    One that varies is an input, named by `code`, or `function` of its `operands`, or a size. `formula` gives it as
    an extent, where integer algebra can.
    """

    value: Any
    dtype: torch.dtype
    code: str = ""
    function: Callable[..., Any] | None = None
    operands: tuple[Scalar, ...] = ()
    formula: Callable[[], Extent] | None = None

    @property
    def constant(self) -> bool:
        return not self.code and self.function is None


@dataclass
class Knowledge:
    """What earlier rounds have found: symbols' names, their solutions, and the factors that they hold."""

    names: dict[Hashable, str] = field(default_factory=dict)
    solutions: dict[str, Extent] = field(default_factory=dict)
    factors: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.solutions) + len(self.factors)


class Sizes:
    """`reads` bind symbols to the inputs, `derivations` compute from those, and all `conditions` must then hold."""

    def __init__(self, knowledge: Knowledge) -> None:
        self.knowledge = knowledge
        self.reads: list[str] = []
        self.derivations: list[str] = []
        self.conditions: dict[str, None] = {}
        self.constants: dict[str, Any] = {}
        self.symbols: dict[str, None] = {}
        self._derived: set[str] = set()
        self._extents: dict[str, Extent] = {}
        self._spelled: dict[Scalar, str] = {}

    def constant(self, constant: Any) -> str:
        """The name under which generated code finds an object."""
        self.constants[name := f"k{len(self.constants)}"] = constant
        return name

    def assume(self, condition: str) -> None:
        self.conditions[condition] = None

    def measured(self, code: str, value: int, derived: bool = False) -> Extent:
        """The extent for an integer that `code` gives at run time."""
        if code not in self._extents:
            self._extents[code] = self._measure(code, value, derived)
        return self._extents[code]

    def _measure(self, code: str, value: int, derived: bool) -> Extent:
        if -1 <= value <= 1:
            self.assume(f"{code} == {value}")
            return value
        if value < 0:
            return -self.measured(f"-({code})", -value, derived)
        known = self.knowledge
        name = known.names.setdefault(code, f"s{len(known.names)}")
        (self.derivations if derived else self.reads).append(f"{name} = {code}")
        self._derived |= {name} if derived else set()
        self.assume(f"{name} > 1")
        if name in known.factors and name not in known.solutions:
            known.solutions[name] = known.factors[name] * self.measured(
                f"{name} // {known.factors[name]}", value // known.factors[name], derived
            )
        elif name in known.factors:
            self.measured(f"{name} // {known.factors[name]}", value // known.factors[name], derived)
        if name not in known.solutions:
            self.symbols[name] = None
            return symbol(name, value)
        solution = self._resolved(known.solutions[name])
        self.assume(f"{name} == {solution}")
        return solution

    def _resolved(self, extent: Extent) -> Extent:
        solutions = self.knowledge.solutions
        return substitute(extent, lambda a: self._resolved(solutions[a.text]) if a.text in solutions else None)

    def spell(self, scalar: Scalar) -> str:
        """Python for the scalar's value."""
        if scalar.function is None:
            return scalar.code or self.constant(scalar.value)
        if scalar not in self._spelled:
            call = f"{self.constant(scalar.function)}({', '.join(map(self.spell, scalar.operands))})"
            self._spelled[scalar] = name = f"c{len(self._spelled)}"
            self.derivations.append(f"{name} = {call}")
        return self._spelled[scalar]

    def pinned(self, scalar: Scalar | None, default: Any = None) -> Any:
        """The scalar's value, for an op that is compiled anew for each."""
        if scalar is None:
            return default
        if not scalar.constant:
            self.assume(f"{self.spell(scalar)} == {self.constant(scalar.value)}")
        return scalar.value

    def extent(self, scalar: Scalar) -> Extent:
        if isinstance(scalar.value, complex) or not math.isfinite(scalar.value):
            raise Misfit(f"a size or an index must be an integer, but one is {scalar.value}")
        if scalar.constant:
            return int(scalar.value)
        if scalar.formula:
            return scalar.formula()
        code = self.spell(scalar) if type(scalar.value) is int else f"int({self.spell(scalar)})"
        return self.measured(code, int(scalar.value), derived=scalar.function is not None)

    def at_least(self, a: Extent, b: Extent) -> bool:
        """Decided for these inputs, and assumed from then on."""
        difference = a - b
        holds = hint(difference) >= 0
        if not isinstance(difference, int) and not is_nonnegative(difference if holds else -difference - 1):
            self.assume(f"{difference} {'>=' if holds else '<'} 0")
        return holds

    def size(self, extent: Extent) -> Extent:
        """A computed extent as the size of a dimension: the IR takes one that varies to be neither 0 nor 1."""
        if hint(extent) < 0:
            raise Misfit(f"a size must not be negative, but one is {hint(extent)}")
        if hint(extent) < 2:
            self.same(extent, hint(extent), "")
            return hint(extent)
        self.at_least(extent, 2)
        return extent

    def same(self, a: Extent, b: Extent, what: str, by_structure: bool = True) -> None:
        """Without `by_structure`, an equality that cannot be solved may be left to a condition."""
        if a == b:
            return
        if hint(a) != hint(b):
            raise Misfit(f"{what} must be equal, but are {hint(a)} and {hint(b)}")
        self.assume(f"{a} == {b}")
        difference = self._resolved(a - b)
        if difference != 0 and not self._solve(difference) and by_structure:
            self._pin(difference)

    def _solve(self, difference: Extent) -> bool:
        order = list(self.knowledge.names.values())
        atoms = {atom.text: atom for atom in atoms_of(difference) if atom.kind == "symbol"}
        nested = {x.text for atom in atoms_of(difference) for side in atom.operands for x in atoms_of(side)}
        for name in sorted(atoms.keys() - nested, key=order.index, reverse=True):
            rest, at_one = (substitute(difference, lambda a, n=n: n if a.text == name else None) for n in (0, 1))  # type: ignore[misc]  # noqa: B023
            factor = at_one - rest
            if factor == 0 or rest + factor * symbol(name, atoms[name].hint) != difference:
                continue
            solution = divide_exactly(-rest, factor)
            if solution is None or not is_nonnegative(solution):
                continue
            # A derived symbol is computed from earlier ones, which therefore cannot be written in terms of it.
            derived = {atom.text for atom in atoms_of(solution)} & self._derived
            if not derived or (name in self._derived and max(map(order.index, derived)) < order.index(name)):
                self.knowledge.solutions[name] = solution
                return True
        return False

    def _pin(self, extent: Extent) -> None:
        self.knowledge.solutions.update({atom.text: atom.hint for atom in atoms_of(extent) if atom.kind == "symbol"})

    def divided(self, total: Extent, divisor: Extent, what: str) -> Extent:
        """A quotient that must leave no remainder."""
        if hint(divisor) == 0 or hint(total) % hint(divisor):
            raise Misfit(f"{what}: {hint(total)} is no multiple of {hint(divisor)}")
        if (quotient := divide_exactly(total, divisor)) is not None:
            return quotient
        self.assume(f"({total}) % ({divisor}) == 0")
        known = self.knowledge
        for atom in atoms_of(total) if isinstance(divisor, int) else ():
            fresh = atom.text not in known.solutions and atom.text not in known.factors
            if total == symbol(atom.text, atom.hint) and fresh:
                known.factors[atom.text] = hint(divisor)
        return total // divisor
