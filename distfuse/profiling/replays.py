"""Tells which step of its plans each kernel of a replayed CUDA graph belongs to, from their names and order."""

from __future__ import annotations

import re
from collections.abc import Sequence

from distfuse.profiling.files import Subject

LAUNCHER = -1
_ZEROING = re.compile(r"multi_tensor_apply|FillFunctor")
_BEFORE_A_KERNEL = re.compile(r"memset", re.IGNORECASE)
_AFTER_A_KERNEL = re.compile(r"splitKreduce", re.IGNORECASE)


def steps_of_plans(names: Sequence[str], steps: Sequence[Subject]) -> Sequence[int | None]:
    """As `steps_of_kernels`, for the steps of several plans in a row. Each plan's launcher may zero its sums."""
    own = steps_of_kernels([name for name in names if "multi_tensor_apply" not in name], steps)
    if all(step is None for step in own):
        return [None] * len(names)
    return [LAUNCHER if "multi_tensor_apply" in name else own.pop(0) for name in names]


def steps_of_kernels(names: Sequence[str], steps: Sequence[Subject]) -> list[int | None]:
    """A step's number for each kernel, or `LAUNCHER`, or None where that would be a guess.

    A fusion is one kernel of a known name. What lies between two of them is shared among the calls between them.
    """
    fusions = [n for n, step in enumerate(steps) if step.kind == "fusion"]
    generated = {steps[n].name for n in fusions}
    places = [place for place, name in enumerate(names) if name in generated]
    if [names[place] for place in places] != [steps[n].name for n in fusions]:
        return [None] * len(names)
    # Before the first step, the launcher copies and zeroes.
    found: list[int | None] = [LAUNCHER] * (places[0] if fusions[:1] == [0] else 0)
    while len(found) < len(names) and _ZEROING.search(names[len(found)]):
        found.append(LAUNCHER)
    first = 0
    for place, fusion in zip([*places, len(names)], [*fusions, len(steps)]):
        calls = [n for n in range(first, fusion) if steps[n].name != "pack"]  # A pack launches nothing.
        found += [*_share(names[len(found) : place], calls, steps), fusion]
        first = fusion + 1
    return found[:-1]


def _share(names: Sequence[str], calls: list[int], steps: Sequence[Subject]) -> Sequence[int | None]:
    """A matmul is one kernel with its helpers. Any other call may be any number of them."""
    if len(calls) == 1:
        return calls * len(names)
    units: list[int] = []  # How many events each kernel and its helpers are.
    for place, name in enumerate(names):
        if place and (_AFTER_A_KERNEL.search(name) or _BEFORE_A_KERNEL.search(names[place - 1])):
            units[-1] += 1
        else:
            units.append(1)
    others = [place for place, n in enumerate(calls) if steps[n].name != "matmul"]
    owners: Sequence[int | None] = calls
    if others:
        before, between, after = calls[: others[0]], calls[others[0] : others[-1] + 1], calls[others[-1] + 1 :]
        rest = len(units) - len(before) - len(after)
        owners = [*before, *[between[0] if len(between) == 1 else None] * rest, *after]
    if len(owners) != len(units):
        return [None] * len(names)
    return [owner for owner, length in zip(owners, units) for _ in range(length)]
