"""The values that users hold while they define a fusion, and the ops that they append to it."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from distfuse.nvfuser import rules  # noqa: F401  Importing it fills the table.
from distfuse.nvfuser.definition import Builder, Ref
from distfuse.nvfuser.dtypes import DataType, as_dtype
from distfuse.nvfuser.meshes import DeviceMesh, ParallelType, loops_of, refuse_scheduling
from distfuse.nvfuser.sizes import Misfit
from distfuse.nvfuser.table import REQUIRED, ROWS


class Val:
    __slots__ = ("_builder", "_ref", "_truth")

    def __init__(self, builder: Builder, ref: Ref) -> None:
        self._builder, self._ref = builder, ref
        self._truth: bool | None = True  # What `if value:` finds, or None where that would be a guess.

    def dtype(self) -> DataType:
        return DataType(self._ref.dtype)

    def is_tensor(self) -> bool:
        return self._ref.rank is not None

    def is_symbolic(self) -> bool:
        op, args, _ = self._builder.steps[self._ref.step]
        return op != "define_scalar" or args[0] is None

    def _compared(self, name: str, other: object, same: bool) -> Any:
        """Appends the op, and still answers `value in values`."""
        truth = (isinstance(other, Val) and other._ref is self._ref) == same
        if not self._builder.open or not isinstance(other, Val | numbers.Number):
            return truth
        result = append_op(self._builder, name, (self, other), {})
        result._truth = truth
        return result

    def __eq__(self, other: object) -> Any:
        return self._compared("eq", other, True)

    def __ne__(self, other: object) -> Any:
        return self._compared("ne", other, False)

    def __bool__(self) -> bool:
        if self._truth is None:
            raise TypeError(
                f"{self._ref} is known only when the fusion runs, so Python's if, and, or, min and max cannot use it: "
                "use fd.ops.where, &, |, fd.ops.minimum and fd.ops.maximum"
            )
        return self._truth

    def __hash__(self) -> int:
        return id(self._ref)

    def __repr__(self) -> str:
        rank = "" if self._ref.rank is None else f", ndim={self._ref.rank}"
        return f"{type(self).__name__}({self._ref}{rank}, dtype={self.dtype()!r})"


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: append_op(operands[0]._builder, name, operands[::-1] if reflected else operands, {})


def _inequality(name: str) -> Callable[[Val, Any], Val]:
    def compare(a: Val, b: Any) -> Val:
        result = append_op(a._builder, name, (a, b), {})
        result._truth = None
        return result

    return compare


_BINARY = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "mod": "fmod"}
_BINARY |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_BINARY |= {name: name for name in ("add", "sub", "mul", "truediv", "pow", "matmul")}
for _symbol, _name in _BINARY.items():
    setattr(Val, f"__{_symbol}__", _operator(_name))
    setattr(Val, f"__r{_symbol}__", _operator(_name, reflected=True))
for _symbol, _name in {"neg": "neg", "abs": "abs", "invert": "bitwise_not"}.items():
    setattr(Val, f"__{_symbol}__", _operator(_name))
for _name in ("lt", "le", "gt", "ge"):
    setattr(Val, f"__{_name}__", _inequality(_name))


class Scalar(Val):
    __slots__ = ()


class Vector(list[Scalar]):
    @property
    def size(self) -> int:
        return len(self)


class Tensor(Val):
    __slots__ = ()

    @property
    def ndim(self) -> int:
        return self._ref.rank

    def size(self, dim: int) -> Scalar:
        return append_op(self._builder, "size", (self, dim), {})

    def shape(self) -> Vector:
        return Vector(map(self.size, range(self.ndim)))

    def _annotate(self, method: str, *args: Any) -> None:
        builder = self._builder
        annotation = (self._ref, method, args)
        loops_of(self._ref, builder.steps, [*builder.annotations, annotation])
        builder.annotations.append(annotation)
        builder.compiled = None

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        """The tensor is whole on every rank of the mesh, but for the axes that are parallelized."""
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"mesh must be a distfuse.multidevice.DeviceMesh, not {type(mesh).__name__}")
        self._annotate("set_device_mesh", mesh)

    def split(self, axis: int, factor: int, inner_split: bool = True) -> None:
        """Makes two axes of one, for sharding. The tensor's shape stays as it is."""
        self._annotate("split", operator.index(axis), operator.index(factor), bool(inner_split))

    def outer_split(self, axis: int, factor: int) -> None:
        self.split(axis, factor, inner_split=False)

    def inner_split(self, axis: int, factor: int) -> None:
        self.split(axis, factor)

    def axis(self, index: int) -> Axis:
        return Axis(self, operator.index(index))

    def get_loop_domain(self) -> list[Axis]:
        builder = self._builder
        return list(map(self.axis, range(len(loops_of(self._ref, builder.steps, builder.annotations).axes))))

    def set_allocation_domain(self, *_domain: Any, **_contiguity: Any) -> None:
        """Each rank always holds just its own part."""

    def __getattr__(self, name: str) -> Any:
        if name in ("merge", "reorder", "rfactor", "cache_after", "cache_before", "set_memory_type", "inline_at"):
            refuse_scheduling(name)
        raise AttributeError(f"a fusion's Tensor has no attribute {name!r}: ops are in fd.ops")


class Axis:
    def __init__(self, tensor: Tensor, index: int) -> None:
        self._tensor, self._index = tensor, index

    def parallelize(self, parallel_type: ParallelType) -> None:
        if not isinstance(parallel_type, ParallelType):
            raise TypeError(f"parallelize takes a ParallelType, not {parallel_type!r}")
        self._tensor._annotate("parallelize", self._index, parallel_type)


def handle(builder: Builder, ref: Ref) -> Any:
    return (Scalar if ref.rank is None else Tensor)(builder, ref)


# Each converter gives an argument as a step holds it, or raises a TypeError that says what it expected.


def wrong_kind(where: str, expected: TypeError, value: Any) -> TypeError:
    came = type(value) if isinstance(value, torch.Tensor) else f"{value!r:.200}"
    return TypeError(f"{where} must be {expected}, not {came}")


def own(builder: Builder, value: Val) -> Ref:
    if value._builder is not builder:
        raise Misfit(f"{value!r} belongs to another FusionDefinition: define it in this one")
    return value._ref


def as_tensor(builder: Builder, value: Any) -> Ref:
    if not isinstance(value, Tensor):
        raise TypeError("a tensor of this fusion, as from fd.define_tensor or fd.from_pytorch")
    return own(builder, value)


def as_number(value: Any) -> Any:
    if type(value) in (bool, float, complex):
        return value
    if type(value) is int or isinstance(value, numbers.Integral):
        if not -(2**63) <= int(value) < 2**63:
            raise TypeError("a float, or an integer that fits in 64 bits")
        return int(value)
    for kind, python in ((numbers.Real, float), (numbers.Complex, complex)):
        if isinstance(value, kind):
            return python(value)  # type: ignore[arg-type, call-overload]
    raise TypeError("a number")


def as_scalar(builder: Builder, value: Any) -> Any:
    if isinstance(value, Scalar):
        return own(builder, value)
    if not isinstance(value, numbers.Number):
        raise TypeError("a number, or a scalar of this fusion")
    return as_number(value)


def _operand(builder: Builder, value: Any) -> Any:
    if isinstance(value, Val):
        return own(builder, value)
    if not isinstance(value, numbers.Number):
        raise TypeError("a number, or a tensor or scalar of this fusion")
    return as_number(value)


def as_int(_builder: Builder, value: Any) -> int:
    if type(value) is not int and not isinstance(value, numbers.Integral):
        raise TypeError("an integer")
    return value if type(value) is bool else int(value)


def _flag(_builder: Builder, value: Any) -> bool:
    if not isinstance(value, int | numbers.Integral):
        raise TypeError("a bool")
    return bool(value)


def _dims(builder: Builder, dims: Any) -> tuple[int, ...] | None:
    return None if dims is None else as_ints(builder, [dims] if isinstance(dims, int | numbers.Integral) else dims)


def _several(convert: Callable[[Builder, Any], Any], what: str) -> Callable[[Builder, Any], tuple[Any, ...]]:
    def convert_all(builder: Builder, values: Any) -> tuple[Any, ...]:
        try:
            if isinstance(values, list | tuple | range):
                return tuple([convert(builder, value) for value in values])
        except TypeError:
            pass
        raise TypeError(f"a list of {what}")

    return convert_all


as_ints = _several(as_int, "integers")
_CONVERTERS: dict[str, Callable[[Builder, Any], Any]] = {
    "Value": as_tensor,
    "Scalar": as_scalar,
    "Operand": _operand,
    "Vector": _several(as_scalar, "integers or scalars of this fusion"),
    "Sequence[Value]": _several(as_tensor, "tensors of this fusion"),
    "Ints": as_ints,
    "Dims": _dims,
    "int": as_int,
    "bool": _flag,
    "torch.dtype": lambda _, dtype: as_dtype(dtype),
}
_TAKING_TENSORS = (as_tensor, _operand)
_PLANS = {
    name: [(_CONVERTERS[kind.removesuffix(" | None")], kind.endswith(" | None")) for kind in row.kinds]
    for name, row in ROWS.items()
}
# Other names that the two forms of the interface have, or had, for a parameter.
_SYNONYMS = {
    "dims": ("dim", "axes", "axis"),
    "arg": ("arg1", "input"),
    "arg1": ("lhs", "condition", "input"),
    "arg2": ("rhs", "weight"),
    "bias": ("arg3",),
    "index": ("indices",),
    "new_shape": ("shape",),
    "shape": ("size", "output_shape"),
    "fill_value": ("arg",),
    "min_val": ("arg2", "min"),
    "max_val": ("arg3", "max"),
}


def _bound(name: str, args: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
    row, bound = ROWS[name], list(args)
    for parameter, default in zip(row.names[len(args) :], row.defaults[len(args) :]):
        if parameter not in keywords and keywords:
            parameter = next((x for x in _SYNONYMS.get(parameter, ()) if x in keywords), parameter)
        bound.append(keywords.pop(parameter, default))
    missing = [parameter for parameter, value in zip(row.names, bound) if value is REQUIRED]
    if keywords or missing or len(args) > len(row.names):
        problem = f"lacks {', '.join(missing)}" if missing else f"got {len(args)} arguments"
        problem = f"got {', '.join(keywords)}, unknown or given twice" if keywords else problem
        raise TypeError(f"fd.ops.{name}({', '.join(row.names)}) {problem}")
    return bound


def append_op(builder: Builder, name: str, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
    row = ROWS[name]
    converted: list[Any] = []
    if keywords or len(args) != len(row.names):
        args = _bound(name, args, keywords)
    for parameter, (convert, optional), value in zip(row.names, _PLANS[name], args):
        if type(value) is Tensor and convert in _TAKING_TENSORS and value._builder is builder:
            converted.append(value._ref)  # The usual case, without its calls: definitions are made at every step.
            continue
        try:
            converted.append(None if optional and value is None else convert(builder, value))
        except TypeError as error:
            raise wrong_kind(f"fd.ops.{name}: {parameter}", error, value) from None
        except Misfit as error:
            raise Misfit(f"fd.ops.{name}: {parameter}: {error}") from None
    try:
        typed = row.typed(*converted)
    except ValueError as error:
        raise Misfit(f"fd.ops.{name}: {error}") from None
    if isinstance(typed, list):
        return tuple(handle(builder, ref) for ref in builder.add(name, tuple(converted), *typed))
    return handle(builder, builder.add(name, tuple(converted), typed)[0])
