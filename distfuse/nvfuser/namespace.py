"""`fd.ops` and `fd.sched`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from distfuse.nvfuser.definition import Builder
from distfuse.nvfuser.dtypes import DataType
from distfuse.nvfuser.handles import Scalar, Tensor, Vector, append_op, as_tensor, handle
from distfuse.nvfuser.meshes import DeviceMesh, ParallelType, refuse_scheduling
from distfuse.nvfuser.sizes import Misfit
from distfuse.nvfuser.table import ROWS

LEFT_OUT = (
    "scaled_mm",
    "cutlass_nvfp4_grouped_mm",
    "preprocess_grouped_matmul_input_sf",
    "nv_block_quantize",
    "nv_grouped_block_quantize",
)


class Ops:
    """Has a method for each row of the table, besides those below."""

    __slots__ = ("_builder",)

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def shape(self, arg: Tensor) -> Vector:
        if not isinstance(arg, Tensor):
            raise TypeError(f"fd.ops.shape: arg must be a tensor of this fusion, not {type(arg)}")
        return handle(self._builder, as_tensor(self._builder, arg)).shape()

    tensor_sizes = shape

    def at(self, arg: Vector, index: int) -> Scalar:
        if not isinstance(arg, list | tuple):
            raise TypeError(f"fd.ops.at: arg must be a vector, as from fd.ops.shape, not {type(arg)}")
        if not -len(arg) <= index < len(arg):
            raise Misfit(f"fd.ops.at: index must lie in [{-len(arg)}, {len(arg)}), but is {index}")
        return arg[index]

    def sdpfa_fwd(self, *args: Any, **keywords: Any) -> tuple[Tensor, ...]:
        """After q, k and v come (dropout_p, is_causal, scale), or (bias, mask, dropout_p, is_causal, scale)."""
        rest, names = args[3:], ROWS["sdpfa_fwd"].names[3:]
        if len(rest) <= 3 and not any(isinstance(x, Tensor) for x in rest[:2]):
            no_scalars = all(x is None for x in rest[:2])
            if no_scalars and len(rest) == 3 and rest[2] is not None and not keywords.keys() & set(names):
                raise TypeError(
                    "fd.ops.sdpfa_fwd: after two Nones, the third argument is scale in one form of the interface and "
                    "dropout_p in the other: pass it as a keyword"
                )
            if not no_scalars or keywords.keys() & {"bias", "mask"}:
                names = names[2:]
        if len(rest) > len(names) or any(name in keywords for name, x in zip(names, rest) if x is not None):
            raise TypeError(f"fd.ops.sdpfa_fwd takes query, key, value, {', '.join(names)}, each at most once")
        return append_op(self._builder, "sdpfa_fwd", args[:3], dict(zip(names, rest)) | keywords)

    def grouped_mm(self, *args: Any, **keywords: Any) -> Tensor:
        if len(args) + len(keywords) > 3:
            _refuse("grouped_mm with scales")
        return append_op(self._builder, "grouped_mm", args, keywords)

    def __getattr__(self, name: str) -> Any:
        if name in LEFT_OUT or name.startswith("cutlass"):
            return lambda *_args, **_keywords: _refuse(name)
        raise AttributeError(f"fd.ops has no op {name!r}: dir(fd.ops) lists them")


def _refuse(name: str) -> None:
    raise NotImplementedError(
        f"distfuse leaves out the narrow-precision and CUTLASS ops, such as {name}: cast to DataType.BFloat16, and use "
        "matmul, linear or grouped_mm"
    )


def _method(name: str) -> Callable[..., Any]:
    def op(self: Ops, *args: Any, **keywords: Any) -> Any:
        return append_op(self._builder, name, args, keywords)

    def reduction(self: Ops, *args: Any, **keywords: Any) -> Any:
        if len(args) == 2 and isinstance(args[1], DataType):
            return op(self, args[0], dtype=args[1], **keywords)
        return op(self, *args, **keywords)

    method = reduction if name in ("sum", "prod", "max", "min") else op
    method.__name__, method.__doc__ = name, f"{name}({', '.join(ROWS[name].names)})"
    return method


for _name in ROWS.keys() - vars(Ops).keys():
    setattr(Ops, _name, _method(_name))


class Sched:
    """The older form's way to annotate tensors."""

    __slots__ = ("_builder",)

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def _own(self, tensor: Tensor) -> Tensor:
        as_tensor(self._builder, tensor)
        return tensor

    def _create_device_mesh(self, devices: Iterable[int]) -> DeviceMesh:
        return DeviceMesh(devices)

    def _set_device_mesh(self, tensor: Tensor, mesh: DeviceMesh) -> None:
        self._own(tensor).set_device_mesh(mesh)

    def parallelize(self, tensor: Tensor, axis: int, parallel_type: ParallelType) -> None:
        self._own(tensor).axis(axis).parallelize(parallel_type)

    def split(self, arg: Tensor, dim: int, factor: int, inner_split: bool = True) -> None:
        self._own(arg).split(dim, factor, inner_split)

    def set_allocation_as_loop(self, arg: Tensor) -> None:
        self._own(arg).set_allocation_domain()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse_scheduling(f"sched.{name}")
