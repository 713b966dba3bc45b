"""What is done to each row of some logits, as an expression whose leaves are heads' products and other tensors."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfuse.internals.torch_api import version_of
from distfuse.mesh.chunks import Step

aten = torch.ops.aten
STEPS = {aten.mul.Tensor: "mul", aten.div.Tensor: "div", aten.tanh.default: "tanh", aten._to_copy.default: "to"}


class Move(NamedTuple):
    """Picks or rearranges the rows of a tensor, however wide they are."""

    op: Callable[..., Tensor]
    arguments: tuple[Any, ...] = ()

    def __call__(self, x: Tensor) -> Tensor:
        return self.op(x, *self.arguments)


def reshape_rows(x: Tensor, *shape: int) -> Tensor:
    return x.reshape(*shape, x.shape[-1])


def pick_rows(x: Tensor, *, numbers: Tensor) -> Tensor:
    return x.flatten(0, -2).index_select(0, numbers.flatten()).view(*numbers.shape, x.shape[-1])


def blank_rows(x: Tensor, *, mask: Tensor) -> Tensor:
    return x.masked_fill(mask, 0)


class Term(NamedTuple):
    """The product of a head's `call`, of its hidden states after `moves`."""

    call: Any
    moves: tuple[Move, ...] = ()

    def then(self, move: Move) -> Term:
        return Term(self.call, (*self.moves, move))

    def has_blanks(self) -> bool:
        return any(getattr(move.op, "func", None) is blank_rows for move in self.moves)

    def flattened(self) -> Term:
        """In one form for the same rows in the same order, so that they are multiplied once."""
        moves = list(self.moves)
        while moves and moves[-1].op is reshape_rows:
            moves.pop()
        return Term(self.call, (*moves, Move(reshape_rows, (-1,))))


@dataclass(frozen=True)
class Logits:
    """The sum of the terms."""

    terms: tuple[Term, ...]
    depth = 0

    def then(self, move: Move) -> Logits:
        return Logits(tuple(term.then(move) for term in self.terms))


@dataclass(frozen=True, eq=False)
class Operand:
    """A `copy` of an ordinary tensor, and the `tensor` if it needs a gradient. Without `moves`, all rows share it."""

    tensor: Tensor | None
    copy: Tensor
    version: int
    moves: tuple[Move, ...] = ()
    depth = 0

    @staticmethod
    def of(tensor: Tensor, rows: Sequence[int]) -> Operand:
        shared = tensor.shape[:-1].numel() == 1
        moves = () if shared else (Move(_spread, tuple(rows)),)
        return Operand(tensor if tensor.requires_grad else None, tensor.detach().clone(), version_of(tensor), moves)

    def has_other_history(self) -> bool:
        return self.tensor is not None and version_of(self.tensor) != self.version

    def then(self, move: Move) -> Operand:
        return replace(self, moves=(*self.moves, move)) if self.moves else self

    def arranged(self, x: Tensor) -> Tensor:
        """`x`, which stands for the tensor, as a matrix with all the rows, or with the one that they share."""
        for move in self.moves:
            x = move(x)
        return reshape_rows(x, -1) if x.dim() else x


def _spread(x: Tensor, *rows: int) -> Tensor:
    return x.expand(*rows, x.shape[-1])


@dataclass(frozen=True, eq=False)
class Applied:
    """`op` on matrices of rows. Its `arguments` are formulas, numbers that may change, and `Fixed` ones."""

    op: Callable[..., Any]
    arguments: tuple[Any, ...]
    options: dict[str, Any] = field(default_factory=dict)
    depth: int = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "depth", 1 + max(getattr(x, "depth", 0) for x in self.arguments))


@dataclass(frozen=True)
class Fixed:
    value: Hashable


Formula = Logits | Operand | Applied


def detached(formula: Formula) -> Formula:
    return formula if getattr(formula, "op", None) is aten.detach.default else Applied(aten.detach.default, (formula,))


def moved(formula: Any, move: Move) -> Any:
    """The formula of the rows after the move, which its leaves make."""
    new: dict[Any, Any] = {}
    for part in parts_of(formula):
        if isinstance(part, Applied):
            arguments = tuple(new[x] if isinstance(x, Formula) else x for x in part.arguments)
            new[part] = Applied(part.op, arguments, part.options)
        else:
            new[part] = part.then(move)
    return new[formula]


def parts_of(formula: Formula, with_gradients: bool = False) -> list[Formula]:
    """Each once, and after its arguments. `with_gradients` leaves out those that only a detached part reads."""
    found: dict[Formula, None] = {}

    def visit(part: Any) -> None:
        if isinstance(part, Formula) and part not in found:
            if isinstance(part, Applied) and not (with_gradients and part.op is aten.detach.default):
                for argument in part.arguments:
                    visit(argument)
            found[part] = None

    visit(formula)
    return list(found)


def as_steps(formula: Formula) -> tuple[Logits, list[Step]] | None:
    """If all that is done to one head's logits is to cast and scale them, and to take their tanh."""
    steps: list[Step] = []
    while isinstance(formula, Applied):
        source, *numbers = formula.arguments
        if formula.op is not aten.detach.default:
            if formula.op not in STEPS or not all(type(x) in (int, float) for x in numbers):
                return None
            steps.insert(0, (STEPS[formula.op], *numbers, *formula.options.values()))
        formula = source
    return (formula, steps) if isinstance(formula, Logits) else None


def is_stack(formula: Any) -> bool:
    op = getattr(formula, "op", None)
    return is_stack(formula.arguments[0]) if op is aten.detach.default else op is torch.stack


def calls_in(formula: Formula) -> list[Any]:
    return list(dict.fromkeys(term.call for x in parts_of(formula) if isinstance(x, Logits) for term in x.terms))


# Where a step's argument comes from: a list of `Program.run`, and the place in it; or `_FIXED`, and the argument.
_LOGITS, _OPERANDS, _SHARED, _RESULTS, _FIXED = range(5)


@dataclass(frozen=True)
class Program:
    """A formula without its leaves: equal for all that differ only in their tensors and numbers."""

    steps: tuple[tuple[Callable[..., Any], tuple[tuple[int, Any], ...], tuple[tuple[str, Any], ...]], ...]

    def function(self) -> Callable[[list[Tensor], list[Tensor], list[Any]], Sequence[Tensor]]:
        steps = self.steps

        def on_rows(logits: list[Tensor], operands: list[Tensor], shared: list[Any]) -> Sequence[Tensor]:
            results: list[Any] = []
            lists = (logits, operands, shared, results)
            for op, arguments, options in steps:
                results.append(op(*[x if kind == _FIXED else lists[kind][x] for kind, x in arguments], **dict(options)))
            return (results[-1],) if isinstance(results[-1], Tensor) else tuple(results[-1])

        return on_rows


def program_of(formula: Applied) -> tuple[Program, list[Logits], list[Operand], list[Any]]:
    """And what it takes: logits, operands with rows, and the operands and numbers that all rows share."""
    lists: tuple[list[Any], ...] = [], [], [], []
    places: dict[Any, tuple[int, Any]] = {}

    def place(kind: int, thing: Any) -> tuple[int, int]:
        if kind not in (_LOGITS, _RESULTS) or thing not in lists[kind]:
            lists[kind].append(thing)
            return kind, len(lists[kind]) - 1
        return kind, lists[kind].index(thing)

    def arguments_of(part: Applied) -> Iterator[tuple[int, Any]]:
        for x in part.arguments:
            yield places[x] if isinstance(x, Formula) else (_FIXED, x.value) if type(x) is Fixed else place(_SHARED, x)

    for part in parts_of(formula):
        if isinstance(part, Applied):
            places[part] = place(_RESULTS, (part.op, tuple(arguments_of(part)), tuple(part.options.items())))
        elif isinstance(part, Operand):
            places[part] = place(_OPERANDS if part.moves else _SHARED, part)
        else:
            places[part] = place(_LOGITS, flattened(part))
    return Program(tuple(lists[_RESULTS])), lists[_LOGITS], lists[_OPERANDS], lists[_SHARED]


def flattened(logits: Logits) -> Logits:
    return Logits(tuple(term.flattened() for term in logits.terms))
