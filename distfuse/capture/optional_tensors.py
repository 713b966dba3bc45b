"""Tensor arguments that come and go, such as a mask.

Dynamo takes the sizes of a tensor that it has not seen change as fixed, and with them all sizes that must be equal. So
a mask that first comes after the batch size and the length have changed would cost a graph for each of those again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Size, Tensor


class OptionalTensors:
    """Follows the captures of one function."""

    def __init__(self) -> None:
        self._regulars: dict[str, Size] | None = None
        self._varied = False

    def among(self, arguments: Mapping[str, Any], everything: bool = False) -> list[str]:
        """Dynamo's names for those that were not in every capture, once the sizes of one that was have changed."""
        shapes = dict(_shapes("L", dict(arguments)))
        earlier = shapes if self._regulars is None else self._regulars
        self._regulars = {name: shape for name, shape in earlier.items() if name in shapes}
        self._varied |= any(shapes[name] != shape for name, shape in self._regulars.items())
        return [name for name in shapes if everything or (self._varied and name not in self._regulars)]


def _shapes(name: str, thing: Any, depth: int = 3) -> Iterator[tuple[str, Size]]:
    if type(thing) is Tensor and not thing.is_nested:
        yield name, thing.shape
    elif depth and type(thing) in (tuple, list, dict):
        for key, part in thing.items() if type(thing) is dict else enumerate(thing):
            if type(key) is int or (type(key) is str and key.isidentifier()):
                yield from _shapes(f"{name}[{key!r}]", part, depth - 1)
