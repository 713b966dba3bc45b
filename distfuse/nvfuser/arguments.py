"""The arguments of one `execute`: checked against the definition, and turned into the IR's inputs."""

from __future__ import annotations

import numbers
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distfuse.compile import ops
from distfuse.compile.extents import Extent, Shape, hint
from distfuse.compile.ir import TensorType, Value
from distfuse.compile.tensors import dense_strides
from distfuse.nvfuser.definition import Definition
from distfuse.nvfuser.dtypes import DataType, category
from distfuse.nvfuser.meshes import Loops
from distfuse.nvfuser.sizes import Misfit, Sizes

_NUMBERS = (bool, numbers.Integral, numbers.Real, numbers.Complex)


def flattened(inputs: Any) -> list[Any]:
    """A vector's elements may come in a list of their own."""
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"execute takes a list of inputs, not a {type(inputs).__name__}")
    return [x for given in inputs for x in (given if isinstance(given, list | tuple) else [given])]


def checked(
    definition: Definition, inputs: Sequence[Any], device: torch.device | None
) -> tuple[list[Any], torch.device]:
    """The inputs as plain tensors and numbers, and the device to run on. Sizes are checked as they are lowered."""
    if len(inputs) != len(definition.inputs):
        names = ", ".join(ref.name for ref in definition.inputs)
        raise Misfit(f"the fusion takes {len(definition.inputs)} inputs ({names}), but got {len(inputs)}")
    plain, placed = list(inputs), {}
    for position, (ref, x) in enumerate(zip(definition.inputs, inputs)):
        name, expected = f"input {position} ({ref})", f"{DataType(ref.dtype)!r}"
        if ref.rank is None:
            if not isinstance(x, _NUMBERS[category(ref.dtype)]) and not (type(x) is int and x in (0, 1)):
                came = f"the {type(x).__name__} {x}" if isinstance(x, numbers.Number) else f"a {type(x).__name__}"
                raise Misfit(f"{name} must be a Python number of {expected}, but is {came}")
            if category(ref.dtype) == 1 and not -(2**63) <= inputs[position] < 2**63:
                raise Misfit(f"{name} must fit in 64 bits, but is {x}")
            continue
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested or x.is_meta:
            came = f"a {x.layout} tensor on {x.device}" if isinstance(x, Tensor) else f"a {type(x).__name__}"
            raise Misfit(f"{name} must be a dense tensor with data, but is {came}")
        if type(x).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            cure = "use distfuse.execute_with_dtensors" if hasattr(x, "to_local") else "unwrap it"
            raise Misfit(f"{name} must be a plain tensor, but is a {type(x).__name__}: {cure}")
        if x.dim() != ref.rank:
            raise Misfit(f"{name} must have the rank {ref.rank}, but has the rank {x.dim()}: {list(x.shape)}")
        if x.dtype != ref.dtype:
            raise Misfit(f"{name} must have the dtype {ref.dtype} ({expected}), but has {x.dtype}")
        if not definition.steps[ref.step][1][3]:
            placed[name] = x.device
        elif not x.is_cpu:
            raise Misfit(f"{name} is defined with is_cpu=True, so it must be on the cpu, but is on {x.device}")
        elif ref.rank:
            placed[name] = x.device
        plain[position] = x.resolve_conj().resolve_neg()
        if plain[position] is not x and any(output.alias_input is ref for output in definition.outputs):
            raise Misfit(f"{name} is written to, but is a lazy conjugate or negation: pass a clone of it")
    device = device or next((d for d in placed.values() if d.type != "cpu"), None) or next(iter(placed.values()), None)
    device = indexed(device or default_device())
    for name, found in placed.items():
        if found != device:
            raise Misfit(f"{name} must be on the device {device}, where the fusion runs, but is on {found}")
    return plain, device


def default_device() -> torch.device:
    on_gpu = torch.cuda.is_available() and os.environ.get("DISTFUSE_EXECUTOR") != "interpreter"
    return torch.device("cuda" if on_gpu else "cpu")


def indexed(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or (device.index or 0) >= torch.cuda.device_count():
        raise Misfit(f"device must be the cpu or one of the {torch.cuda.device_count()} GPUs, not {device}")
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def input_value(sizes: Sizes, position: int, x: Tensor, declared: Sequence[int], loops: Loops) -> Value:
    """This rank's part. Generated code has the tensor's shape in `z0`, and its strides in `t0`, and so on."""
    shape: list[Extent] = []
    for dim, (size, found) in enumerate(zip(declared, x.shape)):
        code, parts = f"z{position}[{dim}]", loops.parts(dim)
        if size == -1:
            shape.append(sizes.measured(code, found))
            continue
        if found * parts != size:
            share = f", so {size // parts} on each of {parts} ranks" * (parts > 1)
            raise Misfit(
                f"input {position} ({loops.name}) must have the size {size}{share} at dimension {dim} of "
                f"{list(declared)}, but has {found}: {list(x.shape)}"
            )
        sizes.assume(f"{code} == {found}")
        shape.append(found)
    return ops.input_(TensorType(tuple(shape), x.dtype), _strides(sizes, position, x, tuple(shape)))


def _strides(sizes: Sizes, position: int, x: Tensor, shape: Shape) -> Sequence[Extent]:
    """The tensor's own, whatever was declared: written in its sizes wherever it has no gap."""
    strides = list(dense_strides(shape))
    static = all(isinstance(size, int) for size in shape)
    span: Extent = 1
    for dim in sorted(range(x.dim()), key=x.stride) if x.numel() else ():
        code, found = f"t{position}[{dim}]", x.stride(dim)
        if shape[dim] == 1:
            continue
        if found == hint(span) or found == 0 or static:
            strides[dim] = span if found == hint(span) else found
            sizes.assume(f"{code} == {strides[dim]}")
        else:
            strides[dim] = sizes.measured(code, found)
        span = strides[dim] * shape[dim] if found else span
    return strides
