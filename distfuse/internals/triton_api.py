"""Triton's compiler pipeline and interpreter, as they are in 3.6 to 3.9."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton._C import libtriton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler.compiler import ASTSource, make_backend
from triton.language.extra.cuda import libdevice
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

# Interpreting patches `triton.language` for the whole process, so nothing may be traced meanwhile.
LANGUAGE_LOCK = threading.RLock()

Handle = interpreter.TensorHandle
BUILDER = interpreter.interpreter_builder
Patch = tuple[object, str, object]
_ABSENT = object()

_scalar_numpy_dtype = functools.cache(interpreter._get_np_dtype)

to_tensor = interpreter.interpreter_semantic.to_tensor


@dataclass(frozen=True)
class Lowered:
    """What the compiler's last stages give."""

    ptx: str
    cubin: bytes
    metadata: dict[str, Any]


def lower(
    function: JITFunction,
    types: Mapping[str, str],
    constants: Mapping[str, object],
    aligned: Iterable[str],
    *,
    arch: int,
    warps: int,
    stages: int,
    prologue: str,
) -> Lowered:
    """Run the compiler's stages, without `triton.compile`, whose cache first hashes all of libtriton.

    The `prologue` is PTX that goes before the kernel's first instruction, once Triton can no longer move anything.
    """
    target = GPUTarget("cuda", arch, 32)
    backend = make_backend(target)
    # Without `debug`, Triton drops `device_assert`. Its default for fusing multiplies and adds depends on the release.
    options = backend.parse_options(
        {"num_warps": warps, "num_stages": stages, "sanitize_overflow": False, "debug": True, "enable_fp_fusion": True}
    )
    signature = {name: types.get(name, "constexpr") for name in function.arg_names}
    hints = {(function.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = ASTSource(function, signature, dict(constants), hints)
    passes: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    backend.add_stages(passes, options, source.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    with LANGUAGE_LOCK:
        module = source.make_ir(
            target, options, backend.get_codegen_implementation(options), backend.get_module_map(), context
        )
    metadata = {"target": target, **vars(options)}
    results: dict[str, Any] = {}
    for name, run in passes.items():
        module = run(module, metadata)
        module = results[name] = _with_prologue(module, prologue) if name == "ptx" else module
    return Lowered(results["ptx"], results["cubin"], metadata)


def _with_prologue(ptx: str, prologue: str) -> str:
    start = ptx.index("\n{\n", ptx.index(".visible .entry")) + 3
    return ptx[:start] + prologue + ptx[start:]


def compiler_identity(arch: int) -> tuple[object, ...]:
    """What tells one Triton from another: its release, its build, its assembler, and the variables that steer them."""
    settings = {name: value for name, value in os.environ.items() if name.startswith("TRITON_") and "CACHE" not in name}
    settings |= libtriton.get_cache_invalidating_env_vars()
    settings |= {name: os.environ.get(name, "") for name in ("PTXAS_OPTIONS", "DISABLE_PTXAS_OPT")}
    return triton.__version__, _build_sizes(arch, settings.get("TRITON_PTXAS_PATH")), sorted(settings.items())


@functools.cache
def _build_sizes(arch: int, _assembler: str | None) -> tuple[int, int]:
    """Nightly builds share a release's number. Hashing these files, as Triton does, takes most of a second."""
    return os.path.getsize(libtriton.__file__), os.path.getsize(get_ptxas(arch).path)


def source_hash(function: JITFunction) -> str:
    """A hash of the function's source and that of everything it calls."""
    with LANGUAGE_LOCK:
        return function.cache_key


@functools.cache
def tool_path(name: str) -> str:
    """Where Triton keeps `cuobjdump` or `nvdisasm`."""
    return getattr(triton.knobs.nvidia, name).path


def current_stream(device_index: int) -> int:
    """The raw handle of torch's current stream, without building a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def parse_type(name: str) -> tl.dtype:
    """The type that Triton writes as "i32" or "*bf16"."""
    return tl.str_to_ty(name, None)


def numpy_dtype(dtype: tl.dtype) -> np.dtype:
    """How the interpreter stores `dtype`. Its own version builds a table on every call."""
    return _scalar_numpy_dtype(tl.uint64 if dtype.scalar.is_ptr() else dtype.scalar)


def stock_patches() -> list[Patch]:
    """What Triton's interpreter changes in `triton.language`, found once so that a launch only replays it."""
    scope = interpreter._LangPatchScope()
    with LANGUAGE_LOCK:
        try:
            for namespace in (tl, tl.core, tl.math, tl.tensor, libdevice):
                interpreter._patch_builtin(namespace, BUILDER, scope)
            interpreter._patch_lang_tensor(tl.tensor, scope)
            for namespace in (tl, tl.core):
                interpreter._patch_lang_core(namespace, scope)
            patches = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
        finally:
            scope.restore()
    return [
        *patches,
        *_remembered_constructors(),
        (interpreter, "_get_np_dtype", numpy_dtype),
        (BUILDER, "options", interpreter.InterpreterOptions(sanitize_overflow=False)),
    ]


def _remembered_constructors() -> list[Patch]:
    """Every op makes several block types and tensors. Checking and wrapping their shapes takes a third of a launch."""
    make_type, make_tensor = tl.block_type.__init__, tl.tensor.__init__
    fields: dict[Any, dict[str, Any]] = {}

    def construct(thing: Any, key: Any, make: Callable[..., None], *args: Any) -> None:
        if known := fields.get(key):
            vars(thing).update(known)
        else:
            make(thing, *args)
            fields[key] = dict(vars(thing))

    def block_type(self: Any, element_ty: Any, shape: Any) -> None:
        sizes = [getattr(size, "value", size) for size in shape]
        construct(self, (element_ty.name, *sizes, *map(type, sizes)), make_type, element_ty, shape)

    def tensor(self: Any, handle: Any, type: Any) -> None:
        construct(self, type.name, make_tensor, None, type)
        self.handle = handle

    return [(tl.block_type, "__init__", block_type), (tl.tensor, "__init__", tensor)]


def stock_reduce(values: Any, axis: int | None, combine: JITFunction, keep_dims: bool) -> Any:
    """The stock interpreter's reduction: numpy for `VECTORISED_COMBINERS`, else a Python loop per element."""
    return interpreter.ReduceOps(axis, combine, keep_dims).apply(values)


VECTORISED_COMBINERS = frozenset(
    combine.fn
    for combine in (
        tl.standard._sum_combine,
        tl.standard._elementwise_max,
        tl.standard._elementwise_min,
        tl.standard._argmax_combine_tie_break_left,
        tl.standard._argmin_combine_tie_break_left,
    )
)


@contextlib.contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    """Hold the language's lock with `patches` applied, and undo every one afterwards."""
    undo = []
    with LANGUAGE_LOCK, np.errstate(all="ignore"):
        try:
            for owner, name, value in patches:
                undo.append((owner, name, vars(owner).get(name, _ABSENT)))
                setattr(owner, name, value)
            yield
        finally:
            for owner, name, value in reversed(undo):
                if value is _ABSENT:
                    delattr(owner, name)
                else:
                    setattr(owner, name, value)
