"""Integer expressions with one canonical form: the extents of tensors and the indices into them.

An expression is a plain `int` or an immutable `Polynomial` over atoms. A remainder is written
`a - d * (a // d)`, so splitting an index and joining it again cancels by ordinary algebra.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias


@dataclass(frozen=True, slots=True)
class Atom:
    """A factor of a term: a size symbol, an index variable, or `//`, `%`, `min` or `max` of two expressions.

    A variable's only operand is its exclusive bound. `text` identifies the atom and orders it among others.
    """

    text: str
    kind: str
    operands: tuple[Extent, ...] = ()
    hint: int = field(default=0, compare=False)
    signed: bool = False
    variables: frozenset[str] = field(default=frozenset(), compare=False)

    def __hash__(self) -> int:
        return hash(self.text)


Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


@dataclass(frozen=True, slots=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Extent) -> Extent:
        return _collect([*self.terms, *terms_of(other)]) if other else self

    def __mul__(self, other: Extent) -> Extent:
        if not isinstance(other, Polynomial):  # The terms keep their order.
            return Polynomial(tuple([(monomial, c * other) for monomial, c in self.terms])) if other else 0
        return _collect((_sorted(a + b), c * d) for a, c in self.terms for b, d in other.terms)

    def __sub__(self, other: Extent) -> Extent:
        return self + other * -1

    def __rsub__(self, other: Extent) -> Extent:
        return self * -1 + other

    def __neg__(self) -> Extent:
        return self * -1

    def __floordiv__(self, other: Extent) -> Extent:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Extent) -> Extent:
        return _floor_divide(other, self)

    def __mod__(self, other: Extent) -> Extent:
        return self - (self // other) * other

    def __rmod__(self, other: Extent) -> Extent:
        return other - (other // self) * self

    def __radd__(self, other: Extent) -> Extent:
        return self + other

    def __rmul__(self, other: Extent) -> Extent:
        return self * other

    def __repr__(self) -> str:
        return render(self, lambda atom: atom.text)


Extent: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Extent, ...]


def symbol(name: str, hint: int, signed: bool = False) -> Polynomial:
    """A size known only at run time. `hint` is a value that it has had: it steers tuning, never correctness."""
    return _single(Atom(name, "symbol", hint=hint, signed=signed))


def variable(name: str, bound: Extent) -> Extent:
    """An index that runs from 0 to `bound - 1`."""
    return 0 if bound == 1 else _single(Atom(name, "variable", (bound,), variables=frozenset([name])))


def minimum(a: Extent, b: Extent) -> Extent:
    return a if is_nonnegative(b - a) else b if is_nonnegative(a - b) else _compound("min", a, b)


def maximum(a: Extent, b: Extent) -> Extent:
    return b if is_nonnegative(b - a) else a if is_nonnegative(a - b) else _compound("max", a, b)


def ceil_divide(a: Extent, b: Extent) -> Extent:
    return (a + b - 1) // b


def product(extents: Iterable[Extent]) -> Extent:
    result: Extent = 1
    for extent in extents:
        result = result * extent
    return result


def dot(index: Iterable[Extent], strides: Iterable[Extent]) -> Extent:
    result: Extent = 0
    for position, stride in zip(index, strides, strict=True):
        result = result + position * stride
    return result


def terms_of(extent: Extent) -> tuple[tuple[Monomial, int], ...]:
    return extent.terms if isinstance(extent, Polynomial) else (((), extent),) if extent else ()


def variables_of(extent: Extent) -> frozenset[str]:
    return frozenset().union(*(atom.variables for monomial, _ in terms_of(extent) for atom in monomial))


def atoms_of(extent: Extent) -> Iterator[Atom]:
    """Every atom, nested ones included, but not those in a variable's bound."""
    for monomial, _ in terms_of(extent):
        for atom in monomial:
            yield atom
            if atom.kind != "variable":
                for operand in atom.operands:
                    yield from atoms_of(operand)


_FUNCTIONS: dict[str, Callable[[Extent, Extent], Extent]] = {
    "//": lambda a, b: a // b,
    "%": lambda a, b: a % b,
    "min": minimum,
    "max": maximum,
}


def substitute(extent: Extent, replace: Callable[[Atom], Extent | None]) -> Extent:
    """Replace the symbols and variables for which `replace` gives an expression."""

    def of_atom(atom: Atom) -> Extent:
        if atom.kind in _FUNCTIONS:
            return _FUNCTIONS[atom.kind](*(substitute(operand, replace) for operand in atom.operands))
        replacement = replace(atom)
        return _single(atom) if replacement is None else replacement

    if isinstance(extent, int):
        return extent
    result: Extent = 0
    for monomial, coefficient in extent.terms:
        result = result + product(map(of_atom, monomial)) * coefficient
    return result


def evaluate(extent: Extent, sizes: Mapping[str, int]) -> int:
    result = substitute(extent, lambda atom: sizes[atom.text])
    assert isinstance(result, int)
    return result


def hint(extent: Extent) -> int:
    result = substitute(extent, lambda atom: atom.hint)
    assert isinstance(result, int)
    return result


def may_equal(a: Extent, b: Extent) -> bool:
    """Whether two extents can be equal. Guards outside the graph may know equalities that algebra does not."""
    return a == b or hint(a) == hint(b)


def is_nonnegative(extent: Extent) -> bool:
    """True only when it can be proved."""
    return all(c > 0 and not any(atom.signed for atom in m) for m, c in terms_of(with_remainders(extent)))


def with_remainders(extent: Extent) -> Extent:
    """Write `a - d * (a // d)` as `a % d` again: its sign is then known, and Triton sees runs of addresses in it."""
    if isinstance(extent, int) or all(coefficient > 0 for _, coefficient in extent.terms):
        return extent
    quotients = {atom: None for monomial, _ in extent.terms for atom in monomial if atom.kind == "//"}
    for quotient in sorted(quotients, key=lambda atom: -len(atom.text)):
        numerator, divisor = quotient.operands
        weight = _collect((_without(m, (quotient,)), -c) for m, c in terms_of(extent) if quotient in m and c < 0)
        factor = divide_exactly(weight, divisor) if weight != 0 else None
        if factor is None:
            continue
        rest = extent - factor * (numerator - divisor * _single(quotient))
        if sum(c < 0 for _, c in terms_of(rest)) < sum(c < 0 for _, c in terms_of(extent)):
            return with_remainders(rest + factor * _compound("%", numerator, divisor))
    return extent


def divide_exactly(numerator: Extent, divisor: Extent) -> Extent | None:
    """The polynomial quotient, or None if there is a remainder."""
    leading, scale = terms_of(divisor)[0]
    quotient: Extent = 0
    while numerator != 0:
        monomial, coefficient = terms_of(numerator)[0]
        rest = _without(monomial, leading)
        if len(rest) + len(leading) != len(monomial) or coefficient % scale:
            return None
        term = _collect([(rest, coefficient // scale)])
        quotient, numerator = quotient + term, numerator - term * divisor
    return quotient


def render(extent: Extent, name: Callable[[Atom], str]) -> str:
    """The expression as Python, with `name` spelling its atoms."""
    text = ""
    for monomial, coefficient in terms_of(extent):
        factors = [str(abs(coefficient))] * (abs(coefficient) != 1 or not monomial) + [name(a) for a in monomial]
        sign = (" - " if text else "-") if coefficient < 0 else " + " if text else ""
        text += sign + "*".join(factors)
    return text or "0"


def _floor_divide(numerator: Extent, divisor: Extent) -> Extent:
    if isinstance(numerator, int) and isinstance(divisor, int):
        return numerator // divisor
    if divisor == 0:
        return 0  # An index into an empty tensor, which nothing reads.
    whole: Extent = 0
    rest: Extent = 0
    for part in _parts(numerator, by_term=len(terms_of(divisor)) == 1):
        if (quotient := divide_exactly(part, divisor)) is not None:
            whole = whole + quotient
        elif isinstance(part, int) and isinstance(divisor, int):
            whole, rest = whole + part // divisor, rest + part % divisor
        else:
            rest = rest + part
    if rest == 0 or (is_nonnegative(rest) and _is_below(rest, divisor)):
        return whole
    common = math.gcd(*(coefficient for _, coefficient in (*terms_of(rest), *terms_of(divisor))))
    rest, divisor = (_collect((m, c // common) for m, c in terms_of(side)) for side in (rest, divisor))
    (monomial, coefficient), *others = terms_of(rest)
    if not others and coefficient == 1 and len(monomial) == 1 and monomial[0].kind == "//" and is_nonnegative(divisor):
        inner, inner_divisor = monomial[0].operands
        return whole + _floor_divide(inner, inner_divisor * divisor)
    return whole + _compound("//", rest, divisor)


def _parts(extent: Extent, by_term: bool) -> list[Extent]:
    """The summands that may be divisible alone: each term, or all the terms that share their variables."""
    groups: dict[Monomial, list[tuple[Monomial, int]]] = {}
    for monomial, coefficient in terms_of(extent):
        key = monomial if by_term else tuple(atom for atom in monomial if atom.variables)
        groups.setdefault(key, []).append((monomial, coefficient))
    return [_collect(group) for group in groups.values()]


def _is_below(extent: Extent, bound: Extent) -> bool:
    largest = _largest(extent)
    return largest is not None and is_nonnegative(bound - 1 - largest)


def _largest(extent: Extent) -> Extent | None:
    def of_atom(atom: Atom) -> Extent | None:
        if not atom.variables:
            return _single(atom)
        if atom.kind in ("variable", "%"):
            return atom.operands[-1] - 1
        inner = _largest(atom.operands[0]) if atom.kind == "//" else None
        return None if inner is None else inner // atom.operands[1]

    total: Extent = 0
    for monomial, coefficient in terms_of(with_remainders(extent)):
        bounds = [bound for atom in monomial if (bound := of_atom(atom)) is not None]
        varies = any(atom.variables for atom in monomial)
        if len(bounds) < len(monomial) or (varies and (coefficient < 0 or any(atom.signed for atom in monomial))):
            return None
        total = total + product(bounds) * coefficient
    return total


def _compound(kind: str, a: Extent, b: Extent) -> Polynomial:
    text = f"{kind}({a}, {b})" if kind.isalpha() else f"(({a}) {kind} ({b}))"
    signs = is_nonnegative(a), is_nonnegative(b)
    nonnegative = {"max": any(signs), "%": signs[1]}.get(kind, all(signs))
    return _single(Atom(text, kind, (a, b), signed=not nonnegative, variables=variables_of(a) | variables_of(b)))


def _single(atom: Atom) -> Polynomial:
    return Polynomial((((atom,), 1),))


def _sorted(monomial: Monomial) -> Monomial:
    return tuple(sorted(monomial, key=lambda atom: atom.text))


def _without(monomial: Monomial, factors: Monomial) -> Monomial:
    rest = list(monomial)
    for atom in factors:
        if atom in rest:
            rest.remove(atom)
    return tuple(rest)


def _collect(terms: Iterable[tuple[Monomial, int]]) -> Extent:
    sums: Terms = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    kept = [term for term in sums.items() if term[1]]
    if not kept:
        return 0
    if len(kept) == 1:
        return Polynomial((kept[0],)) if kept[0][0] else kept[0][1]
    # By degree and then by name: a monomial order, which long division needs in order to end.
    return Polynomial(tuple(sorted(kept, key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))))
