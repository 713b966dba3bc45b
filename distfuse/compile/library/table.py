"""What defines a library op. Registering one makes it an op of the IR, and `torch.ops.distfuse.<name>` for tracing."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from distfuse.compile import ops
from distfuse.compile.extents import Extent, Shape
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.lowering.table import lowers
from distfuse.compile.tensors import dense_strides

T = TypeVar("T")
Labels = Sequence[Hashable]

TOKEN_MAJOR = (0, 2, 1, 3)  # The memory order of results of rank 4. Any other result is contiguous.


def contiguous(*operands: Value | None, **_options: Any) -> list[Shape | None]:
    return [dense_strides(x.shape) if x else None for x in operands]


@dataclass(frozen=True)
class LibraryOp:
    """Each rule takes the op's own arguments: its operands, with None for an absent one, and then its options."""

    schema: str  # The arguments, as torch spells them.

    # On tensors.
    run: Callable[..., Sequence[Tensor | None]]  # It names the op, and is also told whether `kernels` of ours may run.
    reference: Callable[..., Sequence[Tensor | None]]  # The plain definition, in any dtype and in little memory.

    # On values.
    results: Callable[..., Sequence[TensorType | None]]  # It reads only shapes and dtypes, as it gets fake tensors too.
    check: Callable[..., None] | None = None  # Raises `InvalidGraph` for operands that do not fit.
    layouts: Callable[..., Sequence[Shape | None]] = contiguous  # Each operand's strides, as in `ops.call`.
    flops: Callable[..., Extent] | None = None  # Of its matrix products.
    scratch: Callable[..., Extent] | None = None  # The bytes that it takes for itself. It first gets the usual guess.
    sharding: Callable[..., list[Labels]] | None = None  # As in an einsum: for each operand given, then the results.

    # On tensors, for `DISTFUSE_VERIFY`, by the result's number.
    doubt: Callable[..., Sequence[Tensor]] | None = None  # Errors that rounding may cause beyond the reference's own.
    undefined: Callable[..., Mapping[int, slice]] | None = None  # Rows that may hold anything.
    intended_error: Callable[..., float] | None = None  # From its results and operands, if it approximates on request.

    remembers_operands: bool = False  # It keeps what it derives from a tensor, so must know a view of one as such.

    @property
    def name(self) -> str:
        return self.run.__name__

    def __call__(self, *operands: Value | None, **options: Any) -> list[Value]:
        """Those of the op's results that are present."""
        slots = [operand is not None for operand in operands]
        call = self.build(*filter(None, operands), slots=slots, options=dict(sorted(options.items())))
        return [ops.item(call, index=index) for index, result in enumerate(call.types) if result]

    def build(self, *args: Value, slots: Sequence[bool], options: dict[str, Any], **_derived: Any) -> Value:
        """`slots` tells, for each tensor in the schema, whether it is among `args`."""
        operands = in_slots(args, slots)
        if self.check:
            self.check(*operands, **options)
        results = tuple(self.results(*operands, **options))
        strides = tuple(
            dense_strides(t.shape, TOKEN_MAJOR if len(t.shape) == 4 else None) if t else () for t in results
        )
        layouts = tuple(layout for layout, given in zip(self.layouts(*operands, **options), slots) if given)
        attrs = {"options": options, "slots": tuple(slots), "strides": strides, "operand_strides": layouts}
        return Value(self.name, args, attrs, results)

    def register(self) -> Self:
        """The torch op stands for it while autograd is traced: it leaves out absent results, and never runs."""

        def fake(like: Tensor, *others: Tensor | None, **options: Any) -> list[Tensor]:
            return [_empty(like, result) for result in self.results(like, *others, **options) if result]

        LIBRARY[self.name], ops.OPS[self.name] = self, ops.Op(ops.Kind.LIBRARY, self.build)
        _TORCH_OPS.define(f"{self.name}({self.schema}) -> Tensor[]")
        torch.library.register_fake(f"distfuse::{self.name}", fake, lib=_TORCH_OPS)
        lowers(f"distfuse::{self.name}")(lambda _types, *operands, **options: self(*operands, **options))
        return self


LIBRARY: dict[str, LibraryOp] = {}
_TORCH_OPS = torch.library.Library("distfuse", "DEF")


def _empty(like: Tensor, result: TensorType) -> Tensor:
    shape: Any = result.shape
    if len(shape) == 4:
        return like.new_empty([shape[dim] for dim in TOKEN_MAJOR], dtype=result.dtype).permute(TOKEN_MAJOR)
    return like.new_empty(shape, dtype=result.dtype)


def in_slots(given: Sequence[T], slots: Sequence[bool]) -> list[T | None]:
    remaining = iter(given)
    return [next(remaining) if present else None for present in slots]


def apply_rule(rule: Callable[..., T], value: Value, args: Sequence[Any] | None = None) -> T:
    """One of the rules of a value's op, on the value's own operands or on what stands for them."""
    return rule(*in_slots(value.args if args is None else args, value.attrs["slots"]), **value.attrs["options"])


@contextmanager
def private_autograd() -> Iterator[None]:
    """For a reference: out of sight of the hooks with which a checkpoint counts the saved tensors."""
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
        yield


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def aligned(x: Tensor) -> Tensor:
    return x.clone() if x.data_ptr() % 16 else x
