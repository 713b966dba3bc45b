"""Compiles a Triton function to machine code for a named architecture, with or without a GPU."""

import base64
import dataclasses
import hashlib
import json
import linecache
import re
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import triton

from distfuse.internals import triton_api
from distfuse.internals.triton_api import LANGUAGE_LOCK, compiler_identity, lower, source_hash, tool_path
from distfuse.kernels import storage

FORMAT_VERSION = 2
# What decides a binary besides its function and Triton: the options that we compile with, and how we describe it.
_OWN_VERSION = storage.source_digest([Path(__file__), Path(triton_api.__file__)])

# Triton appends pointers to global and profiling scratch memory to every kernel's parameters.
SCRATCH_POINTERS = 2

# From this architecture on, a kernel that itself waits for the results of the one before may start as that one ends.
_FIRST_TO_START_EARLY = 90
_WAIT = "griddepcontrol.wait;\n"


@dataclasses.dataclass(frozen=True)
class Binary:
    """A compiled kernel, with all that launching it takes."""

    name: str
    cubin: bytes = dataclasses.field(repr=False)
    shared: int
    warps: int
    types: tuple[str, ...]
    registers: int
    spills: int  # Bytes of stack. Besides spilled registers, fp32 sin, cos and tan keep a small table there.
    starts_early: bool


def function_from_source(source: str, name: str, path: str | None = None) -> triton.JITFunction:
    """The jit function `name` that the module text `source` defines. Tracebacks call the text `path`."""
    digest = hashlib.sha256(source.encode()).hexdigest()[:16]
    path = path or f"<distfuse kernel {digest}>"
    scope: dict[str, Any] = {"__name__": f"distfuse_generated_{digest}"}
    with LANGUAGE_LOCK:
        # An entry without a modification time is never checked against a file.
        linecache.cache[path] = (len(source), None, (source.rstrip("\n") + "\n").splitlines(keepends=True), path)
        exec(compile(source, path, "exec", dont_inherit=True), scope)
    if not isinstance(scope.get(name), triton.JITFunction):
        raise ValueError(f"the source defines no @triton.jit function named {name!r}")
    return scope[name]


def compile_kernel(
    function: triton.JITFunction,
    signature: Mapping[str, str],
    constants: Mapping[str, object],
    *,
    arch: int,
    warps: int,
    stages: int,
) -> Binary:
    """Compile `function` for sm_`arch`, or fetch it from the disk cache. Safe to call from many threads.

    `signature` gives the run-time parameters' types in order. Pointers are taken to be 16-byte aligned, and an
    integer whose type is written like "i64:16" to be divisible by 16. `constants` gives all other parameters.
    """
    defaults = {p.name: p.default for p in function.params if p.has_default and p.name not in signature}
    constants = {**defaults, **constants}
    expected = [name for name in function.arg_names if name not in constants]
    if list(signature) != expected or not constants.keys() <= set(function.arg_names):
        raise TypeError(
            f"{function.__name__} takes {function.arg_names}, but got the signature {list(signature)} and the "
            f"constants {list(constants)}: name each parameter once, and those of the signature in order"
        )
    content = (source_hash(function), dict(signature), sorted(constants.items()), arch, warps, stages)
    entry = hashlib.sha256(repr((_OWN_VERSION, compiler_identity(arch), content)).encode()).hexdigest() + ".kernel"
    binary = _read(entry)
    if binary is None:
        binary = _compile(function, signature, constants, arch, warps, stages)
        _write(entry, binary)
    return binary


def disassemble(binary: Binary) -> str:
    """The kernel's machine instructions (SASS)."""
    return _inspect("nvdisasm", "-c", binary.cubin)


def _compile(
    function: triton.JITFunction,
    signature: Mapping[str, str],
    constants: Mapping[str, object],
    arch: int,
    warps: int,
    stages: int,
) -> Binary:
    types = {name: kind.removesuffix(":16") for name, kind in signature.items()}
    aligned = [name for name, kind in signature.items() if kind.startswith("*") or kind.endswith(":16")]
    prologue = _WAIT if arch >= _FIRST_TO_START_EARLY else ""
    lowered = lower(function, types, constants, aligned, arch=arch, warps=warps, stages=stages, prologue=prologue)
    metadata = lowered.metadata
    if metadata["global_scratch_size"] or metadata["profile_scratch_size"]:
        raise NotImplementedError(
            f"{function.__name__} needs scratch memory, which distfuse's launcher does not provide: "
            "use pointers where it makes tensor descriptors, and turn Triton's instrumentation off"
        )
    parameters = lowered.ptx.partition(".visible .entry")[2].partition(")")[0].count(".param")
    if not 0 <= parameters - len(types) <= SCRATCH_POINTERS:
        raise NotImplementedError(
            f"Triton {triton.__version__} gave {function.__name__} {parameters} parameters for {len(types)} "
            "arguments, a convention that distfuse's launcher does not know: use Triton 3.6 or 3.7"
        )
    usage = dict(re.findall(r"\b(REG|STACK):(\d+)", _inspect("cuobjdump", "-res-usage", lowered.cubin)))
    return Binary(
        name=metadata["name"],
        cubin=lowered.cubin,
        shared=metadata["shared"],
        warps=metadata["num_warps"],
        types=tuple(signature.values()),
        registers=int(usage["REG"]),
        spills=int(usage["STACK"]),
        starts_early=bool(prologue),
    )


def _inspect(tool: str, option: str, cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        # Keeping descriptors lets Python spawn the tool without forking a process that may hold many gigabytes.
        return subprocess.check_output([tool_path(tool), option, file.name], text=True, close_fds=False)


def _read(entry: str) -> Binary | None:
    """The cached binary, unless it is missing or damaged."""
    text = storage.read(f"kernels-v{FORMAT_VERSION}", entry)
    if text is None:
        return None
    fields = json.loads(text)
    return Binary(**{**fields, "cubin": base64.b64decode(fields["cubin"]), "types": tuple(fields["types"])})


def _write(entry: str, binary: Binary) -> None:
    text = json.dumps({**dataclasses.asdict(binary), "cubin": base64.b64encode(binary.cubin).decode()}).encode()
    storage.write(f"kernels-v{FORMAT_VERSION}", entry, text)
