"""The loops that Dynamo is unrolling. It takes a millisecond for each op, so a graph's size is worth knowing early."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch._dynamo.variables.iter import ZipVariable
from torch._dynamo.variables.lists import RangeIteratorVariable


class Forecast:
    """Follows one capture."""

    def __init__(self) -> None:
        self._first_seen: dict[int, tuple[Any, int, int]] = {}  # The iterator, its turns left and the ops so far.

    def ops_at_the_end(self, frame: Any, ops: int) -> int:
        """If the `for` loops around this point keep the pace that they have had since they were first asked about."""
        coming = 0
        for iterator in {id(x): x for x in _iterators(frame)}.values():  # A running generator is met twice.
            if (left := _turns_left(iterator)) is not None:
                _, left_then, ops_then = self._first_seen.setdefault(id(iterator), (iterator, left, ops))
                if left < left_then:  # Both the first and the last of these turns may be nearly whole.
                    coming += (ops - ops_then) * left // (left_then - left + 1)
        return ops + coming


def _iterators(frame: Any) -> Iterator[Any]:
    while frame is not None:
        yield from _on_the_stack(frame)
        frame = getattr(frame, "parent", None)


def _on_the_stack(frame: Any) -> Iterator[Any]:
    """And on the stacks of the generators there. To Dynamo, `enumerate` is one."""
    for variable in () if _may_leave_a_loop(frame) else frame.stack:
        yield variable
        if generator := getattr(variable, "__dict__", {}).get("inline_tracer"):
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
