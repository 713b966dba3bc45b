"""A definition as Python that rebuilds it, and as a script that runs alone."""

from __future__ import annotations

import cmath
from collections.abc import Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from distfuse.nvfuser.definition import Definition, Ref, Step
from distfuse.nvfuser.dtypes import DataType
from distfuse.nvfuser.handles import as_number, wrong_kind
from distfuse.nvfuser.table import REQUIRED, ROWS

MOST_LISTED = 64


def literal(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, torch.dtype):
        return repr(DataType(value))
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    return f'float("{value}")' if isinstance(value, float) and not cmath.isfinite(value) else repr(value)


def statement(step: Step) -> str:
    op, args, refs = step
    if op == "define_tensor":
        names = ("shape", "contiguity", "dtype", "is_cpu", "stride_order")
        call = f"define_tensor({', '.join(f'{n}={literal(x)}' for n, x in zip(names, args) if x is not None)})"
    elif op == "define_scalar":
        call = f"define_scalar({literal(args[0])}, dtype={literal(args[1])})"
    else:
        row, spelled, by_name = ROWS[op], [], False
        for name, kind, default, arg in zip(row.names, row.kinds, row.defaults, args):
            by_name = by_name or default is not REQUIRED or not ("Value" in kind or kind in ("Operand", "Scalar"))
            if arg is not default:
                spelled.append(f"{name}={literal(arg)}" if by_name else literal(arg))
        call = f"ops.{op}({', '.join(spelled)})"
    return f"{', '.join(ref.name for ref in refs)} = fd.{call}"


def _annotation(ref: Ref, method: str, args: Sequence[Any]) -> str:
    if method == "parallelize":
        return f"{ref}.axis({args[0]}).parallelize({args[1]!r})"
    return f"{ref}.{method}({', '.join(map(repr, args))})"


def function_text(definition: Definition) -> str:
    lines = list(map(statement, definition.steps))
    for output in definition.outputs:
        options = [f", {name}={literal(x)}" for name, x in zip(output._fields[1:], output[1:]) if x is not None]
        lines.append(f"fd.add_output({output.value}{''.join(options)})")
    if definition.annotations:
        lines.append("from distfuse.multidevice import DeviceMesh, ParallelType")
        lines += [_annotation(*annotation) for annotation in definition.annotations]
    return "\n    ".join(["def nvfuser_fusion(fd : FusionDefinition) -> None :", *(lines or ["pass"])]) + "\n"


def _example(x: Any, device: torch.device | None) -> str:
    """Integers may be indices or offsets, so they keep their range, and a few keep their values."""
    if not isinstance(x, Tensor):
        try:
            return literal(as_number(x))
        except TypeError as error:
            raise wrong_kind("an input that is no tensor", error, x) from None
    place = f"dtype={x.dtype}, device={str(device or x.device)!r}"
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride())) if x.numel() else 0
    readable = type(x) is Tensor and not x.is_meta and span
    if x.is_floating_point() or x.is_complex():
        flat = f"torch.randn({span}, {place})"
        flat = flat if x.itemsize > 1 else f"torch.randn({span}).to({place})"
    elif readable and span <= MOST_LISTED:
        flat = f"torch.tensor({x.as_strided((span,), (1,)).tolist()}, {place})"
    else:
        low, high = (int(x.min()), int(x.max())) if readable and x.dtype != torch.uint64 else (0, 1)
        flat = f"torch.randint({low}, {min(high + 1, 2**63 - 1)}, ({span},)).to({place})"
    return f"{flat}.as_strided({tuple(x.shape)}, {x.stride()})"


def script(definition: Definition, inputs: Sequence[Any] | None, devices: Sequence[Any] = ()) -> str:
    """`devices` are for inputs that are given as meta tensors."""
    lines = [
        f"# torch {torch.__version__}, triton {triton.__version__}",
        "import torch",
        f"from distfuse import DataType, FusionDefinition{', init' * bool(definition.annotations)}",
        *["init()  # Start this with mpirun, on as many ranks as the meshes hold."] * bool(definition.annotations),
        "",
        function_text(definition),
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
    ]
    if inputs is not None:
        places = devices or [None] * len(inputs)
        if definition.annotations:  # Each rank has its own GPU.
            found = (place or getattr(x, "device", None) for x, place in zip(inputs, places))
            places = [place and torch.device(place.type) for place in found]
        examples = [f"    {_example(x, device)}," for x, device in zip(inputs, places)]
        lines += ["", "inputs = [", *examples, "]", "outputs = fd.execute(inputs)"]
    return "\n".join([*lines, ""])
