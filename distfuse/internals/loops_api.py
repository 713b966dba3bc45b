"""The loops that Dynamo is unrolling. It takes a millisecond for each op, so a graph's size is worth knowing early.

Counting ahead is no way to that. Python itself would repeat the code's side effects and miss its graph breaks, and
Dynamo needs a fifth of the time for a loop with no ops at all. So this extrapolates from the turns so far.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, LazyVariableTracker, ListVariable, SymNodeVariable
from torch._dynamo.variables.iter import ZipVariable
from torch._dynamo.variables.lists import DequeVariable, RangeIteratorVariable

_FEWEST_TURNS = 8  # That show a trend.
_TESTS = {"COMPARE_OP": 2, "TO_BOOL": 1}  # With their numbers of operands.


@dataclass
class _Trend:
    """The `gap` between the two sides of a branch's test, over its turns. The test changes only where that is zero."""

    gap: float
    ops_at_first: int
    is_an_order: bool  # As `<` is, and `==` is not.
    turns: int = 0
    stride: float = 0  # NaN unless it has been the same at each turn.

    def follow(self, gap: float) -> None:
        stride = gap - self.gap
        self.stride = stride if not self.turns or math.isclose(stride, self.stride, rel_tol=1e-6) else math.nan
        self.gap, self.turns = gap, self.turns + 1

    def ops_to_come(self, ops: int) -> float | None:
        """Before the test changes. A gap that stands still, as that of a flag, tells nothing."""
        if self.turns < _FEWEST_TURNS or not self.stride or math.isnan(self.stride):
            return None
        left = -self.gap / self.stride
        if left < 0:  # One that widens may be a remainder, which comes back to zero.
            return math.inf if self.is_an_order else None
        return (ops - self.ops_at_first) * max(left - 1, 0) / (self.turns + 1)


class Forecast:
    """Follows one capture."""

    def __init__(self) -> None:
        self._first_seen: dict[int, tuple[Any, int, int]] = {}  # The iterator, its turns left and the ops so far.
        self._trends: dict[Any, dict[int, _Trend]] = {}  # By frame, and by the place of the branch.

    @contextlib.contextmanager
    def following_branches(self) -> Iterator[None]:
        step = InstructionTranslatorBase.step
        compared: list[Any] = []

        def step_and_note(frame: Any) -> bool:
            if (place := frame.instruction_pointer) is None:
                return step(frame)
            code, top = frame.instructions, frame.stack[-2:]
            goes_on = step(frame)  # First, so that Dynamo has looked at the values.
            if code[place].opname in _TESTS:
                compared[:] = top[-_TESTS[code[place].opname] :]
            elif _is_branch(code[place]):
                sides = compared if code[place - 1].opname in _TESTS else top[-1:]
                self._note(frame, place, *map(_number, sides))
            if not goes_on and not hasattr(frame, "generated_items"):
                self._trends.pop(frame, None)
            return goes_on

        with mock.patch.object(InstructionTranslatorBase, "step", step_and_note):
            yield

    def _note(self, frame: Any, place: int, left: float, right: float = 0) -> None:
        if place in (trends := self._trends.setdefault(frame, {})):
            trends[place].follow(left - right)
        else:
            is_an_order = frame.instructions[place - 1].argval in ("<", "<=", ">", ">=")
            trends[place] = _Trend(left - right, len(frame.output.graph.nodes), is_an_order)

    def ops_at_the_end(self, frame: Any, ops: int) -> int:
        """If the loops around this point keep the pace that they have had since they were first asked about."""
        coming, frames = 0, list(_callers(frame))
        variables = {id(x): x for each in frames for x in _on_the_stack(each)}  # A running generator is met twice.
        for iterator in variables.values():
            if (left := _turns_left(iterator)) is not None:
                _, left_then, ops_then = self._first_seen.setdefault(id(iterator), (iterator, left, ops))
                if left < left_then:  # Both the first and the last of these turns may be nearly whole.
                    coming += (ops - ops_then) * left // (left_then - left + 1)
        # Only of a generator that a loop exhausts is it known that it runs to its end.
        frames = [x for x in frames if not hasattr(x, "generated_items")]
        frames += filter(None, map(_generator_frame, variables.values()))
        return ops + max([coming, *(self._in_while_loop(x, *span) for x in frames for span in _while_loops(x))])

    def _in_while_loop(self, frame: Any, start: int, end: int) -> int:
        """The ops to come before the first of its tests changes. Any may alter the pace, and some end the loop."""
        trends, ops = self._trends.get(frame, {}), len(frame.output.graph.nodes)
        branches = [n for n in range(start, end + 1) if _is_branch(frame.instructions[n])]
        exits = [n for n in branches if any(_leaves(frame, way, start, end) for way in _ways(frame, n))]
        coming = {n: trends[n].ops_to_come(ops) if n in trends else None for n in branches}
        if not exits or any(coming[n] is None for n in exits):
            return 0
        soonest = min(x for x in coming.values() if x is not None)
        return 0 if math.isinf(soonest) else int(soonest)


def _is_branch(instruction: Any) -> bool:
    return instruction.opname.startswith("POP_JUMP")


def _number(variable: Any) -> float:
    """A number's value or a list's length, and otherwise NaN. It makes Dynamo guard on nothing."""
    if issubclass(type(variable), LazyVariableTracker):
        variable = variable.unwrap()
    if issubclass(type(variable), LazyVariableTracker):  # Later releases compute with numbers and leave them lazy.
        variable = ConstantVariable.create(variable.peek_value()) if variable.peek_type() in (int, float) else None
    if type(variable) in (ListVariable, DequeVariable):
        return len(variable.items)
    value = variable.value if issubclass(type(variable), ConstantVariable) else None
    if type(variable) is SymNodeVariable:
        value = variable.sym_num.node.hint if hasattr(variable.sym_num, "node") else variable.sym_num
    return value if type(value) in (int, float) and abs(value) < 2**63 else math.nan  # type: ignore[arg-type,return-value]


def _ways(frame: Any, branch: int) -> tuple[int, int]:
    return branch + 1, frame.indexof[frame.instructions[branch].target]


def _leaves(frame: Any, place: int, start: int, end: int) -> bool:
    """Whether the code from here gets out of the loop with no further branch, and no further turn."""
    while start <= place <= end:
        instruction = frame.instructions[place]
        if instruction.opname.startswith("RETURN"):
            return True
        following = frame.indexof[instruction.target] if instruction.target else place + 1
        if _is_branch(instruction) or start <= following <= place:
            return False
        place = following
    return True


def _while_loops(frame: Any) -> list[tuple[int, int]]:
    """The first and the last instruction of each around the present one. None where an exception might end one."""
    code, here = frame.instructions, frame.instruction_pointer or 0
    names = [x.opname for x in code]
    if any(map(_handles_exceptions, _callers(frame))):
        return []
    ends = {frame.indexof[x.target]: n for n, x in enumerate(code) if x.target}
    return [(start, end) for start, end in ends.items() if start < here <= end + 1 and names[start] != "FOR_ITER"]


def _handles_exceptions(frame: Any) -> bool:
    names = [x.opname for x in frame.instructions]
    return names.count("PUSH_EXC_INFO") > names.count("WITH_EXCEPT_START")


def _callers(frame: Any) -> Iterator[Any]:
    while frame is not None:
        yield frame
        frame = getattr(frame, "parent", None)


def _generator_frame(variable: Any) -> Any:
    return getattr(variable, "__dict__", {}).get("inline_tracer")


def _on_the_stack(frame: Any) -> Iterator[Any]:
    """And on the stacks of the generators there. To Dynamo, `enumerate` is one."""
    for variable in () if _may_leave_a_loop(frame) else frame.stack:
        yield variable
        if generator := _generator_frame(variable):
            yield from _on_the_stack(generator)


def _may_leave_a_loop(frame: Any) -> bool:
    """Whether a loop around the present instruction has a `break` or a `return`."""
    code, places = frame.instructions, frame.indexof
    for start, loop in enumerate(code):
        if loop.opname == "FOR_ITER" and start < (frame.instruction_pointer or 0) <= (end := places[loop.target]):
            for step in code[start + 1 : end]:
                if step.opname.startswith("RETURN") or (step.target and not start <= places[step.target] < end):
                    return True
    return False


def _turns_left(iterator: Any) -> int | None:
    # `isinstance` would make Dynamo guard on a value that the code has not looked at yet.
    kind, fields = type(iterator), getattr(iterator, "__dict__", {})
    if issubclass(kind, RangeIteratorVariable):
        return iterator.len if type(iterator.len) is int else None
    if issubclass(kind, ZipVariable):
        parts = [_turns_left(part) for part in fields.get("iterables") or iterator.iterable.items]
        return None if None in parts else min(parts, default=None)  # type: ignore[type-var]
    return len(fields["items"]) - fields["index"] if {"items", "index"} <= fields.keys() else None
