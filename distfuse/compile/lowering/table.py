"""Which aten ops become IR ops, and which are planned calls to a library. Any other is a fallback to torch."""

from collections.abc import Callable
from typing import Any, TypeVar

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

# A lowering gets the result's type (a list for several results) and the op's arguments, with values for tensors and
# extents for sizes. It may return a wider dtype or another shape of the same elements, or NotImplemented.
LOWERINGS: dict[str, Lowering] = {}

LIBRARY_CALLS = frozenset(
    [
        *("sort", "topk", "kthvalue", "cumsum", "cumprod", "logcumsumexp", "searchsorted", "histc", "bincount"),
        *("convolution", "convolution_backward", "avg_pool2d", "avg_pool2d_backward"),
        *("_grouped_mm", "_int_mm", "_scaled_mm"),
        *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
        *("normal", "normal_functional", "uniform", "bernoulli", "multinomial"),
        *("_to_copy", "_assert_async", "index_put", "embedding_dense_backward", "view_as_real", "view_as_complex"),
    ]
)


def lowers(*names: str) -> Callable[[F], F]:
    """Register for every overload of "add", or for just "add.Tensor". A name outside aten has "prims::" before it."""

    def register(lowering: F) -> F:
        LOWERINGS.update({name if "::" in name else f"aten::{name}": lowering for name in names})
        return lowering

    return register


def lowering_for(name: str) -> Lowering | None:
    """`name` is as in "aten::add.Tensor"; the default overload is "aten::sum.default"."""
    return LOWERINGS.get(name) or LOWERINGS.get(name.partition(".")[0])


def is_collective(name: str) -> bool:
    return name.startswith(("_c10d_functional::", "_c10d_functional_autograd::", "_dtensor::", "distfuse_collective::"))


def is_library_call(name: str) -> bool:
    namespace, _, op = name.partition(".")[0].partition("::")
    return is_collective(name) or (
        namespace == "aten" and (op in LIBRARY_CALLS or op.startswith("_scaled_dot_product"))
    )
