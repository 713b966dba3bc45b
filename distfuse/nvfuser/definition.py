"""A definition as plain data: a list of steps, which is also its key in the cache."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from distfuse.nvfuser.dtypes import PYTHON_DTYPES

# A value's rank, None for a scalar, and its dtype.
Typed = tuple[int | None, torch.dtype]


class Ref:
    """One result of a step. It belongs to one builder, and never changes."""

    __slots__ = ("dtype", "name", "rank", "step")

    def __init__(self, name: str, rank: Any, dtype: torch.dtype, step: int) -> None:
        self.name, self.rank, self.dtype, self.step = name, rank, dtype, step

    def __repr__(self) -> str:
        return self.name


# An op's name, all its arguments by position (refs, numbers, dtypes, None, and tuples of those), and its results.
Step = tuple[str, tuple[Any, ...], tuple[Ref, ...]]


class Output(NamedTuple):
    value: Ref
    alias_input: Ref | None
    stride_order: tuple[int, ...] | None


# A tensor, the name of one of its sharding methods, and that method's arguments.
Annotation = tuple[Ref, str, tuple[Any, ...]]


@dataclass(frozen=True)
class Definition:
    key: str
    steps: tuple[Step, ...] = field(compare=False)
    inputs: tuple[Ref, ...] = field(compare=False)
    outputs: tuple[Output, ...] = field(compare=False)
    annotations: tuple[Annotation, ...] = field(compare=False)


class Builder:
    """One `FusionDefinition`'s own steps. `compiled` is dropped whenever they change."""

    __slots__ = ("annotations", "compiled", "counts", "inputs", "open", "outputs", "steps")

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.inputs: list[Ref] = []
        self.outputs: list[Output] = []
        self.annotations: list[Annotation] = []
        self.counts = {"c": 0, "tv": 0}
        self.open = False
        self.compiled: Any = None

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {name: getattr(self, name) for name in self.__slots__} | {"compiled": None}

    def require_open(self, what: str) -> None:
        if not self.open:
            raise RuntimeError(f"{what} must be called inside `with FusionDefinition() as fd:`, or in definition()")
        self.compiled = None

    def add(self, op: str, args: tuple[Any, ...], *results: Typed) -> tuple[Ref, ...]:
        if not self.open or self.compiled:
            self.require_open(op)
        refs: tuple[Ref, ...] = ()
        counts, step = self.counts, len(self.steps)
        for rank, dtype in results:
            prefix = "c" if rank is None else "tv"
            refs += (Ref(f"{prefix}{counts[prefix]}", rank, dtype, step),)
            counts[prefix] += 1
        self.steps.append((op, args, refs))
        return refs

    def frozen(self) -> Definition:
        # As text, 1, 1.0 and True differ, and NaN equals itself.
        key = repr(([step[:2] for step in self.steps], self.outputs, self.annotations))
        return Definition(key, tuple(self.steps), tuple(self.inputs), tuple(self.outputs), tuple(self.annotations))


def dtype_of(operand: Ref | complex) -> torch.dtype:
    return operand.dtype if isinstance(operand, Ref) else PYTHON_DTYPES[type(operand)]


def rank_of(operand: Ref | complex) -> int | None:
    return operand.rank if isinstance(operand, Ref) else None
