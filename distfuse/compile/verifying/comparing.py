"""What counts as off, and how that is reported."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from distfuse.compile.ir import FP8, Origin

# Of an element's size plus the tensor's typical one: a few roundings, or for float32 a long sum in another order.
TOLERANCE = {FP8: 2**-3, torch.bfloat16: 2**-6, torch.float16: 2**-9, torch.float32: 2**-15, torch.float64: 2**-36}
SLACK = 8  # How many times torch's own error a result may have on top, which is what counts where terms cancel.


def off(
    got: Tensor, usual: Tensor, exact: Tensor, tolerance: float, by_rows: bool = False, doubt: Tensor | float = 0
) -> Tensor:
    """Which elements are too far from `exact`. `usual` is the same computation by torch in a lower precision.

    With `by_rows`, what is typical of an element's row counts too: a row of a product is as exact as its terms.
    `doubt` is an error that torch's own need not show.
    """
    if got.dtype == FP8:  # torch has no arithmetic on it.
        got, usual = got.bfloat16(), usual.to(FP8)
    usual = usual.to(got.dtype)
    agrees = (got == usual) | (got == exact.to(got.dtype))
    if not got.is_floating_point():
        return ~agrees

    def with_typical(x: Tensor) -> Tensor:
        x = x.abs().nan_to_num_(0, 0, 0)
        return x.add_(x.mean() + x.mean(-1, keepdim=True) if by_rows else x.mean())

    allowed = with_typical(exact).mul_(tolerance).add_(with_typical(usual - exact).add_(doubt), alpha=SLACK)
    near = (got - exact).abs_() <= allowed.add_(torch.finfo(got.dtype).tiny)
    return ~(agrees | near | (got.isnan() & (usual.isnan() | exact.isnan())))


def fault(
    what: str, result: str, got: Tensor, exact: Tensor, wrong: Tensor, cure: str, origins: Iterable[Origin | None]
) -> ArithmeticError:
    first = tuple(wrong.nonzero()[0].tolist())
    head = (
        f"DISTFUSE_VERIFY: {what} is off in {int(wrong.sum())} of {wrong.numel()} elements of {result}. At "
        f"{list(first)} it gave {got[first].item()}, and the reference {exact[first].item()}. This is a fault in "
        f"distfuse, and {cure} avoids it. The lines that it came from, the likeliest first:"
    )
    return ArithmeticError("\n  ".join([head, *dict.fromkeys(str(x) for x in origins if x and x.file)]))


def warn_unchecked(what: str, reason: str) -> None:
    warnings.warn(f"DISTFUSE_VERIFY did not check {what}, as {reason}", RuntimeWarning, stacklevel=2)


@contextmanager
def if_memory_allows(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        warn_unchecked(what, "float64 needs more memory than is free: verify on a smaller batch")
