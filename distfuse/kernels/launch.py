"""Launches hand-written kernels: interpreted on CPU tensors, compiled once and launched directly on CUDA ones.

A kernel lists its tensors first, annotated `tl.tensor`, then its scalars, each annotated with its type, then its
constants. Nothing is specialised on a value, so a new size never compiles anything.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import triton

from distfuse.internals.triton_api import current_stream
from distfuse.kernels import driver
from distfuse.kernels.binary import Binary, compile_kernel
from distfuse.kernels.interpreter import interpret
from distfuse.kernels.signature import MultipleOf16, pointer_type


@dataclass(frozen=True)
class _Declaration:
    tensors: tuple[str, ...]
    scalars: dict[str, str]
    multiples: tuple[int, ...]  # Positions among the arguments of the integers that are divisible by 16.
    loaded: dict[tuple[object, ...], Callable[..., None]] = field(default_factory=dict)


_declarations: dict[object, _Declaration] = {}


def launch(
    function: triton.JITFunction, programs: int, *args: Any, warps: int = 4, stages: int = 2, **constants: object
) -> None:
    """Run `programs` programs on the current stream. A tensor may be None, which the kernel sees as a constant."""
    declaration = _declarations.get(function.fn) or _declare(function)
    count = len(declaration.tensors)
    key: list[object] = [warps, stages, *constants.items()]
    addresses = []
    devices = set()
    low_bits = 0
    for tensor in args[:count]:
        if tensor is None:
            key.append(None)
        else:
            address = tensor.data_ptr()
            low_bits |= address
            addresses.append(address)
            key.append(tensor.dtype)
            devices.add(tensor.get_device())
    for position in declaration.multiples:
        low_bits |= args[position]
    if low_bits & 15:
        raise ValueError(_misalignment(function, declaration, args))
    if len(devices) != 1:
        raise ValueError(f"{function.__name__} needs all its tensors on one device: move them there with .to()")
    (device,) = devices
    if device < 0:
        interpret(function, (programs,), *args, **constants)
        return
    key.append(device)
    run = declaration.loaded.get(tuple(key))
    if run is None:
        major, minor = torch.cuda.get_device_capability(device)
        binary = compile_for(function, args, constants, arch=10 * major + minor, warps=warps, stages=stages)
        run = declaration.loaded[tuple(key)] = driver.load(binary, device)
    run(programs, current_stream(device), *addresses, *args[count:])


def compile_for(
    function: triton.JITFunction,
    args: tuple[Any, ...],
    constants: dict[str, object],
    *,
    arch: int,
    warps: int,
    stages: int,
) -> Binary:
    """The binary that `launch` runs for such arguments. Only the tensors' dtypes matter, so it needs no GPU."""
    declaration = _declare(function)
    tensors = dict(zip(declaration.tensors, args))
    pointers = {name: pointer_type(tensor.dtype) for name, tensor in tensors.items() if tensor is not None}
    absent = {name: None for name in tensors if name not in pointers}
    signature = pointers | declaration.scalars
    return compile_kernel(function, signature, {**absent, **constants}, arch=arch, warps=warps, stages=stages)


def cdiv(size: int, tile: int) -> int:
    """On the host, Triton's own takes as long as a launch."""
    return -(-size // tile)


def next_power_of_2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


@functools.cache
def has_large_shared_memory(device: torch.device) -> bool:
    """These GPUs give a program 227 KB, and others as little as 99 KB."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) in ((9, 0), (10, 0), (10, 3))


def _declare(function: triton.JITFunction) -> _Declaration:
    tensors, scalars, multiples = [], {}, []
    for position, parameter in enumerate(function.params):
        if parameter.is_constexpr:
            continue
        if isinstance(function.signature.parameters[parameter.name].annotation, MultipleOf16):
            scalars[parameter.name] = parameter.annotation_type + ":16"
            multiples.append(position)
        elif parameter.annotation_type:
            scalars[parameter.name] = parameter.annotation_type
        else:
            tensors.append(parameter.name)
    if function.arg_names[: len(tensors) + len(scalars)] != [*tensors, *scalars]:
        raise TypeError(f"{function.__name__} must list its tensors, then its annotated scalars, then its constants")
    return _declarations.setdefault(function.fn, _Declaration(tuple(tensors), scalars, tuple(multiples)))


def _misalignment(function: triton.JITFunction, declaration: _Declaration, args: tuple[Any, ...]) -> str:
    for name, tensor in zip(declaration.tensors, args):
        if tensor is not None and tensor.data_ptr() % 16:
            return f"{function.__name__} needs {name} to start at a multiple of 16 bytes: pass a clone"
    position = next(position for position in declaration.multiples if args[position] % 16)
    return (
        f"{function.__name__} needs {function.arg_names[position]} to be a multiple of 16, not {args[position]}: pad it"
    )
