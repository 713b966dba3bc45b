"""Loads and launches binaries through the CUDA driver, so that running a kernel needs no C compiler."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

from distfuse.kernels.binary import SCRATCH_POINTERS, Binary

LIBRARY = "libcuda.so.1"

# From cuda.h.
_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_CACHE_PREFER_SHARED = 1
_CAPTURE_MODE_RELAXED = 2
_SHARED_WITHOUT_OPTING_IN = 48 * 1024
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
# A CUlaunchAttribute, and the fields of a CUlaunchConfig: grid, block, shared memory, stream, attributes, their count.
_START_EARLY = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)
_CONFIGURATION = "<7I4xQQI4x"

# Every value fills one slot of eight bytes. The driver reads from each as many as the kernel declares.
_SLOT = 8
_FORMATS = {
    "i1": "?7x",
    "u1": "?7x",
    "i8": "b7x",
    "u8": "B7x",
    "i16": "h6x",
    "u16": "H6x",
    "i32": "i4x",
    "u32": "I4x",
    "i64": "q",
    "u64": "Q",
    "fp32": "f4x",
    "fp64": "d",
}


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


@functools.cache
def load(binary: Binary, device_index: int) -> Callable[..., None]:
    """Load `binary` on a device for good, and return `launch(programs, stream, *args)`.

    `args` are addresses, integers and floats in the order of `binary.types`, and `stream` is a raw handle. The driver
    copies them before `launch` returns, also into a CUDA graph under capture. Any thread may call it.
    """
    layout = struct.Struct(_CONFIGURATION + "".join(map(_format, binary.types)))
    cuda = _library()
    context, function = _load_function(binary, device_index)
    pack, launch_kernel = layout.pack_into, cuda.cuLaunchKernelEx
    threads, attributes = 32 * binary.warps, ctypes.addressof(_START_EARLY)
    local = threading.local()

    def prepare_thread() -> tuple[Any, tuple[object, ...]]:
        # ctypes lets go of the GIL during a call, so each thread packs into a buffer of its own.
        slots = len(binary.types) + SCRATCH_POINTERS
        buffer = (ctypes.c_uint64 * (layout.size // _SLOT + SCRATCH_POINTERS))()
        first = ctypes.addressof(buffer) + struct.calcsize(_CONFIGURATION)
        parameters = (c_void_p * slots)(*(first + _SLOT * slot for slot in range(slots)))
        if _current_context() is None:  # As on autograd's threads, until they call the runtime.
            _call("cuCtxSetCurrent", context)
        local.state = buffer, (buffer, function, parameters, None)
        return local.state

    def launch(programs: int, stream: int, *args: float) -> None:
        if not programs:
            return
        try:
            buffer, call = local.state
        except AttributeError:
            buffer, call = prepare_thread()
        # Any stream but the default one may be capturing a graph, which has no gaps to close.
        early = binary.starts_early and not stream
        configuration = programs, 1, 1, threads, 1, 1, binary.shared, stream, attributes, early
        try:
            pack(buffer, 0, *configuration, *args)
        except (struct.error, OverflowError):
            _pack_slowly(binary, layout, buffer, configuration, args)
        status = launch_kernel(*call)
        if status:
            if _current_context() != context.value:  # Another device is current.
                with _made_current(context):
                    status = launch_kernel(*call)
            _check(status, f"launching {binary.name} with {programs} programs")

    return launch


def capture_id(stream: int) -> int:
    """A number unique to the CUDA graph capture that `stream` is in. Call it only during a capture."""
    status, number = c_int(), ctypes.c_uint64()
    _call("cuStreamGetCaptureInfo_v2", c_void_p(stream), byref(status), byref(number), None, None, None)
    return number.value


def _format(kind: str) -> str:
    if kind.startswith("*"):
        return "Q"
    if kind.removesuffix(":16") not in _FORMATS:
        raise TypeError(f"cannot pass a scalar of type {kind} to a kernel: declare it as one of {', '.join(_FORMATS)}")
    return _FORMATS[kind.removesuffix(":16")]


def _pack_slowly(
    binary: Binary, layout: struct.Struct, buffer: Any, configuration: tuple[int, ...], args: tuple[float, ...]
) -> None:
    """Pack floats beyond fp32's range as infinities, as a cast would, or say what is wrong with the arguments."""
    try:
        cast = [ctypes.c_float(x).value if kind == "fp32" else x for kind, x in zip(binary.types, args, strict=True)]
        layout.pack_into(buffer, 0, *configuration, *cast)
    except (struct.error, TypeError, ValueError, OverflowError) as error:
        raise ValueError(
            f"{binary.name} takes {binary.types}, which do not hold {args} (with {configuration[0]} programs): "
            "pass one number for each, and declare 64 bits for large integers"
        ) from error


def _load_function(binary: Binary, device_index: int) -> tuple[c_void_p, c_void_p]:
    device, limit, context, module, function = c_int(), c_int(), c_void_p(), c_void_p(), c_void_p()
    with _outside_capture():
        _call("cuDeviceGet", byref(device), device_index)
        _call("cuDeviceGetAttribute", byref(limit), _MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, device)
        if binary.shared > limit.value:
            raise DriverError(
                f"{binary.name} needs {binary.shared} bytes of shared memory, and device {device_index} has "
                f"{limit.value}: compile it with smaller tiles or fewer stages"
            )
        _call("cuDevicePrimaryCtxRetain", byref(context), device)  # The context that torch uses.
        with _made_current(context):
            _call("cuModuleLoadData", byref(module), binary.cubin)
            _call("cuModuleGetFunction", byref(function), module, binary.name.encode())
            if binary.shared > _SHARED_WITHOUT_OPTING_IN:
                _call("cuFuncSetCacheConfig", function, _CACHE_PREFER_SHARED)
                _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, binary.shared)
    return context, function


@contextlib.contextmanager
def _outside_capture() -> Iterator[None]:
    """Allow calls that are no part of a CUDA graph while one is being captured."""
    mode = c_int(_CAPTURE_MODE_RELAXED)
    exchange = _library().cuThreadExchangeStreamCaptureMode
    exchanged = exchange(byref(mode)) == 0
    try:
        yield
    finally:
        if exchanged:
            exchange(byref(mode))


@contextlib.contextmanager
def _made_current(context: c_void_p) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def _current_context() -> int | None:
    context = c_void_p()
    _call("cuCtxGetCurrent", byref(context))
    return context.value


@functools.cache
def _library() -> Any:
    # No function gets `argtypes`, whose conversions would double a launch's cost. Without them a Python integer is
    # passed as a C int, so every handle must be wrapped in `c_void_p`.
    try:
        cuda = ctypes.CDLL(LIBRARY)
    except OSError as error:
        raise DriverError(
            f"cannot load {LIBRARY}: install NVIDIA's driver, or run on a CPU with DISTFUSE_EXECUTOR=reference"
        ) from error
    if status := cuda.cuInit(0):
        raise DriverError(f"the CUDA driver did not start (error {status}): check that nvidia-smi shows a GPU")
    return cuda


def _call(name: str, *args: object) -> None:
    _check(getattr(_library(), name)(*args), name)


def _check(status: int, action: str) -> None:
    if status:
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DriverError(f"{action} failed with CUDA error {status}: {(text.value or b'unknown error').decode()}")
