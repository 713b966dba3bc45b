"""Sizes of memory, as people write them."""

from __future__ import annotations

import re

AUTO = "auto"
_POWERS = "kmgt"


class BudgetError(ValueError):
    """A budget that is no size, or that cannot be met."""

    least = 0  # The bytes that the step needs, in the latter case.


def read_budget(memory: object) -> int | str | None:
    """A number of bytes, `AUTO`, or None for no budget."""
    if memory is None or (isinstance(memory, str) and memory.strip().lower() == AUTO):
        return memory and AUTO  # type: ignore[return-value]
    found = re.fullmatch(r"\s*(\d{1,20}\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", str(memory), re.IGNORECASE)
    if found and isinstance(memory, str | int | float):
        unit = (1024 if found[3] else 1000) ** (1 + _POWERS.index(found[2].lower())) if found[2] else 1
        if (size := int(float(found[1]) * unit)) >= 1024:
            return size
    raise BudgetError(f"memory is {memory!r}: give a size with its unit, such as '24GiB', a number of bytes, or 'auto'")


def spell(size: float) -> str:
    """Rounded up, so that it can be given back as a budget."""
    power = min(max((int(size).bit_length() - 1) // 10, 1), 3)
    return f"{-(-100 * size // 1024**power) / 100:g} {_POWERS[power - 1].upper()}iB"
