"""nvFuser's description of a layout: each dimension's place in memory, and contiguity listed in memory order."""

from collections.abc import Sequence


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """Whether each dimension lies right around the next real one. None marks a size of 1 or a stride of 0."""
    if len(sizes) != len(strides):
        raise ValueError(f"sizes {list(sizes)} and strides {list(strides)} must have the same length")
    flags: list[bool | None] = []
    span = 1
    for size, stride in zip(reversed(sizes), reversed(strides)):
        if size == 1 or stride == 0:
            flags.append(None)
        else:
            flags.append(stride == span)
            span = size * stride
    return flags[::-1]


def compute_tensor_descriptor(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[bool | None], list[int]]:
    """The `contiguity` and `stride_order` that `define_tensor` takes."""
    if len(sizes) != len(strides):
        raise ValueError(f"sizes {list(sizes)} and strides {list(strides)} must have the same length")
    ranked = iter(sorted((dim for dim, stride in enumerate(strides) if stride), key=lambda dim: -strides[dim]))
    order = [next(ranked) if stride else dim for dim, stride in enumerate(strides)]
    contiguity = compute_contiguity([sizes[dim] for dim in order], [strides[dim] for dim in order])
    return contiguity, [len(order) - 1 - order.index(dim) for dim in range(len(order))]


def memory_order(stride_order: Sequence[int], rank: int) -> tuple[int, ...]:
    """The dimensions from the outermost to the innermost. In `stride_order`, the innermost one is marked 0."""
    places = [place + rank if place < 0 else place for place in stride_order]
    if sorted(places) != list(range(rank)):
        raise ValueError(f"stride_order must be a permutation of {rank} dimensions, not {list(stride_order)}")
    return tuple(sorted(range(rank), key=lambda dim: -places[dim]))
